package lending

import (
	"context"

	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// Register implements [endpoint.Port].
func (p *Port) Register(buf []byte, access mr.Access, useOnce bool) (mr.Cookie, error) {
	if !arena.Holds(buf) {
		return p.Port.Register(buf, access, useOnce)
	}
	return p.RegisterRegion(arena.Region{Data: buf, Size: len(buf), Access: access, UseOnce: useOnce})
}

// RegisterRegion is Register for memory that is from the allocator or reached by calls.
func (p *Port) RegisterRegion(r arena.Region) (cookie mr.Cookie, err error) {
	loan, _, err := p.lender.Offer(r, false)
	if err != nil {
		return 0, err
	}
	if r.Memory == nil {
		cookie, err = p.Port.Register(r.Data, r.Access, r.UseOnce)
	} else {
		p.SetKeeper(p.keeper())
		cookie, err = p.RegisterForeign(0, r.Size, r.Access, r.UseOnce)
	}
	if err != nil {
		loan.Withdraw()
		return 0, err
	}
	p.lender.Name(loan, cookie, 0)
	if p.closing.Load() { // Close may have ended all others already
		p.unregister(cookie)
	}
	return cookie, nil
}

// Unregister implements [endpoint.Port].
func (p *Port) Unregister(cookie mr.Cookie) error {
	defer p.lender.EndRegion(cookie)
	return p.Port.Unregister(cookie)
}

func (p *Port) unregister(cookie mr.Cookie) {
	if cookie != 0 {
		_ = p.Unregister(cookie) // it is final whatever it returns
	}
}

// owner implements [lease.Owner] for memory whose calls may block.
type owner struct {
	lender  *arena.Lender
	outcome chan lease.Outcome
}

func (o *owner) Execute(ctx context.Context, op *lease.Operation) lease.Outcome {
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

func (o *owner) Drain() { <-o.outcome }

func (*owner) Moved() bool { return false }
