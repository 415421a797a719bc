//go:build linux && !gords_portable

package server

import (
	"context"

	"github.com/gords/gords/internal/attach/shm"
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
	shared *shm.Socket
	bell   shm.Bell
	// rung has a token when the client may have answered, and gone is closed when it never will.
	rung chan struct{}
	gone <-chan struct{}
}

func (o *remoteOwner) Execute(ctx context.Context, op *lease.Operation) lease.Outcome {
	slot, data := &o.shared.Operation, o.shared.OperationData[:len(op.Data)]
	slot.Kind, slot.Cookie, slot.Offset, slot.Size = op.Kind, op.Cookie, op.Offset, uint32(len(data))
	slot.Operand, slot.Compare, slot.Swap = op.Operand, op.Compare, 0
	if op.Swap {
		slot.Swap = 1
	}
	if op.Kind == mr.RemoteWrite {
		copy(data, op.Data)
	}
	slot.Stage.Store(shm.Posted)
	o.bell.Ring()

	if !o.await(ctx.Done()) {
		untouched := slot.Stage.CompareAndSwap(shm.Posted, shm.Withdrawn)
		if ctx.Err() != nil && (untouched || op.Kind != mr.RemoteAtomic) {
			return lease.Postponed
		}
		if untouched || !o.await(nil) {
			return lease.Refused
		}
	}
	if lease.Outcome(slot.Outcome) != lease.Done {
		return lease.Refused
	}
	if op.Kind == mr.RemoteRead {
		copy(op.Data, data)
	}
	op.Old = slot.Old
	return lease.Done
}

func (o *remoteOwner) Drain() { o.await(nil) }

func (o *remoteOwner) Moved() bool { return o.shared.Moved.Load() != 0 }

// await reports whether the client has answered, before it has gone or interrupt is closed.
func (o *remoteOwner) await(interrupt <-chan struct{}) bool {
	done := func() bool { return o.shared.Operation.Stage.Load() == shm.Answered }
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
