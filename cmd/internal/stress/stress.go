//go:build linux && !gords_portable

// Package stress is the load generator behind rds-stress. It speaks the
// protocol of the C tool of that name, so either can be the other's peer.
//
// The active side connects to the passive one over TCP and sends the options.
// Then each task of a side keeps a number of requests in flight to each task of
// the other, and acknowledges those that it gets.
package stress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/gords/gords/cmd/internal/stack"
	"github.com/gords/gords/rds"
)

// Config is the options of a run, and the settings that stay on one side. With
// no Passive address it is that of the passive side, and Active, if set, is the
// address to listen on. On either side, an unspecified Active asks for a wildcard node.
type Config struct {
	Options
	Node rds.Config
	// LinkPort is that of the passive side, if it is not the default. The options have no
	// room to tell it one of the active side.
	LinkPort rds.NodeID
	// Local runs both sides on loopback addresses: see [ServeLocal].
	Local bool
	// PeerVersion is the version to claim towards a passive C tool.
	PeerVersion string

	JSON, ReportCPU, ShowHistogram, CancelSentTo bool
	// Outlier, if not 0, is the longest round trip that is not printed.
	Outlier time.Duration
	// AbortAfter, if not 0, is how many seconds to measure before leaving the
	// run as a killed process would.
	AbortAfter uint32

	// Stderr must be safe for concurrent use.
	Stdout, Stderr io.Writer

	pace pace
	// wildcard is the unspecified address, if the node is to have that.
	wildcard netip.Addr
}

// pace is the timing of a run.
type pace struct {
	// Traffic starts after delay, and measurement warmUp later. At the end the
	// tasks receive for drain.
	delay, warmUp, drain time.Duration
	// second is the length of an interval, and the unit of the options' times.
	second time.Duration
	// patience is for how long before the end of a run the peer may have answered nothing.
	patience time.Duration
}

var (
	// standardPace is the C tool's.
	standardPace = pace{2 * time.Second, 2 * time.Second, time.Second, time.Second, 5 * time.Second}
	localPace    = pace{0, 200 * time.Millisecond, 20 * time.Millisecond, time.Second, 5 * time.Second}
)

// Run plays one side of a run and prints its figures. When ctx ends, the run
// ends in good order.
func Run(ctx context.Context, c Config) error {
	if c.pace == (pace{}) {
		c.pace = standardPace
	}
	if v := c.PeerVersion; v != "" && (!isDigit(v[0]) || len(v) >= jsonMarkAt) {
		return fmt.Errorf("%q is no version of the C tool; give --peer-version what its -h prints, such as 2.0.7", v)
	}
	if c.Active.IsUnspecified() && !c.Local {
		c.wildcard, c.Active = c.Active, netip.Addr{}
	}
	switch {
	case c.Local:
		return runLocal(ctx, &c)
	case c.Passive.IsValid():
		return runActive(ctx, &c)
	default:
		return runPassive(ctx, &c)
	}
}

// prepare completes and checks the options of the active side.
func (c *Config) prepare() error {
	if c.AckSize == headerLenOFED && !c.Passive.Is6() {
		return fmt.Errorf("an ack of %d bytes is not possible; give -a from %d, its header, to 1m", c.AckSize, headerLen4)
	}
	if c.AckSize == 0 {
		c.AckSize = uint32(c.headerLen())
	}
	if err := c.validate(); err != nil {
		return err
	}
	if c.ShowParams {
		c.printParams()
	}
	return nil
}

// Reset breaks the link that a running node on c.Active has to c.Passive.
func Reset(ctx context.Context, c Config) error {
	if !c.Active.IsValid() || !c.Passive.IsValid() {
		return errors.New("--reset needs both ends of the connection; give the local address with -r and the peer's with -s")
	}
	return stack.Reset(ctx, c.Active, c.Passive, c.TOS, c.Node)
}
