package sendq

import (
	"sort"

	"github.com/gords/gords/internal/core/endpoint"
)

// Batch makes a silent operation one whose local segments each have a target of their own.
// They must all have one key domain, since what a device has written counts as proof
// that all before it is in place.
type Batch struct {
	// Refused is the segment at fault, if the fate is RemoteError.
	Refused int
	// Done is called by the owner.
	Done func(endpoint.Status)

	targets []endpoint.Target // only until it is queued
	longest int               // of their ranges
}

// NewBatch returns one for the ticket of an operation.
func NewBatch(targets []endpoint.Target, done func(endpoint.Status)) Batch {
	b := Batch{Done: done, targets: targets}
	for _, t := range targets {
		b.longest = max(b.longest, int(t.End-t.Offset))
	}
	return b
}

// target is where the bytes from start to stop of an operation lie in a region. An
// operation has one for all its segments or, in a batch, one for each.
type target struct {
	endpoint.Target
	start, stop int
}

// aim fills in the targets. The batch may be nil.
func (op *Operation) aim(b *Batch) {
	if b == nil {
		offset := min(op.Offset, 1<<62) // no sum overflows, and it is as far out of range
		op.targets = append(op.targets, target{endpoint.Target{Cookie: op.Cookie, Offset: offset, End: offset + uint64(op.Size)}, 0, op.Size})
		return
	}
	start := 0
	for i, t := range b.targets {
		op.targets = append(op.targets, target{t, start, start + len(op.Local[i])})
		start += len(op.Local[i])
	}
	b.targets = nil
}

// locate returns the index of the target that has the byte at offset. Most often that
// is the last one found, or the next.
func (op *Operation) locate(offset int) int {
	i := op.located
	if offset >= op.targets[i].stop {
		i++
	}
	if i == len(op.targets) || offset < op.targets[i].start || offset >= op.targets[i].stop {
		i = sort.Search(len(op.targets)-1, func(i int) bool { return offset < op.targets[i].stop })
	}
	op.located = i
	return i
}

// refuse fails an entry whose bytes at offset the owner would not have.
func (q *Queue) refuse(e *Entry, offset int) {
	if e.Batch != nil && !e.decided {
		e.Batch.Refused = e.Op.locate(offset)
	}
	q.settle(e, endpoint.RemoteError)
}
