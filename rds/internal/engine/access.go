package engine

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/transport"
)

// maxRefusals is how many refused peers a node remembers.
const maxRefusals = 32

var (
	errOnlyTLS = errors.New("TLS is on, and RDMA is used only with peers in Config.Plaintext")
	// The peer gets this text, in the few bytes that a refusal on RDMA has.
	errUnprotected = endpoint.Errorf(syscall.EACCES, "TLS is on, and the dialling node is not in Config.Plaintext")
	errNotAllowed  = endpoint.Errorf(syscall.EACCES, "the dialling node is not in the allow-list; add it to Config.Allow")
)

// Refusal records the links from one address that the node did not keep.
type Refusal struct {
	Peer      netip.Addr
	Reason    string
	Count     uint64
	RefusedAt time.Time
}

func (c *Config) allows(peer netip.Addr) bool {
	return len(c.Allow) == 0 || transport.Listed(c.Allow, peer)
}

// demandsTLS reports whether peer may use neither plain text nor RDMA.
func (c *Config) demandsTLS(peer netip.Addr) bool {
	return c.TLS && !transport.Listed(c.Plaintext, peer)
}

// judge applies access control to a peer that has dialled.
func (w *network) judge(peer netip.Addr) error {
	switch n := w.node; {
	case !n.config.allows(peer):
		n.turnAway(connDropNotAllowed, peer, errNotAllowed)
		return errNotAllowed
	case w.via == viaRDMA && n.config.demandsTLS(peer):
		n.turnAway(connDropUntrusted, peer, errUnprotected)
		return errUnprotected
	}
	return nil
}

func (n *Node) turnAway(why counter, peer netip.Addr, err error) {
	n.count(why)
	n.recordRefusal(peer, err)
}

// recordRefusal keeps the reason apart from connections, which a stranger must
// not be able to create.
func (n *Node) recordRefusal(peer netip.Addr, err error) {
	n.logEvent("link refused", zap.Stringer("peer", peer), zap.Error(err))
	count := uint64(1)
	if i := slices.IndexFunc(n.refusals, func(r Refusal) bool { return r.Peer == peer }); i >= 0 {
		count += n.refusals[i].Count
		n.refusals = slices.Delete(n.refusals, i, i+1)
	} else if len(n.refusals) == maxRefusals {
		n.refusals = slices.Delete(n.refusals, 0, 1)
	}
	n.refusals = append(n.refusals, Refusal{peer, err.Error(), count, time.Now()})
}

// handshakeCounter says what kind of failure ended the handshake of an accepted link.
func handshakeCounter(err error) counter {
	switch {
	case errors.Is(err, errDisplaced):
		return connDropHandshakeLimit
	case errors.Is(err, transport.ErrUntrusted) || errors.Is(err, errHasNoTLS):
		return connDropUntrusted
	case errors.Is(err, transport.ErrRefused):
		return connRefusedByPeer
	}
	return connDropStranger
}
