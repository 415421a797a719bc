package engine

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/pace"
	"github.com/gords/gords/rds/internal/transport"
)

// Config holds a node's settings. The public Config documents those it shares.
type Config struct {
	Addr netip.Addr
	// TCP and RDMA start the transports; nil means not to use one. Without
	// TCP, a node fails to start unless RDMA does.
	TCP, RDMA transport.Opener

	Logger        *zap.Logger
	PeerTimeout   time.Duration
	Spin          time.Duration
	BusyPoll      bool
	Allow         []netip.Prefix
	MaxPeers      int
	MaxHandshakes int
	Regions       mr.Config

	// TLS says that the TCP transport demands it of all peers outside Plaintext,
	// so that the engine must keep those off RDMA.
	TLS       bool
	Plaintext []netip.Prefix

	// Poller replaces epoll, for links that have no descriptor.
	Poller transport.Poller
	// Offer replaces this release's. With a zero Version the node announces
	// nothing, and so is treated as a kernel and treats all peers as kernels.
	Offer *ext.Offer
	// Seed fixes the random choices. Zero means a random one.
	Seed uint64
}

var currentOffer = ext.Offer{Version: 0x0301, Revision: 1, Features: ext.FeatureReliable | ext.FeatureRDMA}

func (c *Config) setDefaults() {
	c.Logger = cmp.Or(c.Logger, zap.NewNop())
	c.PeerTimeout = cmp.Or(c.PeerTimeout, 10*time.Second)
	c.Spin = cmp.Or(c.Spin, pace.DefaultSpin)
	c.MaxPeers = cmp.Or(c.MaxPeers, 16384)
	c.MaxHandshakes = cmp.Or(c.MaxHandshakes, 1024)
	c.Offer = cmp.Or(c.Offer, &currentOffer)
	c.Seed = cmp.Or(c.Seed, rand.Uint64())
	c.Allow = slices.Clone(c.Allow)
}
