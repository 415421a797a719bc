//go:build linux && !gords_portable

package server

import (
	"hash/maphash"
	"sync/atomic"

	"github.com/gords/gords/internal/attach/direct"
	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/wait"
)

// mailbox is how the engine reaches a client. The methods of [inbox.Mailbox] are
// called under the inbox's lock, which guards the ring and its tallies.
type mailbox struct {
	shared *shm.Socket
	bell   shm.Bell
	// rung wakes the session's goroutine.
	rung chan struct{}

	out shm.Producer
	// put and collected are the tallies of what went into the ring, and of what
	// the engine knows to have left it.
	put, collected uint64
	backlog        bool
	// overflowing means that out is no longer the shared ring.
	overflowing bool

	// These belong to the session's goroutine. The last call that would have waited
	// did so on that topic, at that count of events.
	deferredOn shm.Topic
	deferredAt uint32
	retries    [shm.Topics]func()

	spent spentRegions
	party *direct.Party
}

var _ engine.Mailbox = (*mailbox)(nil)

// announce wakes the client if it waits for what has happened.
func (m *mailbox) announce(what shm.Topic) {
	bit := uint64(1) << what
	if m.shared.Awaited.Load()&bit == 0 {
		return
	}
	m.shared.Awaited.And(^bit)
	unheard := m.shared.Announced.Or(bit)
	if unheard == 0 {
		m.bell.Ring()
	}
}

func (m *mailbox) Put(run *inbox.Arrived) {
	header := shm.Arrival{Cookie: run.Cookie, Arrived: run.Time, From: shm.Pack(run.From)}
	for run.Size() >= 0 {
		body := m.spent.announce(&m.out, shm.ArrivalSize+run.Size())
		if body == nil {
			return
		}
		*shm.Overlay[shm.Arrival](body) = header
		m.put += shm.Tally(run.Take(body[shm.ArrivalSize:]))
		if !m.spent.some.Load() {
			m.putFollowers(run, &header)
		}
	}
}

// putFollowers adds the datagrams that fit the ring with no further look at it.
func (m *mailbox) putFollowers(run *inbox.Arrived, header *shm.Arrival) {
	room, used := m.out.Room(), 0
	for size := run.Size(); size >= 0 && used+shm.RecordSize(shm.ArrivalSize+size) <= len(room); size = run.Size() {
		body := shm.PutRecord(room[used:], shm.KindDatagram, shm.ArrivalSize+size)
		*shm.Overlay[shm.Arrival](body) = *header
		m.put += shm.Tally(run.Take(body[shm.ArrivalSize:]))
		next := used + shm.RecordSize(len(body))
		shm.ClaimAhead(room, used, next)
		used = next
	}
	m.out.Advance(used)
}

// overflow makes all further records go to private memory, which has room for a queue of that size.
func (m *mailbox) overflow(bytes int) {
	if !m.overflowing {
		m.overflowing = true
		room := make([]byte, 2*bytes+(maxSpent+1)*shm.SpendingSize)
		m.out = shm.NewProducer(room, new(atomic.Uint64), new(atomic.Uint64))
	}
}

func (m *mailbox) Collect() (datagrams, bytes int) {
	taken := m.shared.Taken.Load()
	fresh, held := taken-m.collected, m.put-m.collected
	if fresh>>32 > held>>32 || uint32(fresh) > uint32(held) {
		return 0, 0 // a lie congests the liar's port
	}
	m.collected = taken
	return int(fresh >> 32), int(uint32(fresh))
}

func (m *mailbox) Deliver(bytes int, backlog bool) {
	fresh := m.out.PublishAny()
	if fresh {
		m.announce(shm.TopicDatagram)
	}
	if backlog != m.backlog {
		m.backlog = backlog
		shm.SetFlag(&m.shared.Backlog, backlog)
	}
	if bytes > 0 {
		m.party.RevokePermits()
	}
	// A client that has far to go is heard four times for each turn of the ring.
	bytes = min(bytes, shm.RingSize/4, int(uint32(m.put-m.collected)))
	if bytes <= 0 {
		return
	}
	mark := shm.MarkSet | uint64(uint32(m.collected)+uint32(bytes))
	if old := m.shared.Mark.Load(); old == shm.MarkReached || shm.Passed(old, mark) {
		return // we will hear sooner
	}
	m.shared.Mark.Store(mark)
	if shm.Passed(mark, m.shared.Taken.Load()) {
		m.shared.Mark.Store(shm.MarkReached)
		wait.Kick(m.rung)
	}
}

func (m *mailbox) Bypassed() int { return m.party.Unread() }

func (m *mailbox) Revoke() { m.shared.Revocations.Add(1) }

var topicSeed = maphash.MakeSeed()

// Defer gives each queue one topic, since a queue keeps only the latest request.
func (m *mailbox) Defer(ticket wait.Ticket, notification bool) {
	what := shm.TopicNotification
	if !notification {
		what = shm.FirstFlowTopic + shm.Topic(maphash.Comparable(topicSeed, ticket.Queue())%uint64(shm.Topics-shm.FirstFlowTopic))
	}
	m.deferredOn, m.deferredAt = what, m.shared.Events[what].Load()
	if m.retries[what] == nil {
		m.retries[what] = func() {
			m.shared.Events[what].Add(1)
			m.announce(what)
		}
	}
	ticket.Notify(m.retries[what])
}
