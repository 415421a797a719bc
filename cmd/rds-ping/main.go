//go:build linux && !gords_portable

// Command rds-ping tests whether a host answers over RDS. See docs/rds-ping.md.
package main

import (
	"context"
	"errors"
	"io"
	"math"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/cmd/internal/ping"
	"github.com/gords/gords/cmd/internal/stack"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal kills
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	c := cli.New("rds-ping", "[flags] DEST", stdout, stderr)
	c.HelpStatus = 1
	config := ping.Config{Interval: time.Second, Sockets: 8, Stdout: stdout}
	cli.Int(c, &config.Count, "count", "c", 0, math.MaxUint64, "number of probes (default: until Ctrl-C)")
	cli.Duration(c, &config.Interval, "interval", "i", 0, 24*time.Hour,
		"between probes and to wait for the last reply: seconds, or with a unit such as ms (default 1)")
	cli.Node(c, &config.Source, "source", "I", "local address (default: that of the route to DEST)")
	cli.Int(c, &config.TOS, "tos", "Q", 0, math.MaxUint8, "type of service")
	cli.Int(c, &config.Sockets, "sockets", "n", 1, 32, "sockets to use in turn, and so probes in flight")
	cli.NodeFlags(c, &config.Node, stack.TransportKernel)
	if status, ok := c.Parse(args); !ok {
		return status
	}
	if c.NArg() != 1 {
		c.PrintUsage()
		return c.Fail(errors.New("give one destination, an address or a host name"))
	}
	err := c.SetNode(&config.Destination, c.Arg(0))
	if err == nil {
		err = ping.Run(ctx, config)
	}
	if err != nil {
		return c.Fail(err)
	}
	return 0
}
