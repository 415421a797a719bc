package linux

import (
	"slices"

	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/wire"
)

// Which of our paths takes a kernel's stream.
//
// Replacing a stream that lives loses what the kernel has sent on it, and moving one of
// our paths to another of the kernel's makes it deliver our repeats. A later kernel names
// its path by the source port, but says so only on the first, which after our restart
// may come last. So the numbers of the two ends need not agree: each of our paths stays
// with the one of the kernel's that it met.

// pairing holds, for each of our paths, one more than the path that the source port of
// its last accepted stream named, or 0.
type pairing [wire.MaxPaths]uint8

// find returns our path for one of the kernel's. One is always left, as no two share one.
func (p *pairing) find(named uint8) uint8 {
	if index := slices.Index(p[:], named+1); index >= 0 {
		return uint8(index)
	}
	if p[named] == 0 {
		return named
	}
	return uint8(slices.Index(p[:], 0))
}

func (p *pairing) join(index, named uint8) {
	if last := slices.Index(p[:], named+1); last >= 0 {
		p[last] = 0
	}
	p[index] = named + 1
}

// Place implements [protocol.Peering].
func (p Protocol) Place(peer protocol.Peer, a protocol.Arrival) (protocol.Key, protocol.Placement) {
	m := p.Multipath
	var key protocol.Key
	switch {
	case p.QueuePair:
		return a.Key, protocol.Placed
	case !a.Dialed && a.Index != 0: // we make no offer, and a gords node tries a second stream
		return key, protocol.Unwanted
	case a.Dialed && a.Familiar:
		key.Index = a.Index
	case !a.Dialed && !a.Knock && !m.Single:
		named := uint8(a.RemotePort % wire.MaxPaths)
		index, decided := m.pathFor(peer, a, named)
		if !decided {
			return key, protocol.Undecided
		}
		m.pairing.join(index, named)
		key.Index = index
	}
	m.conclude(0)
	return key, protocol.Placed
}

// pathFor returns the path of an accepted stream, whose port may name one of the kernel's.
func (m *Multipath) pathFor(peer protocol.Peer, a protocol.Arrival, named uint8) (index uint8, decided bool) {
	first := peer.Stream(0)
	switch {
	case !a.Familiar:
		m.pairing = pairing{}
		return 0, true
	case m.Count() > 1 && m.ByPort():
		return m.pairing.find(named), true
	case !first.Live:
		return 0, true
	}
	m.provesSeveral(peer, first, a.Challenge)
	overdue := peer.Now()-a.Challenge.Began > protocol.DoubtPatience
	same := slices.Index(m.pairing[:], named+1)
	// An answer may wait behind a backlog. The first stream is new while the count is
	// open, and the kernel would have closed it before it dialled that path again.
	if overdue && m.Count() == 0 && same < 0 {
		m.conclude(wire.MaxPaths)
	}
	count := uint8(m.Count())
	for index := range count {
		if !peer.Stream(index).Live {
			return index, true
		}
	}
	for index := range count {
		peer.Stream(index).Path.Doubt() // one of them must be dead
	}
	if same < 0 || same >= int(count) {
		return 0, overdue
	}
	return uint8(same), overdue
}
