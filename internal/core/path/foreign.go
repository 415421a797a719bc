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
	// keeper is that of the write whose data is being assembled, and witness that of
	// one which goes straight to its region.
	keeper, witness *lease.Keeper
	// abort, unless it is nil, ends the wait for an owner. It is called with no lock.
	abort func()
}

// forward pauses the link while carry runs, and calls finish with the lock before it goes on. It
// calls it even if the link has closed, since the next one must not apply an atomic operation again.
func (l *link) forward(carry func(ctx context.Context, mayPostpone bool) lease.Outcome, finish func(lease.Outcome)) {
	ctx, cancel := context.WithCancel(context.Background())
	finished := make(chan struct{})
	l.reader.forwarding.abort = func() {
		cancel()
		<-finished
	}
	postpones := l.path.remote.terms.Sending.Postpones
	l.pause()
	l.path.env.Go(func() {
		defer close(finished)
		defer cancel()
		outcome := carry(ctx, postpones)
		l.path.lock()
		if outcome != lease.Postponed || l.state != Closing {
			finish(outcome)
		}
		l.reader.forwarding.abort = nil
		l.resume()
		l.path.mu.Unlock()
		l.path.Write()
	})
}

// awaitOwner is called with no lock, for a link that is closing.
func (l *link) awaitOwner() {
	l.path.lock()
	abort := l.reader.forwarding.abort
	l.path.mu.Unlock()
	if abort != nil {
		abort()
	}
}

// postpones reports whether an operation for a port would overtake what that has deferred.
func (l *link) postpones(port uint16) bool {
	return l.path.remote.terms.Sending.Postpones && l.path.rx.Deferred.Congested(port)
}

// repeatOrRefuse is for a write that may have gone to pages which its owner no longer sees.
func (l *link) repeatOrRefuse() lease.Outcome {
	if l.path.remote.terms.Sending.Postpones {
		return lease.Postponed
	}
	return lease.Refused
}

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

// AsksOwners reports whether the flow's peer is known to be able to use a foreign region.
func (f *Flow) AsksOwners() bool {
	p := f.lock()
	defer p.mu.Unlock()
	return p.remote.terms.Sending.OwnerRDMA
}
