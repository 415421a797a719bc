package path

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/wire"
)

const idleCalls = 4

// expectPulses takes as many of a's as are wanted.
func (w *pair) expectPulses(want ...Liveness) {
	w.t.Helper()
	var got []Liveness
	for range want {
		got = append(got, w.a.Pulse(idleCalls))
		w.pass(5 * time.Millisecond)
	}
	if !slices.Equal(got, want) {
		w.t.Errorf("the pulses are %v, want %v", got, want)
	}
}

func TestAnIdleLinkIsAskedSeldom(t *testing.T) {
	w := newPair(t).connect(asGords)
	w.expectPulses(Heard, Quiet, Quiet, Quiet, Quiet, Heard)
	w.b.pipe.held, w.b.pipe.lost = true, true
	w.expectPulses(Quiet, Quiet, Quiet, Quiet, Unanswered, Unanswered)
	w.b.pipe.held = false
	w.settle()
	w.expectPulses(Heard)
}

func TestABusyLinkIsAskedAtOnceUnlessItsBytesMove(t *testing.T) {
	w := newPair(t).connect(asGords)
	w.b.pipe.held, w.b.pipe.lost = true, true
	w.send(w.a.flow, payload(1, 1000))
	w.expectPulses(Heard, Quiet, Unanswered)
	w.b.pipe.unread.Next(100)
	w.expectPulses(Quiet, Unanswered)
}

func TestAddressesReachThePeerOnEachChangeAndLink(t *testing.T) {
	w := newPair(t)
	expect := func(want ...netip.Addr) {
		t.Helper()
		w.settle()
		if got := w.b.Status().Addresses; got == nil || !slices.Equal(*got, want) {
			t.Errorf("the peer has the list %v, want %v", got, want)
		}
	}
	list := []netip.Addr{addrA, netip.MustParseAddr("2001:db8::1")}
	w.a.env.Announce(list)
	w.connect(asGords)
	expect(list...)
	w.a.env.Announce(nil)
	expect()
	w.a.Drop(ErrReset)
	w.a.env.Announce(slices.Repeat(list, wire.MaxAddresses/2))
	w.settle()
	w.connect(asGords)
	expect(slices.Repeat(list, wire.MaxAddresses/2)...)
}
