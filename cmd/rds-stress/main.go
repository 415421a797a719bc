//go:build linux && !gords_portable

// Command rds-stress puts a measured, verified load on RDS between two hosts.
// See docs/rds-stress.md.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/cmd/internal/stack"
	"github.com/gords/gords/cmd/internal/stress"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
)

const synopsis = `[-r ADDR] [-p PORT]      wait for one run: the passive side
       rds-stress -s ADDR [flags]          start the run: the active side
       rds-stress --local [flags]          both sides, on this host

Numbers may be hexadecimal or octal, and may end in k, m or g.`

// needJSONExchange are flags of later C releases that travel in a second, JSON
// exchange of options.
var needJSONExchange = []string{"disable-inq", "always-bursty", "sync-always-bursty"}

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	c := cli.New("rds-stress", synopsis, stdout, stderr)
	c.HelpStatus, c.UnknownFlagStatus = 2, 2
	config := stress.Config{Options: stress.DefaultOptions(), Stdout: stdout, Stderr: stderr}
	var outlier uint32
	var reset bool
	var own, passive address.Node
	cli.Node(c, &own, "recv-addr", "r", "local address, or 0.0.0.0 for all (default: that of the control connection)")
	cli.Node(c, &passive, "send-addr", "s", "address of the passive side; makes this side active")
	addLoadFlags(c, &config)
	addRDMAFlags(c, &config.Options)
	addOutputFlags(c, &config)
	cli.Int(c, &outlier, "show-outliers", "", 0, math.MaxUint32, "print each round trip above N microseconds")
	c.BoolVar(&reset, "reset", false, "break the link named by -r, -s and -Q, and exit")
	cli.NodeFlags(c, &config.Node, stack.TransportKernel)
	for _, name := range needJSONExchange {
		c.Bool(name, false, "")
		c.Lookup(name).Hidden = true
	}
	if status, ok := c.Parse(args); !ok {
		return status
	}
	if c.Changed("show-outliers") {
		config.Outlier = max(1, time.Duration(outlier)*time.Microsecond)
	}

	config.Active, config.Passive, config.LinkPort = own.IP, passive.IP, cmp.Or(own.ID, passive.ID)

	err := checkArguments(c)
	switch {
	case err != nil:
	case own.ID != 0 && passive.IP.IsValid():
		err = errors.New("only the passive side can have a link port of its own; leave the @ out of -r, or give both sides --node-port")
	case stress.IsLocalPeer():
		err = stress.ServeLocal(ctx, stderr)
	case reset:
		err = stress.Reset(ctx, config)
	default:
		err = stress.Run(ctx, config)
	}
	if err != nil {
		return c.Fail(err)
	}
	return 0
}

func checkArguments(c *cli.Command) error {
	if c.NArg() > 0 {
		return fmt.Errorf("%q is no flag, and there are no operands; name the peer with -s", c.Arg(0))
	}
	for _, name := range needJSONExchange {
		if c.Changed(name) {
			return fmt.Errorf("--%s needs the JSON exchange of Oracle's later releases, which gords does not have; leave it out", name)
		}
	}
	if c.Changed("json") && c.Changed("show-perfdata") {
		return errors.New("--json and --show-perfdata are two forms of the same rows; choose one")
	}
	return nil
}

func addLoadFlags(c *cli.Command, config *stress.Config) {
	c.BoolVar(&config.Local, "local", false, "run both sides here, as two processes on loopback addresses")
	cli.Int(c, &config.Port, "port", "p", 1, math.MaxUint16, "TCP control port; the tasks bind the RDS ports after it")
	cli.Int(c, &config.RequestSize, "req-bytes", "q", 0, rds.MaxDatagram, "size of a request, with its header of 63 bytes (IPv6: 96)")
	cli.Int(c, &config.AckSize, "ack-bytes", "a", 0, rds.MaxDatagram, "size of an ack (default: the header alone)")
	cli.Int(c, &config.Tasks, "tasks", "t", 1, math.MaxUint16, "tasks on each side")
	cli.Int(c, &config.Depth, "depth", "d", 1, math.MaxUint16, "requests in flight for each pair of tasks")
	cli.Int(c, &config.Seconds, "time", "T", 0, math.MaxUint32, "seconds to measure (default: until Ctrl-C)")
	c.BoolVarP(&config.OneWay, "one-way", "o", false, "only the active side sends requests")
	cli.Int(c, &config.TOS, "tos", "Q", 0, math.MaxUint8, "type of service")
	c.BoolVarP(&config.Verify, "verify", "v", false, "check every payload and all RDMA data")
	c.BoolVar(&config.Async, "async", false, "ask for a completion of every send")
	cli.Switch(c, &config.CongestionMonitor, "use-cong-monitor", "skip a congested peer until it is reported clear")
	cli.Int(c, &config.ConnectRetries, "connect-retries", "", 0, math.MaxUint32, "further tries to reach the passive side, 1 s apart")
	c.StringVar(&config.PeerVersion, "peer-version", "", "`VERSION` of a passive C tool, which -Q, --async and IPv6 need (default 2.0.7; IPv6: 2.3.0)")
	cli.Int(c, &config.AbortAfter, "abort-after", "", 0, math.MaxUint32, "leave the run without a word after N measured seconds")
	c.BoolVar(&config.CancelSentTo, "cancel-sent-to", false, "at the end, cancel what is unacknowledged and print how long that took")
}

func addRDMAFlags(c *cli.Command, o *stress.Options) {
	cli.Int(c, &o.RDMASize, "rdma-bytes", "D", 0, rds.MaxDatagram, "bytes of RDMA for each request and buffer")
	cli.Int(c, &o.Vector, "rdma-buffers", "I", 1, stress.MaxRanges, "local buffers for each RDMA operation, or ranges with -M 5")
	cli.Int(c, &o.Mode, "rdma-mode", "M", stress.ModeAlternate, stress.ModeRanges,
		"0 alternates, 1 only reads, 2 only writes; without -D, 3 does FetchAdd and 4 CompareSwap; 5 writes and reads -I scattered ranges")
	cli.Switch(c, &o.UseOnce, "rdma-use-once", "let the ack free the key")
	cli.Switch(c, &o.GetMR, "rdma-use-get-mr", "register before the send, not during it")
	cli.Switch(c, &o.CacheKeys, "rdma-cache-mrs", "keep one key for each slot; needs --rdma-use-get-mr 1")
	cli.Switch(c, &o.Fence, "rdma-use-fence", "let the stack, not the task, hold an ack behind its read")
	cli.Switch(c, new(bool), "rdma-use-notify", "ignored: every operation asks for its completion")
	cli.Int(c, &o.Alignment, "rdma-alignment", "", 0, stress.MaxAlignment, "start buffers N bytes after a page boundary")
	c.BoolVar(&o.KeyOMeter, "rdma-key-o-meter", false, "report how soon R_Keys are used again")
}

func addOutputFlags(c *cli.Command, config *stress.Config) {
	c.BoolVarP(&config.SummaryOnly, "report-summary", "z", false, "print no row for each second")
	c.BoolVarP(&config.ReportCPU, "report-cpu", "c", false, "report how busy the host's CPUs are")
	c.BoolVarP(&config.RealTime, "rtprio", "R", false, "report from a real-time thread")
	c.BoolVarP(&config.Trace, "trace", "V", false, "print every message to standard error")
	c.BoolVar(&config.JSON, "json", false, "print each row and the summary as a line of JSON")
	c.BoolVar(&config.ShowParams, "show-params", false, "print the options first")
	c.BoolVar(&config.ShowPerfdata, "show-perfdata", false, "print rows as CSV, with the stack's counters")
	c.BoolVar(&config.ShowHistogram, "show-histogram", false, "print a histogram of round trips")
}
