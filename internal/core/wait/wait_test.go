package wait

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"
)

type wakerFunc func()

func (f wakerFunc) Wake() { f() }

func TestWaitersAreWokenOnceAndNewestFirst(t *testing.T) {
	var q Queue
	var woken []int
	entries := make([]Entry, 5)
	for i := range entries {
		entries[i].Waker = wakerFunc(func() { woken = append(woken, i) })
		q.Ticket().Add(&entries[i])
	}
	q.Ticket().Add(&entries[0])
	entries[2].Remove()
	entries[4].Remove()
	q.WakeOne()
	if !slices.Equal(woken, []int{3}) {
		t.Errorf("WakeOne woke %v, want 3", woken)
	}
	q.WakeAll()
	q.WakeAll()
	if !slices.Equal(woken, []int{3, 1, 0}) || q.Busy() {
		t.Errorf("woke %v, want 3, 1 and 0; busy: %v", woken, q.Busy())
	}
}

func TestAWakeUpBeforeTheWaitIsNotLost(t *testing.T) {
	var q, other Queue
	ticket, notified := q.Ticket(), false
	q.WakeOne()
	ticket.Notify(func() { notified = true })
	s := NewSleeper()
	s.Join(other.Ticket(), ticket)
	if len(s.C) == 0 || !notified {
		t.Errorf("the sleeper has %d tokens; notified: %v", len(s.C), notified)
	}
	s.Leave()
	if q.Busy() || other.Busy() {
		t.Error("a queue still has a waiter")
	}
}

func TestSleepersTakeTurnsWithoutLosingAWakeUp(t *testing.T) {
	const players, rounds = 4, 2000
	var q Queue
	var turn atomic.Int32
	var all sync.WaitGroup
	for player := range int32(players) {
		all.Go(func() {
			for round := range int32(rounds) {
				for ticket := q.Ticket(); turn.Load() != round*players+player; ticket = q.Ticket() {
					s := NewSleeper()
					s.Join(ticket)
					<-s.C
					s.Leave()
				}
				turn.Add(1)
				q.WakeAll()
			}
		})
	}
	all.Wait()
	if q.Busy() {
		t.Error("the queue still has a waiter")
	}
}
