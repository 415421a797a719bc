package path

import (
	"context"
	"slices"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// rangeList is the ranges of one region that a piece stands for. It costs one look-up and
// one lease for all, and their data goes straight between the socket and their memory.
type rangeList struct {
	ranges []wire.Range
	// refused is the first that the owner would not have, if it has refused the piece.
	refused int
}

func (l *link) beginRanges(size int) {
	if size > wire.MaxRanges*wire.RangeLen {
		l.Violate("it listed more than %d ranges at once", wire.MaxRanges)
		return
	}
	l.reader.large = true // the piece that follows is likely to be
	l.assemble(size)
}

// resolve is [Path.resolve] for a piece that may be listed. It adds the memory that is
// to be moved to segments, if the link can reach that.
func (l *link) resolve(c *wire.Control, segments [][]byte) (lease.Target, [][]byte) {
	list, asked := &l.listed, *c
	if c.IsListed() && !list.fits(c) {
		l.Violate("a piece of %d bytes does not fit the ranges that it listed", c.Length)
		return lease.Target{}, segments
	}
	t := l.path.resolve(c)
	switch {
	case !c.IsListed() && t.Lease != nil:
		segments = append(segments, t.Data)
	case !c.IsListed():
	case t.Lease != nil:
		for _, r := range list.ranges {
			segments = append(segments, t.Data[r.Offset:r.End()])
		}
	case !t.Allowed():
		list.refused = max(0, slices.IndexFunc(list.ranges, func(r wire.Range) bool {
			part := asked
			reached := l.path.reach(&part, r.End())
			return !reached.Allowed()
		}))
	}
	return t, segments
}

func (list *rangeList) fits(c *wire.Control) bool {
	var size, end uint64
	for _, r := range list.ranges {
		size, end = size+uint64(r.Size), max(end, r.End())
	}
	return c.Offset == 0 && c.End == end && size > 0 && size == uint64(c.Length)
}

// forwardTransfer has the owner of a foreign region carry out a read or write, range by range.
func (l *link) forwardTransfer(k *lease.Keeper, kind mr.Access, c *wire.Control, data []byte, finish func(lease.Outcome)) {
	whole, ranges, done := transferOf(kind, c, data), l.listed.ranges, 0
	if !c.IsListed() {
		ranges = []wire.Range{{Size: uint32(len(data))}}
	}
	l.forward(func(ctx context.Context, mayPostpone bool) lease.Outcome {
		for _, r := range ranges {
			op := whole
			op.Offset, op.Data = whole.Offset+uint64(r.Offset), data[:r.Size]
			outcome := k.Carry(ctx, &op, mayPostpone)
			if outcome != lease.Done {
				return outcome
			}
			data, done = data[r.Size:], done+1
		}
		return lease.Done
	}, func(outcome lease.Outcome) {
		l.listed.refused = done
		finish(outcome)
	})
}
