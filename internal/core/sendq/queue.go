// Package sendq is the sending half of a path: which datagram leaves next, under
// which number, and what its fate is.
//
// Datagrams wait in their flow. When the link has room it calls [Queue.Next],
// which picks a flow by its share of bytes and numbers the frames then. From there
// until their acknowledgement they are also in the flight, in order, from which
// they are sent again on the next link. Fair shares, grants, expiry, deferral and
// the pieces of large messages all act at that one point.
//
// The package does no I/O, starts no goroutine, takes no lock and reads no clock.
// Its user serialises the calls.
package sendq

import (
	"github.com/google/btree"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/memory/lease"
)

// Rules are what the protocol of a link allows.
type Rules struct {
	// Window, unless it is 0, is how many frames may be in flight.
	Window int
	// Grants means that flows ask a congested port for room, and Fragments that a large
	// datagram may be cut.
	Grants, Fragments bool
	// Device means that a device may carry out RDMA operations. OwnerRDMA means that the
	// owner's software may, which also lets one go in pieces and outlive its link.
	Device, OwnerRDMA bool
	// Postpones means that the owner hands back an operation that it cannot take yet.
	Postpones bool
	// Ranges means that the owner takes listed pieces, and up to MaxReads at once.
	Ranges bool
}

// Queue is ready for use after Init.
type Queue struct {
	// Congestion is the peer's map.
	Congestion cong.Map
	counters   *stats.Counters
	rules      Rules
	linked     bool

	flows   []*Flow
	turn    *Flow // the first in the round
	blocked []*Flow
	entries int // of all flows

	// flight is what has a number and no acknowledgement. The present link has
	// been given the first sent slots.
	flight         sequence.Ring[slot]
	sent, numbered int // numbered counts frames
	ownFrames      int
	packer         buffer.Packer // of those
	verdicts       sequence.Ring[sequence.Verdict]
	// started is the highest number that any link was given, and handed the present one.
	lastSeq, started, handed, acked uint64
	askFor                          uint64 // the highest whose acknowledgement is wanted at once

	deferrals []deferral
	deferred  cong.Map // their ports
	resumes   uint32
	asking    map[wire.Ports]*Flow
	expiring  *btree.BTreeG[*Entry]
	expiryID  uint64
	sharing
	transfers
	abandonment
	spareEntries spares[Entry]
	spareLeases  spares[lease.Lease]
}

// Init makes the numbers start after the given one.
func (q *Queue) Init(lastSeq uint64, counters *stats.Counters) {
	q.lastSeq, q.counters = lastSeq, counters
}

// NextSeq returns the number of the next frame.
func (q *Queue) NextSeq() uint64 { return q.lastSeq + 1 }

// Acked returns the highest acknowledgement seen.
func (q *Queue) Acked() uint64 { return q.acked }

// Handed returns the highest number that the present link was given.
func (q *Queue) Handed() uint64 { return q.handed }

// Busy reports whether any datagram is unsettled.
func (q *Queue) Busy() bool { return q.entries > 0 }

// OwnFrames returns how many frames of the node's own are unacknowledged.
func (q *Queue) OwnFrames() int { return q.ownFrames }

// Flows returns them in no order. Remove may change what it returned.
func (q *Queue) Flows() []*Flow { return q.flows }

// Add makes f a flow of q. It is new, or Remove has taken it from another.
func (q *Queue) Add(f *Flow) {
	f.index, q.flows = len(q.flows), append(q.flows, f)
	for e := f.head; e != nil; e = e.next {
		q.entries++
		q.watchExpiry(e)
	}
	q.activate(f)
}

// Movable reports whether nothing of f could be overtaken if it went on in another queue.
func (q *Queue) Movable(f *Flow) bool {
	e := f.head
	return (f.lastSeq <= q.acked || !q.linked) &&
		(e == nil || e == f.next && !f.deferred && e != q.fragmenting && (e.Op == nil || !e.Op.begun))
}

// Remove takes out a flow that is empty or movable.
func (q *Queue) Remove(f *Flow) {
	last := len(q.flows) - 1
	moved := q.flows[last]
	q.flows[f.index], moved.index = moved, f.index
	q.flows[last], q.flows = nil, q.flows[:last]
	for e := f.head; e != nil; e = e.next {
		q.entries--
		q.unwatchExpiry(e)
		e = f.relocate(e)
	}
	q.forgetGrant(f)
	if q.bulk == f {
		q.bulk = nil
	}
	if f.blocked {
		q.unblock()
	}
	q.deactivate(f)
	f.deferred = false
	f.lastSeq, f.lastQueued = 0, 0
}

// Withdraw fails the entries of f that match. It reports whether the device still
// has memory of one, which only the end of the link takes away.
func (q *Queue) Withdraw(f *Flow, status endpoint.Status, match func(*Entry) bool) (deviceBusy bool) {
	for e := f.head; e != nil; {
		next := e.next
		if match(e) {
			deviceBusy = deviceBusy || e.Op != nil && e.Op.onDevice > 0
			q.abandon(e)
			q.settle(e, status)
		}
		e = next
	}
	q.advance()
	return deviceBusy
}

// AskAck has all that f holds acknowledged as soon as can be.
func (q *Queue) AskAck(f *Flow) {
	if f.tail != nil {
		f.tail.ask = true
		q.askFor = max(q.askFor, f.lastSeq)
	}
}

// AskAll does the same for all that is in flight.
func (q *Queue) AskAll() {
	if n := q.flight.Len(); n > 0 {
		q.askFor = max(q.askFor, q.flight.At(n-1).seq)
	}
}

// MustAsk reports whether the link has been given frames above asked, for whose
// acknowledgement it should now ask.
func (q *Queue) MustAsk(asked uint64) bool {
	given := q.askFor <= q.handed || q.sent == q.flight.Len() // the number may have been withdrawn
	return given && min(q.askFor, q.handed) > max(asked, q.acked) || q.windowFull() && asked < q.handed
}

// Shrink lets go of the memory of a queue that has nothing to do.
func (q *Queue) Shrink() {
	if q.entries == 0 && q.flight.Len() == 0 {
		q.flight.Shrink()
		q.verdicts.Shrink()
		q.moving.Shrink()
		q.packer.Release()
		q.spareEntries.list, q.spareOperations.list, q.spareLeases.list, q.sparePieces.list = nil, nil, nil, nil
	}
}
