//go:build linux && !gords_portable

package ib

import (
	"errors"
	"fmt"

	"github.com/gords/gords/internal/verbs"
)

// receiver is the receive side of a link. Only the link's reader uses it.
//
// Receives complete in the order of their posting, so the buffers form a ring.
type receiver struct {
	link  *link
	queue queue
	// work is the ring's requests twice over, so that any run of them is a slice.
	work []verbs.Work
	next int // the first slot that is not posted
	used int // slots that were consumed and are not yet posted again

	ready      []verbs.Completion // polled, and not yet looked at
	frames     reassembler
	current    piece // what is left of the fragment that is being read
	holding    bool  // its slot is not yet counted in used
	backlogged bool  // the last read stopped for want of room
}

func (r *receiver) init(l *link, cq verbs.CQ, memory []byte, key uint32) {
	r.link, r.queue.cq = l, cq
	r.work = make([]verbs.Work, 2*l.size.recvs)
	for i := range r.work {
		slot := i % l.size.recvs
		r.work[i] = verbs.Work{ID: uint64(slot), Buf: memory[slot*recvStride:][:fragmentSize], LocalKey: key}
	}
}

func (r *receiver) repost(n int) error {
	err := r.link.qp.PostRecv(r.work[r.next:][:n])
	r.next = (r.next + n) % r.link.size.recvs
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
	l, n := r.link, r.used
	r.used = 0
	if n == l.size.recvs {
		l.counters.add(recvRingEmpty, 1)
	}
	l.counters.add(recvCompletions, n)
	l.counters.add(recvRefills, 1)
	if err := r.repost(n); err != nil {
		return true, err
	}
	l.send.credits.owe(n)
	return true, nil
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
		if err := r.open(r.ready[0]); err != nil {
			return progress, err
		}
		r.ready = r.ready[1:]
	}
}

// open makes a received fragment the current one.
func (r *receiver) open(c verbs.Completion) (err error) {
	if c.Status != verbs.Success {
		return statusError("receive", c.Status)
	}
	l := r.link
	r.current, err = r.frames.add(r.work[c.ID].Buf[:c.Len])
	switch {
	case errors.Is(err, errChecksum):
		l.counters.add(badChecksums, 1)
		return err
	case err != nil:
		l.counters.add(badFragments, 1)
		return err
	case r.current.ackOnly && r.current.credit > 0:
		l.counters.add(creditUpdatesReceived, 1)
	case r.current.ackOnly:
		l.counters.add(acksReceived, 1)
	}
	l.send.credits.gain(r.current.credit)
	r.holding = true
	return nil
}
