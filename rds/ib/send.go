//go:build linux && !gords_portable

package ib

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/verbs"
)

// sender is the send side of a link: the send queue, and the ring of bytes that
// its requests point into. Both are used and freed in order.
//
// The writer fills it, and the reader moves on what had to wait. Requests gather
// in a batch, which goes to the device in one call before the lock is released.
type sender struct {
	link    *link
	queue   queue
	credits credits
	ended   completions
	// waiting says that the reader has work here even with the queue unarmed.
	waiting atomic.Bool
	inPlace atomic.Int32 // slots that hold a block

	mu       sync.Mutex // guards the rest; take it before the locks of sections, pool and ended
	ring     ring
	slots    []slot
	queued   uint64 // the ID of the next request
	freed    uint64 // the ID of the oldest that has not completed
	reported uint64 // the ID after the last that is known to be signaled
	// urgent is the ID after the last request that holds memory of the pool.
	urgent    uint64
	batch     []verbs.Work
	maxInline int

	framer    framer
	transfers transfers
	starved   bool // something waits for a slot or for room in the ring
	throttled bool // for a credit
	closing   bool
	finished  bool // closing, and all was sent
	detached  bool // the queue pair is about to be destroyed
	err       error
}

// slot is what a request holds until it completes.
type slot struct {
	ringEnd  uint64
	block    *buffer.Block // that it sends in place
	transfer *transfer
	last     bool   // of its transfer
	bounced  []byte // of a read, to be copied to target
	target   vector
}

func (s *sender) init(l *link, cq verbs.CQ, memory []byte, key uint32) {
	s.link, s.queue.cq, s.maxInline = l, cq, l.qp.MaxInline()
	s.ring.own, s.ring.ownKey = memory, key
	s.ring.use(memory, key)
	s.slots = make([]slot, l.size.sends)
}

func (s *sender) slot(id uint64) *slot { return &s.slots[id%uint64(len(s.slots))] }

// freeSlot tries to make sure that a request can be queued now, and reports whether it can.
func (s *sender) freeSlot() bool {
	for s.queued-s.freed == uint64(len(s.slots)) {
		freed := s.reclaim()
		if !freed {
			return false
		}
	}
	return s.err == nil
}

// reserve returns room in the ring, or nil. The room is taken only once a
// request with that end is queued.
func (s *sender) reserve(n int) (buf []byte, end uint64) {
	for {
		buf, end = s.ring.fit(n)
		if buf != nil {
			return buf, end
		}
		freed := s.reclaim()
		if freed {
			continue
		}
		s.borrowRing()
		return s.ring.fit(n)
	}
}

// expect is told how many bytes are about to be copied.
func (s *sender) expect(size int) {
	if size > minBulk {
		s.borrowRing()
	}
}

func (s *sender) borrowRing() {
	if !s.credits.enabled || s.ring.borrowed != nil {
		return
	}
	b := s.link.domain.pool.take(maxBlock)
	if b.Block != nil {
		s.ring.borrowed, s.urgent = b.Block, s.queued
		s.ring.use(b.Data, b.key)
		s.link.shrinkLater()
	}
}

// enqueue adds a request to the batch. The caller has made sure of a slot.
func (s *sender) enqueue(work verbs.Work, ringEnd uint64) *slot {
	work.ID = s.queued
	s.queued++
	switch size := len(work.Buf); {
	case size == 0:
	case size <= s.maxInline && work.Op != verbs.OpRead:
		work.Flags |= verbs.Inline
	case s.ring.borrowed != nil:
		s.urgent = s.queued
	}
	s.batch = append(s.batch, work)
	s.ring.head = ringEnd
	slot := s.slot(work.ID)
	slot.ringEnd = ringEnd
	return slot
}

// mustSignal reports whether the batch is to end with a completion. Up to a quarter of
// the slots and of the ring may go without, so whoever waits for either gets one. But a
// link can close only once all is reported, which then takes a chunk and a credit.
func (s *sender) mustSignal() bool {
	return !s.credits.allowUpdate() || s.closing || s.urgent > s.reported ||
		s.queued-s.reported >= uint64(len(s.slots)/4) || s.ring.head-s.ring.reported >= uint64(len(s.ring.memory)/4)
}

func (s *sender) flush() {
	if len(s.batch) > 0 && s.err == nil {
		if s.mustSignal() {
			s.batch[len(s.batch)-1].Flags |= verbs.Signaled
			s.reported, s.ring.reported = s.queued, s.ring.head
		}
		err := s.link.qp.PostSend(s.batch)
		if err != nil {
			s.fail(fmt.Errorf("post a send: %w", err))
		}
	}
	s.batch = s.batch[:0]
}

// fail stops the queue pair, which wakes the reader.
func (s *sender) fail(err error) {
	if s.err == nil {
		s.err = err
		s.link.disconnect()
	}
}

// watch makes the next completion raise an event.
func (s *sender) watch() {
	if s.queue.armed.Load() {
		return
	}
	err := s.queue.arm()
	if err != nil {
		s.fail(err)
	}
}

// reclaim reports whether it freed anything. If not, an event will follow.
func (s *sender) reclaim() bool {
	freed := s.reap()
	if !freed {
		s.flush()
		freed = s.reap()
	}
	if !freed && !s.queue.armed.Load() {
		s.watch()
		freed = s.reap()
	}
	if !freed && !s.starved {
		s.starved = true
		s.link.counters.add(sendRingFull, 1)
	}
	return freed && s.err == nil
}

// reap takes all completions, and reports whether there were any.
func (s *sender) reap() (found bool) {
	for {
		polled, drained, err := s.queue.poll()
		for _, c := range polled {
			s.complete(c)
		}
		s.link.counters.add(sendCompletions, len(polled))
		if err != nil {
			s.fail(err)
		}
		found = found || len(polled) > 0
		if drained || err != nil {
			return found
		}
	}
}

// complete frees the slots up to a completion's own. From the first failure on,
// slots are left to abandon.
func (s *sender) complete(c verbs.Completion) {
	if c.Status != verbs.Success {
		what := "send"
		if t := s.slot(c.ID).transfer; t != nil {
			what, t.refused = "transfer", t.refused || c.Status == verbs.RemoteAccess
		}
		s.fail(statusError(what, c.Status))
		return
	}
	for ; s.freed <= c.ID; s.freed++ {
		done := s.slot(s.freed)
		s.ring.tail = max(s.ring.tail, done.ringEnd)
		if done.block != nil {
			done.block.Release()
			done.block = nil
			s.inPlace.Add(-1)
		}
		if done.transfer != nil {
			done.target.scatter(done.bounced)
			if done.last {
				s.ended.add(s.transfers.finish(nil))
			}
			*done = slot{}
		}
	}
}

// resume queues what earlier calls took and could not send, and reports whether
// the way is clear for more.
func (s *sender) resume() bool {
	if s.err != nil {
		return false
	}
	posted := s.postTransfer()
	if !posted {
		return false
	}
	return s.sendFragment()
}

// settle ends every turn at the lock.
func (s *sender) settle() {
	unblocked := s.resume()
	s.sendUpdates()
	s.flush()
	if s.closing && !s.finished && s.err == nil {
		s.watch()
		s.reap()
		s.finished = unblocked && s.freed == s.queued
		if s.finished {
			s.link.disconnect()
		}
	}
	s.waiting.Store(!unblocked)
}

// write implements [transport.Link].
func (s *sender) write(bufs [][]byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closing {
		return 0, net.ErrClosed
	}
	s.starved = false
	src := vector{rest: bufs}
	for goesOn := s.resume(); goesOn && !src.empty(); {
		if s.credits.enabled {
			s.sendChunks(&src)
			break
		}
		goesOn = s.cutFragment(&src)
		if goesOn {
			goesOn = s.sendFragment()
		}
	}
	s.settle()
	switch {
	case errors.Is(s.err, errFlushed):
		// The reader has yet to deliver what arrived, and to find the cause.
		return src.moved, transport.ErrFull
	case s.err != nil:
		return src.moved, s.err
	case !src.empty() || s.waiting.Load():
		return src.moved, transport.ErrFull
	}
	return src.moved, nil
}

// service is the reader's turn. It reports whether there were completions.
func (s *sender) service() (progress bool, err error) {
	if !s.queue.armed.Load() && !s.waiting.Load() && s.inPlace.Load() == 0 && !s.credits.updateDue() {
		return false, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	progress = s.reap()
	s.settle()
	return progress, s.err
}

// eventTaken arms the queue again if something still waits for it. The reader
// calls service next.
func (s *sender) eventTaken() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.freed != s.queued && (s.starved || s.closing || len(s.transfers.active) > 0) {
		return s.queue.arm()
	}
	s.queue.armed.Store(false)
	s.queue.fired.Store(false)
	return nil
}

func (s *sender) shutdown() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closing = true
	s.settle()
}

// shrink returns the borrowed ring if that has been idle, and has the peer use up
// the large receives unless those are needed. It reports whether the link still has
// memory of the pool.
func (s *sender) shrink(needsLarge bool) (holding bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.detached || s.err != nil {
		return false
	}
	s.reap()
	if s.freed >= s.urgent {
		s.ring.shrink()
	}
	hasLarge := s.credits.ownLarge.Load() != 0
	s.credits.wantsDrain.Store(hasLarge && !needsLarge)
	s.settle()
	return needsLarge || hasLarge || s.ring.borrowed != nil || s.inPlace.Load() > 0
}

// detach keeps shrink away from the queue pair.
func (s *sender) detach() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.detached = true
}

// outcome takes the last completions of a queue pair that has stopped.
func (s *sender) outcome() (finished bool, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reap()
	return s.finished, s.err
}

// abandon ends the transfers that are left, once the queue pair is destroyed.
func (s *sender) abandon() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i := range s.slots {
		s.slots[i].block.Release()
	}
	clear(s.slots)
	s.ring.borrowed.Release()
	s.err = cmp.Or(s.err, net.ErrClosed)
	for len(s.transfers.active) > 0 {
		err := fmt.Errorf("the link ended: %w", s.err)
		if s.transfers.active[0].refused {
			err = transport.ErrRemoteAccess
		}
		s.ended.add(s.transfers.finish(err))
	}
}
