package peer

import (
	"context"
	"errors"
	"time"

	"github.com/gords/gords/internal/core/path"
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
	// lastWordsTime is how long what a dead process wrote may still be arriving.
	lastWordsTime = 50 * time.Millisecond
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
	key        path.Key
	knock      bool
	versionErr error
	challenge  challenge
	lastWords  []byte // for when it is refused
}

// challenge finds out whether a link is alive.
type challenge struct {
	began  time.Duration
	of     *member
	proofs uint32
}

// alive asks m once more, and reports whether it has answered.
func (ch *challenge) alive(m *member, now time.Duration) bool {
	if ch.of != m {
		ch.began, ch.of = now, m
	}
	if now-ch.began <= lastWordsTime {
		ch.proofs = m.status.Proofs
	}
	m.Doubt()
	return m.status.Proofs != ch.proofs
}

// admit gives a link to its path, or closes it. If we dialled it, that was for dialled.
func (w *network) admit(ctx context.Context, n *newcomer, dialled *path.Key) (err error) {
	if n.key, n.versionErr = w.negotiate(n.Greeting); dialled != nil {
		n.key = *dialled
	}
	for again := true; again; again = errors.Is(err, errChallenged) && sleep(ctx, challengePeriod) {
		w.table.with(n.Link.Peer(), func(p *Peer) {
			if err = ctx.Err(); err == nil {
				p.observe()
				err = p.admit(w, n)
				p.review()
			}
		})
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
	key := n.key
	if n.Dialect.SharesTOS && n.versionErr == nil {
		if key, err = p.placeKernelStream(n); err != nil {
			return err
		}
	}
	c, err := p.connect(key)
	switch {
	case err != nil:
		n.lastWords = rejection(wire.RejectTooManyPeers)
		return p.table.recordRefusal(p.addr, err)
	case n.knock && !p.isStranger(n) && !c.takesKnock(n):
		c.answerKnock(w)
		return errNotKept
	case n.versionErr != nil:
		if !n.Dialed {
			n.lastWords, _ = c.members[0].Hello() // so that both can name both versions
		}
		return p.table.turnAway(stats.ConnDropVersion, p.addr, n.versionErr)
	}
	m := c.memberFor(n.Greeting)
	if err := p.checkIdentity(n); err != nil {
		return err
	}
	if n.knock {
		p.undiallable = true
		c.dialers[w.rank].abort()
	}
	w.users.Add(1)
	n.Closed = w.users.Done
	p.discardSuccessor(m)
	m.successor = n.Greeting
	m.Replace()
	return nil
}

// isStranger reports whether n has another address of its own than the peer had.
func (p *Peer) isStranger(n *newcomer) bool {
	return n.Dialect.Controls && p.hasOrigin && n.Origin() != p.origin
}

func (p *Peer) checkIdentity(n *newcomer) error {
	inUse := false
	if p.isStranger(n) {
		// Until then, the program may still be answering the last one.
		if inUse = p.linked() || p.env.Ticks.Load()-p.linkedAt <= path.TicksPerTimeout; !inUse {
			for m := range p.members() {
				m.Restart(true)
			}
			p.tellRestart()
		}
	} else if m := p.incumbent(n); m != nil {
		if inUse = n.challenge.alive(m, p.env.Now()); !inUse {
			return errChallenged
		}
	}
	if inUse {
		n.lastWords = rejection(wire.RejectAddressInUse)
		return p.table.turnAway(stats.ConnDropSharedAddress, p.addr, errAddressInUse)
	}
	p.origin, p.hasOrigin = n.Origin(), n.Dialect.Controls
	return nil
}

// incumbent returns a path whose link is up to another process than that of n, or
// nil.
func (p *Peer) incumbent(n *newcomer) *member {
	for m := range p.members() {
		s := &m.status
		if !n.Dialed && s.State == path.Up && s.Dialect.Controls && (!n.Dialect.Controls || s.Incarnation != n.Header.Seq) {
			return m
		}
	}
	return nil
}

// takesKnock reports whether a knock is to be the link, since dialling back does not work.
func (c *connection) takesKnock(n *newcomer) bool {
	p := c.peer
	return n.Dialect.Controls && !c.linked() && (p.undiallable || c.knockedAt != 0 && p.env.Now()-c.knockedAt > knockPatience)
}

func (c *connection) answerKnock(w *network) {
	if !c.linked() && c.knockedAt == 0 {
		c.knockedAt = c.peer.env.Now()
	}
	c.summoned = true
	c.dialers[w.rank].stop()
	for _, m := range c.members {
		m.Doubt()
	}
}

// adopt gives a path that is down the link that has waited for that.
func (c *connection) adopt(m *member) {
	p, g := c.peer, m.successor
	w := p.table.networks[g.Transport]
	if g.Dialect.SharesTOS {
		p.decideKernelPaths(0)
	}
	m.successor, p.greeted = nil, true
	g.Protocol = p.choose(g)
	m.Adopt(g)
	c.spreads = g.Dialect.Controls && w.Streams
	c.attempts, c.connectError, c.knockedAt, c.restoring = 0, nil, 0, false
	c.summoned = c.summoned && !w.Streams
	c.dialers[w.rank].err = nil
	c.dialers[w.rank].stop()
	for rank := w.rank + 1; rank < len(c.dialers) && g.Dialect.Controls; rank++ {
		c.dialers[rank].abort() // it would replace the better link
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
