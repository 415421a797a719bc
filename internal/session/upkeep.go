package session

import (
	"context"
	"errors"
	"net"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/rds"
)

// Time is counted in ticks, so that a process that was not scheduled for a while does
// not take its peers for dead. A tick is 100 ms, or less under a short timeout.
const (
	maxTick = 100 * time.Millisecond
	// heartbeatTicks is the time between heartbeats.
	heartbeatTicks = 10
	// For briskFor after a datagram of an exchange that is still open, heartbeats are
	// briskTicks apart. A peer that waits for a [Delivery] over a slow link hears us so.
	briskTicks, briskFor = 2, 50
	// doubtTicks of silence mean that a heartbeat is overdue.
	doubtTicks = heartbeatTicks + 3
	// graceTicks pass between bad news of a peer and the end of its sessions. What it
	// sent last may still be unread, and the news may be out of date.
	graceTicks = 5
	// redialTicks is the same for a dial. A node that has just started is found only by
	// our node's next attempt, which may be a second away.
	redialTicks = 10 + graceTicks
)

// maxAwaited limits the peers that have timed out, and whose data is kept for their return.
const maxAwaited = 1024

// upkeep is the state of the goroutine that reads notifications and keeps time.
type upkeep struct {
	tick         time.Duration
	timeoutTicks int
	kick         chan struct{}
	upkeepDone   chan struct{}

	// Guarded by Mux.mu.
	now       int                    // counts ticks
	expected  map[uint64]expectation // by token
	lastToken uint64
	// gone has the addresses at which, by the latest news, no node runs.
	gone map[rds.Addr]bool
}

func nodeOf(socket rds.Addr) rds.Addr { return rds.Addr{IP: socket.IP, Node: socket.Node} }

type expectation struct {
	peer *peer
	done func(error)
}

func newUpkeep(timeout time.Duration) upkeep {
	tick := max(min(maxTick, timeout/(3*heartbeatTicks)), time.Millisecond)
	return upkeep{
		tick: tick, timeoutTicks: max(int(timeout/tick), 3*heartbeatTicks),
		kick: make(chan struct{}, 1), upkeepDone: make(chan struct{}), expected: map[uint64]expectation{}, gone: map[rds.Addr]bool{},
	}
}

func (u *upkeep) ticks(d time.Duration) int { return int(d / u.tick) }

// expect returns the token of a notification that is to end in a call of done.
func (p *peer) expect(done func(error)) (token uint64) {
	m := p.mux
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lastToken++
	m.expected[m.lastToken] = expectation{p, done}
	p.unsettled++
	wait.Kick(m.kick)
	return m.lastToken
}

// settle is called with mu held.
func (m *Mux) settle(token uint64, err error, ended *endings) {
	if e, ok := m.expected[token]; ok {
		delete(m.expected, token)
		e.peer.unsettled--
		*ended = append(*ended, ending{e.done, err})
	}
}

// runUpkeep waits in RecvNotification only while a notification is expected, since
// a second blocked call makes the node hand its links over after every receive.
func (m *Mux) runUpkeep() {
	defer close(m.upkeepDone)
	for m.stopped.Err() == nil {
		m.awaitPeers()
		period, cancel := context.WithTimeout(m.stopped, m.tick)
		for period.Err() == nil {
			m.mu.Lock()
			expecting := len(m.expected) > 0
			m.mu.Unlock()
			if expecting {
				m.takeNotification(period, 0)
				continue
			}
			select {
			case <-m.kick:
			case <-period.Done():
			}
		}
		cancel()
		for m.takeNotification(m.stopped, rds.DontWait) {
		}
		m.checkPeers()
	}

	// The socket is closed, and has given back all that it borrowed.
	var ended endings
	m.mu.Lock()
	for token := range m.expected {
		m.settle(token, m.err, &ended)
	}
	m.mu.Unlock()
	ended.report()
}

func (m *Mux) awaitPeers() {
	for m.stopped.Err() == nil {
		m.mu.Lock()
		idle := len(m.peers) == 0 && len(m.expected) == 0 && !m.lingering
		m.mu.Unlock()
		if !idle {
			return
		}
		select {
		case <-m.kick:
		case <-m.stopped.Done():
		}
	}
}

// takeNotification reports whether there was one.
func (m *Mux) takeNotification(ctx context.Context, flags rds.Flags) bool {
	n, err := m.socket.RecvNotification(ctx, flags)
	if err != nil {
		if ctx.Err() == nil && !errors.Is(err, syscall.EAGAIN) && !errors.Is(err, context.DeadlineExceeded) {
			m.fail(err)
		}
		return false
	}
	var ended endings
	m.mu.Lock()
	switch {
	case n.Kind == rds.Completed:
		m.settle(n.Token, n.Err, &ended)
	case n.Kind == rds.PeerDown && errors.Is(n.Err, syscall.ECONNREFUSED):
		if len(m.gone) == maxPeers {
			clear(m.gone) // which leaves them to the timeout
		}
		m.gone[nodeOf(n.Addr)] = true
	case n.Kind == rds.PeerUp: // a node that is merely silent may yet come back
		delete(m.gone, nodeOf(n.Addr))
	}
	m.mu.Unlock()
	ended.report()
	return true
}

// health is what a session knows of its peer's being alive. Times are in ticks.
type health struct {
	age, silent int
	activeAt    int // when the last datagram of an exchange came
	idle        int // without an exchange
	nodeless    int // since the peer's node is known to be gone
	// suspicion is why the peer seems to be gone, since suspected ticks.
	suspicion error
	suspected int
}

func (h *health) inDoubt() bool { return h.suspicion != nil || h.nodeless > 0 || h.silent > doubtTicks }

func (h *health) suspect(err error) {
	if h.suspicion == nil {
		h.suspicion, h.suspected = err, 0
	}
}

// hear notes a sign of life, and reports whether anyone may have waited for one.
func (s *Session) hear() (news bool) {
	news = !s.confirmed || s.inDoubt()
	s.confirmed, s.silent, s.nodeless, s.suspicion = true, 0, 0, nil
	return news
}

// checkPeers is one tick.
func (m *Mux) checkPeers() {
	var ended endings
	var posts []func()
	awaited := 0
	m.mu.Lock()
	m.now++
	for _, p := range m.peers {
		for s := range p.sessions {
			if post := s.check(&ended); post != nil {
				posts = append(posts, post)
			}
		}
		if p.dialled != nil || p.accepted != nil {
			continue
		}
		// The last datagrams get time to arrive. If they have, there is nothing to withdraw.
		p.orphaned++
		switch {
		case p.orphaned <= graceTicks:
		case p.owed > 0 && !m.gone[nodeOf(p.addr)] && awaited < maxAwaited:
			awaited++
		case p.owed > 0 || p.orphaned > m.timeoutTicks || p.unsettled == 0 && !p.backlogged.Load():
			p.drop(errSilent, &ended)
		}
	}
	finished := m.lingering && !m.owes()
	m.mu.Unlock()
	ended.report()
	for _, post := range posts {
		post()
	}
	if finished {
		m.fail(net.ErrClosed)
	}
}

// check is one tick of a session. It returns what to send, if anything.
func (s *Session) check(ended *endings) (post func()) {
	p, timeout := s.peer, s.peer.mux.timeoutTicks
	s.age++
	s.silent++
	s.suspected++
	s.idle++
	if len(s.exchanges) > 0 {
		s.idle = 0
	}
	if p.mux.gone[nodeOf(p.addr)] {
		s.nodeless++
	} else if s.nodeless > 0 {
		s.nodeless = 0
		p.waiters.WakeAll()
	}
	for d := range s.deliveries {
		d.review()
	}
	brisk := len(s.exchanges) > 0 && p.mux.now-s.activeAt < briskFor
	switch received := s.received; {
	case p.dropped:
	case s.nodeless > redialTicks:
		p.drop(errNoNode, ended)
	case s.nodeless > graceTicks && s.confirmed:
		p.drop(errDied, ended)
	case s.suspicion != nil && s.suspected > graceTicks:
		p.drop(s.suspicion, ended)
	case s.silent > timeout && p.owed > 0:
		s.end(errSilent, ended)
	case s.silent > timeout:
		p.drop(errSilent, ended)
	case s.err != nil: // it has said bye
	case s == p.dialled && s.confirmed && s.idle > timeout:
		s.end(ErrNotOpened, ended)
		return func() { s.tell(kindBye, 0, ignore) }
	case !s.HasRoom():
	case s.silent%doubtTicks == 0:
		return func() { s.probe(kindHeartbeat) }
	case s.age%heartbeatTicks == 0 || brisk && s.age%briskTicks == 0:
		return func() { s.tell(kindHeartbeat, received, nil) }
	}
	return nil
}
