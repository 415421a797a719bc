//go:build linux && !gords_portable

package ibtest

import (
	"errors"
	"net/netip"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
)

func TestBreaksUnderLoadLoseNoDatagramAndNoBuffer(t *testing.T) {
	nodes := plan(t, 2)
	a, b := nodes[0], nodes[1]
	a.ib.SendSlots, b.ib.RecvSlots = 32, 16
	startWithoutTCP(a, b)
	flows := []*flow{startFlow(a, b, 20_000), startFlow(b, a, 20_000)}
	random := testnet.Rand(t)
	for range 100 {
		advance(flows[random.IntN(2)])
		victim := nodes[random.IntN(2)]
		victim.HoldSendCompletions(random.IntN(2) == 0)
		victim.Break()
		victim.HoldSendCompletions(false)
	}
	advance(flows...)
	if links, resent := a.Stats().Connections, a.counter("send_retransmitted"); links < 50 || resent == 0 {
		t.Errorf("only %d links and %d retransmissions", links, resent)
	}
}

func TestStuckPeerTakesNothingFromTheOthers(t *testing.T) {
	nodes := plan(t, 3)
	hub, stuck, healthy := nodes[0], nodes[1], nodes[2]
	hub.config.PeerTimeout = time.Second
	startWithoutTCP(nodes...)
	bulk, pinger := startFlow(hub, stuck, 500_000), healthy.bind()
	advance(bulk)
	must(t, ping(hub.ctx, pinger, hub))
	before := healthy.Stats().Connections
	hub.OnWork(func(peer netip.Addr, _ verbs.Work) softdev.Verdict {
		if peer == stuck.config.Addr {
			return softdev.Hold
		}
		return softdev.Proceed
	})
	for end := time.Now().Add(3 * hub.config.PeerTimeout); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		must(t, ping(hub.ctx, pinger, hub))
	}
	if more := healthy.Stats().Connections - before; more != 0 {
		t.Errorf("the healthy peer needed %d more links", more)
	}
	hub.OnWork(nil)
	advance(bulk)
}

func TestPeersThatFindNoResourcesJoinLaterByThemselves(t *testing.T) {
	const peers, room = 200, 150
	nodes := plan(t, 1+peers)
	server := nodes[0]
	server.SetLimits(softdev.Limits{Work: 8, ClaimedWork: 32})
	var admitted sync.Map
	var count atomic.Int32
	server.failCalls(softdev.CallCreateQP, func(peer netip.Addr) error {
		place, ok := admitted.Load(peer)
		if !ok {
			place, _ = admitted.LoadOrStore(peer, count.Add(1))
		}
		if place.(int32) > room {
			return unix.ENOMEM
		}
		return nil
	})
	for _, n := range nodes[1:] {
		n.ib.SendSlots, n.ib.RecvSlots = 4, 4
	}
	startWithoutTCP(nodes...)
	var joined atomic.Int32
	var pings sync.WaitGroup
	defer pings.Wait()
	for _, n := range nodes[1:] {
		port := n.bind()
		pings.Go(func() {
			if err := ping(n.ctx, port, server); err != nil {
				t.Error(err)
			}
			joined.Add(1)
		})
	}
	testnet.WaitFor(t, "all to ask", func() bool { return joined.Load() >= room-10 && server.counter("ib_setup_qp_failed") >= peers-room })
	if n := joined.Load(); n > room {
		t.Errorf("%d peers joined with room for %d", n, room)
	}
	server.OnCall(nil)
	pings.Wait()
	if links := server.Stats().Connections; links != peers {
		t.Errorf("%d links for %d peers", links, peers)
	}
}

func TestManySendersSlowDownAndNobodyIsDisconnected(t *testing.T) {
	const senders, each = 64, 50
	nodes := plan(t, 1+senders)
	server := nodes[0]
	server.ib.RecvSlots = 8
	server.failCalls(softdev.CallPostRecv, func(netip.Addr) error { runtime.Gosched(); return nil })
	for _, n := range nodes {
		n.SetLimits(softdev.Limits{NoRNRRetry: true})
		n.ib.SendSlots = 16
	}
	startWithoutTCP(nodes...)
	sink := server.bind()
	var tasks sync.WaitGroup
	defer tasks.Wait()
	for _, n := range nodes[1:] {
		port := n.bind()
		tasks.Go(func() {
			for i := range each {
				if err := port.Send(n.ctx, datagram(sink, make([]byte, i*100))); err != nil {
					t.Error(err)
				}
			}
		})
	}
	next := map[address.Socket]int{}
	for range senders * each {
		r, err := sink.Recv(server.ctx, endpoint.Payload{}, 0)
		if must(t, err); r.Size != next[r.From]*100 {
			t.Fatalf("datagram %d from %v has %d bytes", next[r.From], r.From, r.Size)
		}
		next[r.From]++
	}
	for _, n := range nodes[1:] {
		if stats := n.Stats(); stats.NotReady != 0 || stats.Connections != 1 {
			t.Errorf("%v: %+v", n.config.Addr, stats)
		}
	}
}

func TestLateSendCompletionsOnlyMakeSendersWait(t *testing.T) {
	nodes := plan(t, 2)
	a, b := nodes[0], nodes[1]
	a.ib.SendSlots, a.ib.RecvSlots = 4, 4
	startWithoutTCP(a, b)
	flows := []*flow{startFlow(a, b, 20_000)}
	a.awaitLink(b, "rdma")
	flows = append(flows, startFlow(b, a, 20_000))
	for range 30 {
		a.HoldSendCompletions(true)
		time.Sleep(time.Millisecond) // how late they are; nothing waits on it
		a.HoldSendCompletions(false)
		advance(flows...)
	}
	if stats := a.Stats(); stats.FailedPosts != 0 || stats.Connections != 1 {
		t.Errorf("%+v", stats)
	}
}

// Each burst overfills the rings, and nothing follows it that could wake a node.
func TestLastDatagramOfABurstNeedsNoMoreTraffic(t *testing.T) {
	nodes := plan(t, 2)
	for _, n := range nodes {
		n.ib.SendSlots, n.ib.RecvSlots, n.config.Spin = 4, 4, -1
		// Yielding here widens the gaps before arming and after posting.
		n.OnCall(func(softdev.Call, netip.Addr) error { runtime.Gosched(); return nil })
	}
	startWithoutTCP(nodes...)
	source, sink, ctx := nodes[0].bind(), nodes[1].bind(), nodes[0].ctx
	random, buf := testnet.Rand(t), make([]byte, 30_000)
	for range 1500 {
		size := random.IntN(len(buf))
		must(t, source.Send(ctx, datagram(sink, buf[:size])))
		r, err := sink.Recv(ctx, endpoint.Payload{}, 0)
		if must(t, err); r.Size != size {
			t.Fatalf("got %d bytes, want %d", r.Size, size)
		}
	}
}

func TestDatagramCostsOneRequestAndNoRegistrationOrAllocation(t *testing.T) {
	nodes := plan(t, 2)
	a, b := nodes[0], nodes[1]
	startWithoutTCP(a, b)
	client, server := a.bind(), b.bind()
	buf := endpoint.Payload{Data: make([]byte, 1024)}
	request, reply := datagram(server, buf.Data), datagram(client, buf.Data)
	roundTrip := func() {
		requestErr := client.Send(a.ctx, request)
		_, serverErr := server.Recv(a.ctx, buf, 0)
		replyErr := server.Send(a.ctx, reply)
		_, clientErr := client.Recv(a.ctx, buf, 0)
		must(t, errors.Join(requestErr, serverErr, replyErr, clientErr))
	}
	for range 200 {
		roundTrip()
	}
	const rounds = 2000
	before := a.Stats()
	allocations := testing.AllocsPerRun(rounds-1, roundTrip)
	after := a.Stats()
	requests := float64(after.Requests-before.Requests) / rounds
	t.Logf("for each datagram: %.3f requests, %.3f posts and %.3f armings", requests,
		float64(after.Posts-before.Posts)/rounds, float64(after.Arms-before.Arms)/rounds)
	// A slow machine adds acknowledgements that found no datagram to ride on.
	if allocations != 0 || after.Registrations != before.Registrations || requests > 1.5 {
		t.Errorf("%v allocations and %.2f requests for each; %d registrations", allocations, requests, after.Registrations-before.Registrations)
	}
}
