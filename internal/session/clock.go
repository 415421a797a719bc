package session

import (
	"context"
	"net"
	"sync/atomic"
	"time"
)

// Time is counted in ticks, so that a process that was not scheduled for a while does
// not take its peers for dead. A tick is 100 ms, or less under a short timeout.
const (
	heartbeatTicks = 10
	// For briskFor after a datagram of an exchange that is still open, heartbeats are
	// briskTicks apart. A peer that waits for a [Delivery] over a slow link hears us so.
	briskTicks, briskFor = 2, 50
	// graceTicks is how long a peer's last datagrams, or ours, get to be read.
	graceTicks = 5
	// maxAwaited limits the peers that have timed out, and whose data is kept for their return.
	maxAwaited = 1024
)

type clock struct {
	period            time.Duration
	timeoutTicks, now int
	// untilTick keeps a send from waiting for an rdsd that is stopped. It needs no lock.
	untilTick atomic.Pointer[context.Context]
	endTick   context.CancelFunc
}

func (c *clock) beginTick() {
	ctx, cancel := context.WithCancel(context.Background())
	c.untilTick.Store(&ctx)
	c.endTick = cancel
}

// tick repeats for as long as there are peers.
func (m *Mux) tick() {
	m.mu.Lock()
	defer m.unlock()
	m.now++
	defer m.endTick()
	m.beginTick()
	awaited, owed := 0, 0
	for _, p := range m.peers {
		for s := range p.sessions {
			s.tick()
		}
		owed += p.owed
		if p.dialled != nil || p.accepted != nil {
			continue
		}
		p.orphaned++
		switch node := nodeOf(p.addr); {
		case p.dropped && !p.backlogged.Load():
			delete(m.peers, p.addr)
			delete(m.nodes[node], p)
			if len(m.nodes[node]) == 0 {
				delete(m.nodes, node)
			}
		case p.orphaned <= graceTicks:
		case p.owed > 0 && awaited < maxAwaited:
			awaited++
		case p.owed > 0 || p.orphaned > m.timeoutTicks || p.unsettled == 0 && !p.backlogged.Load():
			p.drop(errSilent)
		}
	}
	if m.lingering && owed == 0 {
		m.later(func() { m.fail(net.ErrClosed) })
	} else if len(m.peers) > 0 && m.stopped.Err() == nil {
		time.AfterFunc(m.period, m.tick)
	}
}

// inDoubt reports whether the answer to a heartbeat is overdue.
func (s *Session) inDoubt() bool { return s.mux.now-s.heardAt > heartbeatTicks+3 }

func (s *Session) tick() {
	p, m := s.peer, s.mux
	for _, d := range s.deliveries {
		d.review()
	}
	silent, idle := m.now-s.heardAt, m.now-s.activeAt
	due := m.now-s.beatAt >= heartbeatTicks && (s == p.dialled || silent > heartbeatTicks) ||
		m.now-s.beatAt >= briskTicks && len(s.exchanges) > 0 && idle < briskFor
	switch beat := (Datagram{Kind: kindHeartbeat, Value: s.received}); {
	case s.verdict != nil && m.now-s.condemnedAt > graceTicks: // the socket is never empty
		s.giveUp(s.verdict)
	case silent > m.timeoutTicks && p.owed > 0:
		s.end(errSilent)
	case silent > m.timeoutTicks:
		p.drop(errSilent)
	case s.err != nil || !s.greeted:
	case s == p.dialled && s.confirmed && idle > m.timeoutTicks && len(s.exchanges)+len(s.deliveries) == 0:
		s.end(ErrNotOpened)
		s.tell(Datagram{Kind: kindBye}, func(error) {})
	case !due || !s.HasRoom():
	case p.unsettled == 0:
		s.beatAt = m.now
		s.probe(beat)
	default:
		s.beatAt = m.now
		s.tell(beat, nil)
	}
}
