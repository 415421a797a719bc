package engine_test

import (
	"context"
	"errors"
	"flag"
	"slices"
	"sync/atomic"
	"testing"
	"unsafe"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

var additions = flag.Int("additions", 2000, "how often each node adds to the word in TestAdditionsApplyOnceThroughResets")

func startSockets(t *testing.T, count int, config enginetest.Config) (sockets []*socket) {
	for _, config.Addr = range testnet.Addrs(t, count) {
		sockets = append(sockets, startSocket(t, config))
	}
	return sockets
}

func TestDeadDestinationsLeaveSpaceForLiveOnesInBoundedMemory(t *testing.T) {
	t.Parallel()
	const dead, buffer, mostStuck = 80, 2 * mebibyte, 32 * mebibyte
	nodes := startSockets(t, 2, enginetest.Config{})
	s, live := nodes[0], nodes[1]
	greet(s, live)
	s.set(endpoint.WriteBuffer, buffer)
	s.set(endpoint.Linger, 0)
	accepted := 0
	for _, addr := range testnet.Addrs(t, dead) {
		switch err := s.Send(patient(t), datagram(address.Socket{IP: addr, Port: 4000}, payload(0, mebibyte))); {
		case err == nil:
			accepted++
		case !errors.Is(err, endpoint.ErrUnreachable):
			t.Fatal(err)
		}
		s.send(live.Addr(), payload(1, mebibyte))
		live.expect(s.Addr(), payload(1, mebibyte))
		if held := s.host.State(false).Sockets[0].Unacknowledged; held > mostStuck+3*buffer {
			t.Fatalf("the socket holds %d bytes", held)
		}
	}
	failures, err := s.Close()
	must(t, err)
	for _, f := range failures {
		if f.To != live.Addr() {
			accepted -= f.Count
		}
	}
	if accepted != 0 {
		t.Errorf("%d datagrams to dead peers were not reported: %v", accepted, failures)
	}
}

func TestIncastCrossesTheWireOnceAndInFairShares(t *testing.T) {
	t.Parallel()
	const senders, size, each, rounds = 8, 64 << 10, 300, 20
	addrs := testnet.Addrs(t, 1+senders)
	var all []*socket
	for _, addr := range addrs[1:] {
		s := startSocket(t, enginetest.Config{Addr: addr})
		s.set(endpoint.WriteBuffer, 4*each*size)
		for range each {
			s.send(address.Socket{IP: addrs[0], Port: 4000}, payload(0, size))
		}
		all = append(all, s)
	}
	reader := startSocket(t, enginetest.Config{Addr: addrs[0]})
	read := func(count int) map[address.Socket]int {
		shares := map[address.Socket]int{}
		for range count {
			// The reader is slow, so the senders are back in line when it goes on.
			testnet.WaitFor(t, "the senders to ask for room", func() bool { return reader.host.State(false).Sockets[0].WaitingSenders == senders })
			r, err := reader.Recv(patient(t), endpoint.Payload{}, 0)
			must(t, err)
			shares[r.From]++
		}
		return shares
	}
	read(200) // all that came before the first grant
	deferred, shares := reader.host.counter("recv_deferred"), read(rounds*senders)
	reader.host.wantCounter("recv_deferred", deferred)
	for _, s := range all {
		if shares[s.Addr()] < rounds/2 {
			t.Errorf("%v got %d of %d datagrams through", s.Addr(), shares[s.Addr()], rounds*senders)
		}
	}
}

func TestAnUncongestedSocketNeedsNoGrants(t *testing.T) {
	t.Parallel()
	nodes := startSockets(t, 2, enginetest.Config{})
	startStreams(t, stream{nodes[0], nodes[1], 1000, []int{1000}})()
	nodes[0].host.wantCounter("send_grant_requested", 0)
}

func TestSmallDatagramsOvertakeAnotherSocketsBacklog(t *testing.T) {
	t.Parallel()
	const backlog = 24
	p, bulk, sink := relayedPair(t, enginetest.Config{})
	small := bulk.host.bind(0)
	bulk.set(endpoint.WriteBuffer, 4*backlog*mebibyte)
	sink.set(endpoint.ReadBuffer, 4*backlog*mebibyte)
	p.lower.inject(fault{action: hold})
	for i := range backlog {
		bulk.send(sink.Addr(), payload(i, mebibyte))
	}
	small.send(sink.Addr(), nil)
	p.lower.inject(fault{})
	for i := range 3 {
		if r, err := sink.Recv(patient(t), endpoint.Payload{}, endpoint.Peek); err == nil && r.From == small.Addr() {
			return
		}
		sink.expect(bulk.Addr(), payload(i, mebibyte))
	}
	t.Error("the small datagram waited behind the backlog")
}

func TestLargeDatagramsGoInFragmentsBesideSmallOnes(t *testing.T) {
	t.Parallel()
	random := testnet.Rand(t)
	p, a, b := relayedPair(t, enginetest.Config{})
	ping, pong := a.host.bind(0), b.host.bind(0)
	for a.host.counter("send_fragment") < 200 {
		p.lower.inject(fault{after: random.IntN(12 * mebibyte), action: cut})
		finish := startStreams(t, stream{a, b, 12, []int{mebibyte, 100_000, mebibyte - 1}})
		for range 10 {
			greet(ping, pong)
		}
		finish()
	}
}

func TestPathsSpreadPairsAndABrokenOneDelaysOnlyItsOwn(t *testing.T) {
	t.Parallel()
	const paths = 4
	for _, sender := range []string{"lower", "higher"} {
		t.Run(sender, func(t *testing.T) {
			t.Parallel()
			p, a, b := relayedPair(t, enginetest.Config{Paths: paths, PeerTimeout: 10 * testnet.Patience})
			from := p.lower
			if sender == "higher" {
				a, b, from = b, a, p.higher
			}
			var streams []stream
			for range paths {
				streams = append(streams, stream{a.host.bind(0), b.host.bind(0), 200, []int{10, 30_000}})
			}
			startStreams(t, streams...)()
			used := slices.DeleteFunc(a.host.State(false).Connections, func(c snapshot.ConnectionState) bool { return c.Link.Written < mebibyte })
			if len(used) != paths {
				t.Fatalf("%d paths carried a stream: %+v", len(used), used)
			}

			from.injectOne(fault{action: hold})
			for _, s := range streams {
				s.from.send(s.to.Addr(), nil)
			}
			from.awaitStrike()
			testnet.WaitFor(t, "the other paths to deliver", func() bool {
				return len(slices.DeleteFunc(b.host.State(false).Sockets, func(s snapshot.SocketState) bool { return s.Unread == 0 })) == paths-1
			})
			p.cutAll()
			for _, s := range streams {
				s.to.expect(s.from.Addr(), nil)
			}
			startStreams(t, streams...)()
		})
	}
}

func TestAdditionsApplyOnceThroughResets(t *testing.T) {
	t.Parallel()
	const callers, resets = 4, 100
	nodes := startSockets(t, 1+callers, enginetest.Config{})
	owner, word, total := nodes[0], new(atomic.Uint64), uint64(callers**additions)
	cookie, err := owner.Register(unsafe.Slice((*byte)(unsafe.Pointer(word)), 8), mr.RemoteAtomic, false)
	must(t, err)
	seen, broken := make([]atomic.Bool, total), atomic.Uint64{}
	var tasks []func(context.Context) error
	for i, s := range nodes[1:] {
		tasks = append(tasks, func(context.Context) error {
			for range *additions {
				old, status, err := s.Atomic(t.Context(), endpoint.Atomic{To: owner.Addr(), Cookie: cookie, Operand: 1})
				if err != nil || status != endpoint.Delivered || old >= total || seen[old].Swap(true) {
					t.Errorf("an addition found %d, with status %d and error %v", old, status, err)
					return err
				}
				// Another caller's link is likely to have an operation on it.
				if victim := nodes[1+(i+1)%callers]; broken.Load() < old*(resets+20)/total && owner.host.Reset(victim.host.addr, 0) == nil {
					broken.Add(1)
				}
			}
			return nil
		})
	}
	if err := background(t, tasks...)(); !errors.Is(err, context.DeadlineExceeded) { // a long run may take longer
		must(t, err)
	}
	if t.Logf("%d additions through %d resets", word.Load(), broken.Load()); word.Load() != total || broken.Load() < resets {
		t.Errorf("want %d additions through at least %d resets", total, resets)
	}
}
