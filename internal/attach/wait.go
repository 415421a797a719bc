package attach

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/deadline"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/pace"
)

// spinning is held by the one goroutine of this process that may poll.
var spinning atomic.Bool

// sleepers are calls of a port that wait. Each looks again at what it waits for
// whenever they are woken.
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

// interrupt has every call that waits look whether it may go on.
func (p *Port) interrupt() {
	p.sleepers.wake()
	p.queued.wake()
}

// turn is a lock whose waiters can be interrupted, and are woken one at a time.
type turn chan struct{}

func newTurn() turn { return make(turn, 1) }

func (t turn) take(a *attachment, w patience) error {
	select {
	case t <- struct{}{}:
		return nil
	default:
	}
	wake := a.port.queued.join()
	defer a.port.queued.leave(wake)
	for {
		if err := a.stopped(w); err != nil {
			return err
		}
		select {
		case t <- struct{}{}:
			return nil
		case <-wake:
		case <-w.ctx.Done():
		case <-w.expired():
		}
	}
}

func (t turn) give() { <-t }

// patience is what may end a wait.
type patience struct {
	ctx      context.Context
	deadline *deadline.Deadline
	expiry   time.Time // of the datagram that waits, if it has one
	// These go on waiting when the port is closed, and when the attachment is down.
	ignoresClose, ignoresDown bool
}

func (w patience) pastClose() patience { w.ignoresClose = true; return w }
func (w patience) pastDown() patience  { w.ignoresDown = true; return w }

func (w patience) expired() <-chan time.Time {
	if w.expiry.IsZero() {
		return nil
	}
	return time.After(time.Until(w.expiry))
}

func (p *Port) reading(ctx context.Context) patience {
	return patience{ctx: ctx, deadline: &p.readDeadline}
}

func (p *Port) writing(ctx context.Context) patience {
	return patience{ctx: ctx, deadline: &p.writeDeadline}
}

var noDeadline deadline.Deadline

func until(ctx context.Context) patience { return patience{ctx: ctx, deadline: &noDeadline} }

func untilClose() patience { return until(context.Background()) }

func forever() patience { return untilClose().pastClose().pastDown() }

func briefly(d time.Duration) (patience, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	return until(ctx), cancel
}

// interrupted returns why the caller cannot go on, if it cannot.
func (p *Port) interrupted(w patience) error {
	err := w.deadline.Err(w.ctx, !w.ignoresClose && p.closed.Load())
	if err == nil && !w.expiry.IsZero() && time.Until(w.expiry) <= 0 {
		return endpoint.ErrExpired
	}
	return err
}

// stopped is interrupted for those who need the node.
func (a *attachment) stopped(w patience) error {
	down := a.down.Load() // first, or our own Close could pass for the node's end
	if err := a.port.interrupted(w); err != nil {
		return err
	}
	if down && !w.ignoresDown {
		return errDown
	}
	return nil
}

// await returns nil when ready reports true, which the node announces as what.
// With a what of 0 it does not poll.
func (a *attachment) await(w patience, what uint32, ready func() bool) error {
	if what != 0 && a.spin(w, ready) {
		return nil
	}
	wake := a.port.sleepers.join()
	defer a.port.sleepers.leave(wake)
	for {
		// In this order, whatever the node did before it hung up is seen.
		if a.shared.awaited.Or(what); what == awaitDatagram {
			a.requestStrokes()
		}
		err := a.stopped(w)
		if ready() {
			return nil
		}
		if err != nil {
			return err
		}
		select {
		case <-wake:
		case <-w.ctx.Done():
		case <-w.expired():
		}
	}
}

// spin polls while that seems worth it, and reports whether ready came true.
func (a *attachment) spin(w patience, ready func() bool) bool {
	if !spinning.CompareAndSwap(false, true) {
		return false
	}
	defer spinning.Store(false)
	p := a.port
	if !p.pace.Begin() {
		return false
	}
	for round := 1; !a.down.Load() && p.interrupted(w) == nil; round++ {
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
