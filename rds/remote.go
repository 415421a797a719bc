package rds

import (
	"context"
	"fmt"
	"sync"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/syserr"
)

// MaxRanges is how many ranges one [Socket.ReadRemote] or [Socket.WriteRemote] takes.
const MaxRanges = 1 << 22

// A call goes in batches, of which one for each possible path is under way.
const (
	batchSegments = 512
	batchBytes    = 2 << 20
	batchWindow   = wire.MaxPaths
)

var errOwnerDown = syserr.New(syscall.EHOSTUNREACH, "the owner's node is down; check that it runs and can be reached, and ask it for new cookies")

// Range is len(Local) bytes of a peer's region, from Offset on. An empty one is skipped.
type Range struct {
	Cookie Cookie
	Offset uint64
	Local  []byte
}

// RangeError names the range that has failed a [Socket.ReadRemote] or [Socket.WriteRemote].
type RangeError struct {
	// Index is its place among the call's ranges, from 0.
	Index int
	// Err is [ErrRemoteAccess].
	Err error
}

func (e *RangeError) Error() string { return fmt.Sprintf("range %d: %v", e.Index, e.Err) }

// Unwrap returns Err.
func (e *RangeError) Unwrap() error { return e.Err }

// ReadRemote copies each range from a region of the socket at owner to its Local, and
// returns when all are done. The owner gets no datagram, and a use-once key is not spent.
//
// The ranges move in no particular order, over all of [Config.Paths], and through broken
// links. They share only the link with the socket's datagrams: they keep no order with those,
// and Flush, CancelSentTo and notifications do not concern them.
//
// The call ends early with ctx or the write deadline, with an error that matches
// EHOSTUNREACH once the owner's node is down, and with a [RangeError] for a range that
// the owner refuses. Any of the other ranges may then have been moved, in whole or in
// part. Whatever it returns, Local is the caller's again.
func (s *Socket) ReadRemote(ctx context.Context, owner Addr, ranges ...Range) error {
	return s.fail("read", owner, s.move(ctx, RemoteRead, owner, ranges))
}

// WriteRemote is like [Socket.ReadRemote], but copies each Local to its range. When it returns
// nil, all bytes are in place. After an error, bytes that had left may still arrive, until
// the owner unregisters the region. A later write lands after them.
func (s *Socket) WriteRemote(ctx context.Context, owner Addr, ranges ...Range) error {
	return s.fail("write", owner, s.move(ctx, RemoteWrite, owner, ranges))
}

func (s *Socket) move(ctx context.Context, op Access, owner Addr, ranges []Range) error {
	if err := checkRanges(ranges); err != nil {
		return err
	}
	mover, err := s.port.NewMover(ctx, owner.socket())
	if err != nil {
		return err
	}
	defer mover.Close()
	batch := spareBatches.Get().(*endpoint.Batch)
	defer spareBatches.Put(batch)
	batch.Op = op

	next := rangeCursor{ranges: ranges}
	var underWay []rangeCursor // where each batch began
	for next.more() || len(underWay) > 0 {
		if next.more() && len(underWay) < batchWindow {
			underWay = append(underWay, next)
			next.fill(batch)
			err = mover.Start(batch)
			clear(batch.Local)
		} else {
			err = finishBatch(mover, underWay[0])
			underWay = underWay[1:]
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var spareBatches = sync.Pool{New: func() any { return new(endpoint.Batch) }}

func checkRanges(ranges []Range) error {
	if len(ranges) > MaxRanges {
		return syserr.Errorf(syscall.EMSGSIZE, "%d ranges are over the limit of %d; split the call", len(ranges), MaxRanges)
	}
	for i := range ranges {
		if r := &ranges[i]; len(r.Local) > 0 && min(r.Offset, endpoint.MaxEnd)+uint64(len(r.Local)) > endpoint.MaxEnd {
			return &RangeError{i, ErrRemoteAccess}
		}
	}
	return nil
}

// finishBatch waits for the oldest, which began at the cursor.
func finishBatch(mover endpoint.Mover, began rangeCursor) error {
	status, refused, err := mover.Finish()
	switch {
	case err != nil:
		return err
	case status == endpoint.Unreachable:
		return errOwnerDown
	case status != endpoint.RemoteError:
		return statusError(status)
	}
	for ; refused > 0 && began.more(); refused-- {
		began.take()
	}
	began.more()
	return &RangeError{began.index, ErrRemoteAccess}
}

// rangeCursor cuts ranges into segments.
type rangeCursor struct {
	ranges []Range
	// taken is how many bytes of the range at index are in segments.
	index, taken int
}

// more goes to the next range that has bytes left, and reports whether there is one.
func (c *rangeCursor) more() bool {
	for c.index < len(c.ranges) && c.taken == len(c.ranges[c.index].Local) {
		c.index, c.taken = c.index+1, 0
	}
	return c.index < len(c.ranges)
}

// take returns the next segment. It follows more.
func (c *rangeCursor) take() ([]byte, endpoint.Target) {
	r := &c.ranges[c.index]
	segment := r.Local[c.taken:min(c.taken+batchBytes, len(r.Local))]
	target := endpoint.Target{Cookie: r.Cookie, Offset: r.Offset + uint64(c.taken), End: r.Offset + uint64(len(r.Local))}
	c.taken += len(segment)
	return segment, target
}

// fill makes b the next batch. It follows more.
func (c *rangeCursor) fill(b *endpoint.Batch) {
	b.Local, b.Targets = b.Local[:0], b.Targets[:0]
	domain := c.ranges[c.index].Cookie.Domain()
	for size := 0; size < batchBytes && len(b.Local) < batchSegments && c.more() && c.ranges[c.index].Cookie.Domain() == domain; {
		segment, target := c.take()
		b.Local, b.Targets = append(b.Local, segment), append(b.Targets, target)
		size += len(segment)
	}
}
