package sendq

import (
	"time"

	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

// Making way for small messages.
//
// Bulk alone on a path goes in whole datagrams and large writes, which is the
// fastest. Once a flow has twice sent a lone small message beside it, the path is
// shared for a while: large datagrams go in fragments, and operations in small pieces.

// maxSparseGap is how far apart small messages may be and still be made way for.
const maxSparseGap = 10 * time.Second

type sharing struct {
	bulk                  *Flow // the last to send much at once
	sparseAt, sharedUntil time.Duration
	// One datagram at a time goes in fragments, so that the peer needs one buffer.
	fragmenting *Entry
	fragmented  int
	withdrawn   bool // the peer has yet to hear that no more of one will come
}

// Shared reports whether the path is, so that bulk should not pile up in the link.
func (q *Queue) Shared(now time.Duration) bool { return now < q.sharedUntil }

func (q *Queue) observe(f *Flow, cost int, now time.Duration) {
	switch {
	case cost > buffer.MaxPacked || f.head != nil && f.head.Batch != nil && f.head.Op.Size > buffer.MaxPacked:
		q.bulk = f
	case f.head == f.tail && q.bulk != nil && q.bulk != f && q.bulk.head != nil:
		if gap := now - q.sparseAt; q.sparseAt != 0 && gap < maxSparseGap {
			q.sharedUntil = max(q.sharedUntil, now+2*gap+100*time.Millisecond)
		}
		q.sparseAt = now
	}
}

func (e *Entry) isLarge() bool { return e.Frames == 1 && e.Len() > Piece }

func (e *Entry) isPartlyBorrowed() bool {
	return e.Borrowed != nil && len(e.Borrowed) < e.Len()-wire.HeaderLen
}

// waitsForFragments reports whether e must, until another datagram is whole.
func (q *Queue) waitsForFragments(e *Entry) bool {
	return q.fragmenting != nil && e != q.fragmenting && e.isLarge()
}

// nextFragment reports whether it has put one of e in it. If not, the rest of e goes whole.
func (q *Queue) nextFragment(e *Entry, now time.Duration, it *Item) bool {
	const size = Piece - wire.HeaderLen
	if !e.isLarge() {
		return false
	}
	if e.Len()-q.fragmented <= Piece || !q.rules.Fragments || !q.Shared(now) || e.isPartlyBorrowed() {
		it.Skip = q.fragmented
		q.stopFragments(e, false)
		return false
	}
	q.unwatchExpiry(e)
	q.counters.Inc(stats.SendFragment)
	start := e.Start + wire.HeaderLen + uint32(q.fragmented)
	it.Control = wire.Control{Op: wire.OpFragment, Value: uint64(e.Len() - wire.HeaderLen), Offset: uint64(q.fragmented), Length: size}
	if e.Borrowed != nil {
		it.Data, it.Lease = append(it.Data, e.Borrowed[q.fragmented:][:size]), e.Lease
	} else {
		it.Fragment = buffer.Span{Block: e.Block, Start: start, End: start + size}
	}
	q.fragmenting, q.fragmented = e, q.fragmented+size
	return true
}

func (q *Queue) stopFragments(e *Entry, withdrawn bool) {
	if q.fragmenting == e {
		q.fragmenting, q.fragmented, q.withdrawn = nil, 0, withdrawn
		q.unblock()
	}
}
