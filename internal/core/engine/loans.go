package engine

import (
	"context"
	"net"
	"sync"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// recallPatience is how long Free waits for the operations that have its buffer.
const recallPatience = 100 * time.Millisecond

// loans keeps memory from the allocator from being reused while a peer can reach it. A
// region's loan ends when it is unregistered or spent, and an operation's with its fate.
// An owner in another process keeps that record itself.
type loans struct {
	lender arena.Lender
	// keeper passes operations on regions that are reached by calls to the lender.
	keeper         func() *lease.Keeper
	followSpending sync.Once
}

func (p *Port) initLoans() {
	p.lender.RecallRegion, p.lender.Lost = p.recallRegion, p.recallRegion
	p.lender.RecallOperations = p.recallOperations
	p.keeper = sync.OnceValue(func() *lease.Keeper {
		return lease.NewKeeper(&localOwner{lender: &p.lender, outcome: make(chan lease.Outcome, 1)})
	})
}

// RegisterRegion is Register for memory that is from the allocator or reached by calls.
func (p *Port) RegisterRegion(r arena.Region) (cookie mr.Cookie, err error) {
	p.regionsMu.RLock()
	defer p.regionsMu.RUnlock()
	if p.closed() {
		return 0, net.ErrClosed
	}
	loan, _, err := p.lender.Offer(r, false)
	if err != nil {
		return 0, err
	}
	p.hasRegions.Store(true)
	table := p.node.Regions()
	p.followSpending.Do(func() { table.OnSpend(p.number, p.lender.EndRegion) })
	if r.Memory == nil {
		cookie, err = table.Register(p.number, r.Data, r.Access, r.UseOnce)
	} else {
		p.node.env.Regions.SetKeeper(p.number, p.keeper())
		cookie, err = table.RegisterForeign(p.number, 0, r.Size, r.Access, r.UseOnce)
	}
	if err != nil {
		loan.Withdraw()
		return 0, err
	}
	p.lender.Name(loan, cookie, 0)
	return cookie, nil
}

// lend begins the loan of an operation's local memory, which is nil if that needs none.
func (p *Port) lend(t *endpoint.Transfer) (*arena.Loan, error) {
	return p.lender.LendLocal(t.Local, t.Op != mr.RemoteWrite)
}

func (p *Port) recallRegion(cookie mr.Cookie) {
	if cookie != 0 {
		_ = p.Unregister(cookie) // it is final whatever it returns
	}
}

// recallOperations gives those that lack only an acknowledgement a moment to get it.
func (p *Port) recallOperations() {
	ctx, cancel := context.WithTimeout(context.Background(), recallPatience)
	defer cancel()
	p.mu.Lock()
	p.askAcks()
	epoch := p.account.Epoch.Add(1)
	p.mu.Unlock()
	_ = p.awaitEpoch(ctx, epoch) // Free finds out
	if p.closed() {
		_, _ = p.Close() // it only waits for whoever closed the port
	}
}

// localOwner implements [lease.Owner] for memory whose calls may block.
type localOwner struct {
	lender  *arena.Lender
	outcome chan lease.Outcome
}

func (o *localOwner) Execute(ctx context.Context, op *lease.Operation) lease.Outcome {
	if op.Kind == mr.RemoteAtomic { // it cannot be postponed once it has begun
		return o.lender.Execute(op)
	}
	go func() { o.outcome <- o.lender.Execute(op) }()
	select {
	case outcome := <-o.outcome:
		return outcome
	case <-ctx.Done():
		return lease.Postponed
	}
}

func (o *localOwner) Drain() { <-o.outcome }

func (*localOwner) Moved() bool { return false }
