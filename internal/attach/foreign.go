package attach

import (
	"context"

	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// A region whose memory is in no arena is foreign to the node, which passes each of the
// peers' operations to the client, in shared.operation. Each end rings after each change.
//
//	posted ─▶ accepted ─▶ answered
//	   └────▶ withdrawn ─────▲
//
// The node withdraws one that waits too long. The answer then only says that the client runs.

// remoteOwner is the node's end. It implements [lease.Owner].
type remoteOwner struct {
	shared *shared
	bell   bell
	// rung has a token when the client may have answered, and gone is closed when it never will.
	rung chan struct{}
	gone <-chan struct{}
}

func (o *remoteOwner) Execute(ctx context.Context, op *lease.Operation) lease.Outcome {
	slot, data := &o.shared.operation, o.shared.operationData[:len(op.Data)]
	slot.kind, slot.cookie, slot.offset, slot.size = op.Kind, op.Cookie, op.Offset, uint32(len(data))
	slot.operand, slot.compare, slot.swap = op.Operand, op.Compare, 0
	if op.Swap {
		slot.swap = 1
	}
	if op.Kind == mr.RemoteWrite {
		copy(data, op.Data)
	}
	slot.stage.Store(posted)
	o.bell.ring()

	if !o.await(ctx.Done()) {
		untouched := slot.stage.CompareAndSwap(posted, withdrawn)
		if ctx.Err() != nil && (untouched || op.Kind != mr.RemoteAtomic) {
			return lease.Postponed
		}
		if untouched || !o.await(nil) {
			return lease.Refused
		}
	}
	if lease.Outcome(slot.outcome) != lease.Done {
		return lease.Refused
	}
	if op.Kind == mr.RemoteRead {
		copy(op.Data, data)
	}
	op.Old = slot.old
	return lease.Done
}

func (o *remoteOwner) Drain() { o.await(nil) }

func (o *remoteOwner) Moved() bool { return o.shared.moved.Load() != 0 }

// await reports whether the client has answered, before it has gone or interrupt is closed.
func (o *remoteOwner) await(interrupt <-chan struct{}) bool {
	done := func() bool { return o.shared.operation.stage.Load() == answered }
	for !done() {
		select {
		case <-o.rung:
		case <-o.gone:
			return done()
		case <-interrupt:
			return done()
		}
	}
	return true
}
