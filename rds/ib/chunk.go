//go:build linux && !gords_portable

package ib

// Between gords nodes a send is a chunk: the next bytes of the stream, whatever frames
// they belong to, and as many as the peer's receive holds. A device's cost is mostly for
// each request, so small frames share a chunk and a large one takes few.
//
// An idle link has only small buffers. One that carries bulk borrows from the node's
// pool: large receives, a large send ring, and the blocks in which the engine queues
// large datagrams. It never waits for the pool, and no peer has a key to any of it.

import (
	"time"

	"github.com/gords/gords/internal/verbs"
)

const (
	chunkSlots = 16
	smallChunk = 4096
	// largeChunk has room for a quarter of the largest frame.
	largeChunk = 256<<10 + blockSlack
	// minBulk is how many bytes at once make a link borrow. A congestion map has fewer.
	minBulk = 16 << 10
	// minInPlace is the size below which a copy is cheaper than a chunk of its own.
	minInPlace = 32 << 10
	// shrinkPeriod is how often links and the pool look for memory that they do not need.
	shrinkPeriod = time.Second
)

// sendChunks takes from src until that is empty or has to wait.
func (s *sender) sendChunks(src *vector) {
	for end := src.moved + src.left(); src.moved < end; {
		if !s.credits.allowData() {
			if !s.throttled {
				s.link.counters.add(sendThrottled, 1)
			}
			s.throttled = true
			return
		}
		s.throttled = false
		free := s.freeSlot()
		if !free {
			return
		}
		if b := s.blockOf(src.next()); b.Block != nil {
			s.sendInPlace(src, b)
			continue
		}
		copied := s.sendCopy(src, end-src.moved)
		if !copied {
			return
		}
	}
}

// blockOf returns the block from which buf is to be sent in place, if any.
func (s *sender) blockOf(buf []byte) block {
	if len(buf) < minInPlace {
		return block{}
	}
	return s.link.domain.pool.find(buf)
}

func (s *sender) sendInPlace(src *vector, b block) {
	n := min(len(src.next()), s.credits.nextSize())
	b.Hold()
	s.inPlace.Add(1)
	s.enqueueChunk(src.next()[:n], b.key, s.ring.head).block = b.Block
	s.urgent = s.queued
	src.advance(n)
	s.link.counters.add(bytesInPlace, n)
	s.link.shrinkLater()
}

// sendCopy reports false if the ring has no room.
func (s *sender) sendCopy(src *vector, left int) bool {
	s.expect(left)
	buf, ringEnd := s.reserve(min(left, s.credits.nextSize(), s.ring.maxRequest()))
	if buf == nil {
		return false
	}
	free := buf
	for len(free) > 0 && s.blockOf(src.next()).Block == nil {
		n := copy(free, src.next())
		src.advance(n)
		free = free[n:]
	}
	s.enqueueChunk(buf[:len(buf)-len(free)], s.ring.key, ringEnd-uint64(len(free)))
	return true
}

func (s *sender) enqueueChunk(buf []byte, key uint32, ringEnd uint64) *slot {
	word := s.credits.spend()
	return s.enqueue(verbs.Work{Op: verbs.OpSendImmediate, Buf: buf, LocalKey: key, Immediate: word}, ringEnd)
}

// sendUpdates sends the empty chunks that credits need. A link that is closing also
// needs one if its last request was not signaled.
func (s *sender) sendUpdates() {
	for !s.finished && (s.credits.updateDue() || s.endsUnsignaled()) {
		free := s.freeSlot()
		if !free {
			return
		}
		s.enqueueChunk(nil, 0, s.ring.head)
		s.link.counters.add(creditUpdatesSent, 1)
	}
}

func (s *sender) endsUnsignaled() bool {
	return s.closing && s.reported != s.queued && len(s.batch) == 0 && s.credits.allowUpdate()
}

// noteChunk takes the credits of a chunk that has come, and looks out for bulk.
func (r *receiver) noteChunk(size int, word uint32) {
	l := r.link
	l.send.credits.take(word)
	if size == 0 {
		l.counters.add(creditUpdatesReceived, 1)
		return
	}
	r.run += size
	if r.run > minBulk {
		r.heat.Store(2) // a whole period, at least
		l.shrinkLater()
	}
	if size < smallChunk || r.run > minBulk {
		r.run = 0
	}
}

// cool reports whether the link still wants large receives. Any goroutine may call it.
func (r *receiver) cool() bool {
	heat := r.heat.Load()
	r.heat.CompareAndSwap(heat, max(heat-1, 0))
	return r.heat.Load() > 0
}

// resize chooses the buffers of n slots that are not posted, from the first on.
func (r *receiver) resize(first, n int) {
	l := r.link
	large, hot := l.send.credits.ownLarge.Load(), r.heat.Load() > 0
	if large == 0 && !hot {
		return
	}
	for i := range n {
		index := (first + i) % len(r.slots)
		switch slot := &r.slots[index]; {
		case !hot:
			slot.large.Release()
			slot.large = block{}
		case slot.large.Block == nil:
			slot.large = l.domain.pool.take(largeChunk)
		}
		large &^= 1 << index
		if r.slots[index].large.Block != nil {
			large |= 1 << index
		}
	}
	l.send.credits.ownLarge.Store(large)
	l.shrinkLater()
}
