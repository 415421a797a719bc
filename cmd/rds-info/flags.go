//go:build linux && !gords_portable

package main

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/cmd/internal/info"
	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds"
)

const synopsis = `[SECTION FLAGS] [--json] [--watch]
       rds-info --health | --check | --trace | --metrics ADDRESS

Shows every gords node in this network namespace, and the kernel's RDS if it is
loaded. With no section flag, a terminal gets one screen, and a pipe all
sections but the list of regions. If traffic is stuck, try --why.`

const (
	shortestInterval     = 100 * time.Millisecond
	defaultMetricsDetail = 100
)

type command struct {
	*cli.Command
	options info.Options
	query   report.Query
	keys    keysValue

	json, watch, health, check, trace, allNetns bool
	interval                                    time.Duration
	metrics                                     string
	metricsDetail                               int
	nodePort                                    uint16
}

func (c *command) parse(args []string) (status int, ok bool) {
	c.HelpStatus = 1 // as in the C tool, which also ignores operands
	c.keys, c.interval, c.nodePort = keysValue(report.AllKeys), time.Second, rds.DefaultPort
	c.metricsDetail = defaultMetricsDetail
	chosen := map[string]*bool{}
	for _, s := range info.Sections {
		if chosen[s.Flag] == nil {
			chosen[s.Flag] = c.BoolP(s.Flag, s.Shorthand, false, "show "+s.Usage)
		}
	}
	c.Var(&c.keys, "key", "like -m, for one key, one cookie, or the keys FIRST-LAST")
	c.BoolVarP(&c.options.IPv6, "all", "a", false, "include IPv6, in wider columns")
	c.BoolVarP(&c.options.Verbose, "verbose", "v", false, "add queue sizes to -I and meanings to -c, and cut no finding or reason short")
	c.Func("only", "show only this local `ADDR`, or \"kernel\"; may be repeated", c.addOnly)
	c.BoolVar(&c.json, "json", false, "print JSON, one line for each report or event")
	c.BoolVar(&c.watch, "watch", false, "keep a live screen with rates")
	cli.Duration(c.Command, &c.interval, "interval", "", shortestInterval, 24*time.Hour, "between the reports of --watch, such as 2 or 500ms (default 1s)")
	c.StringVar(&c.metrics, "metrics", "", "serve Prometheus metrics on `ADDRESS`, such as 127.0.0.1:9385")
	cli.Int(c.Command, &c.metricsDetail, "metrics-detail", "", 0, math.MaxInt32,
		"sockets, and connections, that get series of their own; 0 leaves the sums")
	c.BoolVar(&c.health, "health", false, "print the findings that matter now; exit 0 if none, 1 if any, 2 if no node runs")
	cli.Duration(c.Command, &c.query.ExpiryWarning, "expiry-warning", "", time.Second, math.MaxInt64,
		"a certificate is a finding from this long before its end (default 14d)")
	c.BoolVar(&c.check, "check", false, "say whether this host can do RDMA, and what to do if not")
	c.BoolVar(&c.trace, "trace", false, "stream connects, resets, retransmissions and drops (needs root)")
	c.BoolVar(&c.allNetns, "all-netns", false, "trace all network namespaces")
	cli.Int(c.Command, &c.nodePort, "node-port", "", 1, math.MaxUint16, "the nodes' port, for --check and --trace")
	if status, ok := c.Parse(args); !ok {
		return status, false
	}
	if err := c.checkCombination(); err != nil {
		return c.Fail(err), false
	}

	if c.health {
		c.options.Flags = []string{"why"}
	}
	for flag, set := range chosen {
		if *set || flag == "memory" && c.Changed("key") {
			c.options.Flags = append(c.options.Flags, flag)
		}
	}
	c.options.Width, c.options.Height = cli.TerminalSize(c.Stdout)
	oneScreen := !c.json && (c.watch && c.options.Flags == nil || c.options.WantsOverview())
	c.query.Datagrams = c.options.NeedsDatagrams() && !oneScreen
	if c.options.NeedsRegions() {
		c.query.Regions = (*report.Keys)(&c.keys)
	}
	return 0, true
}

// checkCombination refuses a flag that would have no effect.
func (c *command) checkCombination() (err error) {
	// Each mode lists the flags that go with it.
	for _, mode := range [][]string{
		{"check", "json", "node-port"},
		{"trace", "json", "node-port", "all-netns", "all"},
		{"metrics", "metrics-detail", "only", "all", "expiry-warning"},
		{"health", "json", "only", "all", "verbose", "expiry-warning"},
	} {
		if c.Changed(mode[0]) {
			c.Visit(func(f *pflag.Flag) {
				if !slices.Contains(mode, f.Name) {
					err = fmt.Errorf("--%s does not go with --%s", f.Name, mode[0])
				}
			})
			return err
		}
	}
	switch {
	case c.Changed("interval") && !c.watch:
		return errors.New("--interval needs --watch")
	case c.Changed("metrics-detail"):
		return errors.New("--metrics-detail needs --metrics")
	case c.allNetns:
		return errors.New("--all-netns needs --trace; for the tables, use ip netns exec or nsenter")
	case c.Changed("node-port"):
		return errors.New("--node-port needs --check or --trace; the tables show nodes on any port")
	}
	return nil
}

func (c *command) addOnly(text string) error {
	if strings.EqualFold(strings.TrimSpace(text), report.Kernel) {
		c.query.OnlyKernel = true
		return nil
	}
	addrs, err := hostaddr.Lookup(text)
	c.query.Only = append(c.query.Only, addrs...)
	return err
}

// keysValue is the value of --key.
type keysValue report.Keys

func (*keysValue) Type() string { return "KEY" }

func (k *keysValue) String() string {
	switch {
	case report.Keys(*k) == report.AllKeys:
		return ""
	case k.First == k.Last:
		return fmt.Sprintf("0x%08x", k.First)
	default:
		return fmt.Sprintf("0x%08x-0x%08x", k.First, k.Last)
	}
}

func (k *keysValue) Set(text string) error {
	from, to, isRange := strings.Cut(text, "-")
	first, err := cli.ParseUint(from)
	if err != nil {
		return err
	}
	if !isRange {
		key := mr.Cookie(first).Key()
		*k = keysValue{key, key}
		return nil
	}
	last, err := cli.ParseUint(to)
	if err != nil {
		return err
	}
	if first > last || last > math.MaxUint32 {
		return errors.New("a range goes upwards, and keys end at 0xffffffff")
	}
	*k = keysValue{uint32(first), uint32(last)}
	return nil
}
