//go:build linux && !gords_portable

package ibtest

import (
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
)

func TestNodesWithDevicesChooseRDMA(t *testing.T) {
	for name, offer := range map[string]*ext.Offer{"gords": nil, "Linux's protocol alone": {}} {
		t.Run(name, func(t *testing.T) {
			nodes := plan(t, 2)
			a, b := nodes[0], nodes[1]
			b.config.Offer = offer
			start(a, b)
			there := startFlow(a, b, wire.MaxPayload)
			a.awaitLink(b, "rdma")
			advance(there, startFlow(b, a, wire.MaxPayload), there)
		})
	}
}

func TestNodesThatDialAtOnceSettleOnOneQueuePair(t *testing.T) {
	for range 15 {
		t.Run("round", func(t *testing.T) {
			nodes := plan(t, 2)
			a, b := nodes[0], nodes[1]
			var both sync.WaitGroup
			both.Add(2)
			for _, n := range nodes {
				arrive := sync.OnceFunc(both.Done)
				n.failCalls(softdev.CallConnect, func(netip.Addr) error { arrive(); both.Wait(); return nil })
			}
			start(a, b)
			advance(startFlow(a, b, 1000), startFlow(b, a, 1000))
			a.awaitLink(b, "rdma")
			testnet.WaitFor(t, "one queue pair each", func() bool { return a.Usage().QPs == 1 && b.Usage().QPs == 1 })
		})
	}
}

func TestNodeWithNoDeviceIsReachedOverTCP(t *testing.T) {
	for without := range 2 {
		nodes := plan(t, 2)
		nodes[without].Remove()
		start(nodes...)
		advance(startFlow(nodes[1-without], nodes[without], 10_000))
		nodes[0].awaitLink(nodes[1], "tcp")
		wantText(t, nodes[without].connection(nodes[1-without]).TransportReason, "on no RDMA device")
	}
}

func TestTooLittleLockedMemoryMeansTCPOrAnError(t *testing.T) {
	nodes := plan(t, 3)
	a, b, demanding := nodes[0], nodes[1], nodes[2]
	a.SetLimits(softdev.Limits{LockedMemory: 65536})
	start(a, b)
	traffic := startFlow(a, b, 10_000)
	advance(traffic)
	a.awaitLink(b, "tcp")
	wantText(t, a.State(false).RDMAError, "register 91136 bytes", "may lock 65536 bytes")
	a.SetLimits(softdev.Limits{})
	a.awaitLink(b, "rdma")
	advance(traffic)

	demanding.SetLimits(softdev.Limits{LockedMemory: 65536})
	demanding.config.TCP = nil
	if err := demanding.tryStart(); !errors.Is(err, unix.ENOMEM) {
		t.Errorf("got %v, want ENOMEM", err)
	}
}

func TestRefusedPeerLearnsWhyAndUsesTCP(t *testing.T) {
	nodes := plan(t, 2)
	client, server := nodes[0], nodes[1]
	server.failCalls(softdev.CallCreateQP, func(netip.Addr) error { return unix.ENOMEM })
	start(nodes...)
	advance(startFlow(client, server, 10_000))
	client.awaitLink(server, "tcp")
	testnet.WaitFor(t, "the refusal to be counted", func() bool { return server.counter("ib_setup_qp_failed") > 0 })
	wantText(t, client.connection(server).TransportReason, "create a queue pair", "0 in use", "may help")
}

func TestPeerWithNoRouteFallsBackAloneAndReturns(t *testing.T) {
	for _, call := range []softdev.Call{softdev.CallResolve, softdev.CallConnect} {
		t.Run(string(call), func(t *testing.T) {
			nodes := plan(t, 4)
			hub, cutOff := nodes[1], nodes[3]
			var healed atomic.Bool
			for n, far := range map[*node]*node{hub: cutOff, cutOff: hub} {
				n.failCalls(call, func(peer netip.Addr) error {
					if peer == far.config.Addr && !healed.Load() {
						return unix.EHOSTUNREACH
					}
					return nil
				})
			}
			start(nodes...)
			flows := []*flow{startFlow(hub, nodes[0], 10_000), startFlow(hub, nodes[2], 10_000), startFlow(hub, cutOff, 10_000)}
			hub.awaitLink(nodes[0], "rdma")
			hub.awaitLink(nodes[2], "rdma")
			hub.awaitLink(cutOff, "tcp")
			advance(flows...)
			wantText(t, hub.connection(cutOff).TransportReason, "soft0", "no route to host", cutOff.config.Addr.String())
			healed.Store(true)
			hub.awaitLink(cutOff, "rdma")
			advance(flows...)
		})
	}
}

func TestRemovedDeviceMovesTrafficToTCPAndBack(t *testing.T) {
	for victim, name := range []string{"lower address", "higher address"} {
		t.Run(name, func(t *testing.T) {
			nodes := plan(t, 2)
			a, b := nodes[victim], nodes[1-victim]
			start(a, b)
			flows := []*flow{startFlow(a, b, 50_000), startFlow(b, a, 50_000)}
			a.awaitLink(b, "rdma")
			advance(flows...)
			a.Remove()
			a.awaitLink(b, "tcp")
			advance(flows...)
			testnet.WaitFor(t, "the device to be released", func() bool { return a.Usage() == softdev.Usage{} })
			a.Restore()
			a.awaitLink(b, "rdma")
			advance(flows...)
		})
	}
}

func TestAStoppedPeerIsToldFromABrokenLink(t *testing.T) {
	for _, transport := range []string{"rdma", "tcp"} {
		t.Run(transport, func(t *testing.T) {
			nodes := plan(t, 2)
			a, b := nodes[0], nodes[1]
			if transport == "tcp" {
				a.config.RDMA, b.config.RDMA = nil, nil
			}
			start(a, b)
			port := a.bind()
			for _, stops := range []bool{false, true} {
				must(t, ping(a.ctx, port, b))
				a.awaitLink(b, transport)
				resets := a.counter("conn_reset")
				if stops {
					b.stop()
				} else {
					must(t, b.Reset(a.config.Addr, 0))
				}
				testnet.WaitFor(t, "the link to end", func() bool { return a.counter("conn_reset") > resets })
				if c := a.connection(b); c.PeerStopped != stops {
					t.Errorf("the peer stops: %v; the reason is %q", stops, c.DropReason)
				}
			}
		})
	}
}
