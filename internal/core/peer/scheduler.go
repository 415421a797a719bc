package peer

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

// Scheduler is the package's only source of goroutines, timers and waits, apart from
// the calls of transports. So a test can give all turns from one goroutine.
type Scheduler interface {
	// Go runs f, which may block in Await or in a transport.
	Go(f func())
	// NewJob returns a function that has f called soon, once for any number of calls
	// before that. After has f called when d has passed. Neither f blocks.
	NewJob(f func()) (schedule func())
	After(d time.Duration, f func()) (stop func() bool)
	// WithTimeout is [context.WithTimeout], and Await blocks until ctx ends.
	WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc)
	Await(ctx context.Context)
}

// native is Go's scheduler. The node waits for what runJob has started.
type native struct{ runJob func(func()) }

func (native) Go(f func()) { go f() }

func (n native) NewJob(f func()) func() {
	var due atomic.Bool
	return func() {
		wasDue := due.Swap(true)
		if !wasDue {
			n.runJob(func() {
				due.Store(false)
				f()
			})
		}
	}
}

func (native) After(d time.Duration, f func()) func() bool { return time.AfterFunc(d, f).Stop }

func (native) WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, d)
}

func (native) Await(ctx context.Context) { <-ctx.Done() }

// sleep returns after d, or when ctx ends.
func sleep(ctx context.Context, s Scheduler, d time.Duration) {
	timed, stop := s.WithTimeout(ctx, d)
	defer stop()
	s.Await(timed)
}

// group is a [sync.WaitGroup] whose one waiter blocks in a scheduler.
type group struct {
	mu      sync.Mutex // a leaf
	count   int
	emptied context.CancelFunc
}

func (g *group) add(delta int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.count += delta
	if g.count == 0 && g.emptied != nil {
		g.emptied()
	}
}

func (g *group) done() { g.add(-1) }

func (g *group) run(s Scheduler, f func()) {
	g.add(1)
	s.Go(func() {
		defer g.done()
		f()
	})
}

func (g *group) wait(s Scheduler) {
	ctx, emptied := context.WithCancel(context.Background())
	defer emptied()
	g.mu.Lock()
	g.emptied = emptied
	busy := g.count > 0
	g.mu.Unlock()
	if busy {
		s.Await(ctx)
	}
}
