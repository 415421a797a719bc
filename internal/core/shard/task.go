package shard

import (
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/gords/gords/internal/core/transport"
)

// Worker is a path, as a shard sees it. It is called with no lock held, and
// never blocks.
type Worker interface {
	// Read reads the link once, with the help of buf, and returns how much came.
	// Signalled says that the poller named the link.
	Read(buf []byte, signalled bool) int
	// Write does the work for which the task was scheduled.
	Write()
	// Delayed does the work for which it was scheduled later.
	Delayed()
	// Backlog returns how many bytes the worker has ever been given to write, and
	// whether its last write stopped short of them.
	Backlog() (admitted uint64, behind bool)
}

// Task is a worker's place in a shard. Its methods may be called under any lock
// but a shard's.
type Task struct {
	worker Worker
	shard  atomic.Pointer[Shard]
	// These say that it is in a shard's list.
	dirty, delayed, listed atomic.Bool
	signalled              atomic.Bool
	// onlyReads means that reading its link on a guess misses no event.
	onlyReads atomic.Bool
	meter     streamMeter

	// mu guards the fields below, and changes of shard. It comes before Shard.mu.
	mu       sync.Mutex
	id       int32
	link     transport.Link
	interest transport.Interest
	timer    *time.Timer
}

// Shard returns the one that serves the task at the moment.
func (t *Task) Shard() *Shard { return t.shard.Load() }

// Schedule has Write called soon.
func (t *Task) Schedule() {
	if t.dirty.Swap(true) {
		return
	}
	s := t.Shard()
	s.mu.Lock()
	defer s.mu.Unlock()
	*s.dirty.Push() = t
	s.startFlusher()
}

// ScheduleAfter is Schedule after d, and not at a time that was set before.
func (t *Task) ScheduleAfter(d time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.timer == nil {
		// The time may be hours away, and must not keep a closed socket or node in memory.
		task := weak.Make(t)
		t.timer = time.AfterFunc(d, func() {
			if t := task.Value(); t != nil {
				t.Schedule()
			}
		})
	} else {
		t.timer.Reset(d)
	}
}

// Delay has Delayed called within about a millisecond.
func (t *Task) Delay() {
	if t.delayed.Load() || t.delayed.Swap(true) {
		return
	}
	s := t.Shard()
	s.mu.Lock()
	defer s.mu.Unlock()
	*s.delayed.Push() = t
	s.startTimer()
}

// MarkReady has Read called without word from the poller.
func (t *Task) MarkReady() {
	s := t.Shard()
	s.mu.Lock()
	defer s.mu.Unlock()
	if !t.listed.Swap(true) {
		*s.again.Push() = t
	}
	if !s.isServed() {
		s.startWatcher()
	}
}

// Waits counts the calls that have blocked, so that a change shows that a sender
// has paused.
func (t *Task) Waits() uint32 { return t.Shard().waits.Load() }

// ExpectAnswer lets the next spin last longer, after a large write that took so long.
// The peer needs as long to read that, and again to write an answer like it.
func (t *Task) ExpectAnswer(wrote time.Duration) { t.Shard().grace.Store(int64(3 * wrote)) }

// ReadInPassing has a sender that is in a long burst fetch its acknowledgements,
// each of which would otherwise wake a thread. It is called with no lock.
func (t *Task) ReadInPassing() { t.Shard().readInPassing() }

// Watch sets what the task's link is watched for. It is watched for nothing
// before it is closed or replaced.
func (t *Task) Watch(link transport.Link, interest transport.Interest) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.watch(link, interest)
}

func (t *Task) watch(link transport.Link, interest transport.Interest) error {
	s := t.Shard()
	if interest == t.interest {
		return nil
	}
	if t.interest == 0 {
		t.id = s.register(t)
	}
	err := s.poller.Watch(link, t.id, t.interest, interest)
	if err == nil || interest == 0 {
		t.link, t.interest = link, interest
	}
	t.onlyReads.Store(t.interest == transport.Readable)
	if t.interest == 0 {
		t.link = nil
		s.unregister(t)
	}
	return err
}

func (t *Task) isWatched() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.interest != 0
}

// move gives the task to another shard, unless that cannot watch its link.
func (t *Task) move(to *Shard) {
	t.mu.Lock()
	defer t.mu.Unlock()
	from := t.Shard()
	if t.interest == 0 || to == from {
		t.shard.Store(to)
		return
	}
	id := to.register(t)
	if to.poller.Watch(t.link, id, 0, t.interest) != nil {
		from, id, t.id = to, t.id, id // it stays
	} else {
		_ = from.poller.Watch(t.link, t.id, t.interest, 0) // it is a member
		t.shard.Store(to)
	}
	from.unregister(t)
	t.id = id
	t.MarkReady()
}

// Job is a worker that has no link, and is called when its task is scheduled.
type Job func()

func (Job) Read([]byte, bool) int { return 0 }

func (j Job) Write() { j() }

func (Job) Delayed() {}

func (Job) Backlog() (uint64, bool) { return 0, true }
