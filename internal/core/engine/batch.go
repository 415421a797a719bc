package engine

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/syserr"
)

// batch is an [endpoint.Batch] under way. It has a flow to itself, which is not in the
// port's table. So batches are dealt out over a peer's paths as flows are, no datagram
// waits behind one, and Flush and Cancel do not see them.
type batch struct {
	sendq.Batch
	flow    *path.Flow
	status  endpoint.Status // valid once done
	done    atomic.Bool
	waiters wait.Queue
}

// startBatch never waits. It has report called under locks when the batch has its fate.
func (p *Port) startBatch(to address.Socket, of *endpoint.Batch, report func(*batch)) (*batch, error) {
	m := endpoint.Outgoing{Transfer: &endpoint.Transfer{Op: of.Op, Local: of.Local, Silent: true}}
	if err := of.Check(); err != nil {
		return nil, err
	}
	if err := p.checkRDMA(&m, 0); err != nil {
		return nil, err
	}
	loan, err := p.lend(m.Transfer)
	if err != nil {
		return nil, err
	}
	f, err := p.openOwnFlow(to)
	if err != nil {
		loan.Withdraw()
		return nil, err
	}
	b := &batch{flow: f}
	b.Batch = sendq.NewBatch(of.Targets, func(fate endpoint.Status) {
		b.status = fate
		if fate == endpoint.Expired { // it began with its peer down, which has stayed so
			b.status = endpoint.Unreachable
		}
		report(b)
		b.done.Store(true)
		b.waiters.WakeAll()
	})
	err = f.Send(&m, sendq.Ticket{Batch: &b.Batch, Loan: loan}, path.Mode{Prepaid: true})
	if err != nil {
		loan.Withdraw()
		f.Retire()
		return nil, err
	}
	if f.PeerIsDown() {
		p.node.peers.Redial(f.Local, f.To.Node(), nil)
	}
	return b, nil
}

func (p *Port) openOwnFlow(to address.Socket) (f *path.Flow, err error) {
	if to, err = p.orConnected(to); err != nil {
		return nil, err
	}
	err = p.locked(func() error {
		if to, err = p.destination(to); err != nil {
			return err
		}
		f = p.newFlow(to)
		_, err = p.place(f)
		return err
	})
	return f, err
}

// poll is an [attempt] at the batch's fate.
func (b *batch) poll(bool) (wait.Ticket, error) {
	ticket := b.waiters.Ticket()
	if !b.done.Load() {
		return ticket, endpoint.ErrFull
	}
	return ticket, nil
}

// endBatches withdraws those that have no fate. It waits only for a device to let go of their memory.
func (p *Port) endBatches(batches ...*batch) {
	for _, b := range batches {
		if !b.done.Load() {
			b.flow.Withdraw(endpoint.Canceled, nil)
		}
	}
	for _, b := range batches {
		for ticket := b.waiters.Ticket(); !b.done.Load(); ticket = b.waiters.Ticket() {
			p.writes.Wait(context.Background(), ticket, p.writes.Interrupts.Ticket(), p.shard())
		}
		b.flow.Retire()
	}
}

// mover implements [endpoint.Mover].
type mover struct {
	port    *Port
	ctx     context.Context
	owner   address.Socket
	batches []*batch
}

// NewMover implements [endpoint.Port].
func (p *Port) NewMover(ctx context.Context, owner address.Socket) (endpoint.Mover, error) {
	if err := p.writes.Err(ctx, p.closed()); err != nil {
		return nil, err
	}
	return &mover{port: p, ctx: ctx, owner: owner}, nil
}

func (m *mover) Start(of *endpoint.Batch) error {
	b, err := m.port.startBatch(m.owner, of, m.count)
	if err == nil {
		m.batches = append(m.batches, b)
	}
	return err
}

func (m *mover) count(b *batch) { m.port.account.CountFailures(b.status, 1) }

func (m *mover) Finish() (endpoint.Status, int, error) {
	p, b := m.port, m.batches[0]
	if err := p.await(m.ctx, &p.writes, 0, never, b.poll); err != nil {
		return 0, 0, err
	}
	m.batches = m.batches[1:]
	p.endBatches(b)
	return b.status, b.Refused, nil
}

func (m *mover) Close() { m.port.endBatches(m.batches...) }

// StartBatch queues one, which ends in a notification with the token. Its value is the
// segment that was refused.
func (x *Proxy) StartBatch(to address.Socket, of *endpoint.Batch, token uint64) error {
	a := &x.Port.account
	if x.batches[token] != nil {
		return syserr.Errorf(syscall.EINVAL, "a batch with the token %d is under way; give each its own", token)
	}
	if err := a.CheckPromise(); err != nil {
		return err
	}
	b, err := x.Port.startBatch(to, of, func(b *batch) {
		a.Notify(endpoint.Notification{Peer: b.flow.To, Token: token, Status: b.status, Value: uint64(b.Refused)})
	})
	if err == nil {
		a.Promise()
		x.batches[token] = b
	}
	return err
}

// WithdrawBatch hastens the notification of one, if that has not been taken.
func (x *Proxy) WithdrawBatch(token uint64) {
	if b := x.batches[token]; b != nil {
		b.flow.Withdraw(endpoint.Canceled, nil)
	}
}

// forgetBatch is for a notification that has been taken, and reports whether it was that of a batch.
func (x *Proxy) forgetBatch(n *endpoint.Notification) bool {
	b := x.batches[n.Token]
	if b == nil || n.News != 0 || n.Uncongested {
		return false
	}
	delete(x.batches, n.Token)
	x.Port.endBatches(b)
	return true
}

func (x *Proxy) endBatches() { x.Port.endBatches(slices.Collect(maps.Values(x.batches))...) }
