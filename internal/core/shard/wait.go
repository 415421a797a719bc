package shard

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
)

// The states of a waiter.
const (
	running int32 = iota // it spins, or is about to
	parked               // it sleeps, on its channel or in a poller
	woken
)

// waiter is a blocked call.
type waiter struct {
	group *Group
	state atomic.Int32
	wake  chan struct{}
	// watching is the shard in whose poller it sleeps, if it does.
	watching atomic.Pointer[Shard]
	// done is the channel of a context whose end interrupts that sleep. Keeping
	// the watch between calls spares a loop an allocation for each.
	done      <-chan struct{}
	stopWatch func() bool
}

func (w *waiter) isWoken() bool { return w.state.Load() == woken }

func (w *waiter) signal() {
	if w.state.Swap(woken) == parked {
		w.group.parked.Add(-1)
		w.group.runnable.Add(1)
		w.group.wakeups.Add(1)
		kick(w.wake)
		w.interrupt()
	}
}

func (w *waiter) interrupt() {
	if s := w.watching.Load(); s != nil && s.asleep.Load() {
		s.poller.Interrupt()
	}
}

func (w *waiter) watchContext(ctx context.Context) {
	if done := ctx.Done(); done != nil && done != w.done {
		w.unwatchContext()
		w.done, w.stopWatch = done, context.AfterFunc(ctx, w.interrupt)
	}
}

func (w *waiter) unwatchContext() {
	if w.done != nil {
		w.stopWatch()
		w.done, w.stopWatch = nil, nil
	}
}

// kick leaves a token in a channel of capacity one.
func kick(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// WaitQueue holds the calls that wait for one kind of event. A call reads the
// Version, tests its condition under whichever lock guards that, and then waits
// for the version to change. The zero value is empty, and its lock is a leaf.
type WaitQueue struct {
	version atomic.Uint32
	length  atomic.Int32 // of waiting, and 1 for notify

	mu             sync.Mutex
	waiting, spare []*waiter
	notify         func()
	closed         bool
}

func (q *WaitQueue) Version() uint32 { return q.version.Load() }

// Busy reports whether anyone waits.
func (q *WaitQueue) Busy() bool { return q.length.Load() > 0 }

// WakeOne wakes the latest waiter, which is the likeliest to be still running.
func (q *WaitQueue) WakeOne() { q.wake(false) }

func (q *WaitQueue) WakeAll() { q.wake(true) }

func (q *WaitQueue) wake(all bool) {
	if q.version.Add(1); !q.Busy() {
		return
	}
	if q.mu.Lock(); q.notify != nil {
		q.length.Add(-1)
		q.notify()
		q.notify = nil
	}
	for more := true; more && len(q.waiting) > 0; more = all {
		last := len(q.waiting) - 1
		q.waiting[last].signal()
		q.waiting = q.waiting[:last]
		q.length.Add(-1)
	}
	q.mu.Unlock()
}

// Notify is Wait for a caller that cannot: it has notify called once, under
// locks, when the queue is past the given version.
func (q *WaitQueue) Notify(version uint32, notify func()) {
	q.mu.Lock()
	if q.notify == nil {
		q.length.Add(1)
	}
	q.notify = notify
	q.mu.Unlock()
	if q.Version() != version {
		q.WakeOne()
	}
}

// Wait blocks until the queue is past the given version or ctx ends, and may
// return for no reason. Meanwhile the caller does the work of s.
func (q *WaitQueue) Wait(ctx context.Context, version uint32, s *Shard) {
	w := q.add(s.group)
	if q.Version() == version {
		s.block(ctx, w)
	}
	q.remove(w)
}

func (q *WaitQueue) add(g *Group) (w *waiter) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if last := len(q.spare) - 1; last >= 0 {
		w, q.spare = q.spare[last], q.spare[:last]
	} else {
		w = &waiter{group: g, wake: make(chan struct{}, 1)}
	}
	w.state.Store(running)
	q.waiting = append(q.waiting, w)
	q.length.Add(1)
	return w
}

func (q *WaitQueue) remove(w *waiter) {
	if q.mu.Lock(); !w.isWoken() {
		i := slices.Index(q.waiting, w)
		q.waiting = slices.Delete(q.waiting, i, i+1)
		q.length.Add(-1)
	}
	if q.spare = append(q.spare, w); q.closed {
		w.unwatchContext()
	}
	q.mu.Unlock()
}

// Close lets go of the contexts that past calls waited under.
func (q *WaitQueue) Close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	for _, w := range q.spare {
		w.unwatchContext()
	}
}
