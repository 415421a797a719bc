//go:build linux && !gords_portable

package ib_test

// These tests run whole nodes on this host's device.

import (
	"bytes"
	"context"
	"crypto/rand"
	"net/netip"
	"os"
	"regexp"
	"runtime/debug"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// party is a node and its one socket.
type party struct {
	*rds.Socket
	node *rds.Node
}

func startParty(t *testing.T, address netip.Addr, config rds.Config) party {
	t.Helper()
	node, err := rds.NewNode(address.String(), &config)
	must(t, err)
	t.Cleanup(func() { node.Close() })
	socket, err := node.Listen(0)
	must(t, err)
	return party{socket, node}
}

// reach waits until a party has a link of that transport to its only peer.
func (p party) reach(t *testing.T, peer party, transport rds.Transport) (c rds.ConnectionState) {
	t.Helper()
	_, err := p.WriteTo(nil, rds.Addr{IP: peer.Addr().IP})
	must(t, err)
	testnet.WaitFor(t, "a link over "+string(transport), func() bool {
		c = p.node.State(rds.StateQuery{}).Connections[0]
		return c.State == "up" && c.Transport == string(transport)
	})
	return c
}

func (p party) counter(name string) uint64 { return p.node.State(rds.StateQuery{}).Counters[name] }

func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 2*testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

func TestNodeGivesItsLinksTheConfiguredSlots(t *testing.T) {
	rig, config := verbstest.Real(t), rds.Config{Transport: rds.TransportRDMA, RDMASendSlots: 300, RDMARecvSlots: 8}
	link := startParty(t, rig.A, config).reach(t, startParty(t, rig.B, config), rds.TransportRDMA).Link
	if link.SendSlots != 300 || link.RecvSlots != 8 {
		t.Errorf("%d sends and %d receives, want 300 and 8", link.SendSlots, link.RecvSlots)
	}
}

// peakGrowth returns by how many bytes the resident memory rises while work runs.
func peakGrowth(t *testing.T, work func()) int {
	peak := func() int {
		status, err := os.ReadFile("/proc/self/status")
		must(t, err)
		kiB, err := strconv.Atoi(string(regexp.MustCompile(`VmHWM:\s+(\d+)`).FindSubmatch(status)[1]))
		must(t, err)
		return kiB << 10
	}
	debug.FreeOSMemory()
	must(t, os.WriteFile("/proc/self/clear_refs", []byte("5"), 0)) // the peak starts anew
	before := peak()
	work()
	return peak() - before
}

func TestDeviceMovesLargeOperationsToTheFarEndOfALargeRegion(t *testing.T) {
	const regionSize, size = 128 << 20, 16 << 20
	rig, config := verbstest.Real(t), rds.Config{Transport: rds.TransportRDMA}
	// A worker that is neither allowed by name nor sent the cookie begins in the owner's software.
	config.Allow = []netip.Prefix{netip.PrefixFrom(rig.A, rig.A.BitLen()), netip.PrefixFrom(rig.B, rig.B.BitLen())}
	owner, worker := startParty(t, rig.A, config), startParty(t, rig.B, config)
	worker.reach(t, owner, rds.TransportRDMA)
	region := make([]byte, regionSize)
	cookie, err := owner.Register(rds.Region{Data: region, Access: rds.RemoteRead | rds.RemoteWrite})
	must(t, err)
	allocated, err := rds.Alloc(size)
	must(t, err)
	t.Cleanup(func() { must(t, rds.Free(allocated)) })
	untouched, farEnd := region[:regionSize-size], region[regionSize-size:]

	for name, local := range map[string][]byte{"the heap": make([]byte, size), "Alloc": allocated} {
		for _, op := range []rds.Access{rds.RemoteWrite, rds.RemoteRead} {
			source, target := local, farEnd
			if op == rds.RemoteRead {
				source, target = farEnd, local
			}
			_, _ = rand.Read(source)
			want := bytes.Clone(source)
			clear(target)
			growth := peakGrowth(t, func() {
				operation := rds.RDMA{Op: op, Cookie: cookie, Offset: regionSize - size, Local: [][]byte{local}}
				must(t, worker.SendMsg(patiently(t), &rds.Message{Addr: owner.Addr(), RDMA: &operation}))
				must(t, owner.RecvMsg(patiently(t), &rds.Message{}))
				must(t, worker.Flush(patiently(t)))
			})
			t.Logf("%v with memory from %s took %d KiB more", op, name, growth>>10)
			if !bytes.Equal(target, want) || growth >= 32<<20 {
				t.Errorf("%v with memory from %s: wrong bytes, or too much memory", op, name)
			}
		}
	}
	if zeros, copied := bytes.Count(untouched, []byte{0}), owner.counter("recv_rdma_bytes"); zeros != len(untouched) || copied != 0 {
		t.Errorf("%d other bytes changed, and the owner's software moved %d", len(untouched)-zeros, copied)
	}
}

func TestAtomicsOverBothTransportsApplyOnceThroughResets(t *testing.T) {
	const resets, addsBetween = 5, 50
	rig := verbstest.Real(t)
	owner := startParty(t, rig.A, rds.Config{})
	callers := []party{
		startParty(t, rig.B, rds.Config{Transport: rds.TransportRDMA}),
		startParty(t, testnet.Addr(t), rds.Config{Transport: rds.TransportTCP}),
	}
	transports := []rds.Transport{rds.TransportRDMA, rds.TransportTCP}
	word, err := rds.Alloc(8)
	must(t, err)
	clear(word)
	// With a right besides the atomic one, the key is the device's.
	cookie, err := owner.Register(rds.Region{Data: word, Access: rds.RemoteAtomic | rds.RemoteRead})
	must(t, err)

	var adding sync.WaitGroup
	var enough atomic.Bool
	stop := func() { enough.Store(true); adding.Wait() }
	defer stop()
	ctx, seen, added := patiently(t), make([][]uint64, len(callers)), make([]atomic.Int64, len(callers))
	for i, caller := range callers {
		adding.Go(func() {
			for ; !enough.Load(); added[i].Add(1) {
				old, err := caller.FetchAdd(ctx, owner.Addr(), cookie, 0, 1)
				if err != nil {
					t.Errorf("over %s: %v", transports[i], err)
					return
				}
				seen[i] = append(seen[i], old)
			}
		})
	}
	for range resets {
		for i, caller := range callers {
			goal := added[i].Load() + addsBetween
			testnet.WaitFor(t, "more additions", func() bool { return added[i].Load() >= goal || t.Failed() })
			caller.reach(t, owner, transports[i])
			must(t, caller.node.Reset(rig.A, 0))
		}
	}
	stop()

	all := slices.Sorted(slices.Values(slices.Concat(seen...)))
	for want, old := range all {
		if old != uint64(want) {
			t.Fatalf("the old value %d was seen in the place of %d", old, want)
		}
	}
	sum, err := callers[0].CompareSwap(ctx, owner.Addr(), cookie, 0, 0, 0)
	if t.Logf("%d additions over RDMA and %d over TCP", len(seen[0]), len(seen[1])); err != nil || sum != uint64(len(all)) {
		t.Errorf("the sum is %d (%v), want %d", sum, err, len(all))
	}
	must(t, owner.Unregister(cookie))
	must(t, rds.Free(word))
}
