//go:build linux && !gords_portable

package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/cmd/internal/scrape"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/rds"
)

// echoWindow is how soon after a signal another is taken for the same request. A
// wrapper such as timeout sends one to its child and one to its process group.
const echoWindow = 50 * time.Millisecond

// daemon is one run of rdsd.
type daemon struct {
	config  rds.Config
	loadTLS func() (*tls.Config, error)
	// metrics is the address for Prometheus, if any.
	metrics       string
	metricsDetail int

	log   *zap.Logger
	nodes []*rds.Node
	// reloading keeps a signal's reload apart from a caller's.
	reloading sync.Mutex
}

// serve runs a node on each host until a signal to stop, and then drains them
// unless another comes.
func (d *daemon) serve(hosts []string, stops, reloads <-chan os.Signal) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if err := d.start(ctx, hosts); err != nil {
		d.closeNodes()
		return err
	}
	control.HandleReload(d.reload)
	d.log.Info("serving", zap.Strings("addresses", d.addresses()), zap.String("version", cli.Version()))
	d.notify("READY=1")
	go func() { // apart, since a file may be slow to read
		for range reloads {
			_ = d.reload() // it is in the log
		}
	}()

	d.log.Info("draining", zap.Stringer("signal", <-stops))
	began := time.Now()
	drained := make(chan struct{})
	go func() {
		defer close(drained)
		d.notify("STOPPING=1")
		d.closeNodes()
	}()
	for {
		select {
		case <-drained:
			d.log.Info("stopped")
			return nil
		case second := <-stops:
			if time.Since(began) > echoWindow {
				return fmt.Errorf("a second signal (%v) ended the draining; unacknowledged datagrams are lost", second)
			}
		}
	}
}

// start opens the nodes, and serves their metrics until ctx ends.
func (d *daemon) start(ctx context.Context, hosts []string) error {
	var metrics net.Listener
	if d.metrics != "" {
		var err error
		if metrics, err = scrape.Listen(d.metrics); err != nil {
			return err
		}
		context.AfterFunc(ctx, func() { metrics.Close() })
	}
	for _, host := range hosts {
		node, err := rds.NewNode(host, &d.config)
		if err != nil {
			return err
		}
		d.nodes = append(d.nodes, node)
		host, _, _ = strings.Cut(host, "@")
		if _, literal := hostaddr.Parse(host); !literal && node.IP().IsLoopback() && host != "localhost" {
			d.log.Warn("the name stands for a loopback address, which no other host can reach; see /etc/hosts, or give the address",
				zap.String("name", host), zap.Stringer("address", node.IP()))
		}
	}
	if metrics != nil {
		d.log.Info("serving metrics", zap.Stringer("address", metrics.Addr()))
		go func() {
			err := scrape.Serve(ctx, metrics, d.metricsDetail, d.report)
			if ctx.Err() == nil {
				d.log.Error("metrics are served no more", zap.Error(err))
			}
		}()
	}
	return nil
}

func (d *daemon) report(context.Context) (*report.Report, error) {
	r := report.New(report.Query{})
	r.AddOwn(d.nodes)
	r.Diagnose()
	return r, nil
}

// addresses spells those of the nodes, with the link ports that they were given or have picked.
func (d *daemon) addresses() (all []string) {
	for _, node := range d.nodes {
		name := address.Node{IP: node.IP()}
		if port := node.State(rds.StateQuery{}).Port; port != rds.DefaultPort {
			name.ID = address.ID(port)
		}
		all = append(all, name.String())
	}
	return all
}

func (d *daemon) reload() error {
	d.reloading.Lock()
	defer d.reloading.Unlock()
	if d.config.TLS == nil {
		d.log.Info("nothing to reload, since TLS is off")
		return nil
	}
	if err := d.renewTLS(); err != nil {
		d.log.Error("cannot reload the TLS files; the old certificate and authorities stay in use", zap.Error(err))
		d.notify("STATUS=The last reload failed, and the old certificate and authorities stay in use")
		return fmt.Errorf("the old certificate and authorities stay in use: %w", err)
	}
	d.log.Info("reloaded the TLS files", zap.Time("expires", d.nodes[0].State(rds.StateQuery{}).TLSExpiresAt))
	d.notify("STATUS=")
	return nil
}

// askReload has the rdsd that serves host reload, and waits for the result.
func askReload(c *cli.Command, host string, port uint16) error {
	var name address.Node
	if err := c.SetNode(&name, host); err != nil {
		return err
	}
	node, err := control.Find(netip.AddrPortFrom(name.IP, cmp.Or(name.ID.LinkPort(), port, rds.DefaultPort)))
	if err == nil {
		err = control.Reload(context.Background(), node)
	}
	if err != nil {
		return fmt.Errorf("reload rdsd on %v: %w", name, err)
	}
	return nil
}

// renewTLS changes all nodes or none.
func (d *daemon) renewTLS() error {
	config, err := d.loadTLS()
	if err != nil {
		return err
	}
	// This is all that one node could refuse and another accept.
	for _, node := range d.nodes {
		if ip := node.IP().WithZone(""); !ip.IsUnspecified() && config.Certificates[0].Leaf.VerifyHostname(ip.String()) != nil {
			return fmt.Errorf("--tls-cert does not name %v; issue one with subjectAltName=IP:%[1]v among its names", ip)
		}
	}
	for _, node := range d.nodes {
		if err := node.SetTLS(config); err != nil {
			return err
		}
	}
	return nil
}

func (d *daemon) closeNodes() {
	var closing sync.WaitGroup
	for _, node := range d.nodes {
		closing.Go(func() {
			if err := node.Close(); err != nil {
				d.log.Warn("datagrams were not delivered", zap.Error(err))
			}
		})
	}
	closing.Wait()
}

// notify lets systemd hold back the programs that need rdsd.
func (d *daemon) notify(state string) {
	socket := os.Getenv("NOTIFY_SOCKET")
	if socket == "" {
		return
	}
	conn, err := net.Dial("unixgram", socket)
	if err == nil {
		defer conn.Close()
		_ = conn.SetDeadline(time.Now().Add(time.Second)) // the connection is open
		_, err = io.WriteString(conn, state)
	}
	if err != nil {
		d.log.Warn("cannot notify the service manager", zap.Error(err))
	}
}
