//go:build linux && !gords_portable

package client

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/endpoint"
)

// outcome is that of an atomic operation or a batch. The ledger fills it in.
type outcome struct {
	old    uint64
	status endpoint.Status
	known  atomic.Bool
}

// Atomic implements [endpoint.Port].
func (p *Port) Atomic(ctx context.Context, operation endpoint.Atomic) (uint64, endpoint.Status, error) {
	to := p.destination(operation.To)
	id, result, w := p.ledger.lastID.Add(1), new(outcome), p.forWrites(ctx)
	r := request{
		Call: shm.Call{
			Op: shm.OpSend, Traits: shm.AtomicOp, Value: id, To: to, Remote: operation.Cookie, Offset: operation.Offset,
			Operand: operation.Operand, Compare: operation.Compare,
		},
		id: id, send: send{to: to, weight: operationWeight, outcome: result},
	}
	if operation.Swap {
		r.Traits |= shm.Swaps
	}
	err := p.attached(w, nil, func(a *attachment) error {
		if err := a.stopped(w); err != nil {
			return err
		}
		if err := a.insist(w, 0, &r); err != nil && !r.abandoned {
			return err
		}
		// The node has it now, so the next one must not get it again.
		err := a.awaitOutcome(w, result)
		if err != nil && !a.down.Load() {
			a.withdraw(id)
		}
		return err
	})
	if !result.known.Load() || err != nil && result.status != endpoint.Delivered {
		return 0, 0, err
	}
	return result.old, result.status, nil
}

// awaitOutcome never fails with errDown.
func (a *attachment) awaitOutcome(w patience, result *outcome) (err error) {
	for err == nil && !result.known.Load() {
		err = a.stopped(w)
		if err == nil && a.hasNews() {
			err = a.collect(w)
		} else if err == nil {
			err = a.await(w, shm.TopicNotification, func() bool { return result.known.Load() || a.hasNews() })
		}
	}
	if !errors.Is(err, errDown) {
		return err
	}
	err = a.awaitReport(w)
	if err != nil || result.known.Load() {
		return err
	}
	return a.reason()
}

// withdraw takes back an operation that nobody waits for, if the node answers soon.
func (a *attachment) withdraw(id uint64) {
	w := briefly(0) // each call still has its grace
	if a.overdue.Load() > 0 {
		return
	}
	if err := a.call(w, &request{Call: shm.Call{Op: shm.OpCancel, Traits: shm.AtomicOp, Value: id}}); err == nil {
		_ = a.collectAll(w) // or Close would count it as a failure
	}
}
