package engine

import (
	"context"
	"slices"
)

// waiter is a blocked call.
type waiter struct {
	wake chan struct{}
	// woken says that the call should look again at what it waits for. It is
	// parked if it sleeps, on wake or in the poller, and has not been woken.
	woken, parked bool
	loan          loan
	// mailbox is set if the call is in another process.
	mailbox Mailbox
}

// waitQueue holds the calls that wait for one kind of event.
type waitQueue struct {
	waiting []*waiter
	// watched is the Done channel of a context whose end interrupts the poller.
	// Keeping the watch between calls spares a loop an allocation for each.
	watched   <-chan struct{}
	stopWatch func() bool
}

func (n *Node) newWaiter() *waiter {
	last := len(n.spareWaiters) - 1
	if last < 0 {
		return &waiter{wake: make(chan struct{}, 1)}
	}
	w := n.spareWaiters[last]
	n.spareWaiters = n.spareWaiters[:last]
	return w
}

func (n *Node) freeWaiter(w *waiter) { n.spareWaiters = append(n.spareWaiters, w) }

// wait blocks until q is woken or ctx ends, and may return for no reason. It
// does the node's work meanwhile. The waiter may be nil. It unlocks.
func (n *Node) wait(ctx context.Context, q *waitQueue, w *waiter) {
	if w == nil {
		w = n.newWaiter()
		defer n.freeWaiter(w)
	}
	w.woken = false
	q.waiting = append(q.waiting, w)
	n.waits++
	n.putOffStandby()
	n.flushDirty()
	n.spin(ctx, w)
	if !w.woken && ctx.Err() == nil {
		w.parked = true
		n.parked++
		if n.seat == nil && !n.spinning && !n.polling && !n.closed {
			n.sit(ctx, q, w)
		}
		if !w.woken && ctx.Err() == nil {
			n.sleep(ctx, w)
		}
		n.unpark(w)
	}
	if !w.woken {
		q.waiting = slices.DeleteFunc(q.waiting, func(other *waiter) bool { return other == w })
	}
	n.cover()
}

// sleep leaves the links to someone else. It unlocks.
func (n *Node) sleep(ctx context.Context, w *waiter) {
	n.cover()
	select {
	case <-w.wake: // left over
	default:
	}
	n.unlock()
	select {
	case <-w.wake:
	case <-ctx.Done():
	}
	n.mu.Lock()
}

func (n *Node) unpark(w *waiter) {
	if w.parked {
		w.parked = false
		n.parked--
	}
}

func (n *Node) wake(w *waiter) {
	w.woken = true
	if w.mailbox != nil {
		w.mailbox.Retry()
	}
	if !w.parked {
		return
	}
	n.unpark(w)
	n.wakeups++
	if n.seat != w {
		kick(w.wake)
	} else if n.seatAsleep {
		n.poller.Interrupt()
	}
}

// wakeOne wakes the latest waiter, which is the likeliest to be still running.
func (n *Node) wakeOne(q *waitQueue) {
	last := len(q.waiting) - 1
	n.wake(q.waiting[last])
	q.waiting = q.waiting[:last]
}

func (n *Node) wakeAll(q *waitQueue) {
	for len(q.waiting) > 0 {
		n.wakeOne(q)
	}
}

// watch makes the end of ctx interrupt the poller.
func (n *Node) watch(ctx context.Context, q *waitQueue) {
	if done := ctx.Done(); done != nil && done != q.watched {
		q.unwatch()
		q.watched, q.stopWatch = done, context.AfterFunc(ctx, n.rouseSeat)
	}
}

// rouseSeat is called without mu.
func (n *Node) rouseSeat() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.seatAsleep {
		n.poller.Interrupt()
	}
}

func (q *waitQueue) unwatch() {
	if q.watched != nil {
		q.stopWatch()
		q.watched, q.stopWatch = nil, nil
	}
}
