package shard

import (
	"cmp"
	"context"
	"sync"
	"sync/atomic"

	"github.com/gords/gords/internal/core/wait"
)

// The states of a waiter.
const (
	running int32 = iota // it spins, or is about to
	parked               // its goroutine sleeps, on its channel or in a poller
	woken
)

// waiter is a blocked call.
type waiter struct {
	group   *Group
	partner *Partner
	state   atomic.Int32
	wake    chan struct{}
	// The entry interrupts stays in its queue between calls, which spares each two locks.
	event, interrupts wait.Entry
	// watching is the shard in whose poller it sleeps, if it does.
	watching atomic.Pointer[Shard]
	// done is the channel of a context whose end interrupts that sleep. Keeping
	// the watch between calls spares a loop an allocation for each.
	done      <-chan struct{}
	stopWatch func() bool
}

func (w *waiter) isWoken() bool { return w.state.Load() == woken }

// Wake implements [wait.Waker].
func (w *waiter) Wake() {
	if w.state.Swap(woken) == parked {
		w.group.parked.Add(-1)
		w.group.runnable.Add(1)
		w.group.wakeups.Add(1)
		wait.Kick(w.wake)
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

// Callers is where some blocked calls of a socket sleep. The zero value is ready.
type Callers struct {
	// Interrupts ends the waits of all, as a deadline or Close must.
	Interrupts wait.Queue
	// Partner is that of the socket, or nil. It is set before the first use.
	Partner *Partner

	mu     sync.Mutex // a leaf
	spare  []*waiter
	closed bool
}

// Wait blocks until event or interrupt, a ticket of c.Interrupts, is stale or ctx
// ends. It may return for no reason. Meanwhile the caller does the work of s.
func (c *Callers) Wait(ctx context.Context, event, interrupt wait.Ticket, s *Shard) {
	c.wait(ctx, event, interrupt, s, true)
}

// Sleep is Wait for a caller that leaves the spinning to others.
func (c *Callers) Sleep(ctx context.Context, event, interrupt wait.Ticket, s *Shard) {
	c.wait(ctx, event, interrupt, s, false)
}

func (c *Callers) wait(ctx context.Context, event, interrupt wait.Ticket, s *Shard, maySpin bool) {
	w := c.take(s.group)
	w.state.Store(running)
	interrupt.Add(&w.interrupts)
	event.Add(&w.event)
	if !w.isWoken() {
		s.block(ctx, w, maySpin)
	}
	w.event.Remove()
	c.keep(w)
}

func (c *Callers) take(g *Group) *waiter {
	c.mu.Lock()
	defer c.mu.Unlock()
	if last := len(c.spare) - 1; last >= 0 {
		w := c.spare[last]
		c.spare = c.spare[:last]
		return w
	}
	w := &waiter{group: g, partner: cmp.Or(c.Partner, new(Partner)), wake: make(chan struct{}, 1)}
	w.event.Waker, w.interrupts.Waker = w, w
	return w
}

func (c *Callers) keep(w *waiter) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.spare = append(c.spare, w)
	if c.closed {
		w.unwatchContext()
	}
}

// Close lets go of the contexts that past calls waited under.
func (c *Callers) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	for _, w := range c.spare {
		w.unwatchContext()
	}
}
