// Package wait is the queue on which calls sleep. Each thing that can be waited
// for has its own, so that an event costs only those who wait for it.
//
// A call takes a [Ticket], then tests its condition under whichever lock guards
// that, and then waits with the ticket. A wake-up in between makes the ticket
// stale, and so is not lost. A waiter must expect to be woken for no reason.
package wait

import (
	"sync"
	"sync/atomic"
)

// Waker is told of a wake-up. It is called under locks, and must not block.
type Waker interface{ Wake() }

// Entry is a waiter's place in one queue at a time. One goroutine at a time uses it.
type Entry struct {
	Waker Waker // set before the first use

	queue        atomic.Pointer[Queue] // nil while it is in none
	older, newer *Entry                // guarded by that queue's lock
}

// Queue holds those who wait for one thing. The zero value is empty. Its lock
// comes after all others but a shard's.
type Queue struct {
	version atomic.Uint32
	length  atomic.Int32 // of the entries, and 1 for notify

	mu     sync.Mutex
	newest *Entry
	notify func()
}

// Ticket stands for the next wake-up of a queue.
type Ticket struct {
	queue   *Queue
	version uint32
}

// Ticket costs one load.
func (q *Queue) Ticket() Ticket { return Ticket{q, q.version.Load()} }

// Len returns how many wait.
func (q *Queue) Len() int { return int(q.length.Load()) }

// Busy reports whether anyone waits.
func (q *Queue) Busy() bool { return q.length.Load() > 0 }

// WakeOne wakes the latest waiter, which is the likeliest to be still running. A
// waiter that then leaves the event unused must pass it on.
func (q *Queue) WakeOne() { q.wake(false) }

func (q *Queue) WakeAll() { q.wake(true) }

func (q *Queue) wake(all bool) {
	q.version.Add(1)
	if !q.Busy() {
		return
	}
	q.mu.Lock()
	if q.notify != nil {
		q.length.Add(-1)
		q.notify()
		q.notify = nil
	}
	for more := true; more && q.newest != nil; more = all {
		e := q.newest
		q.unlink(e)
		e.Waker.Wake()
	}
	q.mu.Unlock()
}

func (q *Queue) unlink(e *Entry) {
	if e.older != nil {
		e.older.newer = e.newer
	}
	if e.newer != nil {
		e.newer.older = e.older
	} else {
		q.newest = e.older
	}
	e.older, e.newer = nil, nil
	q.length.Add(-1)
	e.queue.Store(nil)
}

// Queue returns the one that the ticket is of.
func (t Ticket) Queue() *Queue { return t.queue }

// Stale reports whether the queue has been woken since the ticket was taken.
func (t Ticket) Stale() bool { return t.queue.version.Load() != t.version }

// Add has e woken once, at the queue's next wake-up, or now if the ticket is stale.
// The entry is in no queue, or still in this one.
func (t Ticket) Add(e *Entry) {
	if q := t.queue; e.queue.Load() != q {
		q.mu.Lock()
		e.older = q.newest
		if e.older != nil {
			e.older.newer = e
		}
		q.newest = e
		e.queue.Store(q)
		q.length.Add(1)
		q.mu.Unlock()
	}
	if t.Stale() {
		e.Waker.Wake()
	}
}

// Remove takes e out of its queue, if it is in one. A wake-up that was under way
// may still reach it.
func (e *Entry) Remove() {
	q := e.queue.Load()
	if q == nil {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if e.queue.Load() == q {
		q.unlink(e)
	}
}

// Notify is Add for a queue whose one user has no goroutine to block. It has notify
// called once, under locks, and replaces an earlier request.
func (t Ticket) Notify(notify func()) {
	q := t.queue
	q.mu.Lock()
	if q.notify == nil {
		q.length.Add(1)
	}
	q.notify = notify
	q.mu.Unlock()
	if t.Stale() {
		q.WakeOne()
	}
}

// Sleeper is a waiter that selects on a channel.
type Sleeper struct {
	// C gets a token when one of the tickets is stale.
	C       chan struct{}
	entries [3]Entry
}

// NewSleeper returns one that is in no queue.
func NewSleeper() *Sleeper {
	s := &Sleeper{C: make(chan struct{}, 1)}
	for i := range s.entries {
		s.entries[i].Waker = s
	}
	return s
}

// Join has s wait for up to three tickets, until Leave.
func (s *Sleeper) Join(tickets ...Ticket) {
	select {
	case <-s.C: // left over
	default:
	}
	for i, t := range tickets {
		t.Add(&s.entries[i])
	}
}

// Wake implements [Waker].
func (s *Sleeper) Wake() { Kick(s.C) }

// Leave takes s out of its queues, after which it may join others.
func (s *Sleeper) Leave() {
	for i := range s.entries {
		s.entries[i].Remove()
	}
}

// Kick leaves a token in a channel of capacity one.
func Kick(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
