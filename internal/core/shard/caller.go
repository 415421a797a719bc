package shard

import (
	"context"
	"runtime"
	"time"

	"github.com/gords/gords/internal/core/pace"
	"github.com/gords/gords/internal/core/wait"
)

// What the program's own calls do for a shard. They hold no lock.

// block returns when w is woken or ctx ends.
func (s *Shard) block(ctx context.Context, w *waiter, maySpin bool) {
	s.waits.Add(1)
	s.arrive()
	s.postponeTimer()
	s.Flush()
	s.group.takeTurns()
	start := s.group.Now()
	if maySpin {
		s.spin(ctx, w)
	}
	if !w.isWoken() && ctx.Err() == nil {
		s.park(ctx, w)
	}
	if maySpin {
		s.recordWait(s.group.Now() - start)
	}
	s.leave()
}

func (s *Shard) recordWait(d time.Duration) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.spinning {
		s.spins.Waited(d)
	}
}

func (s *Shard) arrive() {
	if s.trust.isLost() {
		s.trust.returned(s.group.Now())
	}
}

// leave is handOver for a call that returns to the program.
func (s *Shard) leave() {
	if !s.trust.isLost() {
		s.handOver()
		return
	}
	s.trust.left(s.group.Now())
	s.handOverAtOnce()
}

func (s *Shard) park(ctx context.Context, w *waiter) {
	g := s.group
	done := func(bool) bool { return w.isWoken() || ctx.Err() != nil }
	g.parked.Add(1)
	select {
	case <-w.wake: // left over
	default:
	}
	if !w.state.CompareAndSwap(running, parked) {
		g.parked.Add(-1)
		return
	}
	g.handOver(s)
	watches := s.becomeWatcher(w)
	if watches {
		w.watching.Store(s)
		w.watchContext(ctx)
		s.watch(done)
		w.watching.Store(nil)
	}
	if !done(false) {
		s.handOver()
		select {
		case <-w.wake:
		case <-ctx.Done():
		}
	}
	if w.state.CompareAndSwap(parked, running) {
		g.parked.Add(-1)
	} else {
		g.runnable.Add(-1)
	}
}

func (s *Shard) becomeWatcher(w *waiter) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.watcher == nil && !s.isServed() {
		s.watcher = w
	}
	return s.watcher == w
}

// beginSpin reports whether the caller is now the shard's one spinner, who owns s.spins.
func (s *Shard) beginSpin(partner *Partner, worthwhile func() bool) bool {
	t := partner.task.Load()
	s.mu.Lock()
	collides := s.spinning && t != nil && t != s.spinningFor
	spins := !s.spinning && !s.closed && worthwhile()
	if spins {
		s.spinning, s.spinningFor = true, t
		s.arm(false)
	}
	s.mu.Unlock()
	if collides {
		s.group.collide(partner, t)
	}
	return spins
}

func (s *Shard) endSpin() {
	s.mu.Lock()
	s.spinning, s.spinningFor = false, nil
	s.startFlusher()
	s.mu.Unlock()
}

// spin polls until w is woken or that no longer seems worth it.
func (s *Shard) spin(ctx context.Context, w *waiter) {
	g, busy := s.group, s.group.busyPoll
	start, idle := g.Now(), time.Duration(0)
	if w.isWoken() {
		return
	}
	spins := s.beginSpin(w.partner, func() bool { return busy || s.links.Load() > 0 && s.spins.Grant(start) })
	if !spins {
		return
	}
	grace := min(time.Duration(s.grace.Swap(0)), maxGrace*s.spins.Limit)
	if s.spins.SoleP || s.spins.Frugal {
		grace = 0
	}
	again := true
	for round := 1; again && ctx.Err() == nil; round++ {
		wakeups := g.wakeups.Load()
		progress := s.step()
		if w.isWoken() {
			break
		}
		now := g.Now()
		if progress {
			start = now // time spent reading, as in a large frame, is not wasted
		} else {
			idle = max(now-start-grace, 1)
		}
		// A goroutine that we woke is queued behind us, and on a sole P all are.
		if g.wakeups.Load() != wakeups || s.spins.SoleP || round%pace.GoschedEvery == 0 || flushersWaking.Load() > 0 {
			runtime.Gosched()
		}
		if busy {
			g.handOver(s)
			s.runDelayedIfDue(now)
		} else if !progress {
			again = s.spins.GiveWay(idle)
		}
	}
	switch {
	case !again:
		s.spins.Failed()
	case idle > 0 && w.isWoken():
		s.spins.Found(idle)
	}
	s.endSpin()
}

// Poll does the work that is due, until the ticket is stale, for a call that must not wait.
func (s *Shard) Poll(event wait.Ticket) {
	const maxSteps = 16
	s.arrive()
	s.Flush()
	// Two idle steps, because one may have been a wrong guess beside a spinner.
	for i, idle := 0, int32(0); i < maxSteps && idle < min(2, s.links.Load()) && !event.Stale(); i++ {
		progress := s.step()
		if !progress {
			idle++
		}
	}
	s.leave()
}

func (s *Shard) readInPassing() {
	s.mu.Lock()
	free := s.group.parked.Load() == 0 && !s.isServed()
	if free {
		s.arm(false)
	}
	s.mu.Unlock()
	if !free {
		return
	}
	s.stepBriefly()
	s.handOver()
	s.postponeTimer()
}

// Idle is a blocked call for a goroutine that serves another process, to which it
// leaves the core between rounds. It polls until hasWork reports true or that no
// longer seems worth it; then it calls sleep, and has the links read meanwhile.
// A change in what served returns shows that polling is of use.
func (s *Shard) Idle(partner *Partner, p *pace.Pace, served func() uint32, hasWork func() bool, sleep func()) {
	g := s.group
	s.waits.Add(1)
	s.Flush()
	spins, found := s.beginSpin(partner, p.Begin), false
	if spins {
		found = s.spinPolitely(p, served, hasWork)
	}
	if found {
		// We will be back in microseconds, so even sleepers can do with the timer.
		s.mu.Lock()
		defer s.mu.Unlock()
		s.startTimer()
		return
	}
	g.parked.Add(1)
	g.handOver(nil)
	sleep()
	g.parked.Add(-1)
}

func (s *Shard) spinPolitely(p *pace.Pace, served func() uint32, hasWork func() bool) bool {
	defer s.endSpin()
	for round := 1; ; round++ {
		wakeups, before := s.group.wakeups.Load(), served()
		s.postponeTimer()
		if s.links.Load() > 0 {
			s.step()
		} else {
			s.Flush()
		}
		if served() != before {
			p.Succeed()
			p.Begin()
		}
		if s.group.wakeups.Load() != wakeups || round%pace.GoschedEvery == 0 {
			runtime.Gosched()
		}
		again := hasWork() || p.Yield()
		if hasWork() {
			p.Succeed()
			return true
		}
		if !again {
			return false
		}
	}
}
