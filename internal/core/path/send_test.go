package path

import (
	"testing"
	"time"
)

// writesOfBurst returns how many writes the sender of a burst makes itself.
func (w *pair) writesOfBurst(datagrams int) (writes int) {
	w.a.pipe.onWrite = func() { writes++ }
	for range datagrams {
		w.send(w.a.flow, payload(1, 64))
	}
	w.a.pipe.onWrite = nil
	w.pass(2 * time.Millisecond)
	return writes
}

func TestOnlyLongBurstsAreHeld(t *testing.T) {
	w := newPair(t).connect(asGords)
	for _, c := range []struct{ datagrams, firstWrites, laterWrites int }{
		{shortBurst, shortBurst, shortBurst},
		{100, longBurst, 1},
		{2, 1, 2},
	} {
		first, later := w.writesOfBurst(c.datagrams), 0
		for range 20 {
			later = w.writesOfBurst(c.datagrams)
		}
		if first != c.firstWrites || later != c.laterWrites {
			t.Errorf("the sender of %d datagrams made %d writes at first and %d later, want %+v", c.datagrams, first, later, c)
		}
	}
}

func TestAcknowledgementsRideOnSteadyTraffic(t *testing.T) {
	w := newPair(t).connect(asGords)
	exchange := func() {
		w.send(w.a.flow, payload(1, 64))
		w.b.Read(w.buf, true)
		w.send(w.b.flow, payload(2, 64))
		w.a.Read(w.buf, true)
		w.now += 100 * time.Microsecond
	}
	exchange()
	writes := 0
	w.a.pipe.onWrite = func() { writes++ }
	const requests = 10
	for range requests {
		exchange()
		w.a.Delayed()
	}
	if writes != requests {
		t.Errorf("%d requests took %d writes", requests, writes)
	}
	w.pass(2 * time.Millisecond)
	if left := w.b.account.Unacknowledged(); left != 0 {
		t.Errorf("after the last request, %d bytes stay unacknowledged", left)
	}
}
