//go:build linux && !gords_portable

package client

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/attach/direct"
	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/deadline"
	"github.com/gords/gords/internal/core/pace"
	"github.com/gords/gords/internal/core/wait"
)

// spinning is held by the one goroutine of this process that may poll.
var spinning atomic.Bool

// limit is a deadline, and the calls that it governs.
type limit struct {
	deadline.Deadline
	passed wait.Queue
}

// wake has the calls that wait on a topic look again. Every call waits on TopicPort too.
func (p *Port) wake(what shm.Topic) { p.waiters[what].WakeAll() }

// turn is a lock whose waiters can be interrupted, and are woken one at a time.
type turn chan struct{}

func newTurn() turn { return make(turn, 1) }

func (t turn) take(a *attachment, w patience) error {
	select {
	case t <- struct{}{}:
		return nil
	default:
		return a.sleep(w, shm.TopicPort, t, never)
	}
}

func (t turn) give() { <-t }

// patience is what may end a wait.
type patience struct {
	ctx      context.Context
	deadline *limit
	// At end, unless that is zero, the wait fails with late.
	end  time.Time
	late error
	// These go on waiting when the port is closed, and when the attachment is down.
	ignoresClose, ignoresDown bool
	// standsBy leaves the polling to other calls.
	standsBy bool
}

func (w patience) pastClose() patience { w.ignoresClose = true; return w }
func (w patience) pastDown() patience  { w.ignoresDown = true; return w }

func (w patience) until(end time.Time, late error) patience {
	w.end, w.late = end, late
	return w
}

func (w patience) ended() <-chan time.Time {
	if w.end.IsZero() {
		return nil
	}
	return time.After(time.Until(w.end))
}

func (p *Port) forReads(ctx context.Context) patience {
	return patience{ctx: ctx, deadline: &p.readDeadline}
}

func (p *Port) forWrites(ctx context.Context) patience {
	return patience{ctx: ctx, deadline: &p.writeDeadline}
}

var noDeadline limit

func untilClose() patience { return patience{ctx: context.Background(), deadline: &noDeadline} }

func forever() patience { return untilClose().pastClose().pastDown() }

func briefly(d time.Duration) patience {
	return untilClose().until(time.Now().Add(d), context.DeadlineExceeded)
}

func never() bool { return false }

// interrupted returns why the caller cannot go on, if it cannot.
func (p *Port) interrupted(w patience) error {
	err := w.deadline.Err(w.ctx, !w.ignoresClose && p.closed.Load())
	if err == nil && !w.end.IsZero() && time.Until(w.end) <= 0 {
		return w.late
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

// await returns nil when ready reports true, which is announced as what.
func (a *attachment) await(w patience, what shm.Topic, ready func() bool) error {
	if !w.standsBy && a.spin(w, ready) {
		return nil
	}
	return a.sleep(w, what, nil, ready)
}

// awaitPort waits for a change in the port, even when a is down.
func (a *attachment) awaitPort(w patience, ready func() bool) error {
	return a.sleep(w.pastDown(), shm.TopicPort, nil, ready)
}

// awaitReport waits until the ledger has what was lost with a, which is down. It fails
// at once for a port that does not go on.
func (a *attachment) awaitReport(w patience) error {
	if err := a.port.failure(a); err != nil {
		return err
	}
	return a.awaitPort(w, a.settled.Load)
}

var sleepers = sync.Pool{New: func() any { return wait.NewSleeper() }}

// sleep is await without polling. It also returns nil when it has taken t, unless that is nil.
func (a *attachment) sleep(w patience, what shm.Topic, t turn, ready func() bool) error {
	for taken := false; !taken; {
		event, change, passing := a.port.waiters[what].Ticket(), a.port.waiters[shm.TopicPort].Ticket(), w.deadline.passed.Ticket()
		a.shared.Awaited.Or(1 << what)
		if what == shm.TopicDatagram {
			a.withDirectRings((*direct.Receivers).RequestStrokes)
		}
		// In this order, whatever the node did before it hung up is seen.
		err := a.stopped(w)
		if ready() {
			return nil
		}
		if err != nil {
			return err
		}
		s := sleepers.Get().(*wait.Sleeper)
		s.Join(event, change, passing)
		select {
		case t <- struct{}{}:
			taken = true
		case <-s.C:
		case <-w.ctx.Done():
		case <-w.ended():
		}
		s.Leave()
		sleepers.Put(s)
	}
	return nil
}

// spin polls while that seems worth it, and reports whether ready came true.
func (a *attachment) spin(w patience, ready func() bool) bool {
	mine := spinning.CompareAndSwap(false, true)
	if !mine {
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
