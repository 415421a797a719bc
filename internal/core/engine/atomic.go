package engine

import (
	"context"
	"sync/atomic"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/sendq"
)

// Atomic implements [endpoint.Port].
func (p *Port) Atomic(ctx context.Context, a endpoint.Atomic) (old uint64, status endpoint.Status, err error) {
	var done atomic.Bool
	result := &sendq.Result{Done: func(fate endpoint.Status) { status = fate; done.Store(true) }}
	f, err := p.startAtomic(ctx, &endpoint.Outgoing{To: a.To}, a, result)
	if err != nil {
		return 0, 0, err
	}
	err = p.await(ctx, &p.writeDeadline, &p.account.Writers, 0, func(bool) error {
		if !done.Load() {
			return endpoint.ErrFull
		}
		return nil
	})
	if err != nil {
		if f.Withdraw(endpoint.Canceled, result); status != endpoint.Delivered {
			return 0, 0, err
		}
	}
	return result.Old, status, nil
}

func (p *Port) startAtomic(ctx context.Context, m *endpoint.Outgoing, a endpoint.Atomic, result *sendq.Result) (*path.Flow, error) {
	if a.Offset%8 != 0 {
		return nil, endpoint.Errorf(syscall.EINVAL, "an atomic operation at offset %d is misaligned; give a multiple of 8", a.Offset)
	}
	result.Atomic = a
	return p.send(ctx, m, result, nil)
}
