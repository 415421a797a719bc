// Package lending ties a port whose node is in this process to the record of its loans,
// so that memory from the allocator is not reused while a peer can reach it.
//
// The engine is what stops using memory. This package only follows it: a region's
// loan ends when it is unregistered or spent, and an operation's with its
// notification, a later Flush, or Close.
package lending

import (
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// recallPatience is how long Free waits for an operation whose end the program has not seen.
const recallPatience = 100 * time.Millisecond

// Port is an engine's port, with its loans on record.
type Port struct {
	*engine.Port
	lender arena.Lender
	// unwatch stops the table's reports of spent regions.
	unwatch func()
	closing atomic.Bool

	// flushing is held while Free flushes, and guards the failures that it took
	// away from the program. It is taken before mu.
	flushing sync.Mutex
	failures []endpoint.Failure

	// keeper passes operations on regions that are reached by calls to the lender.
	keeper func() *lease.Keeper

	// mu guards the fields below, and is held to begin or end an operation's loan.
	mu sync.Mutex
	// lastID starts at random, far above any address, so that no token of the program is an ID.
	lastID uint64
	// operations without a notification are one for each buffer, with its [arena.Block] as ID.
	operations map[uint64]operation
	tokens     map[uint64]uint64
	// sends counts those with a loan that have returned.
	sends uint64
}

// operation is over when a flush that began after its last send has finished.
type operation struct {
	sending int
	last    uint64
}

var _ endpoint.Port = (*Port)(nil)

// New wraps a port of the node that has that table.
func New(port *engine.Port, table *mr.Table) *Port {
	p := &Port{
		Port: port, lastID: 1<<63 | rand.Uint64()>>2,
		operations: map[uint64]operation{}, tokens: map[uint64]uint64{},
	}
	p.lender.RecallRegion, p.lender.RecallOperation, p.lender.Lost = p.unregister, p.recallOperation, p.unregister
	p.keeper = sync.OnceValue(func() *lease.Keeper {
		return lease.NewKeeper(&owner{lender: &p.lender, outcome: make(chan lease.Outcome, 1)})
	})
	number := port.Addr().Port
	table.OnSpend(number, p.lender.EndRegion)
	p.unwatch = sync.OnceFunc(func() { table.OnSpend(number, nil) })
	return p
}

func lends(m *endpoint.Outgoing) bool {
	return m.Transfer != nil && slices.ContainsFunc(m.Transfer.Local, arena.Holds)
}

// Send implements [endpoint.Port].
func (p *Port) Send(ctx context.Context, m endpoint.Outgoing) error {
	if !lends(&m) {
		return p.Port.Send(ctx, m)
	}
	var few [4]uint64
	ids, err := p.beginOperation(&m, few[:0])
	if err == nil {
		err = p.Port.Send(ctx, m)
	}
	p.sent(ids, err == nil)
	return err
}

// SendBatch implements [endpoint.Port].
func (p *Port) SendBatch(ctx context.Context, batch []endpoint.Outgoing) (sent int, err error) {
	for sent < len(batch) && err == nil {
		end := sent
		for end < len(batch) && !lends(&batch[end]) {
			end++
		}
		if end > sent {
			var n int
			n, err = p.Port.SendBatch(ctx, batch[sent:end])
			sent += n
		} else if err = p.Send(ctx, batch[sent]); err == nil {
			sent++
		}
	}
	return sent, err
}

// beginOperation lends m's memory, and appends the IDs of the loans. If m asks for a
// notification, the one ID takes the place of its token.
func (p *Port) beginOperation(m *endpoint.Outgoing, ids []uint64) ([]uint64, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	notify := m.Flags&endpoint.Notify != 0
	if notify {
		p.lastID++
		p.tokens[p.lastID], m.Token = m.Token, p.lastID
		p.operations[m.Token], ids = operation{sending: 1}, append(ids, m.Token)
	}
	for _, buf := range m.Transfer.Local {
		id, lent := m.Token, false
		if !notify {
			if id = arena.Block(buf); id == 0 {
				continue
			}
			var op operation
			op, lent = p.operations[id]
			op.sending++
			p.operations[id], ids = op, append(ids, id)
		}
		if !lent {
			if _, err := p.lender.Lend(id, buf, m.Transfer.Op != mr.RemoteWrite); err != nil {
				return ids, err
			}
		}
	}
	return ids, nil
}

func (p *Port) sent(ids []uint64, queued bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.sends++
	for _, id := range ids {
		op, ok := p.operations[id]
		if op.sending--; queued {
			op.last = p.sends
		}
		switch {
		case !ok: // its notification has been read already
		case op == operation{}:
			delete(p.tokens, id)
			p.endOperation(id)
		default:
			p.operations[id] = op
		}
	}
}

// endOperation is called with mu.
func (p *Port) endOperation(id uint64) {
	delete(p.operations, id)
	p.lender.End(id, false)
}

// RecvNotification implements [endpoint.Port].
func (p *Port) RecvNotification(ctx context.Context, flags endpoint.Flags) (endpoint.Notification, error) {
	n, err := p.Port.RecvNotification(ctx, flags)
	p.mu.Lock()
	defer p.mu.Unlock()
	if token, ok := p.tokens[n.Token]; ok {
		delete(p.tokens, n.Token)
		p.endOperation(n.Token)
		n.Token = token
	}
	return n, err
}

// Flush implements [endpoint.Port].
func (p *Port) Flush(ctx context.Context) ([]endpoint.Failure, error) {
	failures, err := p.flush(ctx)
	if errors.Is(err, net.ErrClosed) {
		return failures, err
	}
	return p.withEarlier(failures), err
}

func (p *Port) flush(ctx context.Context) ([]endpoint.Failure, error) {
	p.mu.Lock()
	before := p.sends
	p.mu.Unlock()
	failures, err := p.Port.Flush(ctx)
	if err == nil {
		p.endOperations(before)
	}
	return failures, err
}

// endOperations ends those whose last send was one of the first so many.
func (p *Port) endOperations(sends uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for id, op := range p.operations {
		if op.sending == 0 && op.last <= sends {
			p.endOperation(id)
		}
	}
}

func (p *Port) withEarlier(failures []endpoint.Failure) []endpoint.Failure {
	p.flushing.Lock()
	defer p.flushing.Unlock()
	failures, p.failures = endpoint.AddFailures(p.failures, failures...), nil
	return failures
}

// Close implements [endpoint.Port].
func (p *Port) Close() ([]endpoint.Failure, error) {
	failures, err := p.close()
	return p.withEarlier(failures), err
}

func (p *Port) close() ([]endpoint.Failure, error) {
	p.closing.Store(true)
	p.unwatch() // while the number is still ours
	failures, err := p.Port.Close()
	p.endOperations(1<<64 - 1)
	p.lender.EndRegions()
	return failures, err
}

// recallOperation ends an operation whose memory the program frees, if it is over.
func (p *Port) recallOperation(id uint64) {
	p.mu.Lock()
	_, known := p.operations[id]
	p.mu.Unlock()
	if !known {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), recallPatience)
	defer cancel()
	p.flushing.Lock()
	failures, err := p.flush(ctx)
	p.failures = endpoint.AddFailures(p.failures, failures...)
	p.flushing.Unlock()
	if errors.Is(err, net.ErrClosed) {
		_, _ = p.close() // it only waits for whoever closed the port
	}
}
