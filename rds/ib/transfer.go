//go:build linux && !gords_portable

package ib

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/verbs"
)

// maxBounce is the most that one request copies through the ring.
const maxBounce = 64 << 10

// transfer is an RDMA read or write in progress.
//
// It goes out as a series of requests with one buffer each, as fast as slots
// come free, so no vector is too long for a queue pair. The allocator's memory
// is used in place. Other memory is copied through the send ring, which costs
// less than registering it and cannot fail.
type transfer struct {
	id      uint64
	op      verbs.Opcode
	key     uint32
	address uint64
	size    int
	local   [][]byte
	cursor  vector // in local: what has not been queued
	checked bool   // the end of the remote range has been tried
	refused bool
}

// transfers holds those of a link, which end in order.
type transfers struct {
	active []*transfer // only the last can be partly queued
	spare  []*transfer
}

func (ts *transfers) start(request *transport.Transfer, size int) {
	var t *transfer
	if n := len(ts.spare); n > 0 {
		t, ts.spare = ts.spare[n-1], ts.spare[:n-1]
	} else {
		t = new(transfer)
	}
	*t = transfer{
		id: request.ID, op: verbs.OpRead, key: request.Key, address: request.Offset,
		size: size, local: append(t.local[:0], request.Local...),
	}
	t.cursor.rest = t.local
	if request.Write {
		t.op = verbs.OpWrite
	}
	ts.active = append(ts.active, t)
}

// finish ends the oldest transfer.
func (ts *transfers) finish(err error) transport.Completion {
	t := ts.active[0]
	ts.active, ts.spare = slices.Delete(ts.active, 0, 1), append(ts.spare, t)
	clear(t.local)
	t.cursor = vector{}
	return transport.Completion{ID: t.id, Err: err}
}

// post implements [transport.Verbs].
func (s *sender) post(request *transport.Transfer) error {
	size := 0
	for _, buf := range request.Local {
		size += len(buf)
	}
	if size == 0 || size > wire.MaxPayload {
		return fmt.Errorf("transfer %d bytes: %w (the range is 1 to %d)", size, unix.EINVAL, wire.MaxPayload)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing {
		return fmt.Errorf("transfer on a link that was shut down: %w", unix.EPIPE)
	}
	defer s.settle()
	// A link that has failed is full until the reader reports the failure.
	s.starved = false
	unblocked := s.resume()
	if !unblocked {
		return transport.ErrFull
	}
	if s.framer.headerLen > 0 {
		return fmt.Errorf("transfer in the middle of a frame: %w", unix.EINVAL)
	}
	s.watch()
	s.transfers.start(request, size)
	return nil
}

// postTransfer queues the rest of the newest transfer, and reports false if it
// has to wait.
func (s *sender) postTransfer() bool {
	if len(s.transfers.active) == 0 {
		return true
	}
	t := s.transfers.active[len(s.transfers.active)-1]
	for t.cursor.moved < t.size {
		free := s.freeSlot()
		if !free {
			return false
		}
		queued := s.postPart(t)
		if !queued {
			return false
		}
		if t.cursor.moved == t.size {
			s.slot(s.queued - 1).last = true
			s.batch[len(s.batch)-1].Flags |= verbs.Signaled
		}
	}
	return true
}

// postPart queues one request of t, and reports false if the ring has no room.
func (s *sender) postPart(t *transfer) bool {
	left := t.size - t.cursor.moved
	key, n := s.link.domain.sections.find(t.cursor.next())
	direct := n > 0
	if !direct {
		s.expect(left)
		n = min(left, maxBounce, s.ring.maxRequest())
	}
	if n < left && !t.checked {
		return s.postLastByte(t)
	}
	work := verbs.Work{Op: t.op, RemoteKey: t.key, RemoteAddr: t.address + uint64(t.cursor.moved)}
	if direct {
		work.Buf, work.LocalKey = t.cursor.next()[:n], key
		t.cursor.advance(n)
		s.enqueue(work, s.ring.head).transfer = t
		return true
	}

	buf, ringEnd := s.reserve(n)
	if buf == nil {
		return false
	}
	// Each is signaled, so that the ring refills while the others are in flight.
	work.Buf, work.LocalKey, work.Flags = buf, s.ring.key, verbs.Signaled
	slot := s.enqueue(work, ringEnd)
	slot.transfer = t
	if t.op == verbs.OpWrite {
		t.cursor.gather(buf)
	} else {
		slot.bounced, slot.target = buf, t.cursor
		t.cursor.skip(n)
	}
	s.link.counters.add(bytesBounced, n)
	return true
}

// postLastByte goes ahead of a transfer that takes several requests. If the
// transfer overruns its region, this fails first, and no memory is touched.
func (s *sender) postLastByte(t *transfer) bool {
	buf, ringEnd := s.reserve(1)
	if buf == nil {
		return false
	}
	end := t.cursor
	end.skip(t.size - 1)
	end.gather(buf)
	work := verbs.Work{Op: t.op, Buf: buf, LocalKey: s.ring.key, RemoteKey: t.key, RemoteAddr: t.address + uint64(t.size-1)}
	s.enqueue(work, ringEnd).transfer = t
	t.checked = true
	return true
}

// completions are the transfers that have ended. They have a lock of their own
// so that asking for them never waits for a post.
type completions struct {
	some atomic.Bool
	mu   sync.Mutex
	list []transport.Completion
}

func (c *completions) add(ended transport.Completion) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.list = append(c.list, ended)
	c.some.Store(true)
}

func (c *completions) take(dst []transport.Completion) []transport.Completion {
	if !c.some.Load() {
		return dst
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	dst, c.list = append(dst, c.list...), c.list[:0]
	c.some.Store(false)
	return dst
}
