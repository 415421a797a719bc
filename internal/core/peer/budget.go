package peer

import (
	"sync"
	"time"

	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/sequence"
)

// Each queue of the budget makes one dial in dialInterval, and after a rest dialBurst at once.
const (
	dialInterval = 25 * time.Millisecond
	dialBurst    = 16
	// dialBatch is how many turns a queue lets pile up, since waking costs more than a dial.
	dialBatch = dialBurst / 2
)

// dialBudget spaces the repeated dials of a whole node, first come first served, so
// that absent peers cost the same however many they are. Those that were up lately
// have a queue to themselves.
type dialBudget struct {
	env *path.Env

	mu            sync.Mutex // a leaf
	closed        bool
	recent, other dialQueue
}

type dialQueue struct {
	attempts sequence.Ring[func() bool]
	// serving means that a goroutine or the timer is at it. The next dial is due at dueAt.
	serving bool
	timer   *time.Timer
	dueAt   time.Duration
}

// enqueue has attempt called in its turn, which it uses up only if it reports true.
// It is called with no lock.
func (b *dialBudget) enqueue(recent bool, attempt func() bool) {
	q := &b.other
	if recent {
		q = &b.recent
	}
	b.mu.Lock()
	*q.attempts.Push() = attempt
	idle := !q.serving
	q.serving = true
	b.mu.Unlock()
	if idle {
		b.serve(q)
	}
}

func (b *dialBudget) serve(q *dialQueue) {
	for attempt := b.next(q, false); attempt != nil; {
		attempt = b.next(q, attempt())
	}
}

// next charges q for the last attempt if that was made, and returns one that is due, or nil.
func (b *dialBudget) next(q *dialQueue, made bool) func() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := b.env.Now()
	if made {
		q.dueAt = max(q.dueAt, now) + dialInterval
	}
	switch wait := q.dueAt - now - dialBurst*dialInterval; {
	case b.closed || q.attempts.Len() == 0:
		q.serving = false
		q.attempts.Shrink()
	case wait > 0:
		q.timer = time.AfterFunc(wait+dialBatch*dialInterval, func() { b.serve(q) })
	default:
		defer q.attempts.Pop()
		return *q.attempts.At(0)
	}
	return nil
}

func (b *dialBudget) close() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = true
	for _, timer := range []*time.Timer{b.recent.timer, b.other.timer} {
		if timer != nil {
			timer.Stop()
		}
	}
}
