package peer

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// How a peer's links follow its routes.
//
// A link that gets no answer is only a suspect: the peer may be busy or stopped. All routes
// are then probed, and the link is given up once its own is down and another is up. The
// dialers do the rest, since each attempt takes the route that the table picks.

const (
	// probeTimeout lets TCP send a lost first packet again.
	probeTimeout = 3 * time.Second
	// rivalPause lets the lower address go first if both ends move to another route.
	rivalPause = 50 * time.Millisecond
)

var (
	errRouteDown       = errors.New("its route is down, and another is up")
	errRouteIsOurs     = errors.New("this host has the same address")
	errRouteNotAllowed = errors.New("the address is not in this node's allow-list; add it to Config.Allow (--allow)")
	errRouteOtherTLS   = errors.New("this node's Config.Plaintext (--plaintext) must hold all of a peer's addresses, or none")
)

// linkRoute is where a path's link runs.
type linkRoute struct {
	source source
	remote netip.Addr
	// suspect means that it has not answered, or that its source has gone, since it was last heard.
	suspect bool
}

// course is the route that a slot's dialers last worked towards.
type course struct {
	route *route
	up    bool
}

// mayHaveRoutes reports whether the peer can be dialled, and prove who it is.
func (p *Peer) mayHaveRoutes() bool {
	return p.remote != credential{} && !p.isClient() && !p.addr.IsLoopback()
}

// hasChoice reports whether a link could take another route: to another address, or from one.
func (p *Peer) hasChoice() bool {
	return p.mayHaveRoutes() && (len(p.routes.list) > 1 || !p.local.IsValid())
}

// learnRoutes takes the peer's list of its addresses.
func (p *Peer) learnRoutes(list []netip.Addr) {
	if !p.mayHaveRoutes() {
		return
	}
	err := p.table.host.watch() // or it could not tell which of them are its own
	if _, sameHost := p.table.host.find(p.addr); err != nil || sameHost {
		return
	}
	own := p.env.Addr
	p.routes.learn(slices.DeleteFunc(slices.Clone(list), func(ip netip.Addr) bool {
		return !ip.IsGlobalUnicast() || !own.IsUnspecified() && ip.Is4() != own.Is4()
	}), p.env.Now())
}

// checkRoute says why a further route must not be dialled.
func (p *Peer) checkRoute(r *route) error {
	config := &p.table.config
	switch _, ours := p.table.host.find(r.remote); {
	case r == p.routes.first():
	case ours:
		return errRouteIsOurs
	case !config.Allows(r.remote):
		return errRouteNotAllowed
	case config.demandsTLS(r.remote) != config.demandsTLS(p.addr):
		return errRouteOtherTLS
	}
	return nil
}

// noteRoute is for a link that a path has adopted.
func (p *Peer) noteRoute(m *member, link transport.Link) {
	if p.hasChoice() {
		_ = p.table.host.watch() // without it, a link's silence must do
	}
	if last := p.routes.find(m.on.remote); last != nil && last.remote != link.Peer() {
		last.doubt(p.env.Now()) // the peer may have found it dead
	}
	m.on = linkRoute{remote: link.Peer()}
	m.on.source, _ = p.table.host.find(link.Local().Addr())
	p.hear(m)
}

// hear is for a link that has shown life.
func (p *Peer) hear(m *member) {
	m.on.suspect = false
	if r := p.routes.find(m.on.remote); r != nil {
		p.routeWorks(r, m.on.source)
	}
}

func (p *Peer) routeWorks(r *route, from source) {
	if r.state == routeDown && r.proved() {
		p.env.Log.Info("route up", zap.Stringer("peer", p.name), zap.Stringer("route", r.remote))
	}
	r.succeed(from, p.env.Now())
}

func (p *Peer) routeFails(r *route, err error) {
	if r.state == routeUp {
		p.env.Counters.Inc(stats.ConnRouteDown)
		p.env.Log.Info("route down", zap.Stringer("peer", p.name), zap.Stringer("route", r.remote), zap.Error(err))
	}
	r.fail(err, p.env.Now())
}

// takeHostNews is told which addresses this host has lost, and whether it has gained any.
func (p *Peer) takeHostNews(lost []netip.Addr, mended bool) {
	if !p.hasChoice() {
		return
	}
	for _, r := range p.routes.list {
		if slices.Contains(lost, r.source.ip) {
			p.routeFails(r, errNoCarrier)
		} else if mended && r.state == routeDown {
			r.hurry(p.env.Now())
		}
	}
	for m := range p.members() {
		m.on.suspect = m.on.suspect || slices.Contains(lost, m.on.source.ip)
	}
	p.review()
}

func (m *member) isSuspect() bool { return m.on.suspect && m.status.State == path.Up }

// isStuck reports whether dials bring no link.
func (s *slot) isStuck() bool {
	late := func(d *dialer) bool { return d.state == dialling && s.peer.env.Now()-d.began >= pulsePeriod }
	return !s.linked() && (s.attempts > 1 || slices.ContainsFunc(s.dialers, late)) && s.wanted()
}

// reviewRoutes is the part of a review that concerns them.
func (p *Peer) reviewRoutes() {
	if !p.hasChoice() {
		return
	}
	routes, now := &p.routes, p.env.Now()
	spare, suspected := routes.hasSpare(), false
	for _, s := range p.slots {
		suspected = suspected || slices.ContainsFunc(s.members, (*member).isSuspect) || spare && s.isStuck()
	}
	routes.suspect(suspected, now)
	if len(routes.list) == 1 && !suspected || !p.linked() && !slices.ContainsFunc(p.slots, (*slot).wanted) {
		return
	}
	routes.prune(now)
	for _, r := range routes.overdue(now) {
		p.routeFails(r, errNoAnswer)
	}
	for _, r := range routes.list {
		if routes.isDue(r, now) {
			p.startProbe(r)
		}
	}
	for _, s := range p.slots {
		s.followRoutes()
	}
	if (spare || suspected) && !p.absence.Down {
		p.table.pulses.add(p)
	}
}

// followRoutes ends the dials and links of s that lead nowhere.
func (s *slot) followRoutes() {
	routes := &s.peer.routes
	best, last := routes.pick(s.key.Index), s.course
	s.course = course{best, best.state == routeUp}
	if !s.course.up {
		return
	}
	if last.route != nil && last != s.course || last.route == nil && best != routes.first() {
		for _, d := range s.dialers {
			d.abort()
			d.hurry()
		}
	}
	for _, m := range s.members {
		own := routes.find(m.on.remote)
		if m.isSuspect() && (own == nil || own.state == routeDown || own.source.ip != m.on.source.ip) {
			m.Drop(errRouteDown)
		}
	}
}

// lacksRoute reports whether the slot has moved to one that the transport does not take.
// Only streams take further routes.
func (d *dialer) lacksRoute() bool {
	routes := &d.slot.peer.routes
	return !d.network.Streams && routes.pick(d.slot.key.Index) != routes.first()
}

// hasBetterRoute reports whether the link should move. If both ends have routes to each
// other, they may order them differently, so the one that dials decides.
func (d *dialer) hasBetterRoute() bool {
	p, m := d.slot.peer, d.slot.members[0]
	if len(p.routes.list) == 1 || !d.network.Streams || m.status.Transport != d.network.rank || !p.isHigher() && p.table.config.Wildcard {
		return false
	}
	best := p.routes.pick(d.slot.key.Index)
	return best.state == routeUp && best.remote != m.on.remote
}

// rivalDelay returns the least wait before a dial that might cross one of the peer's.
func (d *dialer) rivalDelay() time.Duration {
	p := d.slot.peer
	if r := p.routes.pick(d.slot.key.Index); r != p.routes.first() && !p.isHigher() {
		return rivalPause + r.took
	}
	return 0
}

// take sends the attempt by a route, for the node that has the connection and no other.
// It is then no knock, since the token shows that nobody else could want the link.
func (a *attempt) take(r *route) {
	a.claims, a.knock = a.claims|wire.Resumes, false
	if r != a.peer.routes.first() {
		a.claims |= wire.Listed
		a.route = transport.Route{Remote: netip.AddrPortFrom(r.remote, a.route.Remote.Port())}
	}
}

// startProbe has both ends prove their tokens on a stream of its own, which then ends.
func (p *Peer) startProbe(r *route) {
	t := p.table
	rank := t.streamRank()
	err := p.checkRoute(r)
	if rank < 0 {
		err = errors.New("further routes need TCP, which this node has turned off")
	}
	if err != nil && r != p.routes.first() {
		p.routeFails(r, err)
	}
	if err != nil {
		return
	}
	a := p.slots[0].newAttempt(t.networks[rank])
	a.take(r)
	a.claims |= wire.Probe
	own := &probe{began: p.env.Now()}
	r.probe = own
	p.env.Counters.Inc(stats.ConnRouteProbes)
	a.network.spawn(func(ctx context.Context) {
		ctx, stop := t.scheduler.WithTimeout(ctx, probeTimeout)
		defer stop()
		_, err := a.dial(ctx)
		p.locked(func(*Peer) {
			if r.probe == own {
				p.endProbe(r, a.source, err)
			}
		})
	})
}

func (p *Peer) endProbe(r *route, local netip.Addr, err error) {
	// The peer's own address is the place to meet its successor, or to try a load balancer again.
	if err == nil || errors.Is(err, errOtherNode) && r == p.routes.first() {
		r.took = p.env.Now() - r.probe.began
		from, _ := p.table.host.find(local)
		p.routeWorks(r, from)
	} else {
		p.routeFails(r, err)
	}
	p.review()
}
