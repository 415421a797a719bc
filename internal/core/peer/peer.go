package peer

import (
	"errors"
	"iter"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/dialect"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/presence"
	"github.com/gords/gords/internal/core/protocol/linux"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
)

const (
	// forgetTicks without a link end a peer that nobody needs, and crowdedTicks do
	// while room for new ones is running out.
	forgetTicks, crowdedTicks = 600, 60
	// restartGrace is how long senders wait for room after a peer has stopped in order.
	restartGrace = time.Second
)

// Peer is what a node knows of one address.
type Peer struct {
	table     *Table
	env       *path.Env
	addr      netip.Addr
	presence  presence.Presence
	multipath linux.Multipath
	changed   atomic.Bool // a review is to come

	// mu guards the fields below, and the connections. All unexported methods of
	// both are called with it.
	mu          sync.Mutex
	forgotten   bool
	random      *rand.Rand
	incarnation uint64 // ours
	connections []*connection
	flows       int // counts those that were added, to spread them

	// dialect and peerIncarnation are those of the latest link, and metAt when that came up.
	dialect         dialect.Dialect
	peerIncarnation uint64
	metAt           time.Duration
	greeted         bool // a link has come up, even if it proved nothing
	// origin is a digest of the address that the peer believes it has.
	origin    uint16
	hasOrigin bool
	restarts  uint32
	// undiallable means that only the peer's own links get through.
	undiallable bool

	absence path.Absence
	// lossReason is why the last link ended, or the last dial failed.
	lossReason error
	// linkedAt is the last tick with a link, and contentAt the last with one or no need of one.
	linkedAt, contentAt uint32
}

func newPeer(t *Table, addr netip.Addr, seed uint64) *Peer {
	p := &Peer{table: t, env: t.env, addr: addr, random: rand.New(rand.NewPCG(seed, 0))}
	p.presence.Addr, p.presence.Watched = addr, p.Changed
	p.multipath.Single = t.env.Offer.Version == 0
	p.incarnation = path.NewIncarnation(t.env.Addr, p.random)
	p.linkedAt, p.contentAt = t.env.Ticks.Load(), t.env.Ticks.Load()
	return p
}

// Presence implements [path.Peer].
func (p *Peer) Presence() *presence.Presence { return &p.presence }

// Changed implements [path.Peer].
func (p *Peer) Changed() {
	if !p.changed.Swap(true) {
		p.env.Go(func() {
			p.changed.Store(false)
			p.locked((*Peer).review)
		})
	}
}

// locked takes the lock and calls f, unless the peer is forgotten, and reports whether it did.
func (p *Peer) locked(f func(*Peer)) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	known := !p.forgotten
	if known {
		f(p)
	}
	return known
}

func isBelow(a, b netip.Addr) bool { return a.WithZone("").Less(b.WithZone("")) }

// isHigher reports whether the peer has the higher address, so that streams are ours to dial.
func (p *Peer) isHigher() bool { return isBelow(p.env.Addr, p.addr) }

func (p *Peer) isKernel() bool { return p.dialect.Known() && !p.dialect.Controls }

func (p *Peer) linked() bool { return slices.ContainsFunc(p.connections, (*connection).linked) }

func (p *Peer) members() iter.Seq[*member] {
	return func(yield func(*member) bool) {
		for _, c := range p.connections {
			for _, m := range c.members {
				if !yield(m) {
					return
				}
			}
		}
	}
}

// review does all that the state of the paths calls for.
func (p *Peer) review() {
	if p.table.ctx.Err() != nil {
		return
	}
	if p.observe() {
		p.retireOutdated()
		p.reroute()
	}
	for _, c := range p.connections {
		for _, m := range c.members {
			if m.successor != nil && m.status.State == path.Down {
				c.adopt(m)
				p.retireOutdated()
			}
		}
	}
	p.reviewKernelPaths()
	p.reviewPresence()
	for _, c := range p.connections {
		c.planDials()
	}
}

// observe reads the status of each path, and reports whether a link has come or gone.
func (p *Peer) observe() (changed bool) {
	for _, c := range p.connections {
		for _, m := range c.members {
			before := m.status
			m.status = m.Status()
			s := &m.status
			if s.Drops != before.Drops {
				changed, p.lossReason, p.linkedAt = true, s.DropReason, p.env.Ticks.Load()
				c.linkEnded(m)
			}
			if restarted := s.Restarts != before.Restarts; restarted || s.Meetings != before.Meetings {
				if restarted && m.restartsSeen == p.restarts || p.isSucceededBy(s) {
					p.tellRestart()
				}
				changed, p.dialect, p.peerIncarnation, p.metAt, m.restartsSeen = true, s.Dialect, s.Incarnation, p.env.Now(), p.restarts
				p.setAbsence(path.Absence{})
				p.presence.Tell(endpoint.Up)
			}
		}
	}
	return changed
}

// isSucceededBy reports whether a path has met another process than the latest link
// did. A path that is new cannot know that by itself.
func (p *Peer) isSucceededBy(s *path.Status) bool {
	return p.peerIncarnation != 0 && (p.dialect.Controls != s.Dialect.Controls || s.Dialect.Controls && p.peerIncarnation != s.Incarnation)
}

func (p *Peer) tellRestart() {
	p.restarts, p.peerIncarnation = p.restarts+1, 0
	p.presence.Tell(endpoint.Restarted)
}

// retireOutdated resets the paths whose last link was to software that the peer no
// longer runs. They might never get another, which would tell them.
func (p *Peer) retireOutdated() {
	for m := range p.members() {
		switch d := &m.status.Dialect; {
		case !d.Known() || d.Controls == p.dialect.Controls || m.status.State == path.Unproven:
		case m.status.State == path.Down:
			m.Restart(false)
			m.status.Dialect, m.status.InFlight = dialect.Dialect{}, false
		default:
			m.Replace()
		}
	}
}

// reviewPresence finds out that the peer is down. A link that merely breaks is no
// news until it cannot be restored.
func (p *Peer) reviewPresence() {
	now, why := p.env.Ticks.Load(), p.lossReason
	switch {
	case p.linked():
		p.linkedAt, p.contentAt = now, now
	case p.absence.Down:
	case errors.Is(why, path.ErrPeerStopped):
		p.setAbsence(path.Absence{Down: true, Gone: true, GiveUpAt: p.env.Now() + restartGrace})
	case errors.Is(why, syscall.ECONNREFUSED), errors.Is(why, transport.ErrRefused):
		p.setAbsence(path.Absence{Down: true, Gone: true})
	case errors.Is(why, path.ErrSilent):
		p.setAbsence(path.Absence{Down: true})
	case !slices.ContainsFunc(p.connections, (*connection).wanted):
		p.contentAt = now
	case now-p.contentAt > path.TicksPerTimeout:
		p.setAbsence(path.Absence{Down: true})
	}
}

func (p *Peer) setAbsence(a path.Absence) {
	if a == p.absence {
		return
	}
	if p.absence = a; a.Down {
		p.env.Counters.Inc(stats.PeerDown)
		news := endpoint.Down
		if a.Gone {
			news = endpoint.Gone
		}
		p.presence.Tell(news)
	}
	for m := range p.members() {
		m.SetAbsence(a)
	}
}

// tick reports whether the peer is kept.
func (p *Peer) tick() bool {
	// One that is down has nothing to do on time, and there may be very many.
	if p.absence.Down && p.env.Ticks.Load()%path.TicksPerTimeout != 0 && p.linkedAt+1 < p.env.Ticks.Load() {
		return true
	}
	for m := range p.members() {
		m.Tick()
	}
	p.review()
	p.reroute()

	patience, used := uint32(forgetTicks), p.linked()
	if !p.greeted { // the peer cannot know our incarnation
		patience = path.TicksPerTimeout
	} else if p.table.crowded() {
		patience = crowdedTicks
	}
	for m := range p.members() {
		used = used || m.status.HasFlows
	}
	if !used && p.env.Ticks.Load()-p.linkedAt > patience {
		p.env.Counters.Add(stats.ConnForgotten, len(p.connections))
		p.forget()
	}
	return !p.forgotten
}

// forget ends all connections together, since they share an incarnation.
func (p *Peer) forget() {
	p.forgotten = true
	for _, c := range p.connections {
		if c.stopDials(); c.key.Index == 0 {
			p.table.connections.Add(-1)
		}
	}
	p.presence.Forget()
	p.table.mu.Lock()
	defer p.table.mu.Unlock()
	delete(p.table.peers, p.addr)
}

// stop has the links end in order.
func (p *Peer) stop() {
	for _, c := range p.connections {
		c.stopDials()
	}
	for m := range p.members() {
		p.discardSuccessor(m)
		m.Stop()
	}
}

// dropLinks ends those on the transports that match.
func (p *Peer) dropLinks(match func(rank int) bool, reason error) {
	for m := range p.members() {
		if m.successor != nil && match(m.successor.Transport) {
			p.discardSuccessor(m)
		}
		if match(m.Status().Transport) {
			m.Drop(reason)
		}
	}
	if !errors.Is(reason, net.ErrClosed) {
		p.Changed()
	}
}
