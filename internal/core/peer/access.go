package peer

import (
	"errors"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/syserr"
)

// maxRefusals is how many refused peers a node remembers.
const maxRefusals = 32

var (
	errOnlyTLS = errors.New("TLS is on, and RDMA is used only with peers in Config.Plaintext (--plaintext)")
	// The peer gets this text, in the few bytes that a refusal on RDMA has.
	errUnprotected = syserr.Errorf(syscall.EACCES, "TLS is on, and the dialling node is not in Config.Plaintext (--plaintext)")
	errNotAllowed  = syserr.Errorf(syscall.EACCES, "the dialling node is not in the allow-list; add it to Config.Allow (--allow)")
)

// Allows reports whether an address may be a peer.
func (c *Config) Allows(peer netip.Addr) bool {
	return len(c.Allow) == 0 || transport.Listed(c.Allow, peer)
}

// demandsTLS reports whether peer may use neither plain text nor RDMA.
func (c *Config) demandsTLS(peer netip.Addr) bool {
	return c.TLS && !transport.Listed(c.Plaintext, peer)
}

// judge applies access control to a peer that has dialled.
func (w *network) judge(peer netip.Addr) error {
	switch t := w.table; {
	case !t.config.Allows(peer):
		return t.turnAway(stats.ConnDropNotAllowed, peer, errNotAllowed)
	case !w.Encrypts && t.config.demandsTLS(peer):
		return t.turnAway(stats.ConnDropUntrusted, peer, errUnprotected)
	}
	return nil
}

func (t *Table) turnAway(why stats.Counter, peer netip.Addr, err error) error {
	t.env.Counters.Inc(why)
	return t.recordRefusal(peer, err)
}

// recordRefusal keeps the reason apart from peers, which a stranger must not be
// able to create, and returns it.
func (t *Table) recordRefusal(peer netip.Addr, err error) error {
	log := t.env.Log.Info
	if errors.Is(err, errNoGreeting) { // as health checks do all day
		log = t.env.Log.Debug
	} else if errors.Is(err, ext.ErrNoCommonVersion) { // only the operator can mend it
		log = t.env.Log.Warn
	}
	log("link refused", zap.Stringer("peer", peer), zap.Error(err))
	t.mu.Lock()
	defer t.mu.Unlock()
	count := uint64(1)
	if i := slices.IndexFunc(t.refusals, func(r snapshot.Refusal) bool { return r.Peer == peer }); i >= 0 {
		count += t.refusals[i].Count
		t.refusals = slices.Delete(t.refusals, i, i+1)
	} else if len(t.refusals) == maxRefusals {
		t.refusals = slices.Delete(t.refusals, 0, 1)
	}
	t.refusals = append(t.refusals, snapshot.Refusal{Peer: peer, Reason: err.Error(), Count: count, RefusedAt: time.Now()})
	return err
}

func (t *Table) recordConnectError(e ends, err error) {
	t.ifKnown(e, func(p *Peer) {
		for _, s := range p.slots {
			if !s.linked() {
				s.connectError = err
			}
		}
	})
}

// handshakeCounter says what kind of failure ended the handshake of an accepted link.
func handshakeCounter(err error) stats.Counter {
	switch {
	case errors.Is(err, errDisplaced):
		return stats.ConnDropHandshakeLimit
	case errors.Is(err, transport.ErrUntrusted) || errors.Is(err, errHasNoTLS):
		return stats.ConnDropUntrusted
	case errors.Is(err, transport.ErrRefused):
		return stats.ConnRefusedByPeer
	}
	return stats.ConnDropStranger
}
