//go:build linux && !gords_portable

// Rdsd owns RDS addresses, so that any number of processes can share their ports.
// A program that calls rds.Listen on one of them attaches to it by itself.
package main

import (
	"errors"
	"math"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/rds"
)

func main() { os.Exit(run(os.Args[1:])) }

func run(args []string) int {
	stops, reloads := make(chan os.Signal, 2), make(chan os.Signal, 1)
	signal.Notify(stops, syscall.SIGTERM, syscall.SIGINT, syscall.SIGQUIT)
	signal.Notify(reloads, syscall.SIGHUP)

	stderr := duplicateStderr()
	c := cli.New("rdsd", "[flags] ADDRESS...", os.Stdout, stderr)
	d := &daemon{config: rds.Config{Shared: true}, loadTLS: c.LoadTLS}
	level, format := "info", "text"
	cli.Text(c, &d.config.SharedGroup, "group", "admit the members of the group with this `NAME` or number, beside rdsd's own user and root")
	cli.Text(c, &d.config.SharedDir, "control-dir", "also put the control sockets in `DIR`, for programs that name it in GORDS_CONTROL_DIR")
	cli.NodeFlags(c, &d.config)
	limitFlags(c, &d.config)
	cli.Choice(c, &level, "log-level", []string{"debug", "info", "warn", "error"}, "least level that is logged")
	cli.Choice(c, &format, "log-format", []string{"text", "json"}, "form of the log on standard error")
	cli.Text(c, &d.metrics, "metrics", "serve Prometheus metrics on `ADDRESS`, such as 127.0.0.1:9385")
	cli.Int(c, &d.metricsDetail, "metrics-detail", "", 0, math.MaxInt32, "sockets, and connections, that get series of their own")
	reload := c.Bool("reload", false, "have the running rdsd read its TLS files again, and fail if it refuses them")
	c.Report = func(text string) {
		if d.log == nil {
			d.log = newLogger(stderr, level, format)
		}
		d.log.Error(text)
		_ = d.log.Sync() // it has no error
	}
	if status, ok := c.Parse(args); !ok {
		return status
	}
	var hosts []string
	for _, operand := range c.Args() {
		hosts = append(hosts, cli.SplitList(strings.TrimSuffix(operand, ","))...)
	}
	switch {
	// An empty one may be a variable that is not set, and must not open all addresses.
	case len(hosts) == 0 || slices.ContainsFunc(hosts, func(host string) bool { return host == "" || host[0] == '@' }):
		return c.Fail(errors.New("no address given; name one of this host's, as in rdsd 10.0.0.1, or :: for all"))
	case c.Changed("metrics-detail") && d.metrics == "":
		return c.Fail(errors.New("--metrics-detail needs --metrics"))
	case *reload:
		if err := askReload(c, hosts[0], d.config.Port); err != nil {
			return c.Fail(err)
		}
		return 0
	}

	d.log = newLogger(stderr, level, format)
	d.config.Logger = d.log
	release := captureStderr(stderr, d.log)
	err := d.serve(hosts, stops, reloads)
	release()
	if err != nil {
		return c.Fail(err)
	}
	_ = d.log.Sync() // it has no error
	return 0
}

func limitFlags(c *cli.Command, config *rds.Config) {
	cli.Duration(c, &config.PeerTimeout, "peer-timeout", "", 0, math.MaxInt64, "replace a link that is silent for this long (default 10s)")
	cli.Duration(c, &config.Spin, "spin", "", math.MinInt64, 10*time.Second, "poll for this long before sleeping; negative for never (default 100us)")
	cli.Int(c, &config.MaxAttached, "max-attached", "", 1, math.MaxUint16, "attached sockets on each address (default 1024)")
	cli.Int(c, &config.MaxPeers, "max-peers", "", 1, math.MaxInt32, "connections of each address (default 16384)")
	cli.Int(c, &config.MaxHandshakes, "max-handshakes", "", 1, math.MaxInt32, "links that have yet to identify themselves (default 1024)")
	cli.Int(c, &config.MaxRegions, "max-regions", "", 1, math.MaxInt32, "memory regions of each address (default 2048)")
	cli.Int(c, &config.MaxPinnedBytes, "max-pinned-bytes", "", 4096, math.MaxInt64, "size of all regions of each address (default 2g)")
}
