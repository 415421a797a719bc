package sendq

import (
	"sort"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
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

// list returns the targets from the one at issued on that can share a piece of at most limit
// bytes, or nil if that one goes alone. They are of one region, and each ends its range.
func (op *Operation) list(limit int) []target {
	first := op.locate(op.issued)
	rest := op.targets[first:min(first+wire.MaxRanges, len(op.targets))]
	count := 0
	for _, t := range rest {
		if t.Cookie != rest[0].Cookie || t.stop-op.issued > limit || int(t.End-t.Offset) != t.stop-t.start {
			break
		}
		count++
	}
	if count < 2 || op.unlisted || op.issued != rest[0].start {
		return nil
	}
	return rest[:count]
}

// describeList makes the item's piece one for those targets.
func describeList(list []target, it *Item) {
	c := &it.Control
	c.Code, c.Offset = c.Code|wire.ListedPiece, 0
	for _, t := range list {
		it.Ranges = wire.Range{Offset: uint32(t.Offset), Size: uint32(t.stop - t.start)}.Append(it.Ranges)
		c.End = max(c.End, t.End)
	}
}

// refuse fails an entry of whose piece at offset the owner would not have the given range.
func (q *Queue) refuse(e *Entry, offset int, listed uint64) {
	if e.Batch != nil && !e.decided {
		first := e.Op.locate(offset)
		e.Batch.Refused = first + int(min(listed, uint64(len(e.Op.targets)-1-first)))
	}
	q.settle(e, endpoint.RemoteError)
}
