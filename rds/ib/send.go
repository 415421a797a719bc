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
	"github.com/gords/gords/internal/verbs"
)

// sender is the send side of a link: the send queue, and the ring of bytes that
// its requests point into. Both are used and freed in order.
//
// The writer fills it, and the reader moves on what had to wait. Requests gather
// in a batch, which goes to the device in one call before the lock is released.
// The last of each batch is signaled, so all that is posted will be reported.
type sender struct {
	link    *link
	queue   queue
	credits credits
	ended   completions
	// waiting says that the reader has work here even with the queue unarmed.
	waiting atomic.Bool

	mu         sync.Mutex // guards the rest; take it before the locks of windows and ended
	key        uint32
	ring       []byte
	updates    []byte
	head, tail uint64 // of the ring, counting all bytes ever used
	slots      []slot
	queued     uint64 // the ID of the next request
	freed      uint64 // the ID of the oldest that has not completed
	batch      []verbs.Work
	packOpen   bool // its last request is a send that more frames may join

	framer    framer
	transfers transfers
	starved   bool // something waits for a slot or for room in the ring
	closing   bool
	finished  bool // closing, and all was sent
	err       error
}

// slot is what a request holds until it completes.
type slot struct {
	ringEnd  uint64
	transfer *transfer
	last     bool   // of its transfer
	bounced  []byte // of a read, to be copied to target
	target   vector
}

func (s *sender) init(l *link, cq verbs.CQ, memory []byte, key uint32) {
	s.link, s.queue.cq, s.key = l, cq, key
	s.ring, s.updates = memory[:l.size.sendBytes()], memory[l.size.sendBytes():]
	s.slots = make([]slot, l.size.sends)
	s.batch = make([]verbs.Work, 0, l.size.sends)
}

func (s *sender) slot(id uint64) *slot { return &s.slots[id%uint64(len(s.slots))] }

// haveSlot reports whether a request can be queued now.
func (s *sender) haveSlot() bool {
	for s.queued-s.freed == uint64(len(s.slots)) {
		if !s.reclaim() {
			return false
		}
	}
	return s.err == nil
}

// reserve returns room in the ring, or nil. The room is taken only once a
// request with that end is queued.
func (s *sender) reserve(n int) (buf []byte, end uint64) {
	size := uint64(len(s.ring))
	start := s.head
	if !s.fitsPack(n) {
		start = (start + cacheLine - 1) / cacheLine * cacheLine
	}
	if left := size - start%size; left < uint64(n) {
		start += left
	}
	for end = start + uint64(n); end-s.tail > size; {
		if !s.reclaim() {
			return nil, 0
		}
	}
	return s.ring[start%size:][:n], end
}

// enqueue adds a request to the batch. The caller has made sure of a slot.
func (s *sender) enqueue(work verbs.Work, ringEnd uint64) *slot {
	work.ID = s.queued
	s.queued++
	s.batch, s.packOpen = append(s.batch, work), false
	s.head = ringEnd
	slot := s.slot(work.ID)
	slot.ringEnd = ringEnd
	return slot
}

func (s *sender) flush() {
	if len(s.batch) > 0 && s.err == nil {
		s.batch[len(s.batch)-1].Flags |= verbs.Signaled
		if err := s.link.qp.PostSend(s.batch); err != nil {
			s.fail(fmt.Errorf("post a send: %w", err))
		}
	}
	s.batch, s.packOpen = s.batch[:0], false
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
	if !s.queue.armed.Load() {
		if err := s.queue.arm(); err != nil {
			s.fail(err)
		}
	}
}

// reclaim reports whether it freed anything. If not, an event will follow.
func (s *sender) reclaim() bool {
	s.flush()
	freed := s.reap()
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
		s.tail = done.ringEnd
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
	return s.err == nil && s.postTransfer() && s.sendFragment()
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
	for s.resume() && !src.empty() && s.cutFragment(&src) {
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
	if !s.queue.armed.Load() && !s.waiting.Load() && !s.credits.updateDue() {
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
	clear(s.slots)
	s.err = cmp.Or(s.err, net.ErrClosed)
	for len(s.transfers.active) > 0 {
		err := fmt.Errorf("the link ended: %w", s.err)
		if s.transfers.active[0].refused {
			err = transport.ErrRemoteAccess
		}
		s.ended.add(s.transfers.finish(err))
	}
}
