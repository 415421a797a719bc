package shard

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/wait"
)

// Who writes to the links.
//
// A send on a quiet path writes its own frame. A send that follows close on
// another only schedules the path, so that frames pile up and share a write. That
// write is made by the first of: the sender, once BurstBytes have piled up; any
// call that is about to block; the flusher goroutine.

const (
	// BurstBytes is enough for the cost of a write not to matter.
	BurstBytes = 480 << 10
	// While a burst goes on, the flusher looks in after naps that grow from
	// minNap to maxNap, and lets no frame wait much longer than maxPileTime.
	minNap, maxNap = 100 * time.Microsecond, 400 * time.Microsecond
	maxPileTime    = 1500 * time.Microsecond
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
			first, _ := s.firstDirty(true)
			if first == nil {
				break
			}
			s.napThroughBurst(first)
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

// napThroughBurst lets frames pile up. As long as a lone path fills writes fast
// enough for its sender to make them, the flusher stays out of the way.
func (s *Shard) napThroughBurst(t *Task) {
	admitted, behind := t.worker.Backlog()
	for nap := minNap; !behind; nap = min(2*nap, maxNap) {
		before := admitted
		s.poller.Nap(nap)
		admitted, behind = t.worker.Backlog()
		if first, alone := s.firstDirty(false); first != t || !alone || admitted-before < uint64(BurstBytes*nap/maxPileTime) {
			return
		}
	}
}
