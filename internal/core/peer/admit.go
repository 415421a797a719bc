package peer

import (
	"context"
	"errors"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
)

// What becomes of a link that has greeted us.
//
// One from the process that we know replaces its last. One from another process
// means a restart, or a second node behind the same address, as through NAT, which
// must not get the first one's datagrams. So it waits while the present link is
// asked for a sign of life, and is refused if one comes.

const (
	challengePeriod = 20 * time.Millisecond
	// knockPatience is how long we try to dial back a peer that knocks, before we
	// take it to be behind a firewall and use its own link.
	knockPatience = time.Second
)

var (
	errAddressInUse = errors.New("another node is already connected from this address, as through NAT; give each node an address of its own")
	// errChallenged means to ask again after challengePeriod.
	errChallenged = errors.New("the peer's last link is neither dead nor answering")
	errNotKept    = errors.New("the link has served its purpose")
)

// newcomer is a link that is not yet a path's.
type newcomer struct {
	*path.Greeting
	key       path.Key // if we dialled it
	knock     bool
	challenge protocol.Challenge
	lastWords []byte // for when it is refused
}

// admit gives a link to its path, or closes it.
func (w *network) admit(ctx context.Context, n *newcomer) (err error) {
	n.Transport, n.TransportName = w.rank, w.Name
	for {
		w.table.with(address.Node{IP: n.Link.Peer()}, func(p *Peer) {
			err = context.Cause(ctx)
			if err == nil {
				p.observe()
				err = p.admit(w, n)
				p.review()
			}
		})
		if !errors.Is(err, errChallenged) {
			break
		}
		sleep(ctx, w.table.scheduler, challengePeriod)
		if ctx.Err() != nil {
			break
		}
	}
	if err != nil {
		refuse(n.Link, n.lastWords)
	}
	if errors.Is(err, errNotKept) {
		return nil
	}
	return err
}

func (p *Peer) admit(w *network, n *newcomer) (err error) {
	chosen, key, versionErr := p.negotiate(n.Greeting)
	n.Protocol = chosen
	if n.Dialed {
		key = n.key
	}
	if versionErr == nil {
		key, err = p.place(n, key)
		if err != nil {
			return err
		}
	}
	s, err := p.open(key)
	switch {
	case err != nil:
		n.lastWords = rejection(wire.RejectTooManyPeers)
		return p.table.recordRefusal(p.addr, err)
	case n.knock && !p.isStranger(n) && !s.takesKnock(n):
		s.answerKnock(w)
		return errNotKept
	case versionErr != nil:
		if !n.Dialed {
			n.lastWords, _ = s.members[0].Hello() // so that both can name both versions
		}
		return p.table.turnAway(stats.ConnDropVersion, p.addr, versionErr)
	}
	err = p.identify(n)
	if err != nil {
		return err
	}
	if n.knock {
		p.undiallable = true
		s.dialers[w.rank].abort()
	}
	w.users.add(1)
	n.Closed = w.users.done
	m := s.takeMember(n.Greeting)
	p.discardSuccessor(m)
	m.successor = n.Greeting
	m.Replace()
	return nil
}

// place has the link's protocol choose its key.
func (p *Peer) place(n *newcomer, named path.Key) (path.Key, error) {
	key, placement := n.Protocol.Place(view{p}, protocol.Arrival{
		Key: protocol.Key(named), Dialed: n.Dialed, Knock: n.knock, RemotePort: n.Link.State().RemotePort,
		Familiar: processOf(n.Protocol).stack == p.process.stack, Challenge: &n.challenge,
	})
	switch placement {
	case protocol.Undecided:
		return named, errChallenged
	case protocol.Unwanted:
		return named, errNotKept
	default:
		return path.Key(key), nil
	}
}

// origin is a digest of the address that a peer believes it has. It comes with an incarnation.
type origin struct {
	known  bool
	digest uint16
}

func (n *newcomer) origin() origin {
	return origin{processOf(n.Protocol).incarnation != 0, n.Origin()}
}

// isStranger reports whether n has another address of its own than the peer had.
func (p *Peer) isStranger(n *newcomer) bool {
	return p.origin.known && n.origin().known && n.origin() != p.origin
}

// identify takes n for the peer from now on, unless another node has the address.
func (p *Peer) identify(n *newcomer) error {
	if p.isStranger(n) {
		// Until then, the program may still be answering the last one.
		if p.linked() || p.env.Ticks.Load()-p.linkedAt <= path.TicksPerTimeout {
			return p.refuseSecondNode(n)
		}
		for m := range p.members() {
			m.Restart(true)
		}
		p.tellRestart()
	} else if m := p.incumbent(n); m != nil {
		alive := n.challenge.Ask(m.describe(), p.env.Now())
		if !alive {
			return errChallenged
		}
		return p.refuseSecondNode(n)
	}
	p.origin = n.origin()
	return nil
}

func (p *Peer) refuseSecondNode(n *newcomer) error {
	n.lastWords = rejection(wire.RejectAddressInUse)
	return p.table.turnAway(stats.ConnDropSharedAddress, p.addr, errAddressInUse)
}

// incumbent returns a path whose link is up to a named process other than that of n, or nil.
func (p *Peer) incumbent(n *newcomer) *member {
	for m := range p.members() {
		if !n.Dialed && m.status.State == path.Up && m.process.incarnation != 0 && m.process != processOf(n.Protocol) {
			return m
		}
	}
	return nil
}

// takesKnock reports whether a knock is to be the link, since dialling back does not work.
func (s *slot) takesKnock(n *newcomer) bool {
	p := s.peer
	return n.Protocol.KeepsKnocks() && !s.linked() && (p.undiallable || s.knockedAt != 0 && p.env.Now()-s.knockedAt > knockPatience)
}

func (s *slot) answerKnock(w *network) {
	if !s.linked() && s.knockedAt == 0 {
		s.knockedAt = s.peer.env.Now()
	}
	s.dialers[w.rank].summoned = true
	s.dialers[w.rank].rest()
	for _, m := range s.members {
		m.Doubt()
	}
}

// adopt gives a path that is down the link that has waited for that.
func (s *slot) adopt(m *member) {
	p, g := s.peer, m.successor
	m.successor, p.greeted = nil, true
	m.Adopt(g)
	s.attempts, s.connectError = 0, nil
	s.knockedAt, s.restoring = 0, false
	d := s.dialers[g.Transport]
	s.onStream = d.network.Streams
	d.summoned, d.err = false, nil
	d.rest()
	for _, lesser := range s.dialers[g.Transport+1:] {
		if g.Protocol.SequenceSpace(lesser.network.rank) == g.Protocol.SequenceSpace(g.Transport) {
			lesser.abort() // it would replace the better link
		}
	}
	p.observe()
	p.reroute()
	m.Start()
}

func (p *Peer) discardSuccessor(m *member) {
	if g := m.successor; g != nil {
		m.successor = nil
		p.env.Go(func() {
			_ = g.Link.Close()
			g.Closed()
		})
	}
}
