package peer

import (
	"cmp"
	"crypto/x509"
	"errors"
	"iter"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/presence"
	"github.com/gords/gords/internal/core/protocol"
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

// Peer is what a node knows of another.
type Peer struct {
	table *Table
	env   *path.Env
	name  address.Node
	addr  netip.Addr
	// local is our address for this peer, or invalid if the host picks one for each link.
	local     netip.Addr
	position  int // in the table's list, under its lock
	presence  presence.Presence
	abandoned path.Abandoned
	memory    protocolMemory
	changed   func() // has a review made
	token     token
	client    *client // nil unless the peer is one

	// mu guards the fields below, and the slots and their dialers. All unexported
	// methods of those are called with it.
	mu          sync.Mutex
	forgotten   bool
	random      *rand.Rand
	incarnation uint64 // ours
	slots       []*slot
	flows       int // counts those that were added, to spread them

	// peering and process are those of the latest link, and metAt when that came up.
	peering  protocol.Peering
	process  process
	metAt    time.Duration
	greeted  bool // a link has come up, even if it proved nothing
	origin   origin
	restarts uint32
	// certificate is that of the latest link, or nil.
	certificate *x509.Certificate
	// undiallable means that only the peer's own links get through.
	undiallable bool
	// asClient means that the peer takes us for a client, so that only our links do.
	asClient bool
	// remote is what its latest link proved. It is written under the table's lock too.
	remote credential

	routes routeTable
	// pulseDue means that the peer is in the list of pulses.
	pulseDue bool

	absence path.Absence
	// lossReason is why the last link ended, or the last dial failed.
	lossReason error
	// linkedAt is the last tick with a link, and contentAt the last with one or no need of one.
	linkedAt, contentAt uint32
	// relinkDue is when a client that has closed its link must have a new one.
	relinkDue time.Duration
}

// process names a peer's software and, if its protocol can, the process that runs it.
// It is the zero value for a peer that has not been heard.
type process struct {
	stack       string
	incarnation uint64
}

func processOf(chosen protocol.Protocol) process {
	if chosen == nil {
		return process{}
	}
	terms := chosen.Terms()
	return process{terms.Stack, terms.Incarnation}
}

func newPeer(t *Table, names address.Peer, seed uint64) *Peer {
	p := &Peer{table: t, env: t.env, name: names.Node, addr: names.IP, local: names.Local, random: rand.New(rand.NewPCG(seed, 0)), peering: protocol.Basic{}}
	p.changed = t.scheduler.NewJob(func() { p.locked((*Peer).review) })
	p.memory.init(t)
	p.routes = newRouteTable(p.addr)
	p.token, p.asClient = newToken(), t.config.Client
	p.presence.Addr, p.presence.Watched = names, p.changed
	p.incarnation = path.NewIncarnation(p.local, p.random)
	p.linkedAt, p.contentAt = t.env.Ticks.Load(), t.env.Ticks.Load()
	return p
}

// Presence implements [path.Peer].
func (p *Peer) Presence() *presence.Presence { return &p.presence }

// Abandoned implements [path.Peer].
func (p *Peer) Abandoned() *path.Abandoned { return &p.abandoned }

// Changed implements [path.Peer].
func (p *Peer) Changed() { p.changed() }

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

// namedRoute returns the way to the peer by its name. It needs no lock.
func (p *Peer) namedRoute() transport.Route {
	return transport.Route{Local: p.local, Remote: netip.AddrPortFrom(p.addr, p.name.ID.LinkPort())}
}

// order compares this node, at one of its addresses, with another that takes links.
func (t *Table) order(local netip.Addr, other address.Node) int {
	otherPort := cmp.Or(other.ID.LinkPort(), t.config.DefaultLinkPort)
	return netip.AddrPortFrom(local.WithZone(""), t.config.LinkPort).Compare(netip.AddrPortFrom(other.IP.WithZone(""), otherPort))
}

// isHigher reports whether the peer has the higher address or counts as having it, so that
// streams are ours to dial.
func (p *Peer) isHigher() bool { return p.asClient || p.table.order(p.local, p.name) < 0 }

func (p *Peer) linked() bool { return slices.ContainsFunc(p.slots, (*slot).linked) }

func (p *Peer) members() iter.Seq[*member] {
	return func(yield func(*member) bool) {
		for _, s := range p.slots {
			for _, m := range s.members {
				if !yield(m) {
					return
				}
			}
		}
	}
}

// review does all that the state of the paths calls for.
func (p *Peer) review() {
	if p.table.ctx.Err() != nil || p.forgotten {
		return
	}
	relinked := p.observe()
	if relinked {
		p.retireOutdated()
		p.reroute()
	}
	for _, s := range p.slots {
		for _, m := range s.members {
			if m.successor != nil && m.status.State == path.Down {
				s.adopt(m)
				p.retireOutdated()
			}
		}
	}
	p.peering.Review(view{p})
	p.reviewPresence()
	p.reviewRoutes()
	for _, s := range p.slots {
		s.planDials()
	}
	if p.isClient() && len(p.slots) > 0 {
		p.reviewClient()
	}
}

// observe reads the status of each path, and reports whether a link has come or gone.
func (p *Peer) observe() (relinked bool) {
	for _, s := range p.slots {
		for _, m := range s.members {
			before := m.status
			m.Rearm()
			m.status = m.Status()
			m.process = processOf(m.status.Protocol)
			if m.status.Drops != before.Drops {
				relinked = true
				p.lossReason, p.linkedAt = m.status.DropReason, p.env.Ticks.Load()
				s.linkEnded(m)
			}
			restarted := m.status.Restarts != before.Restarts
			if (restarted || m.status.Meetings != before.Meetings) && m.status.Protocol != nil {
				relinked = true
				p.meet(m, restarted)
			}
			if m.status.Addresses != before.Addresses {
				p.learnRoutes(*m.status.Addresses)
			}
		}
	}
	return relinked
}

// meet takes the process that a path has met for the peer's. A path that is new cannot
// know by itself that this is another one.
func (p *Peer) meet(m *member, restarted bool) {
	if restarted && m.restartsSeen == p.restarts || p.process.incarnation != 0 && p.process != m.process {
		p.tellRestart()
	}
	sameProcess := p.process == m.process
	p.peering, p.process = m.status.Protocol, m.process
	p.metAt, m.restartsSeen = p.env.Now(), p.restarts
	p.setAbsence(path.Absence{})
	before := p.certificate
	p.certificate = m.FarEnd().Certificate
	told := p.presence.Tell(endpoint.Up)
	if !told && sameProcess && !before.Equal(p.certificate) {
		p.presence.Repeat()
	}
}

func (p *Peer) tellRestart() {
	p.restarts++
	p.routes.clear()
	p.process.incarnation = 0
	p.presence.Tell(endpoint.Restarted)
}

// retireOutdated resets the paths whose last link was to software that the peer no
// longer runs. They might never get another, which would tell them.
func (p *Peer) retireOutdated() {
	for m := range p.members() {
		switch {
		case m.process.stack == "" || m.process.stack == p.process.stack || m.status.State == path.Unproven:
		case m.status.State == path.Down:
			m.Restart(false)
			m.process, m.status.InFlight = process{}, false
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
	case p.absence.Down && (p.absence.Gone || p.greeted): // one that was never reached may yet turn out to refuse
	case errors.Is(why, path.ErrPeerStopped):
		p.setAbsence(path.Absence{Down: true, Gone: true, GiveUpAt: p.env.Now() + restartGrace})
	case errors.Is(why, syscall.ECONNREFUSED), needsOperator(why):
		p.setAbsence(path.Absence{Down: true, Gone: true})
	case errors.Is(why, path.ErrSilent), p.routeError() != 0:
		p.setAbsence(path.Absence{Down: true})
	case !p.isClient() && !slices.ContainsFunc(p.slots, (*slot).wanted):
		p.contentAt = now
	case now-p.contentAt > path.TicksPerTimeout:
		p.setAbsence(path.Absence{Down: true})
	}
}

func (p *Peer) setAbsence(a path.Absence) {
	if a == p.absence {
		return
	}
	p.absence = a
	if a.Down {
		news := endpoint.Down
		if a.Gone {
			news = endpoint.Gone
		}
		changed := p.presence.Tell(news)
		if changed {
			p.env.Counters.Inc(stats.PeerDown)
		}
	}
	for m := range p.members() {
		m.SetAbsence(a)
	}
}

// tick reports whether the peer is kept.
func (p *Peer) tick() bool {
	// One that is down has nothing to do on time, and there may be very many.
	if p.absence.Down && !p.isClient() && p.env.Ticks.Load()%path.TicksPerTimeout != 0 && p.linkedAt+1 < p.env.Ticks.Load() {
		return true
	}
	for m := range p.members() {
		m.Tick()
	}
	p.review()
	p.reroute()
	if p.isClient() { // the review has judged it
		return !p.forgotten
	}
	if p.isStranded() {
		p.vacateName()
		return false
	}

	patience, used := uint32(forgetTicks), p.linked()
	if !p.greeted && !p.presence.IsWatched() { // the peer cannot know our incarnation
		patience = path.TicksPerTimeout
	} else if p.table.crowded() {
		patience = crowdedTicks
	}
	for m := range p.members() {
		used = used || m.status.HasFlows
	}
	if !used && p.env.Ticks.Load()-p.linkedAt > patience {
		p.forget()
	}
	return !p.forgotten
}

// forget ends all paths together, since they share an incarnation.
func (p *Peer) forget() {
	p.forgotten = true
	p.env.Counters.Add(stats.ConnForgotten, len(p.slots))
	for _, s := range p.slots {
		s.stopDials()
		if s.key.Index == 0 {
			p.table.connections.Add(-1)
			p.addToShare(-1)
		}
	}
	p.presence.Forget()
	p.table.remove(p)
}

// stop has the links end in order.
func (p *Peer) stop() {
	for _, s := range p.slots {
		s.stopDials()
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
