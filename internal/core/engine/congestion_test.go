package engine_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"testing"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

func awaitCongestedPorts(from, to *socket, want ...uint16) {
	from.host.t.Helper()
	testnet.WaitFor(from.host.t, "the peer's map", func() bool {
		return slices.Equal(from.host.connection(to.host.addr).CongestedPorts, want)
	})
}

func congest(from, to *socket) {
	from.host.t.Helper()
	to.set(endpoint.ReadBuffer, 100)
	from.send(to.Addr(), payload(0, 100))
	awaitCongestedPorts(from, to, to.Addr().Port)
}

func TestAdjacentPortsFillAndDrainTogether(t *testing.T) {
	t.Parallel()
	p, a, b := relayedPair(t, enginetest.Config{})
	p.higher.injectAlways(fault{chunk: 3001}) // splits every map
	var streams []stream
	for port := range uint16(64) {
		s := stream{a.host.bind(0), b.host.bind(5000 + port), 60, []int{500}}
		s.from.set(endpoint.WriteBuffer, 2000)
		s.to.set(endpoint.ReadBuffer, 400)
		streams = append(streams, s)
	}
	startStreams(t, streams...)()
	awaitCongestedPorts(a, b)
	if a.host.counter("cong_update_received") < 3 {
		t.Error("no port was ever congested")
	}
}

func TestALostClearingUpdateIsMadeUpFor(t *testing.T) {
	t.Parallel()
	for _, passed := range []int{0, 30, 500, greetingLen - 1} {
		p, lower, higher := relayedPair(t, enginetest.Config{})
		for e, pair := range map[*end][2]*socket{p.higher: {lower, higher}, p.lower: {higher, lower}} {
			a, b := pair[0], pair[1]
			congest(a, b)
			a.flush()
			blocked := a.host.counter("cong_send_blocked")
			wait := background(t, func(ctx context.Context) error { return a.Send(ctx, datagram(b.Addr(), nil)) })
			a.host.awaitCounter("cong_send_blocked", blocked+1)
			e.inject(fault{after: passed, action: cut})
			b.expect(a.Addr(), payload(0, 100))
			must(t, wait())
			b.expect(a.Addr(), nil)
			awaitCongestedPorts(a, b)
		}
	}
}

func TestClosingAFullSocketWakesItsSenders(t *testing.T) {
	t.Parallel()
	_, a, b := relayedPair(t, enginetest.Config{})
	congest(a, b)
	wait := background(t, func(ctx context.Context) error { return a.Send(ctx, datagram(b.Addr(), nil)) })
	a.host.awaitCounter("cong_send_blocked", 1)
	_, err := b.Close()
	must(t, err)
	must(t, wait())
	a.flush(endpoint.Failure{To: b.Addr(), Status: endpoint.Refused, Count: 1})
	b.host.wantCounter("recv_drop_unread", 1)
}

// A port with the smallest buffer takes this many datagrams of overflowSize.
const overflowSize, overflowTaken = 256 << 10, 8

// overflow returns once a new port of b's node has deferred the end of a stream
// from a. The sender hears of congestion too late, because the relay holds the map.
func overflow(p *relay, a, b *socket) stream {
	t := p.t
	t.Helper()
	s := stream{a, b.host.bind(5000), overflowTaken + 4, []int{overflowSize}}
	s.to.set(endpoint.ReadBuffer, 1)
	p.higher.inject(fault{action: hold})
	must(t, s.send(patient(t)))
	b.host.awaitCounter("recv_deferred", 4)
	b.host.wantCounter("recv_deferred", 4)
	return s
}

func awaitDeferral(p *relay, a *socket) {
	p.higher.inject(fault{})
	a.host.awaitCounter("send_deferred", 4)
}

func TestDeferredDatagramsArriveInOrder(t *testing.T) {
	t.Parallel()
	for _, cutWhen := range []string{"never", "before the verdict", "while deferred", "in the resume", "in the repeat"} {
		t.Run("cut "+cutWhen, func(t *testing.T) {
			t.Parallel()
			p, a, b := relayedPair(t, enginetest.Config{})
			s := overflow(p, a, b)
			if cutWhen == "before the verdict" {
				p.cutAll()
			}
			awaitDeferral(p, a)
			greet(a.host.bind(0), b) // other ports keep moving
			switch cutWhen {
			case "while deferred":
				p.cutAll()
			case "in the resume":
				p.lower.inject(fault{after: 20, action: cut})
			case "in the repeat":
				p.lower.inject(fault{after: overflowSize + 1000, action: cut})
			}
			must(t, s.receive(patient(t)))
			s.from.flush()
			s.to.expectNothing()
		})
	}
}

func TestAStuckPortStopsNobodyElse(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 3)
	a, stuck, far := startSocket(t, enginetest.Config{Addr: addrs[0]}), startSocket(t, enginetest.Config{Addr: addrs[1]}),
		startSocket(t, enginetest.Config{Addr: addrs[2]})
	stuck.set(endpoint.ReadBuffer, 1)
	slow := stream{a, stuck, 300, []int{32 << 10}}
	wait := background(t, slow.send)
	a.host.awaitCounter("cong_send_blocked", 1)

	near, other := stream{a, stuck.host.bind(0), 2000, []int{4000}}, stream{a, far, 2000, []int{4000}}
	must(t, background(t, near.send, near.receive, other.send, other.receive)())
	for _, s := range stuck.host.State(false).Sockets {
		if s.Unread > 2*mebibyte+64<<10 {
			t.Errorf("port %d holds %d bytes, which is over its hard limit", s.Port, s.Unread)
		}
	}
	stuck.set(endpoint.ReadBuffer, mebibyte)
	must(t, slow.receive(patient(t)))
	must(t, wait())
	a.flush()
}

func TestDeferredDatagramsCanBeCanceled(t *testing.T) {
	t.Parallel()
	for _, when := range []string{"before the verdict", "while deferred"} {
		t.Run(when, func(t *testing.T) {
			t.Parallel()
			p, a, b := relayedPair(t, enginetest.Config{})
			s := overflow(p, a, b)
			canceled := s.count
			if when == "while deferred" {
				awaitDeferral(p, a)
				canceled -= overflowTaken
			}
			must(t, a.Cancel(s.to.Addr()))
			a.flush(endpoint.Failure{To: s.to.Addr(), Status: endpoint.Canceled, Count: canceled})
			greeted := background(t, stream{a, b, 1, []int{0}}.send, stream{a, b, 1, []int{0}}.receive)
			must(t, greeted())
			p.higher.inject(fault{})
			s.count = overflowTaken
			must(t, s.receive(patient(t)))

			// With nothing left to resume, the port must still get pongs and datagrams.
			node := address.Socket{IP: a.host.addr, Port: 0}
			s.to.set(endpoint.ReadBuffer, mebibyte)
			s.to.send(node, nil)
			s.to.expect(node, nil)
			startStreams(t, stream{a, s.to, 100, []int{7}})()
		})
	}
}

func TestDeferredDatagramsGoToARestartedPeer(t *testing.T) {
	t.Parallel()
	p, a, b := relayedPair(t, enginetest.Config{})
	s := overflow(p, a, b)
	awaitDeferral(p, a)
	p.higher.injectAlways(fault{action: discard}) // the old process is not heard to clear its map
	b.host.stop()
	p.lower.injectAlways(fault{action: hold})
	p.cutAll()
	heir := p.higher.start(enginetest.Config{}).host.bind(s.to.Addr().Port)
	p.higher.injectAlways(fault{})
	p.lower.injectAlways(fault{})
	for i := overflowTaken; i < s.count; i++ {
		heir.expect(a.Addr(), s.datagram(i))
	}
	a.flush()
	heir.expectNothing()
}

// The sender resumes only when nothing from before the deferral is in flight. An RDMA read may leave without an acknowledgement.
func TestADeferralEndsHoweverTheQueueEmpties(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"read completes", "read is canceled"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			p, a, b := relayedPair(t, enginetest.Config{})
			s := overflow(p, a, b)
			reader, later := a.host.bind(0), a.host.bind(0)
			op := newOperation(reader, b, mr.RemoteRead)
			op.Transfer.Silent = how == "read completes"
			p.lower.inject(fault{action: hold})
			op.start()
			awaitDeferral(p, a)
			s.to.set(endpoint.ReadBuffer, 64*mebibyte)
			awaitCongestedPorts(a, b)

			if how == "read is canceled" {
				must(t, reader.Cancel(b.Addr()))
			}
			p.lower.inject(fault{})
			must(t, s.receive(patient(t)))
			later.send(s.to.Addr(), nil)
			s.to.expect(later.Addr(), nil)
		})
	}
}

func TestCloseEndsEveryWaitAndReportsWhatIsLeft(t *testing.T) {
	t.Parallel()
	p, a, b := relayedPair(t, enginetest.Config{})
	congest(a, b)
	a.flush()
	silent := b.host.bind(0)
	p.lower.injectAlways(fault{action: discard})
	a.send(silent.Addr(), nil)
	a.set(endpoint.Linger, 20e6)

	closed := func(err error) error {
		if !errors.Is(err, net.ErrClosed) {
			return errors.Join(errors.New("a call did not end in ErrClosed"), err)
		}
		return nil
	}
	wait := background(t,
		func(ctx context.Context) error { return closed(a.Send(ctx, datagram(b.Addr(), nil))) },
		func(ctx context.Context) error { return closed(a.check(ctx, b.Addr(), nil, nil)) },
		func(ctx context.Context) error { _, err := a.Flush(ctx); return closed(err) },
		func(ctx context.Context) error { _, err := a.RecvNotification(ctx, 0); return closed(err) })
	a.host.awaitCounter("cong_send_blocked", 1)
	failures, err := a.Close()
	if want := []endpoint.Failure{{To: silent.Addr(), Status: endpoint.Undelivered, Count: 1}}; err != nil || !slices.Equal(failures, want) {
		t.Errorf("Close gave %+v and error %v, want %+v", failures, err, want)
	}
	must(t, wait())
	_, err = a.Close()
	must(t, closed(err))
}
