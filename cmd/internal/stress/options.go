//go:build linux && !gords_portable

package stress

import (
	"errors"
	"fmt"
	"math"
	"net/netip"

	"github.com/gords/gords/rds"
)

// Limits on [Options].
const (
	MaxVector    = 512
	MaxAlignment = 4096

	// maxMemory bounds what a run may take on one side, since the passive side
	// obeys whoever connects. Each slot counts slotOverhead beside its data.
	maxMemory    = 8 << 30
	slotOverhead = 512
)

// The values of [Options.Mode].
const (
	ModeAlternate = iota
	ModeRead
	ModeWrite
	ModeFetchAdd
	ModeCompareSwap
	ModeRanges
)

// Options describe a run. The active side sends them to the passive one.
type Options struct {
	Passive, Active netip.Addr
	// Port is that of the control connection. Task i binds RDS port Port+1+i.
	Port, Tasks uint16
	Depth       uint32
	// AckSize 0 means as small as can be.
	RequestSize, AckSize uint32
	// Seconds is the time to measure for, or 0 for no end.
	Seconds        uint32
	ConnectRetries uint32
	TOS            uint8

	OneWay, Verify, Async, CongestionMonitor               bool
	SummaryOnly, RealTime, Trace, ShowParams, ShowPerfdata bool

	// An RDMA operation moves Vector buffers of RDMASize bytes.
	RDMASize, Vector, Alignment                 uint32
	Mode                                        uint8
	UseOnce, GetMR, Fence, CacheKeys, KeyOMeter bool
}

// DefaultOptions returns the defaults of the C tool.
func DefaultOptions() Options {
	return Options{Port: 4000, Tasks: 1, Depth: 1, RequestSize: 1024, Vector: 1, CongestionMonitor: true, Fence: true}
}

// headerLen returns the length of the header that opens every message.
func (o *Options) headerLen() int {
	switch {
	case o.Passive.Is6():
		return headerLen6
	case o.AckSize == headerLenOFED:
		return headerLenOFED
	default:
		return headerLen4
	}
}

func (o *Options) regionSize() int { return int(o.RDMASize) * int(o.Vector) }

// slots returns how many requests one side may have in flight.
func (o *Options) slots() int { return int(o.Tasks) * int(o.Tasks) * int(o.Depth) }

func (o *Options) validate() error {
	header := uint32(o.headerLen())
	switch {
	case o.Passive.Is6() != o.Active.Is6() && o.Active.IsValid():
		return fmt.Errorf("%v and %v are of different families; give -r and -s both as IPv4 or both as IPv6", o.Active, o.Passive)
	case o.RequestSize < header || o.RequestSize > rds.MaxDatagram:
		return fmt.Errorf("a request of %d bytes is not possible; give -q from %d, its header, to 1m", o.RequestSize, header)
	case o.AckSize < header || o.AckSize > rds.MaxDatagram:
		return fmt.Errorf("an ack of %d bytes is not possible; give -a from %d, its header, to 1m", o.AckSize, header)
	case o.Tasks == 0 || o.Port == 0 || int(o.Port)+int(o.Tasks) > math.MaxUint16:
		return fmt.Errorf("%d tasks do not fit between port %d and 65535; change -t or -p", o.Tasks, o.Port)
	case o.Depth == 0 || o.Depth > math.MaxUint16:
		return fmt.Errorf("a depth of %d is not possible; give -d from 1 to 65535", o.Depth)
	}
	if err := o.validateRDMA(); err != nil {
		return err
	}
	perSlot := float64(slotOverhead + 2*int(o.RequestSize+o.AckSize) + 2*o.bufferSize())
	if o.Mode == ModeRanges {
		perSlot += float64(o.Vector) * rangeOverhead
	}
	if need := float64(o.slots()) * perSlot; need > maxMemory {
		return fmt.Errorf("%d tasks at depth %d could take %.1f GiB, and the limit is %d; lower -t, -d or the sizes",
			o.Tasks, o.Depth, need/(1<<30), maxMemory>>30)
	}
	return nil
}

func (o *Options) validateRDMA() error {
	switch {
	case o.CacheKeys && (o.UseOnce || !o.GetMR):
		return errors.New("--rdma-cache-mrs keeps keys for reuse, so it needs --rdma-use-get-mr 1 and --rdma-use-once 0")
	case o.atomics() && o.RDMASize > 0:
		return fmt.Errorf("-M %d works on one word, and moves no other bytes; leave out -D", o.Mode)
	case o.Alignment > MaxAlignment && o.RDMASize > 0:
		return fmt.Errorf("an alignment of %d is more than a page; give --rdma-alignment up to %d", o.Alignment, MaxAlignment)
	case o.Mode == ModeRanges:
		return o.validateRanges()
	case o.RDMASize == 0:
		return nil
	case o.Vector == 0 || o.Vector > MaxVector:
		return fmt.Errorf("%d buffers for an RDMA operation are not possible; give -I from 1 to %d", o.Vector, MaxVector)
	case o.regionSize() > rds.MaxDatagram:
		return fmt.Errorf("an RDMA operation of %d bytes is too large; keep -D times -I within 1m", o.regionSize())
	case o.Mode > ModeWrite:
		return fmt.Errorf("RDMA mode %d is unknown; give -M 0 to alternate, 1 to read, 2 to write or 5 for ranges", o.Mode)
	case o.Async && !o.Fence && o.Mode != ModeWrite:
		return errors.New("--async needs fenced reads; leave out --rdma-use-fence 0, or give -M 2")
	}
	return nil
}
