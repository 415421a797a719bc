//go:build linux && !gords_portable

// Command rds-info shows the state of RDS in this network namespace: that of
// every gords node, and of the kernel's RDS if it is loaded. See docs/rds-info.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/cmd/internal/info"
	"github.com/gords/gords/cmd/internal/rdmacheck"
	"github.com/gords/gords/cmd/internal/scrape"
	"github.com/gords/gords/internal/report"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	context.AfterFunc(ctx, stop) // a second signal ends us even in a blocked write
	os.Exit(run(ctx, os.Args[1:], os.Stdout, os.Stderr))
}

// errReported makes the exit status 1 after the output has said why.
var errReported = errors.New("reported")

func run(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	c := &command{Command: cli.New("rds-info", synopsis, stdout, stderr)}
	if status, ok := c.parse(args); !ok {
		return status
	}
	var err error
	switch {
	case c.health:
		return c.runHealth(ctx)
	case c.check:
		err = c.runCheck()
	case c.trace:
		err = c.runTrace(ctx)
	case c.Changed("metrics"):
		err = c.runMetrics(ctx)
	case c.watch && c.json:
		err = c.streamJSON(ctx)
	case c.watch:
		err = info.Watch(ctx, stdout, c.query, c.options, c.interval)
	default:
		err = c.runOnce(ctx)
	}
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errReported), errors.Is(err, context.Canceled):
		return 1
	default:
		return c.Fail(err)
	}
}

func (c *command) runOnce(ctx context.Context) error {
	found, err := info.Collect(ctx, c.query)
	if err != nil {
		return err
	}
	var warnings []string
	if c.json {
		err = info.WriteJSON(c.Stdout, found, c.options)
	} else if len(found.Nodes) > 0 {
		warnings, err = info.WriteTables(c.Stdout, found, c.options)
	}
	for _, warning := range warnings {
		c.Warn(warning)
	}

	switch {
	case err != nil:
		return err
	case len(found.Nodes) == 0:
		return c.errNoNode()
	case c.Changed("key") && len(found.Regions) == 0:
		return fmt.Errorf("no region has the key %v; it was spent or freed, or is on another host", &c.keys)
	case !c.query.OnlyKernel && !slices.ContainsFunc(found.Nodes, func(n report.Node) bool { return n.Kind != report.Kernel }):
		c.Warn(c.absence() + "; this is the kernel's RDS")
	}
	return nil
}

func (c *command) absence() string {
	if c.query.Only != nil {
		return "no node runs on " + strings.Trim(fmt.Sprint(c.query.Only), "[]")
	}
	return "no node runs in this network namespace"
}

func (c *command) errNoNode() error {
	if c.query.OnlyKernel {
		return errors.New("the kernel's RDS is not loaded")
	}
	return errors.New(c.absence() + ", and the kernel's RDS is not loaded")
}

// runHealth returns the exit status.
func (c *command) runHealth(ctx context.Context) int {
	const healthy, troubled, noNode = 0, 1, 2
	found, err := info.Health(ctx, c.query)
	if err == nil && c.json {
		err = info.WriteJSON(c.Stdout, found, c.options)
	} else if err == nil && len(found.Nodes) > 0 {
		err = info.WriteHealth(c.Stdout, found, c.options)
	}
	switch {
	case err != nil:
		return c.Fail(err)
	case len(found.Nodes) == 0:
		c.Fail(c.errNoNode())
		return noNode
	case len(found.Findings) > 0:
		return troubled
	}
	return healthy
}

func (c *command) streamJSON(ctx context.Context) error {
	for tick := time.Tick(c.interval); ; {
		found, err := info.Collect(ctx, c.query)
		if err == nil {
			err = info.WriteJSON(c.Stdout, found, c.options)
		}
		if err != nil && ctx.Err() == nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-tick:
		}
	}
}

func (c *command) runMetrics(ctx context.Context) error {
	listener, err := scrape.Listen(c.metrics)
	if err != nil {
		return err
	}
	c.Warn(fmt.Sprintf("serving http://%v/metrics", listener.Addr()))
	query := report.Query{Only: c.query.Only, OnlyKernel: c.query.OnlyKernel, ExpiryWarning: c.query.ExpiryWarning}
	return scrape.Serve(ctx, listener, c.metricsDetail, func(ctx context.Context) (*report.Report, error) { return info.Collect(ctx, query) })
}

func (c *command) runCheck() error {
	result, err := rdmacheck.Run(c.nodePort)
	switch {
	case err != nil:
		return err
	case c.json:
		err = info.WriteJSONLine(c.Stdout, result)
	default:
		var text strings.Builder
		_ = result.WriteText(&text) // a Builder does not fail
		_, err = io.WriteString(c.Stdout, c.options.Wrap(text.String()))
	}
	if err == nil && !result.RDMA {
		return errReported
	}
	return err
}
