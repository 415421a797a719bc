package engine

import (
	"context"
	"sync/atomic"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/syserr"
)

// Atomic implements [endpoint.Port].
func (p *Port) Atomic(ctx context.Context, a endpoint.Atomic) (old uint64, status endpoint.Status, err error) {
	var done atomic.Bool
	var waiter wait.Queue
	result := &sendq.Result{Done: func(fate endpoint.Status) {
		status = fate
		done.Store(true)
		waiter.WakeAll()
	}}
	f, err := p.startAtomic(ctx, &endpoint.Outgoing{To: a.To}, a, result)
	if err != nil {
		return 0, 0, err
	}
	err = p.await(ctx, &p.writes, 0, never, func(bool) (wait.Ticket, error) {
		ticket := waiter.Ticket()
		if !done.Load() {
			return ticket, endpoint.ErrFull
		}
		return ticket, nil
	})
	if err != nil {
		f.Withdraw(endpoint.Canceled, result)
		if status != endpoint.Delivered {
			return 0, 0, err
		}
	}
	return result.Old, status, nil
}

func (p *Port) startAtomic(ctx context.Context, m *endpoint.Outgoing, a endpoint.Atomic, result *sendq.Result) (*path.Flow, error) {
	if a.Offset%8 != 0 {
		return nil, syserr.Errorf(syscall.EINVAL, "an atomic operation at offset %d is misaligned; give a multiple of 8", a.Offset)
	}
	result.Atomic = a
	return p.send(ctx, m, result, nil)
}
