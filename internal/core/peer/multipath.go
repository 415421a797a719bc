package peer

import (
	"context"
	"slices"
	"time"

	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// The streams of Linux's multipath. [linux.Multipath] says how many we announce.
//
// A kernel that does not probe may remember eight paths from the last owner of our
// address, and have datagrams waiting on them. As the lower address it shows that by
// dialling several streams. As the higher it cannot, so we try a second one.

const (
	// silenceTime is how long we wait for a word on a stream that need not say one.
	silenceTime = 200 * time.Millisecond
	// decisionTime is twice the longest that a kernel waits to dial a path again.
	decisionTime = 2 * time.Second
	// pairingPause lets both ends see the same streams break, so that they pair
	// the new ones alike.
	pairingPause = 200 * time.Millisecond
)

// kernelPath returns the path with the given index on a kernel's streams, or nil.
func (p *Peer) kernelPath(index uint8) *member {
	c := p.find(path.Key{Index: index})
	if c == nil {
		return nil
	}
	if i := slices.IndexFunc(c.members, func(m *member) bool { return m.status.Dialect.SharesTOS }); i >= 0 {
		return c.members[i]
	}
	return nil
}

// liveKernelPath is kernelPath, if that has a link that is not ending.
func (p *Peer) liveKernelPath(index uint8) *member {
	if m := p.kernelPath(index); m != nil && (m.status.State == path.Up || m.successor != nil) {
		return m
	}
	return nil
}

// decideKernelPaths raises the count to at least the given one, and tells the kernel.
func (p *Peer) decideKernelPaths(count int) {
	switch {
	case p.env.Offer.Version == 0:
		count = 1
	case p.table.config.Paths > 1:
		count = wire.MaxPaths
	}
	p.multipath.Decide(count)
}

func (p *Peer) reviewKernelPaths() {
	first := p.liveKernelPath(0)
	if first == nil || !p.isKernel() {
		return
	}
	if p.liveKernelPath(1) != nil {
		p.decideKernelPaths(wire.MaxPaths)
	} else if p.env.Now()-p.metAt > decisionTime {
		p.decideKernelPaths(1)
	}
	for index := range uint8(wire.MaxPaths) {
		if p.isHigher() && p.multipath.Count() != 1 && p.followsAnsweredPath(index) {
			_, _ = p.connect(path.Key{Index: index}) // the first is there, so no limit applies
		}
	}
}

// followsAnsweredPath reports whether the kernel has taken streams for all paths
// before the given one. It takes each for the lowest of its own that has none,
// unless source ports name them, when only the first must be there.
func (p *Peer) followsAnsweredPath(index uint8) bool {
	if p.multipath.ByPort() {
		return index == 0 || p.liveKernelPath(0) != nil
	}
	for before := range index {
		m := p.liveKernelPath(before)
		if m == nil || !m.status.Answered && p.env.Now()-p.metAt < decisionTime { // it may not answer pings
			return false
		}
	}
	return true
}

// isNextKernelPath reports whether c is the further path to dial now. The kernel
// cannot ask for those, so all are kept up.
func (p *Peer) isNextKernelPath(c *connection) bool {
	return p.isHigher() && c.key.TOS == 0 && p.multipath.Count() != 1 && p.followsAnsweredPath(c.key.Index)
}

// endKernelTrial reports whether a dial of c that failed was only to learn the count.
func (p *Peer) endKernelTrial(c *connection) bool {
	if !p.isKernel() || c.key.Index == 0 || p.multipath.Count() > 1 {
		return false
	}
	p.decideKernelPaths(1)
	return true
}

// kernelPause returns what is left of the pairingPause since any stream last broke.
func (p *Peer) kernelPause(d *dialer) (pause time.Duration) {
	if !d.network.Streams || p.multipath.Count() <= 1 || p.multipath.ByPort() {
		return 0
	}
	for index := range uint8(wire.MaxPaths) {
		if m := p.kernelPath(index); m != nil && m.status.Drops > 0 {
			pause = max(pause, pairingPause-(p.env.Now()-m.endedAt))
		}
	}
	return pause
}

// placeKernelStream returns the path of a stream from a peer that made no offer.
func (p *Peer) placeKernelStream(n *newcomer) (path.Key, error) {
	first, count := p.liveKernelPath(0), p.multipath.Count()
	switch {
	case n.Dialed && p.isKernel():
		return path.Key{Index: n.key.Index}, nil
	case !n.Dialed && n.key.Index != 0: // we make no offer, and a gords node tries a second stream
		return path.Key{}, errNotKept
	case n.Dialed || n.knock || !p.isKernel() || p.env.Offer.Version == 0:
		return path.Key{}, nil
	case count > 1 && p.multipath.ByPort():
		return path.Key{Index: uint8(n.Link.State().RemotePort % wire.MaxPaths)}, nil
	case first == nil:
		return path.Key{}, nil
	}
	now := p.env.Now()
	if n.challenge.alive(first, now) {
		p.decideKernelPaths(wire.MaxPaths)
	}
	for index := range uint8(p.multipath.Count()) {
		m := p.liveKernelPath(index)
		if m == nil {
			return path.Key{Index: index}, nil
		}
		defer m.Doubt() // one of them must be dead
	}
	if now-n.challenge.began > protocol.DoubtPatience {
		return path.Key{}, nil
	}
	return path.Key{}, errChallenged
}

func staysSilent(ctx context.Context, link transport.Link) bool {
	brief, cancel := context.WithTimeout(ctx, silenceTime)
	defer cancel()
	return link.Wait(brief, false) != nil && brief.Err() != nil && ctx.Err() == nil
}

// isSilentKernelPath reports whether an accepted link says nothing, and comes from a
// kernel whose first path lives. It is called with no lock.
func (w *network) isSilentKernelPath(ctx context.Context, link transport.Link) (alive bool) {
	t, addr := w.table, link.Peer()
	if !w.Streams || isBelow(t.env.Addr, addr) || t.config.demandsTLS(addr) || t.env.Offer.Version == 0 {
		return false
	}
	var ch challenge
	for rounds := decisionTime / silenceTime; rounds > 0 && !alive && staysSilent(ctx, link); rounds-- {
		t.ifKnown(addr, func(p *Peer) {
			p.review()
			if first := p.liveKernelPath(0); first != nil && ch.alive(first, p.env.Now()) {
				alive = true
				p.decideKernelPaths(wire.MaxPaths)
			}
		})
	}
	return alive
}
