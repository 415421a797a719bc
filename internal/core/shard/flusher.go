package shard

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/wait"
)

// Who writes to the links.
//
// A send on a quiet path writes its own frame. A send in a burst only
// schedules the path, so that frames pile up and share a write. That write is made
// by the first of: the sender, once BurstBytes have piled up; any call that is about
// to block; the flusher goroutine, which starts at once. Only beside a stream, whose
// sender makes the writes, does the flusher sleep.

const (
	// BurstBytes is enough for the cost of a write not to matter.
	BurstBytes = 480 << 10
	// A stream piles up BurstBytes within maxPileTime.
	maxPileTime = 1500 * time.Microsecond
	// The flusher looks for its end after naps that grow from minNap to maxNap.
	minNap, maxNap = 100 * time.Microsecond, 400 * time.Microsecond
)

// flushersWaking counts those of the whole process that wait for a processor, which
// a call that spins for their frames on another node may be holding.
var flushersWaking atomic.Int32

// startFlusher wakes it if there is work that nobody else is about to do.
func (s *Shard) startFlusher() {
	if s.dirty.Len() > 0 && !s.flusherAwake && !s.isServed() {
		s.flusherAwake = true
		flushersWaking.Add(1)
		wait.Kick(s.flusherKick)
	}
}

// Flush makes one write for each task that is scheduled now. It is called with no lock.
func (s *Shard) Flush() {
	s.mu.Lock()
	dirty := s.dirty.Len()
	s.mu.Unlock()
	s.flushSome(dirty)
}

func (s *Shard) flushSome(count int) {
	for range count {
		t := s.pop(&s.dirty)
		if t == nil {
			return
		}
		t.dirty.Store(false)
		t.worker.Write()
	}
}

// runFlusher is the flusher goroutine.
func (s *Shard) runFlusher() {
	for range s.flusherKick {
		runtime.Gosched() // goroutines that are ready may have more to send
		flushersWaking.Add(-1)
		for {
			s.Flush()
			t, alone := s.firstDirty(true)
			if t == nil {
				break
			}
			admitted, behind := t.worker.Backlog()
			streaming := t.meter.record(admitted, s.group.Now())
			switch {
			case behind:
			case alone && streaming:
				s.napThroughStream(t, admitted)
			default:
				runtime.Gosched()
			}
		}
	}
}

// firstDirty returns the oldest scheduled task, and whether it is the only one.
// If there is none, the flusher may take this as its leave.
func (s *Shard) firstDirty(leave bool) (t *Task, alone bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.dirty.Len() == 0 || s.closed {
		s.flusherAwake = !leave
		return nil, false
	}
	return *s.dirty.At(0), s.dirty.Len() == 1
}

// napThroughStream stays out of the way for as long as t is alone and keeps its pace.
func (s *Shard) napThroughStream(t *Task, admitted uint64) {
	for nap, behind := minNap, false; !behind; nap = min(2*nap, maxNap) {
		before := admitted
		s.poller.Nap(nap)
		admitted, behind = t.worker.Backlog()
		first, alone := s.firstDirty(false)
		if first != t || !alone || !isStream(admitted-before, nap) {
			return
		}
	}
}

func isStream(bytes uint64, within time.Duration) bool {
	return float64(bytes)/BurstBytes >= float64(within)/float64(maxPileTime)
}

// streamMeter tells whether a task's latest BurstBytes came at a stream's pace.
type streamMeter struct {
	mu        sync.Mutex // a leaf; a task that has moved has two flushers for a moment
	admitted  uint64
	at        time.Duration
	streaming bool
}

func (m *streamMeter) record(admitted uint64, now time.Duration) (streaming bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	bytes, elapsed := admitted-m.admitted, now-m.at
	if bytes >= BurstBytes || elapsed > maxPileTime {
		m.admitted, m.at = admitted, now
		m.streaming = isStream(bytes, elapsed)
	}
	return m.streaming
}
