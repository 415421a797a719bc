package sim

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/gords/gords/internal/core/account"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/mr"
)

// loopPort makes the calls on an account, an inbox and flows that [engine.Port] does.
// A blocked call goes on only when those wake it, so that a lost wake-up shows.
type loopPort struct {
	node     *loopNode
	number   uint16
	account  account.Account
	inbox    *inbox.Inbox
	loopback *path.Path
	flows    []*path.Flow
	blocked  map[*shard.WaitQueue][]*program

	monitor, released bool
	linger            time.Duration
}

func (n *loopNode) bind(number uint16) (port, error) {
	p := &loopPort{
		node: n, number: number, inbox: inbox.New(number, 4<<20, &n.inboxes, &n.counters),
		loopback: path.NewLoopback(&n.env), blocked: map[*shard.WaitQueue][]*program{},
	}
	p.account.Counters, p.inbox.Monitor.Account = &n.counters, &p.account
	p.account.Limit.Store(8 << 20)
	n.ports = append(n.ports, p)
	n.inboxes.Set(number, p.inbox)
	return p, nil
}

func (p *loopPort) Set(option endpoint.Option, value int64) error {
	switch option {
	case endpoint.ReadBuffer:
		p.inbox.SetLimit(int(value))
	case endpoint.WriteBuffer:
		p.account.Limit.Store(value)
	case endpoint.Linger:
		p.linger = time.Duration(value)
	case endpoint.CongestionMonitor:
		p.monitor = value != 0
	case endpoint.PeerMonitor:
		p.inbox.Monitor.Set(value != 0)
	}
	return nil
}

func (p *loopPort) Connect(peer netip.AddrPort) error {
	p.inbox.Connect(peer)
	return nil
}

// waitFor blocks until q shows that a condition holds, and reports whether that was
// before the deadline, unless that is the zero value.
func (p *loopPort) waitFor(q *shard.WaitQueue, deadline time.Time, condition func() bool) bool {
	l := p.node.loop
	for first := true; ; first = false {
		version := q.Version()
		switch {
		case condition():
			return true
		case deadline.IsZero():
		case time.Until(deadline) <= 0:
			return false
		case first:
			l.after(time.Until(deadline), q.WakeAll)
		}
		p.blocked[q] = append(p.blocked[q], l.current)
		q.Notify(version, func() {
			for _, waiting := range p.blocked[q] {
				waiting.wake()
			}
			p.blocked[q] = p.blocked[q][:0]
		})
		l.block()
	}
}

func wouldWait(err error) bool {
	return errors.Is(err, endpoint.ErrEmpty) || errors.Is(err, endpoint.ErrFull) || errors.Is(err, endpoint.ErrCongested)
}

func (p *loopPort) await(ctx context.Context, q *shard.WaitQueue, flags endpoint.Flags, try func() error) (err error) {
	deadline, _ := ctx.Deadline() // a timer of its own ends the context, which the loop does not order
	if !p.waitFor(q, deadline, func() bool {
		if err = net.ErrClosed; !p.account.Closed.Load() {
			err = try()
		}
		return !wouldWait(err) || flags&endpoint.DontWait != 0
	}) {
		return context.DeadlineExceeded
	}
	return err
}

func (p *loopPort) knownFlow(to netip.AddrPort) *path.Flow {
	if i := slices.IndexFunc(p.flows, func(f *path.Flow) bool { return f.To == to }); i >= 0 {
		return p.flows[i]
	}
	return nil
}

func (p *loopPort) flowTo(to netip.AddrPort) *path.Flow {
	if f := p.knownFlow(to); f != nil {
		return f
	}
	f := path.NewFlow(&p.account, p.number, to, 0)
	if p.flows = append(p.flows, f); to.Port() == wire.PingPort {
		p.inbox.ExpectPongs()
	}
	if to.Addr() == p.node.env.Addr {
		p.loopback.Add(f)
	} else {
		peer := p.node.peer(to.Addr())
		peer.Add(f)
		p.inbox.Monitor.Add(peer.Presence())
	}
	return f
}

func (p *loopPort) tick() {
	p.inbox.Tick()
	p.flows = slices.DeleteFunc(p.flows, (*path.Flow).Tick)
	p.loopback.Tick()
}

func (p *loopPort) SendPlain(to netip.AddrPort, payload []byte) bool {
	f := p.knownFlow(to)
	return f != nil && f.SendPlain(payload)
}

func (p *loopPort) SendRun(to netip.AddrPort, size int, fill func(*engine.Run)) {
	if f := p.knownFlow(to); f != nil {
		f.SendRun(size, path.Mode{}, fill)
	}
}

func (p *loopPort) Send(ctx context.Context, m endpoint.Outgoing) error {
	return p.send(ctx, &m, nil, false)
}

func (p *loopPort) SendBatch(ctx context.Context, batch []endpoint.Outgoing) (sent int, err error) {
	defer p.push()
	for ; sent < len(batch); sent++ {
		if err = p.send(ctx, &batch[sent], nil, true); err != nil {
			break
		}
	}
	return sent, err
}

func (p *loopPort) push() {
	for _, f := range p.flows {
		f.Push()
	}
}

func (p *loopPort) send(ctx context.Context, m *endpoint.Outgoing, result *sendq.Result, held bool) error {
	t, expires, alarmed := sendq.Ticket{Result: result}, !m.Expiry.IsZero(), false
	if expires {
		t.Expiry = max(p.node.env.Now()+time.Until(m.Expiry), 1)
	}
	blocks := m.Flags&endpoint.DontWait == 0
	return p.await(ctx, &p.account.Writers, m.Flags, func() error {
		err := p.flowTo(m.To).Send(m, t, path.Mode{Blocks: blocks, Monitor: !blocks && p.monitor, Held: held})
		if err != nil && held {
			p.push()
		}
		switch {
		case !expires || !wouldWait(err):
		case time.Until(m.Expiry) <= 0:
			p.node.counters.Inc(stats.SendFailExpired)
			return endpoint.ErrExpired
		case blocks && !alarmed:
			alarmed = true
			p.node.loop.after(time.Until(m.Expiry), p.account.Writers.WakeAll)
		}
		return err
	})
}

// awaitFates blocks a call until a condition holds that a fate brings about.
func (p *loopPort) awaitFates(ctx context.Context, condition func() bool) error {
	return p.await(ctx, &p.account.Writers, 0, func() error {
		if !condition() {
			return endpoint.ErrFull
		}
		return nil
	})
}

func (p *loopPort) Atomic(ctx context.Context, a endpoint.Atomic) (old uint64, status endpoint.Status, err error) {
	done := false
	result := &sendq.Result{Atomic: a, Done: func(fate endpoint.Status) { status, done = fate, true }}
	if err := p.send(ctx, &endpoint.Outgoing{To: a.To}, result, false); err != nil {
		return 0, 0, err
	}
	f := p.knownFlow(a.To)
	if err := p.awaitFates(ctx, func() bool { return done }); err != nil {
		if f.Withdraw(endpoint.Canceled, result); status != endpoint.Delivered {
			return 0, 0, err
		}
	}
	return result.Old, status, nil
}

func (p *loopPort) askAcks() {
	for _, f := range p.flows {
		f.AskAck()
	}
}

func (p *loopPort) Flush(ctx context.Context) ([]endpoint.Failure, error) {
	p.askAcks()
	epoch := p.account.Epoch.Add(1)
	err := p.awaitFates(ctx, func() bool {
		return !slices.ContainsFunc(p.flows, func(f *path.Flow) bool { return !f.Flushed(epoch) })
	})
	failures, _ := p.account.TakeFailures(false)
	return failures, err
}

func (p *loopPort) Cancel(to netip.AddrPort) error {
	if p.account.Closed.Load() {
		return net.ErrClosed
	}
	if f := p.knownFlow(to); f != nil {
		f.Withdraw(endpoint.Canceled, nil)
	}
	return nil
}

func (p *loopPort) RecvNotification(ctx context.Context, flags endpoint.Flags) (n endpoint.Notification, err error) {
	err = p.await(ctx, &p.account.Notified, flags, func() (err error) {
		n, err = p.account.NextNotification()
		return err
	})
	return n, err
}

func (p *loopPort) RecvPlain(buf []byte) (netip.AddrPort, int) { return p.inbox.TakePlain(buf) }

func (p *loopPort) RecvRuns(take func(*engine.Arrived)) bool { return p.inbox.TakeRuns(take) }

func (p *loopPort) Recv(ctx context.Context, into endpoint.Payload, flags endpoint.Flags) (r endpoint.Receipt, err error) {
	var taken, posted bool
	err = p.await(ctx, &p.inbox.Readers, flags, func() error {
		if taken, posted = posted && p.inbox.Unpost(&r), false; !taken {
			taken, posted = p.inbox.Take(&into, flags&endpoint.Peek != 0, flags == 0, &r)
		}
		if !taken {
			return endpoint.ErrEmpty
		}
		return nil
	})
	if posted && p.inbox.Unpost(&r) {
		return r, nil
	}
	return r, err
}

func (p *loopPort) RecvBatch(ctx context.Context, batch []endpoint.Incoming, flags endpoint.Flags) (int, error) {
	return receiveSingly(ctx, p, batch, flags)
}

func (p *loopPort) Register(buf []byte, access mr.Access, useOnce bool) (mr.Cookie, error) {
	return p.node.Regions().Register(p.number, buf, access, useOnce)
}

func (p *loopPort) Unregister(cookie mr.Cookie) error {
	if p.node.awaitJobs(); p.account.Closed.Load() {
		return net.ErrClosed
	}
	return p.node.env.Regions.Free(p.number, cookie, false)
}

func (p *loopPort) Close() ([]endpoint.Failure, error) {
	p.beginClose()
	p.waitFor(&p.account.Writers, time.Now().Add(p.linger), p.isEmpty)
	p.release()
	failures, _ := p.account.TakeFailures(true)
	return failures, nil
}

func (p *loopPort) isEmpty() bool { return p.account.Unacknowledged() == 0 }

func (p *loopPort) beginClose() {
	if !p.account.Closed.Swap(true) {
		p.inbox.Close()
		p.account.Writers.WakeAll()
		p.account.Notified.WakeAll()
		p.askAcks()
	}
}

func (p *loopPort) release() {
	n := p.node
	for _, f := range p.flows {
		f.Withdraw(endpoint.Undelivered, nil)
	}
	p.waitFor(&p.account.Writers, time.Time{}, p.isEmpty) // a device may have the memory of some
	if n.awaitJobs(); p.released {
		return
	}
	for _, f := range p.flows {
		f.Retire()
	}
	p.loopback.CloseLoopback()
	n.env.Regions.FreeAll(p.number)
	p.released, p.flows, n.ports = true, nil, slices.DeleteFunc(n.ports, func(other *loopPort) bool { return other == p })
	n.inboxes.Set(p.number, nil)
}
