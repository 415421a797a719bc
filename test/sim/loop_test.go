package sim

import (
	"cmp"
	"context"
	"iter"
	"math"
	"math/rand/v2"
	"slices"
	"time"
)

// maxTurns is more than any run takes at one instant, unless it goes round in circles.
const maxTurns = 1 << 20

// loop is the scheduler under which a seed repeats. It gives turns from the driver's
// goroutine, in an order that the seed chooses. Programs are coroutines that it
// resumes, and the bubble's clock moves only when it sleeps.
type loop struct {
	random *rand.Rand
	start  time.Time
	lastID int
	// ready is the turns that are due, of which the first sorted are in a known order.
	ready  []*turn
	sorted int
	timers []timer // the latest first

	// current is the program that runs, or nil.
	current *program
	ended   int
	joining []*program
	// watchers wait for a context or a channel, which cannot wake them.
	watchers []watcher
}

// turn is work that may be due. Being due twice is the same as once.
type turn struct {
	loop *loop
	id   int
	due  bool
	run  func()
}

type timer struct {
	at   time.Duration
	fire func()
}

type watcher struct {
	program *program
	ctx     context.Context
	changed chan struct{}
}

func (w watcher) isOver() bool { return len(w.changed) > 0 || w.ctx.Err() != nil }

type program struct {
	*turn
	suspend func(struct{}) bool
}

func newLoop(seed uint64) *loop {
	return &loop{random: rand.New(rand.NewPCG(seed, math.MaxUint64-1)), start: time.Now()}
}

func (l *loop) now() time.Duration { return time.Since(l.start) }

func (l *loop) newTurn(run func()) *turn {
	l.lastID++
	return &turn{loop: l, id: l.lastID, run: run}
}

func (t *turn) wake() {
	if !t.due {
		t.due, t.loop.ready = true, append(t.loop.ready, t)
	}
}

// anyDue wakes the watchers whose wait is over, and reports whether a turn is due.
func (l *loop) anyDue() bool {
	for _, w := range l.watchers {
		if w.isOver() {
			w.program.wake()
		}
	}
	return len(l.ready) > 0
}

// step runs one of the turns that are due.
func (l *loop) step() {
	// The parts wake some in the order of a map.
	slices.SortFunc(l.ready[l.sorted:], func(a, b *turn) int { return a.id - b.id })
	i, last := l.random.IntN(len(l.ready)), len(l.ready)-1
	t := l.ready[i]
	l.ready[i], l.ready, l.sorted = l.ready[last], l.ready[:last], last
	t.due = false
	t.run()
}

func (l *loop) spawn(f func()) {
	p := new(program)
	resume, _ := iter.Pull(func(suspend func(struct{}) bool) { // the bubble notices one that never ends
		p.suspend = suspend
		growStack(0)
		f()
		l.ended++
		for _, waiting := range l.joining {
			waiting.wake()
		}
		l.joining = l.joining[:0]
	})
	p.turn = l.newTurn(func() {
		l.current = p
		resume()
		l.current = nil
	})
	p.wake()
}

// growStack does at once, while there is nothing to move, what would otherwise take a
// fifth of a run.
//
//go:noinline
func growStack(i int) byte {
	var room [10 << 10]byte
	return room[i]
}

// block suspends the program until it is woken, perhaps for no reason.
func (l *loop) block() { l.current.suspend(struct{}{}) }

func (l *loop) await(ctx context.Context, changed chan struct{}) bool {
	w := watcher{l.current, ctx, changed}
	l.watchers = append(l.watchers, w)
	for !w.isOver() {
		l.block()
	}
	l.watchers = slices.DeleteFunc(l.watchers, func(other watcher) bool { return other.program == w.program })
	if len(changed) == 0 {
		return false
	}
	<-changed
	return true
}

func (l *loop) awaitEnds(ended int) int {
	for l.ended <= ended {
		l.joining = append(l.joining, l.current)
		l.block()
	}
	return l.ended
}

func (l *loop) after(d time.Duration, f func()) {
	at := l.now() + max(d, 0)
	i, _ := slices.BinarySearchFunc(l.timers, at, func(t timer, at time.Duration) int { return cmp.Compare(at, t.at) })
	l.timers = slices.Insert(l.timers, i, timer{at, f})
}

func (l *loop) sleep(d time.Duration) {
	if l.current == nil {
		l.idle(d, nil)
		return
	}
	l.after(d, l.current.wake)
	for end := l.now() + d; l.now() < end; {
		l.block()
	}
}

func (*loop) preempt() {}

func (l *loop) yield() {
	for turns := l.random.IntN(8); turns > 0 && l.anyDue(); turns-- {
		l.step()
	}
}

func (l *loop) settle() {
	for turns := 0; l.anyDue(); turns++ {
		if l.step(); turns == maxTurns {
			panic("the nodes are busy for ever")
		}
	}
}

func (l *loop) idle(limit time.Duration, changed chan struct{}) {
	for end := l.now() + limit; ; {
		if l.settle(); len(changed) > 0 {
			<-changed
			return
		}
		if len(l.timers) == 0 || l.timers[len(l.timers)-1].at > end {
			time.Sleep(end - l.now())
			return
		}
		at := l.timers[len(l.timers)-1].at
		time.Sleep(at - l.now())
		for last := len(l.timers) - 1; last >= 0 && l.timers[last].at == at; last = len(l.timers) - 1 {
			fire := l.timers[last].fire
			l.timers = l.timers[:last]
			fire()
		}
	}
}

// peerScheduler is a loop as a [peer.Scheduler].
type peerScheduler struct{ *loop }

func (s peerScheduler) Go(f func()) { s.spawn(f) }

func (s peerScheduler) NewJob(f func()) func() { return s.newTurn(f).wake }

func (s peerScheduler) After(d time.Duration, f func()) func() bool {
	pending := true
	stop := func() (stopped bool) {
		stopped, pending = pending, false
		return stopped
	}
	due := s.newTurn(func() {
		if pending {
			pending = false
			f()
		}
	})
	if d <= 0 {
		due.wake()
	} else {
		s.after(d, due.wake)
	}
	return stop
}

// WithTimeout gives the deadline as the context's cause.
func (s peerScheduler) WithTimeout(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(ctx)
	s.after(d, func() { cancel(context.DeadlineExceeded) })
	return ctx, func() { cancel(nil) }
}

func (s peerScheduler) Await(ctx context.Context) { s.await(ctx, nil) }
