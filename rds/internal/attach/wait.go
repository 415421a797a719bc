package attach

import (
	"context"
	"net"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/rds/internal/pace"
)

// spinning is held by the one goroutine of this process that may poll.
var spinning atomic.Bool

// sleepers are the calls of a port that wait for its bell. Each looks again at
// what it waits for whenever they are woken.
type sleepers struct {
	mu            sync.Mutex
	asleep, spare []chan struct{}
}

func (s *sleepers) join() (wake chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if last := len(s.spare) - 1; last >= 0 {
		wake, s.spare = s.spare[last], s.spare[:last]
	} else {
		wake = make(chan struct{}, 1)
	}
	s.asleep = append(s.asleep, wake)
	return wake
}

func (s *sleepers) leave(wake chan struct{}) {
	s.mu.Lock()
	defer s.mu.Unlock()
	i := slices.Index(s.asleep, wake)
	s.asleep, s.spare = slices.Delete(s.asleep, i, i+1), append(s.spare, wake)
}

func (s *sleepers) wake() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, wake := range s.asleep {
		kick(wake)
	}
}

type deadline struct {
	passed atomic.Bool

	mu    sync.Mutex
	at    time.Time
	timer *time.Timer
}

func (d *deadline) set(t time.Time, s *sleepers) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.at = t
	d.update(s)
}

// update is called with mu. A timer that was due for an earlier time only sets itself anew.
func (d *deadline) update(s *sleepers) {
	left := time.Until(d.at)
	d.passed.Store(!d.at.IsZero() && left <= 0)
	switch {
	case left <= 0:
		if d.timer != nil {
			d.timer.Stop()
		}
		if !d.at.IsZero() {
			s.wake()
		}
	case d.timer != nil:
		d.timer.Reset(left)
	default:
		d.timer = time.AfterFunc(left, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			d.update(s)
		})
	}
}

// patience is what may end a wait, besides the end of the node.
type patience struct {
	ctx      context.Context
	deadline *deadline // may be nil
	// pastClose goes on waiting when the port is closed.
	pastClose bool
}

func (p *Port) reading(ctx context.Context) patience {
	return patience{ctx: ctx, deadline: &p.readDeadline}
}

func (p *Port) writing(ctx context.Context) patience {
	return patience{ctx: ctx, deadline: &p.writeDeadline}
}

func untilClose() patience { return patience{ctx: context.Background()} }

// interrupted returns why the caller cannot go on, if it cannot.
func (p *Port) interrupted(w patience) error {
	switch {
	case !w.pastClose && p.closed.Load():
		return net.ErrClosed
	case w.deadline != nil && w.deadline.passed.Load():
		return os.ErrDeadlineExceeded
	}
	return w.ctx.Err()
}

// stopped is interrupted for those who need the node.
func (p *Port) stopped(w patience) error {
	hungUp := p.hungUp.Load() // first, or our own Close could pass for the node's end
	if err := p.interrupted(w); err != nil {
		return err
	}
	if hungUp {
		return p.lost()
	}
	return nil
}

// await returns nil when ready reports true, which the node announces as what.
func (p *Port) await(w patience, what uint32, ready func() bool) error {
	if p.spin(w, ready) {
		return nil
	}
	wake := p.sleepers.join()
	defer p.sleepers.leave(wake)
	for {
		// In this order, whatever the node did before it hung up is seen.
		p.shared.awaited.Or(what)
		err := p.stopped(w)
		if ready() {
			return nil
		}
		if err != nil {
			return err
		}
		select {
		case <-wake:
		case <-w.ctx.Done():
		}
	}
}

// spin polls while that seems worth it, and reports whether ready came true.
func (p *Port) spin(w patience, ready func() bool) bool {
	if !spinning.CompareAndSwap(false, true) {
		return false
	}
	defer spinning.Store(false)
	if !p.pace.Begin() {
		return false
	}
	for round := 1; p.stopped(w) == nil; round++ {
		if ready() {
			p.pace.Succeed()
			return true
		}
		if !p.pace.Yield() {
			break
		}
		if round%pace.GoschedEvery == 0 {
			runtime.Gosched()
		}
	}
	return false
}
