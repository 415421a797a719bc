package sim

import (
	"context"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/gords/gords/internal/core/account"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/stats"
	waitq "github.com/gords/gords/internal/core/wait"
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
	closing  waitq.Queue

	monitor, released bool
	linger            time.Duration
}

func (n *loopNode) bind(number uint16) (port, error) {
	p := &loopPort{
		node: n, number: number, inbox: inbox.New(number, 4<<20, &n.inboxes, &n.counters),
		loopback: path.NewLoopback(&n.env, address.Node{IP: n.env.Addr}),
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
		p.account.SetLimit(value)
	case endpoint.Linger:
		p.linger = time.Duration(value)
	case endpoint.CongestionMonitor:
		p.monitor = value != 0
	case endpoint.PeerMonitor:
		p.inbox.Monitor.Set(value != 0)
	}
	return nil
}

func (p *loopPort) Connect(peer address.Socket) error {
	p.inbox.Connect(peer)
	return nil
}

// onceWaker wakes a blocked program for the first of its entries.
type onceWaker struct{ program *program }

func (w *onceWaker) Wake() {
	if w.program != nil {
		w.program.wake()
		w.program = nil
	}
}

// waitFor blocks until a condition holds, and reports whether that was before the
// deadline, unless that is the zero value. The condition returns a ticket for its
// next change, and is also tested again when the port closes and at each alarm.
func (p *loopPort) waitFor(deadline time.Time, alarm *waitq.Queue, condition func() (waitq.Ticket, bool)) bool {
	l := p.node.loop
	for first := true; ; first = false {
		tickets := [...]waitq.Ticket{alarm.Ticket(), p.closing.Ticket(), {}}
		var holds bool
		tickets[2], holds = condition()
		switch {
		case holds:
			return true
		case deadline.IsZero():
		case time.Until(deadline) <= 0:
			return false
		case first:
			l.after(time.Until(deadline), alarm.WakeAll)
		}
		var entries [len(tickets)]waitq.Entry
		waker := &onceWaker{l.current}
		for i, ticket := range tickets {
			entries[i].Waker = waker
			ticket.Add(&entries[i])
		}
		l.block()
		for i := range entries {
			entries[i].Remove()
		}
	}
}

func (p *loopPort) await(ctx context.Context, flags endpoint.Flags, try func(alarm *waitq.Queue) (waitq.Ticket, error)) (err error) {
	deadline, _ := ctx.Deadline() // a timer of its own ends the context, which the loop does not order
	var alarm waitq.Queue
	if !p.waitFor(deadline, &alarm, func() (ticket waitq.Ticket, done bool) {
		if err = net.ErrClosed; !p.account.Closed.Load() {
			ticket, err = try(&alarm)
		}
		return ticket, !endpoint.WouldWait(err) || flags&endpoint.DontWait != 0
	}) {
		return context.DeadlineExceeded
	}
	return err
}

func (p *loopPort) knownFlow(to address.Socket) *path.Flow {
	if i := slices.IndexFunc(p.flows, func(f *path.Flow) bool { return f.To == to }); i >= 0 {
		return p.flows[i]
	}
	return nil
}

func (p *loopPort) flowTo(to address.Socket) *path.Flow {
	if f := p.knownFlow(to); f != nil {
		return f
	}
	f := path.NewFlow(&p.account, p.number, to, 0)
	if p.flows = append(p.flows, f); to.Port == wire.PingPort {
		p.inbox.ExpectPongs()
	}
	if to.IP == p.node.env.Addr {
		p.loopback.Add(f)
	} else {
		presence, err := p.node.peers.AddFlow(f)
		if err != nil {
			panic(err)
		}
		p.inbox.Monitor.Add(presence)
	}
	return f
}

func (p *loopPort) tick() {
	p.inbox.Tick()
	p.flows = slices.DeleteFunc(p.flows, (*path.Flow).Tick)
	p.loopback.Tick()
}

func (p *loopPort) SendPlain(to netip.AddrPort, id address.ID, payload []byte) bool {
	f := p.knownFlow(address.Socket{IP: to.Addr(), Port: to.Port(), ID: id})
	return f != nil && f.SendPlain(payload)
}

func (p *loopPort) SendRun(to address.Socket, size int, fill func(*sendq.Run)) {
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
	return p.await(ctx, m.Flags, func(alarm *waitq.Queue) (waitq.Ticket, error) {
		f := p.flowTo(m.To)
		ticket := f.Ticket()
		err := f.Send(m, t, path.Mode{Blocks: blocks, Monitor: !blocks && p.monitor, Held: held})
		if err != nil && held {
			p.push()
		}
		switch {
		case !expires || !endpoint.WouldWait(err):
		case time.Until(m.Expiry) <= 0:
			p.node.counters.Inc(stats.SendFailExpired)
			return ticket, endpoint.ErrExpired
		case blocks && !alarmed:
			alarmed = true
			p.node.loop.after(time.Until(m.Expiry), alarm.WakeAll)
		}
		return ticket, err
	})
}

// awaitFates blocks a call while a flow is busy, which a fate ends.
func (p *loopPort) awaitFates(ctx context.Context, busy func(*path.Flow) bool) error {
	return p.await(ctx, 0, func(*waitq.Queue) (waitq.Ticket, error) {
		if i := slices.IndexFunc(p.flows, busy); i >= 0 {
			return p.flows[i].Ticket(), endpoint.ErrFull
		}
		return waitq.Ticket{}, nil
	})
}

func (p *loopPort) Atomic(ctx context.Context, a endpoint.Atomic) (old uint64, status endpoint.Status, err error) {
	done := false
	result := &sendq.Result{Atomic: a, Done: func(fate endpoint.Status) { status, done = fate, true }}
	if err := p.send(ctx, &endpoint.Outgoing{To: a.To}, result, false); err != nil {
		return 0, 0, err
	}
	f := p.knownFlow(a.To)
	if err := p.awaitFates(ctx, func(each *path.Flow) bool { return each == f && !done }); err != nil {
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
	flush := p.account.BeginFlush()
	err := p.awaitFates(ctx, func(f *path.Flow) bool { return !f.Flushed(flush.Epoch) })
	failures, _ := p.account.EndFlush(flush)
	return failures, err
}

func (p *loopPort) Cancel(to address.Socket) error {
	if p.account.Closed.Load() {
		return net.ErrClosed
	}
	if f := p.knownFlow(to); f != nil {
		f.Withdraw(endpoint.Canceled, nil)
	}
	return nil
}

func (p *loopPort) RecvNotification(ctx context.Context, flags endpoint.Flags) (n endpoint.Notification, err error) {
	err = p.await(ctx, flags, func(*waitq.Queue) (_ waitq.Ticket, err error) {
		n, err = p.account.NextNotification()
		return p.account.Notified.Ticket(), err
	})
	if err != nil && p.account.HasNotification() {
		p.account.Notified.WakeOne()
	}
	return n, err
}

func (p *loopPort) RecvPlain(buf []byte) (netip.AddrPort, address.ID, int) {
	return p.inbox.TakePlain(buf)
}

func (p *loopPort) RecvRuns(take func(*inbox.Arrived)) bool { return p.inbox.TakeRuns(take) }

func (p *loopPort) Recv(ctx context.Context, into endpoint.Payload, flags endpoint.Flags) (r endpoint.Receipt, err error) {
	var taken, posted bool
	err = p.await(ctx, flags, func(*waitq.Queue) (waitq.Ticket, error) {
		if taken, posted = posted && p.inbox.Unpost(&r), false; !taken {
			taken, posted = p.inbox.Take(&into, flags&endpoint.Peek != 0, flags == 0, &r)
		}
		switch {
		case taken:
			return waitq.Ticket{}, nil
		case posted:
			return p.inbox.Poster.Ticket(), endpoint.ErrEmpty
		}
		return p.inbox.Readers.Ticket(), endpoint.ErrEmpty
	})
	if posted && p.inbox.Unpost(&r) {
		return r, nil
	}
	if err != nil {
		p.inbox.PassOn()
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
	p.drain(time.Now().Add(p.linger))
	p.release()
	failures := p.account.TakeFailures()
	return failures, nil
}

func (p *loopPort) drain(deadline time.Time) {
	p.waitFor(deadline, new(waitq.Queue), func() (waitq.Ticket, bool) {
		return p.account.Drained.Ticket(), p.account.Unacknowledged() == 0
	})
}

func (p *loopPort) beginClose() {
	if !p.account.Closed.Swap(true) {
		p.inbox.Close()
		p.closing.WakeAll()
		p.askAcks()
	}
}

func (p *loopPort) release() {
	n := p.node
	for _, f := range p.flows {
		f.Withdraw(endpoint.Undelivered, nil)
	}
	p.drain(time.Time{}) // a device may have the memory of some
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
