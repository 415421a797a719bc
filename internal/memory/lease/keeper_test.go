package lease

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

// slowOwner answers each operation after a delay.
type slowOwner struct {
	delay  time.Duration
	answer <-chan time.Time
	asked  int
	moved  bool
}

func (o *slowOwner) Execute(ctx context.Context, _ *Operation) Outcome {
	o.asked++
	o.answer = time.After(o.delay)
	select {
	case <-o.answer:
		return Done
	case <-ctx.Done():
		return Postponed
	}
}

func (o *slowOwner) Drain()      { <-o.answer }
func (o *slowOwner) Moved() bool { return o.moved }

type waiter struct {
	woken chan struct{}
	gone  bool
}

func (w *waiter) Up() bool { return !w.gone }
func (w *waiter) Wake()    { close(w.woken) }

func newWaiter() *waiter { return &waiter{woken: make(chan struct{})} }

func TestStalledOwnerHoldsLinksUpOnlyOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, began := &slowOwner{delay: time.Hour}, time.Now()
		k, w := NewKeeper(o), newWaiter()
		if k.Await(w) {
			t.Error("an idle owner has stalled")
		}
		for range 3 {
			if outcome := k.Carry(t.Context(), &Operation{}, true); outcome != Postponed || time.Since(began) != minPatience || o.asked != 1 {
				t.Fatalf("got %v after %v and %d operations", outcome, time.Since(began), o.asked)
			}
		}
		for range 1000 {
			k.Await(&waiter{woken: make(chan struct{}), gone: true})
		}
		stalled := k.Await(w)
		k.mu.Lock()
		kept := len(k.waiters)
		k.mu.Unlock()
		if !stalled || kept > 10 {
			t.Fatalf("the owner has not stalled, or %d links that have closed are kept", kept)
		}
		<-w.woken
		o.delay = 0
		if outcome := k.Carry(t.Context(), &Operation{}, true); outcome != Done || time.Since(began) != time.Hour {
			t.Errorf("got %v after %v", outcome, time.Since(began))
		}
	})
}

func TestBusyOwnerGetsItsOperationInTheEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k := NewKeeper(&slowOwner{delay: maxPatience - 1})
		for tries := 1; k.Carry(t.Context(), &Operation{}, true) != Done; tries++ {
			if w := newWaiter(); tries < 10 && k.Await(w) {
				<-w.woken
			} else {
				t.Fatalf("no success in %d tries", tries)
			}
		}
	})
}

func TestOperationThatCannotBePostponedDelaysNoOtherLink(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		k, began, outcome := NewKeeper(&slowOwner{delay: time.Hour}), time.Now(), make(chan Outcome)
		go func() { outcome <- k.Carry(t.Context(), &Operation{}, false) }()
		synctest.Wait()
		if k.Carry(t.Context(), &Operation{}, true) != Postponed || time.Since(began) != minPatience {
			t.Errorf("another link waited for %v", time.Since(began))
		}
		k.Close()
		if <-outcome != Done || time.Since(began) != time.Hour || k.Carry(t.Context(), &Operation{}, true) != Refused {
			t.Error("Close did not wait for the operation, or let another through")
		}
	})
}
