package peer

import (
	"context"
	"errors"
	"time"

	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
)

// What becomes of a link that has greeted us.
//
// One from the process that we know replaces its last. One from another process
// means a restart, or a second node behind the same address that has no token to be
// told apart by, and must not get the first one's datagrams. So it waits while the
// present link is asked for a sign of life, and is refused if one comes.

const (
	challengePeriod = 20 * time.Millisecond
	// knockPatience is how long we try to dial back a peer that knocks, before we
	// take it to be behind a firewall and use its own link.
	knockPatience = time.Second
)

var (
	errAddressInUse = errors.New("another node is already connected from this address, as through NAT; upgrade gords there, or give each node an address of its own")
	// errChallenged means to ask again after challengePeriod.
	errChallenged = errors.New("the peer's last link is neither dead nor answering")
	errNotKept    = errors.New("the link has served its purpose")
)

// newcomer is a link that is not yet a path's.
type newcomer struct {
	*path.Greeting
	// introduction has been verified, and is nil if the ends share no tokens.
	introduction *wire.Introduction
	credential   credential

	// If we dialled it, that was for this key of this peer.
	peer *Peer
	key  path.Key
	// Otherwise, and unless its credential is known, it is from a client or from the named node.
	fromClient, knock bool
	ends

	challenge protocol.Challenge
	lastWords []byte // for when it is refused
}

// admit gives a link to its path, or closes it.
func (w *network) admit(ctx context.Context, n *newcomer) (err error) {
	n.Transport, n.TransportName = w.rank, w.Name
	for {
		err = w.offer(ctx, n)
		if errors.Is(err, errLookAgain) {
			continue
		}
		if !errors.Is(err, errChallenged) {
			break
		}
		sleep(ctx, w.table.scheduler, challengePeriod)
		if ctx.Err() != nil {
			break
		}
	}
	if err != nil && n.introduction.Has(wire.Probe) { // its answer must be whole
		_ = writeAll(ctx, n.Link, n.lastWords)
		n.lastWords = nil
	}
	if err != nil {
		refuse(n.Link, n.lastWords)
	}
	if errors.Is(err, errNotKept) {
		return nil
	}
	return err
}

// offer is one try at that.
func (w *network) offer(ctx context.Context, n *newcomer) (err error) {
	t := w.table
	found := t.visit(func() *Peer { return t.peerOf(n) }, func(p *Peer) {
		err = context.Cause(ctx)
		if err == nil {
			p.observe()
			err = p.admit(w, n)
			p.review()
		}
	})
	switch {
	case found:
		return err
	case n.Dialed:
		return context.Canceled
	}
	return t.refuseOtherNode(n)
}

// peerOf returns the peer of a link, which it adds if the link may begin a connection.
// It is called with the table's lock.
func (t *Table) peerOf(n *newcomer) *Peer {
	switch proven := t.proven[n.credential]; {
	case n.Dialed && t.peers[n.peer.key()] != n.peer:
		return nil
	case n.Dialed:
		return n.peer
	case proven != nil || n.introduction.Has(wire.Resumes):
		return proven
	case n.fromClient:
		return t.addClient(n)
	}
	p, _ := t.named(n.ends) // that needs no route
	return p
}

func (p *Peer) admit(w *network, n *newcomer) (err error) {
	chosen, key, versionErr := p.negotiate(n.Greeting)
	n.Protocol, n.knock = chosen, n.knock && !p.isClient()
	if n.Dialed {
		key = n.key
	}
	if versionErr == nil {
		err = p.checkIntroduction(n)
		if err != nil {
			return err
		}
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
	p.recognise(n)
	n.Preface = p.answer(n)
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

// origin is unknown on a client's connection, whose tokens say more.
func (n *newcomer) origin() origin {
	return origin{processOf(n.Protocol).incarnation != 0 && !n.introduction.Has(wire.Client), n.Origin()}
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
	p.noteRoute(m, g.Link)
	m.Adopt(g)
	s.attempts, s.connectError = 0, nil
	s.knockedAt, s.strays, s.restoring = 0, 0, false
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
