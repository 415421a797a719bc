//go:build linux && !gords_portable

package ib

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/gords/gords/internal/verbs"
)

// receiver is the receive side of a link. Only the link's reader uses it, but for heat.
//
// Receives complete in the order of their posting, so the buffers form a ring.
type receiver struct {
	link  *link
	queue queue
	slots []recvSlot
	batch []verbs.Work
	next  int // the first slot that is not posted
	used  int // slots that were consumed and are not yet posted again

	run int // bytes in the latest chunks that filled their receives
	// heat is for how many more calls of cool the link wants large receives.
	heat atomic.Int32

	ready      []verbs.Completion // polled, and not yet looked at
	frames     reassembler
	current    piece // what is left of the send that is being read
	holding    bool  // its slot is not yet counted in used
	backlogged bool  // the last read stopped for want of room
}

// recvSlot has a small buffer of its own, and while bulk comes a large one from the pool.
type recvSlot struct {
	own   []byte
	key   uint32
	large block
}

func (s *recvSlot) buffer() (buf []byte, key uint32) {
	if s.large.Block != nil {
		return s.large.Data, s.large.key
	}
	return s.own, s.key
}

func (r *receiver) addSlots(memory []byte, key uint32) {
	for own := range slices.Chunk(memory, recvStride) {
		r.slots = append(r.slots, recvSlot{own: own[:fragmentSize], key: key})
	}
}

// post posts n slots, from the first on.
func (r *receiver) post(first, n int) error {
	r.batch = r.batch[:0]
	for i := range n {
		slot := (first + i) % len(r.slots)
		buf, key := r.slots[slot].buffer()
		r.batch = append(r.batch, verbs.Work{ID: uint64(slot), Buf: buf, LocalKey: key})
	}
	err := r.link.qp.PostRecv(r.batch)
	if err != nil {
		return fmt.Errorf("post receives: %w", err)
	}
	return nil
}

// fill moves the stream to dst until that is full or nothing more has arrived,
// and reports whether it found anything.
func (r *receiver) fill(dst *vector) (progress bool, err error) {
	progress, err = r.consume(dst)
	r.backlogged = dst.empty()
	if err != nil || r.used == 0 {
		return progress, err
	}
	l, credits := r.link, &r.link.send.credits
	// A peer with credits can do without a few receives, so those share a call.
	if credits.enabled && r.used < len(r.slots)/4 && credits.ownLarge.Load() == 0 {
		return progress, nil
	}
	first, n := r.next, r.used
	r.next, r.used = (first+n)%len(r.slots), 0
	if n == len(r.slots) {
		l.counters.add(recvRingEmpty, 1)
	}
	l.counters.add(recvCompletions, n)
	l.counters.add(recvRefills, 1)
	if credits.enabled {
		r.resize(first, n)
	}
	err = r.post(first, n)
	if err == nil {
		credits.owe(n)
	}
	return true, err
}

// abandon is for when the queue pair is destroyed.
func (r *receiver) abandon() {
	for _, slot := range r.slots {
		slot.large.Release()
	}
}

func (r *receiver) consume(dst *vector) (progress bool, err error) {
	for drained := false; ; {
		if r.holding {
			progress = true
			r.current.bytes = dst.scatter(r.current.bytes)
			r.current.trailer = dst.scatter(r.current.trailer)
			if len(r.current.bytes)+len(r.current.trailer) > 0 {
				return true, nil
			}
			r.holding = false
			r.used++
		}
		if len(r.ready) == 0 {
			if drained {
				return progress, nil
			}
			r.ready, drained, err = r.queue.poll()
			if err != nil || len(r.ready) == 0 {
				return progress, err
			}
		}
		err = r.open(r.ready[0])
		if err != nil {
			return progress, err
		}
		r.ready = r.ready[1:]
	}
}

// open makes a received send the current one.
func (r *receiver) open(c verbs.Completion) (err error) {
	if c.Status != verbs.Success {
		return statusError("receive", c.Status)
	}
	l := r.link
	buf, _ := r.slots[c.ID].buffer()
	if l.send.credits.enabled {
		r.current, r.holding = piece{bytes: buf[:c.Len]}, true
		r.noteChunk(int(c.Len), c.Immediate)
		return nil
	}
	r.current, err = r.frames.add(buf[:c.Len])
	switch {
	case errors.Is(err, errChecksum):
		l.counters.add(badChecksums, 1)
	case err != nil:
		l.counters.add(badFragments, 1)
	case r.current.ackOnly:
		l.counters.add(acksReceived, 1)
	}
	r.holding = err == nil
	return err
}
