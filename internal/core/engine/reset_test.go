package engine_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

func TestACutAtAnyByteLosesNothing(t *testing.T) {
	t.Parallel()
	p, lower, higher := relayedPair(t, enginetest.Config{})
	const size = 20
	for offset := range wire.HeaderLen + size + 1 {
		for _, from := range []*end{p.lower, p.higher} {
			a, b := lower, higher
			if from == p.higher {
				a, b = b, a
			}
			resets := a.host.counter("conn_reset")
			from.inject(fault{after: offset, action: cut})
			startStreams(t, stream{a, b, 3, []int{size}})()
			a.host.awaitCounter("conn_reset", resets+1)
			greet(a, b)
		}
	}
	lower.host.wantCounter("conn_peer_restarted", 0)
	higher.host.wantCounter("conn_peer_restarted", 0)
}

func TestDatagramsThatOnlyTCPTookAreSentAgain(t *testing.T) {
	t.Parallel()
	p, a, b := relayedPair(t, enginetest.Config{})
	p.lower.inject(fault{after: 100_000, action: discard})
	finish := startStreams(t, stream{a, b, 50_000, []int{0, 9, 100}})
	p.lower.awaitStrike()
	p.cutAll()
	finish()
	a.host.awaitCounter("send_retransmitted", 1)
}

func TestDatagramsWhoseAcknowledgementWasLostArriveOnce(t *testing.T) {
	t.Parallel()
	p, a, b := relayedPair(t, enginetest.Config{})
	p.higher.inject(fault{action: discard})
	s := stream{a, b, 1000, []int{0, 9, 100, 2000}}
	must(t, background(t, s.send, s.receive)())
	// The new link brings the greeting, and holds the acknowledgement behind it.
	const proofLen = 2*wire.HeaderLen + 16 + 181 // the challenge and the introduction
	p.higher.injectAlways(fault{after: proofLen + greetingLen, action: hold})
	p.cutAll()
	b.host.awaitCounter("recv_drop_old_seq", 1000)
	p.higher.injectAlways(fault{})
	a.flush()
	b.expectNothing()
}

func TestARefusalOutlivesTheLinkThatCarriedIt(t *testing.T) {
	t.Parallel()
	p, a, b := relayedPair(t, enginetest.Config{})
	unbound := b.host.bind(0)
	_, err := unbound.Close()
	must(t, err)
	p.higher.inject(fault{action: discard})
	a.send(unbound.Addr(), nil)
	a.send(b.Addr(), nil)
	b.expect(a.Addr(), nil)
	late := b.host.bind(unbound.Addr().Port)
	p.cutAll()
	a.flush(endpoint.Failure{To: unbound.Addr(), Status: endpoint.Refused, Count: 1})
	a.flush()
	late.expectNothing()
}

func TestKnocksEndALinkThatOnlyTheLowerAddressBelievesIn(t *testing.T) {
	t.Parallel()
	p, lower, higher := relayedPair(t, enginetest.Config{PeerTimeout: time.Hour})
	p.lower.inject(fault{action: discard})
	p.higher.inject(fault{action: discard})
	must(t, higher.host.Reset(lower.host.addr, 0))
	greet(higher, lower)
	lower.host.wantCounter("conn_timed_out", 1)
	if reason := lower.host.connection(higher.host.addr).DropReason; !strings.Contains(reason, "asking for a new link") {
		t.Errorf("the link was dropped for %q", reason)
	}
}

func TestDialsThatCrossSettleOnOneLink(t *testing.T) {
	t.Parallel()
	p, lower, higher := relayedPair(t, enginetest.Config{})
	up, down := stream{lower, higher, 2, []int{8}}, stream{higher, lower, 2, []int{8}}
	for round := range 120 {
		first, second := p.lower, p.higher
		if round%2 == 1 {
			first, second = second, first
		}
		streams := [][]stream{{up}, {down}, {up, down}}[round%3]
		first.injectAlways(fault{action: hold})
		second.injectAlways(fault{action: hold})
		resets := [...]uint64{lower.host.counter("conn_reset"), higher.host.counter("conn_reset")}
		p.cutAll()
		lower.host.awaitCounter("conn_reset", resets[0]+1)
		higher.host.awaitCounter("conn_reset", resets[1]+1)

		finish := startStreams(t, streams...)
		for _, s := range streams {
			map[*socket]*end{lower: p.lower, higher: p.higher}[s.from].awaitStrike()
		}
		first.injectAlways(fault{})
		second.injectAlways(fault{})
		finish()
		for _, s := range []*socket{lower, higher} {
			s.host.wantCounter("conn_up", uint64(round)+2)
			if c := s.host.State(false).Connections; len(c) != 1 || c[0].Version != "3.1" || len(c[0].Features) != 2 {
				t.Fatalf("after round %d the connections are %+v, want one of version 3.1 with all features", round, c)
			}
		}
	}
}

func TestASilentPathIsReplaced(t *testing.T) {
	t.Parallel()
	silenced := map[string]func(*relay) []*end{
		"outwards":  func(p *relay) []*end { return []*end{p.lower} },
		"backwards": func(p *relay) []*end { return []*end{p.higher} },
		"both ways": func(p *relay) []*end { return []*end{p.lower, p.higher} },
	}
	for name, ends := range silenced {
		for state, action := range map[string]action{"idle": discard, "blocked in a write": hold} {
			t.Run(name+", "+state, func(t *testing.T) {
				t.Parallel()
				p, a, b := relayedPair(t, enginetest.Config{PeerTimeout: 500 * time.Millisecond})
				for _, e := range ends(p) {
					e.inject(fault{action: action})
				}
				timeouts := func() bool { return a.host.counter("conn_timed_out")+b.host.counter("conn_timed_out") > 0 }
				if action == discard {
					testnet.WaitFor(t, "a timeout", timeouts)
				}
				startStreams(t, stream{a, b, 3, []int{mebibyte}}, stream{b, a, 3, []int{mebibyte}})()
				if !timeouts() {
					t.Error("no timeout was counted")
				}
			})
		}
	}
}

func TestHeartbeatsKeepAnIdleLinkUp(t *testing.T) {
	t.Parallel()
	_, a, b := relayedPair(t, enginetest.Config{PeerTimeout: 2 * time.Second})
	written := a.host.connection(b.host.addr).Link.Written
	testnet.WaitFor(t, "more heartbeats than fit in a timeout", func() bool {
		return a.host.counter("conn_reset") > 0 || a.host.connection(b.host.addr).Link.Written >= written+5*wire.HeaderLen
	})
	a.host.wantCounter("conn_reset", 0)
}

func TestARestartFailsOnlyWhatWasInFlight(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"lower", "higher"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			p, a, b := relayedPair(t, enginetest.Config{})
			ours := p.lower
			if name == "lower" {
				ours, a, b = p.higher, b, a
			}
			ours.inject(fault{action: discard})
			a.send(b.Addr(), []byte("in flight"))
			ours.awaitStrike()
			b.host.stop()
			a.host.awaitCounter("conn_reset", 1)
			a.send(b.Addr(), []byte("never left"))

			b = ours.other().start(enginetest.Config{})
			b.expect(a.Addr(), []byte("never left"))
			a.flush(endpoint.Failure{To: b.Addr(), Status: endpoint.PeerRestarted, Count: 1})
			greet(b, a)
			a.host.wantCounter("conn_peer_restarted", 1)
		})
	}
}

// awaitHalfFrame waits until s's node has read exactly what passed of a frame of 1 MiB.
func awaitHalfFrame(t *testing.T, s, peer *socket) {
	t.Helper()
	testnet.WaitFor(t, "part of the frame", func() bool {
		remain := s.host.connection(peer.host.addr).Link.DataRemain
		return remain > 0 && remain <= mebibyte-partOfFrame.after+4*wire.HeaderLen
	})
}

// partOfFrame leaves more of a frame of 1 MiB unsent than the sockets can hold.
var partOfFrame = fault{after: 100 << 10, action: hold}

// halfFillLoan has part of payload 1 read into the buffer of b's blocked receiver.
func halfFillLoan(t *testing.T, p *relay, a, b *socket) {
	t.Helper()
	testnet.WaitFor(t, "the buffer to be on loan", b.Posts)
	p.lower.inject(partOfFrame)
	a.send(b.Addr(), payload(1, mebibyte))
	awaitHalfFrame(t, b, a)
	p.lower.inject(fault{after: 1000, action: hold}) // the link borrows with its second read
	testnet.WaitFor(t, "the link to take the loan", b.PostClaimed)
}

func TestAReceiverThatGivesUpHalfwayLosesNothing(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"cancel", "deadline", "other datagram", "cut"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			p, a, b := relayedPair(t, enginetest.Config{})
			ctx, cancel := context.WithCancel(patient(t))
			defer cancel()
			buf, want := make([]byte, mebibyte), payload(1, mebibyte)
			wait := background(t, func(context.Context) error {
				_, err := b.Recv(ctx, endpoint.Payload{Data: buf}, 0)
				return err
			})
			halfFillLoan(t, p, a, b)

			switch how {
			case "cancel":
				cancel()
			case "deadline":
				must(t, b.SetReadDeadline(time.Now()))
			case "other datagram":
				b.send(b.Addr(), nil)
			case "cut":
				p.lower.injectAlways(fault{action: hold})
				p.cutAll()
				b.host.awaitCounter("conn_reset", 1)
				cancel()
			}
			if err := wait(); (err == nil) != (how == "other datagram") {
				t.Fatalf("the receive ended with %v", err)
			}
			must(t, b.SetReadDeadline(time.Time{}))
			clear(buf)
			p.lower.injectAlways(fault{})
			b.expect(a.Addr(), want)
			wantUntouched(t, buf)
		})
	}
}

func TestAPortThatIsBoundAgainGetsTheDatagramOfItsPredecessorsLoan(t *testing.T) {
	t.Parallel()
	p, a, b := relayedPair(t, enginetest.Config{})
	wait := background(t, func(ctx context.Context) error {
		return b.check(ctx, a.Addr(), nil, make([]byte, mebibyte))
	})
	halfFillLoan(t, p, a, b)
	if b.CloseLeavesClaim() {
		t.Error("the link still has the buffer of a closed port, and may finish before the receiver runs")
	}
	if err := wait(); err == nil || errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("the receive ended with %v", err)
	}
	heir := b.host.bind(b.Addr().Port)
	p.lower.inject(fault{})
	heir.expect(a.Addr(), payload(1, mebibyte))
}
