package engine

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/pace"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/core/wire"
)

// Mailbox is the way to a port's owner in another process. Its methods are called
// under locks, and never block.
type Mailbox interface {
	inbox.Mailbox
	// Revoke tells the owner to stop using the allowance that it has. Any goroutine may call it at any time.
	Revoke()
	// Defer comes from a call that would have to wait, and that may succeed once the
	// ticket is stale. It says whether that is for a notification, or else for a flow.
	Defer(ticket wait.Ticket, notification bool)
}

// Proxy acts for a port's owner in another process, from one goroutine. No call on it
// or on its port waits, but for Idle and those that close it. Where one would, it calls
// [Mailbox.Defer] and fails with ErrFull, ErrCongested or ErrEmpty.
type Proxy struct {
	Port    *Port
	mailbox Mailbox
	// allowance is what the owner may still send without asking.
	allowance int
	held      heldFlows
	pace      pace.Pace
	// batches has, by token, those whose notification has not been taken.
	batches map[uint64]*batch

	mu sync.Mutex // a leaf
	// failures are kept by the epoch of their datagrams, by which the owner tells
	// which of its flushes they concern.
	failures map[uint32][]endpoint.Failure
}

// Proxy diverts what the port receives to m. It comes before any other call.
func (p *Port) Proxy(m Mailbox) *Proxy {
	x := &Proxy{Port: p, mailbox: m, pace: pace.New(p.node.config.Spin, p.node.config.BusyPoll), failures: map[uint32][]endpoint.Failure{}}
	x.batches = map[uint64]*batch{}
	p.account.RevokeAllowance, p.account.Divert = m.Revoke, x.fail
	p.retry = func(t wait.Ticket) { m.Defer(t, t.Queue() == &p.account.Notified) }
	p.inbox.Forward(m)
	return x
}

func (x *Proxy) fail(epoch uint32, f endpoint.Failure) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.failures[epoch] = endpoint.AddFailures(x.failures[epoch], f)
}

// TakeFailures offers take those of each epoch, and reports whether it took all.
func (x *Proxy) TakeFailures(take func(epoch uint32, failures []endpoint.Failure) bool) bool {
	x.mu.Lock()
	defer x.mu.Unlock()
	maps.DeleteFunc(x.failures, take)
	return len(x.failures) == 0
}

// Admit judges a plain datagram as a send would. It returns how many bytes, that
// one's included, may go to the destination through SendOnAllowance.
func (x *Proxy) Admit(to address.Socket, size int, flags endpoint.Flags) (allowance int, err error) {
	_, err = x.Port.admit(context.Background(), &endpoint.Outgoing{To: to, Flags: flags}, size, func(f *path.Flow, mode path.Mode) (err error) {
		if allowance, err = f.Allowance(size, mode); err == nil {
			x.allowance = allowance
		}
		return err
	})
	return allowance, err
}

// Bypass is [inbox.Inbox.Bypass] for a port of this node that Admit has just let the
// owner send to. It also requires that nothing for that port is still queued here.
func (x *Proxy) Bypass(to address.Socket) (readBuffer int, now bool) {
	p := x.Port
	f, in := p.knownFlow(to), p.node.env.Inboxes.At(to.Port)
	if f == nil || in == nil {
		return 0, false
	}
	drained := f.Flushed(p.account.Epoch.Load() + 1)
	readBuffer, now = in.Bypass(p.Addr(), p.narrowed())
	return readBuffer, now && drained
}

// SendOnAllowance queues datagrams, which their owner takes to be sent, even if their
// destination has become congested since. One that has no allowance and cannot be
// queued fails as undelivered. They may wait for Push.
func (x *Proxy) SendOnAllowance(to address.Socket, payloads [][]byte) {
	for len(payloads) > 0 {
		queued := x.sendRun(to, payloads)
		if queued == 0 {
			queued = 1
			x.sendOne(&endpoint.Outgoing{Payload: endpoint.Payload{Data: payloads[0]}, To: to})
		}
		payloads = payloads[queued:]
	}
}

// Push gets what SendOnAllowance has queued on its way.
func (x *Proxy) Push() { x.held.push() }

func cost(payload []byte) int { return wire.HeaderLen + len(payload) }

// sendRun queues the first datagrams that can form a run.
func (x *Proxy) sendRun(to address.Socket, payloads [][]byte) (queued int) {
	if f := x.Port.knownFlow(to); f != nil {
		f.SendRun(len(payloads[0]), path.Mode{Prepaid: true, Held: true}, func(run *sendq.Run) {
			for ; queued < len(payloads) && x.allowance >= cost(payloads[queued]) && run.Add(payloads[queued]); queued++ {
				x.allowance -= cost(payloads[queued])
			}
		})
		x.held.add(f)
	}
	return queued
}

func (x *Proxy) sendOne(m *endpoint.Outgoing) {
	prepaid := x.allowance >= cost(m.Data)
	if prepaid {
		x.allowance -= cost(m.Data)
	}
	f, err := x.Port.admit(context.Background(), m, len(m.Data), func(f *path.Flow, _ path.Mode) error {
		return f.Send(m, sendq.Ticket{}, path.Mode{Prepaid: prepaid, Held: prepaid})
	})
	if err != nil {
		x.Port.account.FailSent(x.Port.account.Epoch.Load(), m.To, endpoint.Undelivered, 1)
	} else {
		x.held.add(f)
	}
}

// StartAtomic queues an operation, which ends in a notification with the token.
// Withdrawing it after that does nothing.
func (x *Proxy) StartAtomic(a endpoint.Atomic, token uint64) (withdraw func(), err error) {
	result := new(sendq.Result)
	f, err := x.Port.startAtomic(context.Background(), &endpoint.Outgoing{To: a.To, Flags: endpoint.Notify, Token: token}, a, result)
	return func() { f.Withdraw(endpoint.Canceled, result) }, err
}

// Set is [Port.Set], and tells the owner what follows from it.
func (x *Proxy) Set(option endpoint.Option, value int64) error {
	x.mailbox.Revoke()
	return x.Port.Set(option, value)
}

// Flush moves the port to the owner's present epoch. It fails with ErrFull while a
// datagram from before the awaited epoch has no fate.
func (x *Proxy) Flush(awaited, present uint32) error {
	p := x.Port
	if p.account.Epoch.Load() != present {
		p.mu.Lock()
		p.askAcks()
		p.account.Epoch.Store(present)
		p.mu.Unlock()
	}
	return p.awaitEpoch(context.Background(), awaited)
}

// NextNotification takes a notification, or fails with ErrEmpty.
func (x *Proxy) NextNotification() (endpoint.Notification, error) {
	n, err := x.Port.RecvNotification(context.Background(), 0)
	if err == nil {
		x.forgetBatch(&n)
	}
	return n, err
}

// Refill finds out what the owner has read, and hands it more.
func (x *Proxy) Refill() { x.Port.inbox.Refill() }

// Idle is [shard.Shard.Idle].
func (x *Proxy) Idle(hasWork func() bool, sleep func()) {
	x.Port.shard().Idle(&x.Port.inbox.Partner, &x.pace, x.Port.inbox.Forwarded, hasWork, sleep)
}

// Watch makes a peer one of those that the port's monitor tells of, as a send to it would.
func (x *Proxy) Watch(peer address.Node) error {
	p := x.Port
	to, err := p.destination(peer.Socket(0))
	if err != nil || p.isOwn(to.Node()) {
		return err
	}
	f := p.newFlow(to)
	presence, err := p.node.peers.AddFlow(f)
	if err == nil {
		p.inbox.Monitor.Add(presence)
		f.Retire()
	}
	return err
}

// Incarnation returns that of a peer, or 0 if it is not known. It also works after Release.
func (x *Proxy) Incarnation(peer address.Node) uint64 {
	return x.Port.node.peers.Incarnation(x.Port.narrowed(), peer)
}

// A proxy closes in steps: Evacuate if the owner is to get what is queued, then
// Shut, Disown if the owner has gone, Linger, and Release. Only the last is a must.

// Evacuate repeats [inbox.Inbox.Evacuate] until it is done or ctx ends.
func (x *Proxy) Evacuate(ctx context.Context, enlarge func(bytes int)) {
	for !x.Port.inbox.Evacuate(enlarge) && ctx.Err() == nil {
		time.Sleep(time.Millisecond) // a device is invalidating a key
	}
}

// Shut ends all sending and receiving, and returns the port's linger time.
func (x *Proxy) Shut() time.Duration {
	x.Port.beginClose()
	return x.Port.linger
}

// Disown frees the port's regions and its number, while its datagrams stay on their way.
func (x *Proxy) Disown() {
	x.Port.endRegions()
	x.Port.node.unbind(x.Port, true)
}

// Linger waits until all that was sent has its fate, ctx ends or the time is up, and
// returns the bytes that are left.
func (x *Proxy) Linger(ctx context.Context, limit time.Duration) int {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	x.Port.awaitFates(ctx)
	return x.Port.account.Unacknowledged()
}

// Release fails what is left, and returns all that the owner has not been told.
// The mailbox is not used afterwards.
func (x *Proxy) Release() (unread []endpoint.Notification, failures []endpoint.Failure) {
	p := x.Port
	p.beginClose()
	x.endBatches()
	p.release()
	for p.account.HasNotification() {
		n, _ := p.account.NextNotification()
		wasBatch := x.forgetBatch(&n) // whose call has failed with the port
		if !wasBatch {
			unread = append(unread, n)
		}
	}
	x.TakeFailures(func(_ uint32, some []endpoint.Failure) bool {
		failures = endpoint.AddFailures(failures, some...)
		return true
	})
	return unread, failures
}
