package mr

// A device's keys are easy to guess, and it checks nothing else but a range. So
// only a trusted peer, one that has been sent a cookie or has shown one, gets to use it.
//
// Any other is untrusted, but may have a cookie from a third party. It goes
// through the owner's software, which wants the cookie's exact address. That has
// only 12 to 15 secret bits, so untrusted peers get few tries.

import (
	"net/netip"
	"sync"

	"go.uber.org/zap"
)

const (
	// maxKnownPeers bounds the record. A peer that drops out of it is untrusted
	// until it is sent another cookie.
	maxKnownPeers = 1 << 16
	// How many wrong addresses for a live key one untrusted peer may name, and all together.
	maxMissesOfOne, maxMisses = 4, 32
)

// standing is that of a trusted peer.
type standing struct {
	admit sync.Once
	// admitted means that the peer's links have remote access.
	admitted bool
}

// trust is what a table knows of its peers. The table's lock guards it.
type trust struct {
	registrar Registrar // the latest, which may not hold keys yet
	known     map[netip.Addr]*standing
	misses    map[netip.Addr]int // of untrusted peers
	allMisses int
}

func plain(peer netip.Addr) netip.Addr { return peer.Unmap().WithZone("") }

func (t *trust) meet(peer netip.Addr) *standing {
	if s := t.known[peer]; s != nil {
		return s
	}
	for other := range t.known {
		if len(t.known) < maxKnownPeers {
			break
		}
		delete(t.known, other)
	}
	t.known[peer] = new(standing)
	return t.known[peer]
}

// Trust lets a peer use the device's keys. Call it before the peer is sent a
// cookie. The first call for a peer may wait for the device.
func (t *Table) Trust(peer netip.Addr) {
	if t.config.TrustAll {
		return
	}
	peer = plain(peer)
	t.mu.Lock()
	s, registrar := t.trust.meet(peer), t.trust.registrar
	t.mu.Unlock()
	s.admit.Do(func() {
		if registrar != nil {
			registrar.Admit(peer)
		}
		t.mu.Lock()
		defer t.mu.Unlock()
		s.admitted = true
	})
}

func (t *Table) trusts(peer netip.Addr) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.config.TrustAll || t.trust.known[plain(peer)] != nil
}

// DomainFor is [Table.Domain] for a peer that may use the device, and otherwise zero.
func (t *Table) DomainFor(peer netip.Addr) uint8 {
	t.mu.Lock()
	defer t.mu.Unlock()
	s := t.trust.known[plain(peer)]
	if t.device == nil || !t.config.TrustAll && (s == nil || !s.admitted) {
		return 0
	}
	return t.device.domain
}

// Locate checks a cookie that a peer has named. It returns the region's own
// cookie, or zero, and how many bytes into the region c points: as with Linux, a
// program may add to a cookie's address.
func (t *Table) Locate(peer netip.Addr, c Cookie) (own Cookie, skip uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.withKey(c.Key())
	if r == nil || !r.contains(c) && r.cookie.Domain() == 0 {
		return 0, 0
	}
	if t.guessable(r, peer) && !t.screen(plain(peer), c == r.cookie) || !r.contains(c) {
		return 0, 0
	}
	return r.cookie, uint64(c.Offset() - r.cookie.Offset())
}

// MaySpend reports whether a peer's datagram that names c is about the region that
// has the key now. The address is zero if the datagram names only the key.
func (t *Table) MaySpend(peer netip.Addr, c Cookie) bool {
	if c.Offset() != 0 {
		own, _ := t.Locate(peer, c)
		return own != 0
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.withKey(c.Key())
	return r != nil && !t.guessable(r, peer)
}

// guessable reports whether a device made r's key, and peer is untrusted. It needs mu.
func (t *Table) guessable(r *region, peer netip.Addr) bool {
	return r.cookie.Domain() != 0 && !t.config.TrustAll && t.trust.known[plain(peer)] == nil
}

// screen judges an untrusted peer's try at a live key. It needs mu.
func (t *Table) screen(peer netip.Addr, right bool) bool {
	s := &t.trust
	switch {
	case s.misses[peer] == maxMissesOfOne || s.allMisses == maxMisses:
		return false
	case right:
		s.meet(peer)
		return true
	}
	s.misses[peer]++
	s.allMisses++
	switch {
	case s.allMisses == maxMisses:
		t.config.Logger.Warn("peers are guessing cookies, so third parties can no longer use a device's; " +
			"list the true peers in Config.Allow (--allow)")
	case s.misses[peer] == maxMissesOfOne:
		t.config.Logger.Warn("a peer is guessing cookies, and can use none of the device's until it is sent one", zap.Stringer("peer", peer))
	}
	return false
}
