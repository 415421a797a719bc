package peer

import (
	"errors"
	"net/netip"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/presence"
	"github.com/gords/gords/internal/syserr"
)

var errDeparted = syserr.New(syscall.ECONNREFUSED, "the peer's address is no longer valid, because it has left or this node has restarted")

// Describe returns what is known of a peer, which may be nothing. Local is as in a flow.
func (t *Table) Describe(local netip.Addr, name address.Node) (state endpoint.Peer) {
	if name.ID.IsDrawn() {
		state.Err = errDeparted
	}
	t.ifKnown(ends{local, name}, func(p *Peer) { state = p.describe() })
	return state
}

// Incarnation returns that of the process which was last met as a peer, or 0.
func (t *Table) Incarnation(local netip.Addr, name address.Node) (incarnation uint64) {
	t.ifKnown(ends{local, name}, func(p *Peer) { incarnation = p.process.incarnation })
	return incarnation
}

func (p *Peer) describe() (state endpoint.Peer) {
	p.review() // a datagram may have overtaken the news of its link
	if p.forgotten {
		return endpoint.Peer{Err: errDeparted}
	}
	state.Up, state.Err = p.presence.IsUp(), p.whyDown()
	certified := true
	for m := range p.members() {
		if m.status.Protocol == nil || m.process != p.process {
			continue
		}
		far := m.FarEnd()
		certified = certified && far.Certificate != nil
		if !state.LinkIP.IsValid() || m.status.State == path.Up {
			state.LinkIP, state.Certificate = far.IP, far.Certificate
		}
	}
	if !certified { // a datagram may have come over the link that has none
		state.Certificate = nil
	}
	return state
}

// routeError returns the errno of a dial that found no route to a peer that has never been
// met, or 0. One that has is given time, since its route may only be changing.
func (p *Peer) routeError() syscall.Errno {
	switch why := p.lossReason; {
	case p.greeted:
	case errors.Is(why, syscall.EHOSTUNREACH):
		return syscall.EHOSTUNREACH
	case errors.Is(why, syscall.ENETUNREACH), errors.Is(why, syscall.EINVAL): // from loopback, or into a black hole
		return syscall.ENETUNREACH
	}
	return 0
}

func (p *Peer) whyDown() error {
	switch {
	case !p.absence.Down:
		return nil
	case p.absence.Gone:
		return syserr.Errorf(syscall.ECONNREFUSED, "the peer's node is down: %v", p.lossReason)
	case p.routeError() != 0:
		return syserr.Errorf(p.routeError(), "there is no route to the peer; check its address and `ip route`: %v", p.lossReason)
	case p.lossReason == nil:
		return syserr.New(syscall.ETIMEDOUT, "the peer's node does not answer; check that it runs and can be reached")
	}
	return syserr.Errorf(syscall.ETIMEDOUT, "the peer's node does not answer: %v", p.lossReason)
}

// Redial makes the next attempt on a peer that is down immediate, and has the monitor,
// unless that is nil, told of the outcome.
func (t *Table) Redial(local netip.Addr, name address.Node, m *presence.Monitor) {
	t.ifKnown(ends{local, name}, func(p *Peer) {
		p.review()
		if m != nil {
			p.presence.Ask(m)
		}
		if p.absence.Down && !p.isClient() {
			p.redial()
		}
	})
}

// redial forgets a refusal or the lack of a route, which are quick to confirm. Silence takes
// long, and so stands until the peer is heard.
func (p *Peer) redial() {
	forgets := p.absence.Gone || p.routeError() != 0
	for _, s := range p.slots {
		for _, d := range s.dialers {
			if forgets {
				d.abort() // its answer may be older than the question
			}
			d.hurry()
		}
	}
	if forgets {
		p.lossReason, p.contentAt = nil, p.env.Ticks.Load()
		p.setAbsence(path.Absence{})
	}
	p.review()
}
