package linux

import (
	"time"

	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/wire"
)

// The links that a kernel needs.
//
// It keeps its transports apart, and on TCP has one set of paths for all types of
// service. Only the lower address dials streams. The higher one knocks for the first
// path, and cannot ask for the others.
//
// A kernel that does not probe may remember eight paths from the last owner of our
// address, and have datagrams waiting on them. As the lower address it shows that by
// dialling several streams. As the higher it cannot, so we try a second one.

const (
	// decisionTime is twice the longest that a kernel waits to dial a path again.
	decisionTime = 2 * time.Second
	// pairingPause lets both ends see the same streams break, so that they pair
	// the new ones alike.
	pairingPause = 200 * time.Millisecond
)

// SequenceSpace implements [protocol.Peering].
func (Protocol) SequenceSpace(transport int) int { return transport }

// Choose implements [protocol.Peering]. Datagrams go only on a first path.
func (Protocol) Choose(r protocol.Choices) protocol.Choice {
	switch {
	case r.OwnUp:
		return protocol.Best
	case r.BaseUp:
		return protocol.Base
	case r.OnFurtherPath:
		return protocol.First
	}
	return protocol.Stay
}

// Needs implements [protocol.Peering].
func (p Protocol) Needs(peer protocol.Peer, d protocol.Demand) bool {
	switch {
	case d.Own.Linked:
		return false
	case d.Index != 0:
		return d.Summoned || d.TOS == 0 && p.Multipath.isNext(peer, d.Index)
	case !d.Streams:
		return d.Wanted || d.Linked
	case d.Own.Path != nil && (d.Own.InFlight || peer.IsHigher()):
		return true // a higher kernel does not knock for what it has to send again
	}
	return d.Summoned || d.Awaited || d.Wanted && !d.Linked
}

// isNext reports whether a further path is to be dialled now. The kernel takes each
// stream for the lowest of its own paths that has none, unless source ports name them,
// when only the first must be there.
func (m *Multipath) isNext(peer protocol.Peer, index uint8) bool {
	if !peer.IsHigher() || m.Count() == 1 {
		return false
	}
	if m.ByPort() {
		return peer.Stream(0).Live
	}
	mayAnswer := peer.Now()-peer.MetAt() < decisionTime // pings may be turned off
	for before := range index {
		if s := peer.Stream(before); !s.Live || !s.Answered && mayAnswer {
			return false
		}
	}
	return true
}

// SkipsBase implements [protocol.Peering]. Other types of service use the base's stream.
func (Protocol) SkipsBase(key protocol.Key, _ bool) bool { return key.TOS == 0 }

// Approach implements [protocol.Peering].
func (p Protocol) Approach(peer protocol.Peer, key protocol.Key) protocol.Approach {
	a := protocol.Approach{ByPort: key.TOS == 0, MayBeSilent: key.Index != 0}
	if !p.Multipath.mayPairAnew() {
		return a
	}
	for index := range uint8(wire.MaxPaths) {
		if endedAt := peer.Stream(index).EndedAt; endedAt != 0 {
			a.Pause = max(a.Pause, endedAt+pairingPause-peer.Now())
		}
	}
	return a
}

// DialFailed implements [protocol.Peering]. A kernel that has one path aborts a second stream.
func (p Protocol) DialFailed(key protocol.Key) bool {
	if key.Index == 0 || p.Multipath.Count() > 1 {
		return false
	}
	p.Multipath.conclude(1)
	return true
}

// KeepsKnocks implements [protocol.Peering]. A kernel aborts each.
func (Protocol) KeepsKnocks() bool { return false }

// VouchesForSilence implements [protocol.Peering]. A stream is a further path if another lives.
func (p Protocol) VouchesForSilence(peer protocol.Peer, c *protocol.Challenge) bool {
	for index := range uint8(wire.MaxPaths) {
		if s := peer.Stream(index); s.Live && !p.Multipath.Single {
			return p.Multipath.provesSeveral(peer, s, c)
		}
	}
	return false
}

// provesSeveral asks a stream for a sign of life while another waits, and if that has
// come concludes that the kernel uses all paths.
func (m *Multipath) provesSeveral(peer protocol.Peer, s protocol.PathState, c *protocol.Challenge) bool {
	m.contestedAt = peer.Now()
	alive := c.Ask(s, peer.Now())
	if alive {
		m.conclude(wire.MaxPaths)
	}
	return alive
}

// Review implements [protocol.Peering].
func (p Protocol) Review(peer protocol.Peer) {
	m := p.Multipath
	if !peer.Stream(0).Live {
		return
	}
	if peer.Stream(1).Live {
		m.conclude(wire.MaxPaths)
	} else if peer.Now()-max(peer.MetAt(), m.contestedAt) > decisionTime {
		m.conclude(1)
	}
	for index := uint8(1); index < wire.MaxPaths && m.isNext(peer, index); index++ {
		peer.Open(index)
	}
}

// conclude raises the count to at least the given one, as far as the node's settings allow.
func (m *Multipath) conclude(count int) {
	switch {
	case m.Single:
		count = 1
	case m.Eager:
		count = wire.MaxPaths
	}
	m.Decide(count)
}
