// Rdsd owns RDS addresses, so that any number of processes can share their ports.
// A program that calls rds.Listen on one of them attaches to it by itself.
package main

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"os/signal"
	"sync"
	"syscall"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/gords/gords/internal/cli"
	"github.com/gords/gords/rds"
)

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

func run(args []string, stdout, stderr io.Writer) int {
	c := cli.New("rdsd", "[flags] ADDRESS...", stdout, stderr)
	config, level, format := rds.Config{Shared: true}, "info", "text"
	c.StringVar(&config.SharedGroup, "group", "", "admit the members of this group, beside rdsd's own user and root")
	cli.NodeFlags(c, &config)
	limitFlags(c, &config)
	cli.Choice(c, &level, "log-level", []string{"debug", "info", "warn", "error"}, "least level that is logged")
	cli.Choice(c, &format, "log-format", []string{"text", "json"}, "form of the log on standard error")
	if status, ok := c.Parse(args); !ok {
		return status
	}
	if c.NArg() == 0 {
		return c.Fail(errors.New("no address given; name one of this host's, as in rdsd 10.0.0.1"))
	}
	config.Logger = newLogger(stderr, level, format)

	signals := make(chan os.Signal, 2)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT)
	defer signal.Stop(signals)
	if err := serve(c.Args(), &config, signals); err != nil {
		return c.Fail(err)
	}
	return 0
}

func limitFlags(c *cli.Command, config *rds.Config) {
	c.DurationVar(&config.PeerTimeout, "peer-timeout", 0, "replace a link that is silent for this long (default 10s)")
	c.DurationVar(&config.Spin, "spin", 0, "poll for this long before sleeping; negative for never (default 100us)")
	cli.Int(c, &config.MaxAttached, "max-attached", "", 1, math.MaxUint16, "attached sockets on each address (default 1024)")
	cli.Int(c, &config.MaxPeers, "max-peers", "", 1, math.MaxInt32, "connections of each address (default 16384)")
	cli.Int(c, &config.MaxHandshakes, "max-handshakes", "", 1, math.MaxInt32, "links that have yet to identify themselves (default 1024)")
	cli.Int(c, &config.MaxRegions, "max-regions", "", 1, math.MaxInt32, "memory regions of each address (default 2048)")
	cli.Int(c, &config.MaxPinnedBytes, "max-pinned-bytes", "", 1, math.MaxInt64, "size of all regions of each address (default 2g)")
}

func newLogger(w io.Writer, level, format string) *zap.Logger {
	encoding := zap.NewProductionEncoderConfig()
	encoding.EncodeTime = zapcore.ISO8601TimeEncoder
	encoder := zapcore.NewConsoleEncoder(encoding)
	if format == "json" {
		encoder = zapcore.NewJSONEncoder(encoding)
	}
	least, _ := zapcore.ParseLevel(level) // the flag allows only valid ones
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(w)), least))
}

// serve runs a node on each host until a signal, and then drains them unless
// another comes.
func serve(hosts []string, config *rds.Config, signals <-chan os.Signal) error {
	log := config.Logger
	var nodes []*rds.Node
	for _, host := range hosts {
		node, err := rds.NewNode(host, config)
		if err != nil {
			closeAll(nodes, log)
			return err
		}
		nodes = append(nodes, node)
	}
	log.Info("serving", zap.Strings("addresses", hosts), zap.String("version", cli.Version()))
	notifyServiceManager("READY=1", log)

	log.Info("draining", zap.Stringer("signal", <-signals))
	notifyServiceManager("STOPPING=1", log)
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		closeAll(nodes, log)
	}()
	select {
	case <-drained:
		log.Info("stopped")
		return nil
	case second := <-signals:
		return fmt.Errorf("a second signal (%v) ended the draining; unacknowledged datagrams are lost", second)
	}
}

func closeAll(nodes []*rds.Node, log *zap.Logger) {
	var closing sync.WaitGroup
	for _, node := range nodes {
		closing.Go(func() {
			if err := node.Close(); err != nil {
				log.Warn("datagrams were not delivered", zap.Error(err))
			}
		})
	}
	closing.Wait()
}

// notifyServiceManager lets systemd hold back the programs that need rdsd. One
// that started sooner would take the address for a node of its own.
func notifyServiceManager(state string, log *zap.Logger) {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return
	}
	conn, err := net.Dial("unixgram", socket)
	if err == nil {
		defer conn.Close()
		_, err = io.WriteString(conn, state)
	}
	if err != nil {
		log.Warn("cannot notify the service manager", zap.Error(err))
	}
}
