// Package enginetest makes nodes for tests, which may play a kernel or another
// version, or run on a simulated network.
package enginetest

import (
	"cmp"
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/pace"
	"github.com/gords/gords/internal/core/peer"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/mr"
)

// Config is [engine.Config] and [engine.Platform] in one. Zero values are the defaults.
type Config struct {
	Addr      netip.Addr
	TCP, RDMA transport.Opener

	Logger                         *zap.Logger
	PeerTimeout, Spin              time.Duration
	BusyPoll, TLS, Client          bool
	Allow, Plaintext               []netip.Prefix
	MaxPeers, MaxHandshakes, Paths int
	Regions                        mr.Config

	Poller transport.Poller
	// Wildcard has the node tell its peers what WatchHost finds. It still starts connections from Addr.
	Wildcard  bool
	WatchHost peer.HostWatcher
	Offer     *ext.Offer
	Seed      uint64
}

// SetHost passes on the settings that stand in for the host.
func (c *Config) SetHost(peers *peer.Config) {
	peers.Wildcard, peers.WatchHost = c.Wildcard, c.WatchHost
	peers.Source = func(netip.Addr) (netip.Addr, error) { return c.Addr, nil }
}

// New returns a node that has yet to be started.
func New(c Config) (*engine.Node, error) {
	peers := peer.Config{
		Client: c.Client, Allow: c.Allow, TLS: c.TLS, Plaintext: c.Plaintext, DefaultLinkPort: wire.DefaultLinkPort,
		MaxPeers: cmp.Or(c.MaxPeers, 16384), MaxHandshakes: cmp.Or(c.MaxHandshakes, 1024), Paths: cmp.Or(c.Paths, 1),
	}
	c.SetHost(&peers)
	if c.RDMA != nil {
		peers.Transports = append(peers.Transports, transport.RDMA(c.RDMA))
	}
	if c.TCP != nil {
		peers.Transports = append(peers.Transports, transport.TCP(c.TCP))
	}
	platform := engine.Native()
	platform.Offer, platform.Seed = *cmp.Or(c.Offer, &platform.Offer), cmp.Or(c.Seed, platform.Seed)
	if c.Poller != nil {
		platform.NewPoller = func(bool) (transport.Poller, error) { return c.Poller, nil }
	}
	return engine.New(engine.Config{
		Addr: c.Addr, Peers: peers, Regions: c.Regions, BusyPoll: c.BusyPoll, Logger: cmp.Or(c.Logger, zap.NewNop()),
		PeerTimeout: cmp.Or(c.PeerTimeout, 10*time.Second), Spin: cmp.Or(c.Spin, pace.DefaultSpin),
	}, platform)
}
