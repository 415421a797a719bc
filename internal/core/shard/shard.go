// Package shard decides which goroutine reads and writes a node's links.
//
// No goroutine belongs to a link, since each hand-off costs a wake-up. A shard is
// one poller and the links in it. A blocked call first spins: it polls its shard
// in a loop for a short while. Then it becomes the watcher, who sleeps in the
// poller and reads what wakes it. If there is a watcher already it sleeps on a
// channel, and whoever reads wakes it.
//
// A call that has what it came for must hand the links over. If other calls
// sleep, the shard's reader goroutine becomes the watcher at once. If none do,
// the caller is likely to be back in microseconds, so only a timer runs, which
// starts the reader if nobody has polled for a whole period. A datagram does not
// wait for that, since whoever comes for it polls. But if the timer finds that a
// peer was kept waiting, the reader takes over at once from then on, until the
// program has again shown that it comes straight back.
package shard

import (
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/pace"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wait"
)

const (
	timerPeriod = time.Millisecond
	// Putting the timer off is a system call, which would be the tail of a program
	// that polls. So with BusyPoll the spinner does the delayed work on time, and the
	// timer is only for when it stays away.
	busyTimerPeriod = 8 * time.Millisecond
	// readSize is how much one read may bring in.
	readSize = 256 << 10
	// maxGrace is the longest grace of a spin, in multiples of its limit.
	maxGrace = 4
	// muteAfter so many guesses, the two system calls of muting the poller have paid.
	muteAfter = 1024
)

// Shard is one poller and who reads it.
type Shard struct {
	group  *Group
	poller transport.Poller
	// asleep says that the watcher is in the poller.
	asleep atomic.Bool
	waits  atomic.Uint32
	links  atomic.Int32
	trust  trust
	// grace is how long the next spin may find nothing before that counts as idling.
	grace atomic.Int64

	// mu guards the fields below. It is a leaf, and never held around a worker.
	mu     sync.Mutex
	closed bool
	tasks  map[int32]*Task
	lastID int32
	// ready lists the tasks to read in this round, and again those that have
	// more than the poller may know of.
	ready, again sequence.Ring[*Task]
	latest       *Task // the last one that had data

	// Whoever sets polling is the one to read, and owns buffer and polled.
	polling, spinning bool
	spinningFor       *Task // the spinner's partner
	buffer            []byte
	polled            []int32
	steps, guesses    uint // the latter in a row
	spins             pace.Pace
	delayedAt         time.Duration // when a spinner last did that work

	watcher    *waiter
	awaited    []int32 // owned by the watcher
	armed      bool
	reader     waiter // stands for the reader goroutine
	readerKick chan struct{}

	// answers counts the steps whose read made a write due.
	answers uint

	timing     bool
	timerSetAt time.Duration
	stepsSeen  uint // when the timer was set
	delayed    sequence.Ring[*Task]

	dirty        sequence.Ring[*Task]
	flusherAwake bool
	flusherKick  chan struct{}
}

func (s *Shard) register(t *Task) int32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.lastID = s.lastID%math.MaxInt32 + 1; s.tasks[s.lastID] != nil; {
		s.lastID = s.lastID%math.MaxInt32 + 1
	}
	s.tasks[s.lastID] = t
	s.links.Add(1)
	return s.lastID
}

func (s *Shard) unregister(t *Task) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.tasks, t.id)
	s.links.Add(-1)
	if s.latest == t {
		s.latest = nil
	}
}

// isServed reports whether a goroutine is at work that will call handOver later.
func (s *Shard) isServed() bool { return s.spinning || s.polling || s.closed }

func (s *Shard) hasReady() bool { return s.ready.Len()+s.again.Len() > 0 }

// step reads from at most one link, writes what is due, and reports whether there
// was anything to read. It does nothing while another goroutine is in a step.
func (s *Shard) step() bool {
	s.mu.Lock()
	t, poll, ok := s.beginStep()
	dirtyBefore := s.dirty.Len()
	s.mu.Unlock()
	if !ok {
		return false
	}
	listed := false
	if t == nil {
		s.polled = s.polled[:0]
		if poll {
			s.polled = s.poller.Poll(s.polled)
		}
		t = s.nextReady(poll)
		listed = t != nil
	}
	got := 0
	if t != nil {
		if s.buffer == nil {
			s.buffer = make([]byte, readSize)
		}
		got = t.worker.Read(s.buffer, listed && t.signalled.Swap(false))
	}

	s.mu.Lock()
	s.polling = false
	if got > 0 && t.Shard() == s {
		s.latest = t
	}
	dirty := s.dirty.Len()
	if dirty > dirtyBefore && (got > 0 || listed) {
		s.answers++
	}
	s.mu.Unlock()
	if dirty > 0 {
		s.flushSome(dirty)
	}
	return got > 0 || listed
}

// beginStep may guess the link, which saves a system call when it is right.
func (s *Shard) beginStep() (guess *Task, poll, ok bool) {
	if s.polling || s.closed {
		return nil, false, false
	}
	s.polling = true
	s.steps++
	if t := s.latest; t != nil && t.onlyReads.Load() && !s.hasReady() && (len(s.tasks) == 1 || s.spinning && s.steps%2 == 1) {
		s.guesses++
		if s.guesses == muteAfter && !s.armed {
			s.poller.Mute()
		}
		return t, false, true
	}
	s.guesses = 0
	return nil, s.ready.Len() == 0, true
}

func (s *Shard) nextReady(polled bool) *Task {
	s.mu.Lock()
	defer s.mu.Unlock()
	if polled {
		s.list(s.polled)
	}
	if s.ready.Len() == 0 {
		return nil
	}
	t := *s.ready.At(0)
	s.ready.Pop()
	t.listed.Store(false)
	return t
}

// list starts a round.
func (s *Shard) list(ids []int32) {
	for _, id := range ids {
		if t := s.tasks[id]; t != nil {
			t.signalled.Store(true)
			if !t.listed.Swap(true) {
				*s.ready.Push() = t
			}
		}
	}
	for ; s.again.Len() > 0; s.again.Pop() {
		*s.ready.Push() = *s.again.At(0)
	}
}

func (s *Shard) arm(on bool) {
	if s.armed != on && !s.closed {
		s.armed, s.guesses = on, 0
		s.poller.Arm(on)
	}
}

// handOver sees to it that the links will be read, and what is due written.
func (s *Shard) handOver() {
	s.mu.Lock()
	s.startFlusher()
	switch {
	case s.isServed():
	case s.group.parked.Load() > 0:
		s.startWatcher()
	case !s.timing:
		s.startTimer()
	}
	s.mu.Unlock()
}

// handOverAtOnce is handOver that leaves nothing to the timer.
func (s *Shard) handOverAtOnce() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.startFlusher()
	if !s.isServed() {
		s.startWatcher()
	}
}

// startWatcher has the links read from now on.
func (s *Shard) startWatcher() {
	s.arm(true)
	if s.watcher == nil {
		s.watcher = &s.reader
		wait.Kick(s.readerKick)
	} else if s.asleep.Load() && s.hasReady() {
		s.poller.Interrupt()
	}
}

// watch is the watcher's work: it reads the links, and sleeps in the poller, until
// done reports true or another goroutine serves them.
func (s *Shard) watch(done func(stepped bool) bool) {
	for stepped, roused := false, false; !done(stepped); {
		s.mu.Lock()
		if s.isServed() {
			s.mu.Unlock()
			break
		}
		stepped = roused || s.hasReady()
		if !stepped {
			s.arm(true)
			s.asleep.Store(true)
		}
		s.mu.Unlock()

		roused = false
		if stepped {
			s.step()
			continue
		}
		// Whoever made done true before asleep was set has not interrupted.
		s.awaited = s.awaited[:0]
		if !done(false) {
			s.awaited = s.poller.Wait(s.awaited)
		}
		s.mu.Lock()
		s.asleep.Store(false)
		s.list(s.awaited)
		s.mu.Unlock()
		roused = len(s.awaited) == 0 // the poller need not say which link woke it
	}
	s.mu.Lock()
	s.watcher = nil
	s.mu.Unlock()
}

// runReader is the reader goroutine. It steps back as soon as the program shows
// up to receive, and no other call needs the links watched.
func (s *Shard) runReader() {
	g := s.group
	for range s.readerKick {
		activity := g.activity()
		s.watch(func(stepped bool) bool {
			before := activity
			activity = g.activity()
			showedUp := activity != before
			if stepped {
				s.trust.record(showedUp)
			}
			return stepped && showedUp && g.parked.Load() == 0 && !s.trust.isLost()
		})
		s.handOver()
	}
}

func (s *Shard) timerPeriod() time.Duration {
	if s.group.busyPoll {
		return busyTimerPeriod
	}
	return timerPeriod
}

func (s *Shard) startTimer() {
	if !s.timing && !s.closed {
		s.timing, s.stepsSeen, s.timerSetAt = true, s.steps, s.group.Now()
		s.poller.SetAlarm(s.timerPeriod())
	}
}

// runTimer is the goroutine that the timer wakes.
func (s *Shard) runTimer() {
	for closed := false; !closed; {
		s.poller.AwaitAlarm()
		s.mu.Lock()
		closed, s.timing = s.closed, false
		unattended := false
		switch {
		case s.isServed():
		case s.steps != s.stepsSeen && (!s.asleep.Load() || !s.armed || s.hasReady()):
			s.startTimer()
		case s.watcher != nil && s.armed:
			s.startWatcher()
		default:
			unattended = true
		}
		delayed := s.delayed.Len()
		s.mu.Unlock()
		if unattended {
			s.takeOver()
		}
		s.runDelayed(delayed)
	}
}

// takeOver has the links read, which a call has left to the timer, and finds out
// whether a peer has had to wait for that.
func (s *Shard) takeOver() {
	s.mu.Lock()
	answers := s.answers
	s.mu.Unlock()
	s.stepBriefly()
	s.mu.Lock()
	if s.answers != answers {
		s.trust.lose()
	}
	s.mu.Unlock()
	s.handOverAtOnce()
}

// stepBriefly reads what is there, unless that is much. The caller then hands over.
func (s *Shard) stepBriefly() {
	const maxSteps = 4
	for i, progress := 0, true; i < maxSteps && progress; i++ {
		progress = s.step()
	}
}

// postponeTimer does the timer's work early, for a call that has time to spare.
// A timer that fires wakes threads, which take a core from a spinning program.
func (s *Shard) postponeTimer() {
	s.mu.Lock()
	delayed := 0
	if s.timing && s.group.Now()-s.timerSetAt > s.timerPeriod()*3/4 {
		s.timing, delayed = false, s.delayed.Len()
		s.startTimer()
	}
	s.mu.Unlock()
	s.runDelayed(delayed)
}

// runDelayedIfDue is for the spinner.
func (s *Shard) runDelayedIfDue(now time.Duration) {
	if now-s.delayedAt > timerPeriod {
		s.mu.Lock()
		delayed := s.delayed.Len()
		s.mu.Unlock()
		s.delayedAt = now
		s.runDelayed(delayed)
	}
}

func (s *Shard) runDelayed(count int) {
	for range count {
		if t := s.pop(&s.delayed); t != nil {
			t.delayed.Store(false)
			t.worker.Delayed()
		}
	}
}

func (s *Shard) pop(list *sequence.Ring[*Task]) *Task {
	s.mu.Lock()
	defer s.mu.Unlock()
	if list.Len() == 0 || s.closed {
		return nil
	}
	defer list.Pop()
	return *list.At(0)
}
