package peer

import (
	"context"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/gords/gords/internal/core/sequence"
)

const (
	// A queue makes one dial in redialInterval, and after a rest redialBurst at once.
	redialInterval = 25 * time.Millisecond
	redialBurst    = 16
	// redialNap lets turns pile up, since waking costs more than a dial.
	redialNap = redialBurst / 2 * redialInterval
)

// redialQueue spaces the repeated dials of a whole node, first come first served, so
// that absent peers cost the same however many they are.
type redialQueue struct {
	ctx       context.Context
	scheduler Scheduler
	limiter   *rate.Limiter

	mu       sync.Mutex // a leaf
	attempts sequence.Ring[func() bool]
	serving  bool // a goroutine or a timer is at it
}

func newRedialQueue(ctx context.Context, s Scheduler) *redialQueue {
	return &redialQueue{ctx: ctx, scheduler: s, limiter: rate.NewLimiter(rate.Every(redialInterval), redialBurst)}
}

// add has attempt called in its turn, which it uses up only if it reports true. It is
// called with no lock.
func (q *redialQueue) add(attempt func() bool) {
	q.mu.Lock()
	*q.attempts.Push() = attempt
	idle := !q.serving
	q.serving = true
	q.mu.Unlock()
	if idle {
		q.serve()
	}
}

func (q *redialQueue) serve() {
	for q.limiter.Tokens() >= 1 {
		attempt := q.next()
		if attempt == nil {
			return
		}
		made := attempt()
		if made {
			q.limiter.Reserve()
		}
	}
	q.scheduler.After(redialNap, q.serve)
}

// next takes the oldest attempt. If there is none, the serving ends.
func (q *redialQueue) next() func() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.ctx.Err() != nil || q.attempts.Len() == 0 {
		q.serving = false
		q.attempts.Shrink()
		return nil
	}
	defer q.attempts.Pop()
	return *q.attempts.At(0)
}
