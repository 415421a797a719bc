package engine

import (
	"cmp"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/peer"
	"github.com/gords/gords/internal/core/poll"
	"github.com/gords/gords/internal/core/protocol/gords"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/mr"
)

// Config holds a node's settings. The public Config documents those it shares,
// and supplies their defaults.
type Config struct {
	// Addr is unspecified if the node has no single one.
	Addr        netip.Addr
	Peers       peer.Config
	Regions     mr.Config
	PeerTimeout time.Duration
	Spin        time.Duration
	BusyPoll    bool
	BurstGap    time.Duration
	// Logger must not block.
	Logger *zap.Logger
}

// complete fills in the settings that follow from others.
func (c *Config) complete() {
	c.Peers.LinkPort = cmp.Or(c.Peers.LinkPort, c.Peers.DefaultLinkPort)
	c.Peers.Allow = slices.Clone(c.Peers.Allow)
	c.Regions.TrustAll = len(c.Peers.Allow) > 0 || c.Peers.TLS
	c.Regions.Logger = c.Logger.With(zap.Stringer("node", c.Addr))
}

// Platform is what a node takes from its release and its system.
type Platform struct {
	// Offer is announced in greetings. With a zero Version nothing is, so the node
	// is treated as a kernel and treats all peers as kernels.
	Offer     ext.Offer
	NewPoller func(gated bool) (transport.Poller, error)
	Seed      uint64
}

// Native returns the platform of a real node.
func Native() Platform {
	return Platform{gords.Offer, func(gated bool) (transport.Poller, error) { return poll.New(gated) }, rand.Uint64()}
}
