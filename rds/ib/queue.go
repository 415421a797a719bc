//go:build linux && !gords_portable

package ib

import (
	"fmt"
	"sync/atomic"

	"github.com/gords/gords/internal/verbs"
)

// queue is a completion queue, and what we know of its event.
type queue struct {
	cq     verbs.CQ
	polled [32]verbs.Completion
	// armed is set from arming until the event is taken off the channel.
	armed atomic.Bool
	// fired is set once a completion has been seen since arming, and so an
	// event is probably on the channel.
	fired atomic.Bool
}

func (q *queue) arm() error {
	q.fired.Store(false)
	q.armed.Store(true)
	err := q.cq.Arm()
	if err != nil {
		return fmt.Errorf("arm a completion queue: %w", err)
	}
	return nil
}

// poll returns completions that are valid until the next call, and whether
// they were all that the queue had.
func (q *queue) poll() (_ []verbs.Completion, drained bool, _ error) {
	n, err := q.cq.Poll(q.polled[:])
	if n > 0 && q.armed.Load() && !q.fired.Load() {
		q.fired.Store(true)
	}
	return q.polled[:n], n < len(q.polled), err
}

// vector is a position in a list of buffers.
type vector struct {
	current []byte
	rest    [][]byte
	moved   int
}

// next returns the bytes up to the end of the current buffer, or none at the end.
func (v *vector) next() []byte {
	for len(v.current) == 0 && len(v.rest) > 0 {
		v.current, v.rest = v.rest[0], v.rest[1:]
	}
	return v.current
}

func (v *vector) empty() bool { return len(v.next()) == 0 }

// left returns how many bytes are still to come.
func (v *vector) left() int {
	total := len(v.current)
	for _, buf := range v.rest {
		total += len(buf)
	}
	return total
}

// advance moves on by at most what next returned.
func (v *vector) advance(n int) {
	v.current = v.current[n:]
	v.moved += n
}

// skip moves on by n bytes, which the vector has.
func (v *vector) skip(n int) {
	for n > 0 {
		step := min(n, len(v.next()))
		v.advance(step)
		n -= step
	}
}

// gather copies from the vector to dst, and returns how much.
func (v *vector) gather(dst []byte) (total int) {
	for total < len(dst) && !v.empty() {
		n := copy(dst[total:], v.current)
		v.advance(n)
		total += n
	}
	return total
}

// scatter copies from src to the vector, and returns what did not fit.
func (v *vector) scatter(src []byte) []byte {
	for len(src) > 0 && !v.empty() {
		n := copy(v.current, src)
		v.advance(n)
		src = src[n:]
	}
	return src
}
