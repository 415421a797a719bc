package attach

import (
	"hash/maphash"
	"net/netip"
	"sync/atomic"

	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/mr"
)

// mailbox is how the engine reaches a client. The methods of [inbox.Mailbox] are
// called under the inbox's lock, which guards the ring and its tallies.
type mailbox struct {
	shared *shared
	bell   bell
	// rung wakes the session's goroutine.
	rung chan struct{}

	out producer
	// put and collected are the tallies of what went into the ring, and of what
	// the engine knows to have left it.
	put, collected uint64
	backlog        bool
	// overflowing means that out is no longer the shared ring.
	overflowing bool

	// These belong to the session's goroutine. The last call that would have waited
	// did so on that topic, at that count of events.
	deferredOn topic
	deferredAt uint32
	retries    [topics]func()

	spent spentRegions
	party *party
}

var _ engine.Mailbox = (*mailbox)(nil)

// announce wakes the client if it waits for what has happened.
func (m *mailbox) announce(what topic) {
	bit := uint64(1) << what
	if m.shared.awaited.Load()&bit == 0 {
		return
	}
	m.shared.awaited.And(^bit)
	unheard := m.shared.announced.Or(bit)
	if unheard == 0 {
		m.bell.ring()
	}
}

func (m *mailbox) Put(from netip.AddrPort, cookie mr.Cookie, arrived int64, data []byte) bool {
	body := m.spent.announce(&m.out, arrivalSize+len(data))
	if body == nil {
		return false
	}
	*overlay[arrival](body) = arrival{cookie: cookie, arrived: arrived, from: packAddress(from)}
	copy(body[arrivalSize:], data)
	m.put += tally(len(data))
	return true
}

// overflow makes all further records go to private memory, which has room for a queue of that size.
func (m *mailbox) overflow(bytes int) {
	if !m.overflowing {
		m.overflowing = true
		room := make([]byte, 2*bytes+(maxSpent+1)*spendingSize)
		m.out = newProducer(room, new(atomic.Uint64), new(atomic.Uint64))
	}
}

func (m *mailbox) Collect() (datagrams, bytes int) {
	taken := m.shared.taken.Load()
	fresh, held := taken-m.collected, m.put-m.collected
	if fresh>>32 > held>>32 || uint32(fresh) > uint32(held) {
		return 0, 0 // a lie congests the liar's port
	}
	m.collected = taken
	return int(fresh >> 32), int(uint32(fresh))
}

func (m *mailbox) Deliver(bytes int, backlog bool) {
	fresh := m.out.publishAny()
	if fresh {
		m.announce(awaitDatagram)
	}
	if backlog != m.backlog {
		m.backlog = backlog
		setFlag(&m.shared.backlog, backlog)
	}
	if bytes > 0 {
		m.party.revokePermits()
	}
	// A client that has far to go is heard four times for each turn of the ring.
	bytes = min(bytes, ringSize/4, int(uint32(m.put-m.collected)))
	if bytes <= 0 {
		return
	}
	mark := markSet | uint64(uint32(m.collected)+uint32(bytes))
	if old := m.shared.mark.Load(); old == markReached || passed(old, mark) {
		return // we will hear sooner
	}
	m.shared.mark.Store(mark)
	if passed(mark, m.shared.taken.Load()) {
		m.shared.mark.Store(markReached)
		wait.Kick(m.rung)
	}
}

func (m *mailbox) Bypassed() int { return m.party.unread() }

func (m *mailbox) Revoke() { m.shared.revocations.Add(1) }

var topicSeed = maphash.MakeSeed()

// Defer gives each queue one topic, since a queue keeps only the latest request.
func (m *mailbox) Defer(ticket wait.Ticket, notification bool) {
	what := awaitEvent
	if !notification {
		what = firstFlowTopic + topic(maphash.Comparable(topicSeed, ticket.Queue())%uint64(topics-firstFlowTopic))
	}
	m.deferredOn, m.deferredAt = what, m.shared.events[what].Load()
	if m.retries[what] == nil {
		m.retries[what] = func() {
			m.shared.events[what].Add(1)
			m.announce(what)
		}
	}
	ticket.Notify(m.retries[what])
}
