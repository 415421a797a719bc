package engine

import (
	"context"
	"net/netip"
	"runtime"
	"slices"

	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/pace"
)

// Mailbox is the way to a port's owner in another process. Its methods are called
// with the node's lock, and never block.
type Mailbox interface {
	// Put adds a datagram, and reports whether there was room.
	Put(from netip.AddrPort, cookie mr.Cookie, arrived int64, data []byte) bool
	// Collect returns what the owner has read since it was last asked, in bytes
	// as the read buffer counts them.
	Collect() (datagrams, bytes int)
	// Deliver shows the owner what was put. Unless bytes is zero, it asks for
	// [Proxy.Refill] at the latest when the owner has read that many beyond those
	// collected. With backlog, there are datagrams that Put had no room for.
	Deliver(bytes int, backlog bool)
	// Revoke tells the owner to stop using the credit that it has.
	Revoke()
	// Retry tells the owner that a call which had to wait may succeed now.
	Retry()
}

// Proxy acts for a port's owner in another process, from one goroutine. No call
// on it or on its port waits, but for Idle and Close: where one would, it fails
// with ErrFull, ErrCongested or ErrEmpty, and [Mailbox.Retry] follows.
type Proxy struct {
	Port    *Port
	mailbox Mailbox
	// held counts the datagrams in the mailbox, and heldBytes their part of
	// Port.unread. deliveries only counts, so that a change shows activity.
	held, heldBytes int
	deliveries      uint
	// credit limits all flows together, as flow.credit does each.
	credit int
	// covered is set while a datagram that has credit is being queued.
	covered bool
	// These stand for the owner in the port's wait queues.
	writer, notified waiter
	pace             pace.Pace
}

// Proxy diverts what the port receives to m.
func (p *Port) Proxy(m Mailbox) *Proxy {
	n := p.node
	n.mu.Lock()
	defer n.unlock()
	x := &Proxy{Port: p, mailbox: m, pace: pace.New(n.config.Spin, n.config.BusyPoll)}
	x.writer, x.notified = waiter{woken: true, mailbox: m}, waiter{woken: true, mailbox: m}
	p.proxy, n.proxies = x, append(n.proxies, x)
	x.refill()
	return x
}

// enlist has w woken, and so the owner told, as a blocked call in q would be.
func enlist(q *waitQueue, w *waiter) {
	if w.woken {
		w.woken = false
		q.waiting = append(q.waiting, w)
	}
}

// Admit judges a plain datagram as a send would. It returns how many bytes, that
// one's included, may go to the destination through SendOnCredit.
func (x *Proxy) Admit(to netip.AddrPort, size int, flags endpoint.Flags) (credit int, err error) {
	p, n := x.Port, x.Port.node
	n.mu.Lock()
	defer n.unlock()
	f, c, err := p.admit(context.Background(), &endpoint.Outgoing{To: to, Flags: flags}, size)
	if err != nil {
		return 0, err
	}
	// This is the rule of hasRoom, solved for what the flow may add.
	credit = (p.writeBuffer - p.unacknowledged - f.queued) / 2
	if target := n.port(f.to.Port()); c == nil && target != nil {
		credit = min(credit, target.readBuffer-target.unread)
	}
	credit = max(credit, overhead+size)
	f.usedAt, f.credit, x.credit = n.clock, credit, credit
	return credit, nil
}

// SendOnCredit queues datagrams of one segment, which their owner takes to be
// sent, even if their destination has become congested since. One that has no
// credit and cannot be queued fails as undelivered.
func (x *Proxy) SendOnCredit(batch []endpoint.Outgoing) {
	n := x.Port.node
	n.mu.Lock()
	defer n.unlock()
	var last *conn
	for len(batch) > 0 {
		c, queued := x.sendRun(batch)
		if queued == 0 {
			c, queued = x.sendOne(&batch[0]), 1
		}
		if batch = batch[queued:]; c != nil {
			c.schedule()
			last = c
		}
	}
	if last != nil {
		n.pushBatch(last)
	}
}

// sendRun queues the first datagrams of batch that can form a run.
func (x *Proxy) sendRun(batch []endpoint.Outgoing) (c *conn, queued int) {
	p, to := x.Port, batch[0].To
	f := p.openRun(to, len(batch[0].Data))
	if f == nil {
		return nil, 0
	}
	for queued < len(batch) && batch[queued].To == to && p.run.Add(batch[queued].Data) {
		queued++
	}
	if queued > 0 {
		f.credit, x.credit = f.credit-p.run.used, x.credit-p.run.used
		p.closeRun(f)
	}
	return f.conn, queued
}

// sendOne returns the connection that has to write m, if any. It unlocks.
func (x *Proxy) sendOne(m *endpoint.Outgoing) *conn {
	p, cost := x.Port, overhead+len(m.Data)
	f, err := p.flowTo(m.To)
	if x.covered = err == nil && min(f.credit, x.credit) >= cost; x.covered {
		f.credit, x.credit = f.credit-cost, x.credit-cost
	}
	c, err := p.send(context.Background(), m)
	if x.covered = false; err != nil {
		p.node.count(sendFailUndelivered)
		p.recordFailure(m.To, endpoint.Undelivered)
	}
	// The peer will defer this one too. Were the parked ones sent again before
	// it has joined them, it could overtake them later.
	if c != nil && len(c.parked) > 0 && c.parked[f.to.Port()] != nil {
		c.parked[f.to.Port()].barrier = c.lastSeq
	}
	return c
}

// revokeCredit makes the senders in other processes ask again, because a
// destination may have become congested.
func (n *Node) revokeCredit() {
	for _, x := range n.proxies {
		x.mailbox.Revoke()
	}
}

// Set is [Port.Set], and tells the owner what follows from it.
func (x *Proxy) Set(option endpoint.Option, value int64) error {
	return x.Port.locked(func() error {
		defer x.refill()
		x.mailbox.Revoke()
		return x.Port.set(option, value)
	})
}

// StartFlush returns the epoch to ask Flushed about.
func (x *Proxy) StartFlush() (epoch uint32) {
	x.Port.node.mu.Lock()
	defer x.Port.node.unlock()
	return x.Port.startFlush()
}

// Flushed ends a flush as [Port.Flush] does, or fails with ErrFull.
func (x *Proxy) Flushed(epoch uint32) ([]endpoint.Failure, error) {
	p := x.Port
	p.node.mu.Lock()
	defer p.node.unlock()
	if !p.epochs.FinishedBefore(epoch) {
		enlist(&p.writers, &x.writer)
		return nil, endpoint.ErrFull
	}
	return p.takeFailures(), nil
}

// NextNotification takes a notification, or fails with ErrEmpty.
func (x *Proxy) NextNotification() (endpoint.Notification, error) {
	p := x.Port
	p.node.mu.Lock()
	if p.notifications.Len() == 0 {
		defer p.node.unlock()
		enlist(&p.notified, &x.notified)
		return endpoint.Notification{}, endpoint.ErrEmpty
	}
	p.node.unlock()
	return p.RecvNotification(context.Background(), endpoint.DontWait)
}

// Refill takes note of what the owner has read, and hands it more.
func (x *Proxy) Refill() {
	x.Port.node.mu.Lock()
	defer x.Port.node.unlock()
	x.Port.updateCongestion()
	x.refill()
}

func (x *Proxy) refill() {
	p, n := x.Port, x.Port.node
	for p.arrivals.Len() > 0 {
		a := p.arrivals.At(0)
		if !x.mailbox.Put(netip.AddrPortFrom(n.source(a), a.port), a.cookie, a.arrived, a.bytes()) {
			break
		}
		x.held, x.heldBytes = x.held+1, x.heldBytes+overhead+a.len()
		x.deliveries++
		if !a.advance() {
			a.block.release()
			p.arrivals.Pop()
		}
	}
	backlog, enough := p.arrivals.Len() > 0, 0
	if n.congestion.Congested(p.number) {
		enough = p.unread - (p.readBuffer-1)/2
	} else if backlog {
		enough = x.heldBytes
	}
	x.mailbox.Deliver(enough, backlog)
}

// settle takes what the owner has read off the port's account. It is put off
// until the figure matters, because asking costs a cache miss.
func (x *Proxy) settle() {
	datagrams, bytes := x.mailbox.Collect()
	x.forget(datagrams, bytes)
	x.Port.node.counters.add(recvDelivered, datagrams)
	x.Port.node.counters.add(copyToUser, max(bytes-datagrams*overhead, 0))
}

func (x *Proxy) forget(datagrams, bytes int) {
	x.held, x.heldBytes = x.held-datagrams, x.heldBytes-bytes
	x.Port.unread -= bytes
	x.Port.node.counters.add(recvBytesFreed, max(bytes-datagrams*overhead, 0))
}

// Idle does the node's work, as a blocked call would, until hasWork reports true
// or that no longer seems worth it. Then it calls sleep, without the node's lock,
// and has the links read meanwhile.
func (x *Proxy) Idle(hasWork func() bool, sleep func()) {
	n := x.Port.node
	n.mu.Lock()
	defer n.unlock()
	n.waits++
	n.flushDirty()
	if x.spin(hasWork) {
		// We will be back in microseconds, so even sleepers can do with the timer.
		n.standBy()
		return
	}
	n.parked++
	n.cover()
	n.unlock()
	sleep()
	n.mu.Lock()
	n.parked--
	n.cover()
}

// spin reports whether there is work. Unlike a call in this process, it has to
// leave the core to its owner. It unlocks.
func (x *Proxy) spin(hasWork func() bool) bool {
	n := x.Port.node
	if n.spinning || !x.pace.Begin() {
		return false
	}
	n.spinning = true
	defer func() { n.spinning = false }()
	n.arm(false)
	for round := 1; ; round++ {
		wakeups, deliveries := n.wakeups, x.deliveries
		n.putOffStandby()
		if !n.polling && len(n.links) > 0 {
			n.step()
		}
		n.flushDirty()
		if x.deliveries != deliveries {
			x.pace.Succeed()
			x.pace.Begin()
		}
		woke := n.wakeups != wakeups
		n.unlock()
		if woke || round%pace.GoschedEvery == 0 {
			runtime.Gosched()
		}
		again := hasWork() || x.pace.Yield()
		n.mu.Lock()
		if hasWork() {
			x.pace.Succeed()
			return true
		}
		if !again {
			return false
		}
	}
}

// Close is [Port.Close], and stops lingering when ctx ends. The mailbox is not
// used afterwards.
func (x *Proxy) Close(ctx context.Context) (failures []endpoint.Failure, err error) {
	p, n := x.Port, x.Port.node
	err = p.locked(func() error {
		x.settle()
		n.counters.add(recvDropUnread, x.held)
		x.forget(x.held, x.heldBytes)
		p.proxy, n.proxies = nil, slices.DeleteFunc(n.proxies, func(other *Proxy) bool { return other == x })
		p.beginClose()
		failures = p.finishClose(ctx)
		return nil
	})
	return failures, err
}
