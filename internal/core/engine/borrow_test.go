package engine_test

import (
	"slices"
	"testing"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

func (s *socket) lend(to *socket, number int) []byte {
	s.host.t.Helper()
	m := datagram(to.Addr(), slices.Clone(payload(number, mebibyte)))
	m.Flags = endpoint.Borrow | endpoint.Notify
	must(s.host.t, s.Send(patient(s.host.t), m))
	return m.Data
}

func TestBorrowedPayloadsSurviveCutsAndFragments(t *testing.T) {
	t.Parallel()
	random := testnet.Rand(t)
	p, a, b := relayedPair(t, enginetest.Config{})
	ping, pong := a.host.bind(0), b.host.bind(0)
	for i := 0; i < 8 || a.host.counter("send_fragment") == 0; i++ {
		p.lower.inject(fault{after: random.IntN(2 * mebibyte), action: cut})
		lent := a.lend(b, i)
		greet(ping, pong)
		a.expectNotification(endpoint.Delivered)
		clear(lent)
		b.expect(a.Addr(), payload(i, mebibyte))
	}
}

// A sender that has just waited has its datagram written before it is copied.
func TestPayloadsThatAreCopiedLateSurviveCuts(t *testing.T) {
	t.Parallel()
	random := testnet.Rand(t)
	p, a, b := relayedPair(t, enginetest.Config{})
	for i := range 12 {
		greet(a, b)
		want := payload(i, 100_000)
		p.lower.inject(fault{after: random.IntN(len(want)), action: cut})
		sent := slices.Clone(want)
		m := datagram(b.Addr(), sent)
		if i%2 == 0 {
			m.Data, m.More = sent[:28], [][]byte{sent[28:]}
		}
		must(t, a.Send(patient(t), m))
		clear(sent)
		b.expect(a.Addr(), want)
	}
}

func TestABorrowedPayloadComesBackAtOnceWhenItIsCanceled(t *testing.T) {
	t.Parallel()
	p, a, b := relayedPair(t, enginetest.Config{})
	p.lower.inject(fault{after: 1000, action: hold})
	lent := a.lend(b, 1)
	p.lower.awaitStrike()
	must(t, a.Cancel(b.Addr()))
	a.expectNotification(endpoint.Canceled)
	clear(lent)
	p.lower.inject(fault{})
	b.expect(a.Addr(), payload(1, mebibyte)) // it had left, so it arrives, and as it was
}
