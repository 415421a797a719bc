package path

import (
	"context"

	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/memory/lease"
)

// An operation on a foreign region goes to its owner, and the link is not read until
// that has answered. So all that follows the operation, and its acknowledgement, find
// it done. An owner that is slow to answer holds up the link only once: its operations
// are then postponed, and their senders keep them until it is back.

// forwarding is a link's part in that.
type forwarding struct {
	// keeper is that of the write whose data is being assembled.
	keeper *lease.Keeper
	// abort, unless it is nil, ends the wait for an owner. It is called with no lock.
	abort func()
}

// forward pauses the link, and calls finish with the lock before it goes on. It calls it
// even if the link has closed, since the next one must not apply an atomic operation again.
func (l *link) forward(k *lease.Keeper, op lease.Operation, finish func(*lease.Operation, lease.Outcome)) {
	ctx, cancel := context.WithCancel(context.Background())
	finished := make(chan struct{})
	l.paused = true
	l.abort = func() {
		cancel()
		<-finished
	}
	l.watch()
	l.env.Go(func() {
		defer close(finished)
		defer cancel()
		outcome := k.Carry(ctx, &op, l.dialect.Postpones)
		l.lock()
		if outcome != lease.Postponed || l.state != Closing {
			finish(&op, outcome)
		}
		l.paused, l.abort = false, nil
		if l.state != Closing {
			l.watch()
			l.task.MarkReady()
		}
		l.mu.Unlock()
		l.Write()
	})
}

// awaitOwner is called with no lock, for a link that is closing.
func (l *link) awaitOwner() {
	l.lock()
	abort := l.abort
	l.mu.Unlock()
	if abort != nil {
		abort()
	}
}

// postpones reports whether an operation for a port would overtake what that has deferred.
func (l *link) postpones(port uint16) bool { return l.dialect.Postpones && l.deferred.Congested(port) }

// reasonFor returns the verdict on an operation, which is 0 if it is done.
func reasonFor(outcome lease.Outcome) sequence.Reason {
	switch outcome {
	case lease.Refused:
		return sequence.RemoteError
	case lease.Postponed:
		return sequence.Postponed
	default:
		return 0
	}
}

// reject passes a verdict on the operation whose number was accepted last.
func (l *link) reject(port uint16, reason sequence.Reason) {
	if reason == sequence.Postponed {
		l.deferred.Set(port, true)
		l.ackNow = true
	}
	l.rx.Reject(reason)
}

// ownerRequest is the request of a sender whose operation was postponed.
type ownerRequest struct {
	*grantQueue
	from, to uint16
}

// Wake implements [lease.Waiter].
func (r ownerRequest) Wake() { r.Grant(r.from, r.to, -1) }

// AsksOwners reports whether the flow's peer is known to be able to use a foreign region.
func (f *Flow) AsksOwners() bool {
	p := f.lock()
	defer p.mu.Unlock()
	return p.dialect.OwnerRDMA
}
