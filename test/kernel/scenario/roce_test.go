//go:build linux && !gords_portable

package scenario

import (
	"fmt"
	"strings"
	"testing"

	"github.com/gords/gords/rds"
)

// onRoCE pairs two gords nodes that have devices.
func onRoCE(t *testing.T, transport rds.Transport) pairing {
	t.Helper()
	near, far := guests(t)
	near.plugIn(t)
	far.plugIn(t)
	return pairing{near, far, Stack{Transport: transport}, Stack{Transport: transport}, ipv4Lower}
}

// runOnRoCE runs what must hold with either stack as the peer.
func runOnRoCE(t *testing.T, p pairing) {
	for _, p.layout = range []layout{ipv4Lower, ipv6Higher} {
		run := func(name string, scenario func(t *testing.T, a, b *party)) {
			p.run(t, name, func(t *testing.T, a, b *party) {
				scenario(t, a, b)
				if c := a.connection(t); c.Transport != "rdma" || (c.Stack == "kernel") != b.stack.Kernel {
					t.Errorf("the peer is shown as %q over %q", c.Stack, c.Transport)
				}
			})
		}
		run("WePingFirst", bothWays(ping))
		run("PeerPingsFirst", func(t *testing.T, a, b *party) { bothWays(ping)(t, b, a) })
		run("Datagrams", datagramsBothWays)
		run("Congestion", bothWays(congestion))
		run("UseOnceReadsAndWrites", bothWays(readsAndWrites))
	}
	p.layout = ipv4Higher
	p.run(t, "LinkResets", func(t *testing.T, a, b *party) {
		forth, back := underResets(t, a, b, 5, func() { order(t, a, "Reset", b.addr) })
		forth.finishExact(t)
		back.finishExact(t)
	})
	p.nearStack.TOS, p.farStack.TOS = 4, 4
	p.run(t, "TypeOfService", func(t *testing.T, a, b *party) {
		bothWays(ping)(t, b, a)
		if all := a.state(t).Connections; len(all) != 1 || all[0].TOS != 4 || all[0].Transport != "rdma" {
			t.Errorf("connections: %+v", all)
		}
	})
	p.nearStack.TOS, p.farStack.TOS, p.nearStack.Lazy = 0, 0, true
	p.run(t, "LazyInvalidation", lazyInvalidation)
}

func TestGordsOverRoCE(t *testing.T) { runOnRoCE(t, onRoCE(t, rds.TransportRDMA)) }

// Our side has the default settings, as a host would that moves over to gords.
func TestKernelOverRoCE(t *testing.T) {
	p := onRoCE(t, rds.TransportAuto)
	p.far.load(t, "rds_rdma")
	p.farStack = Stack{Kernel: true, Transport: rds.TransportRDMA}
	runOnRoCE(t, p)
}

// kernelOnTCPBesideDevices pairs a node with a kernel's sockets on TCP. Both hosts have a device.
func kernelOnTCPBesideDevices(t *testing.T) pairing {
	t.Helper()
	p := onRoCE(t, rds.TransportAuto)
	p.far.load(t, "rds_tcp")
	p.farStack = Stack{Kernel: true, Transport: rds.TransportTCP}
	return p
}

func TestKernelWithADeviceAndOnlyTCP(t *testing.T) {
	kernelOnTCPBesideDevices(t).run(t, "Datagrams", datagramsBothWays)
}

// A kernel sends on the transport that its socket was bound to, whichever we
// choose, and keeps a connection for each.
func TestKernelChoosesTCPOrRoCE(t *testing.T) {
	p := kernelOnTCPBesideDevices(t)
	p.far.load(t, "rds_rdma")
	for _, p.layout = range []layout{ipv4Lower, ipv4Higher} {
		p.run(t, "SocketOnTCP", func(t *testing.T, us, kernel *party) {
			bothWays(ping)(t, kernel, us)
			bothWays(congestion)(t, us, kernel)
		})
	}
	p.farStack.Transport = rds.TransportRDMA
	p.run(t, "SocketOnRDMA", func(t *testing.T, us, kernel *party) {
		// A slow handshake lets TCP come up first, on which a kernel takes no cookies.
		ping(t, us, kernel)
		us.awaitLink(t, rds.TransportRDMA)
		transfer(t, us, kernel, Transfers{Rounds: 10})
		transfer(t, kernel, us, Transfers{Rounds: 10})
		datagramsBothWays(t, us, kernel)
	})
}

func readsAndWrites(t *testing.T, owner, server *party) {
	ping(t, owner, server)
	transfer(t, owner, server, Transfers{Rounds: 2 * len(edgeSizes), Sizes: Edges, Memory: Heap})
	transfer(t, owner, server, Transfers{Rounds: 20, Memory: Allocated})
	if regions := owner.state(t).Regions; len(regions) > 0 {
		t.Errorf("regions are left: %+v", regions)
	}
}

func lazyInvalidation(t *testing.T, owner, server *party) {
	totals := func() (dirty, flushes int) {
		for _, pool := range owner.state(t).Pools {
			dirty, flushes = dirty+pool.Dirty, flushes+int(pool.Flushes)
		}
		return dirty, flushes
	}
	const rounds = 40
	ping(t, owner, server)
	transfer(t, owner, server, Transfers{Rounds: rounds})
	dirty, before := totals()
	order(t, owner, "FlushRegions", None{})
	left, after := totals()
	t.Logf("%d spent keys left %d dirty entries, which took %d flushes", rounds, dirty, after-before)
	if dirty < rounds/2 || left != 0 || after == before || after > rounds/4 {
		t.Errorf("%d dirty after %d flushes, then %d dirty after %d flushes", dirty, before, left, after)
	}
	transfer(t, owner, server, Transfers{Rounds: 4})
}

// requireReleased closes the parties and holds that their processes, which
// still run, have nothing left on the device.
func requireReleased(t *testing.T, parties ...*party) {
	t.Helper()
	for _, p := range parties {
		p.close(t)
		list := p.guest.shell(t, "for kind in qp cq mr cm_id; do rdma resource show $kind; done")
		if strings.Contains(list, " pid ") {
			t.Errorf("%s has left:\n%s", p.name, list)
		}
	}
}

func TestDeviceRemovalFallsBackToTCPAndReturns(t *testing.T) {
	a, b := onRoCE(t, rds.TransportAuto).start(t)
	forth, back := startFlows(t, a, b, Small, 0)
	a.awaitLink(t, rds.TransportRDMA)
	for _, p := range []*party{a, b} {
		awaitTraffic(t, forth, back)
		p.guest.shell(t, "rdma link delete rxe0")
		if c := p.awaitLink(t, rds.TransportTCP); c.TransportReason == "" {
			t.Errorf("%s records no reason for TCP", p.name)
		}
		awaitTraffic(t, forth, back)
		p.guest.shell(t, "soft-roce")
		p.awaitLink(t, rds.TransportRDMA)
	}
	awaitTraffic(t, forth, back)
	forth.finishExact(t)
	back.finishExact(t)
	requireReleased(t, a, b)
}

func TestNodeWithDeviceTalksToNodeWithout(t *testing.T) {
	near, far := guests(t)
	near.plugIn(t)
	p := pairing{near: near, far: far}
	for _, p.layout = range []layout{ipv4Lower, ipv4Higher} {
		p.run(t, "Transfers", func(t *testing.T, with, without *party) {
			transfer(t, with, without, Transfers{Rounds: 10})
			transfer(t, without, with, Transfers{Rounds: 10})
			datagramsBothWays(t, with, without)
			reason := with.awaitLink(t, rds.TransportTCP).TransportReason
			if own, other := with.state(t).RDMAError, without.state(t).RDMAError; own != "" || other == "" || reason == "" {
				t.Errorf("device errors %q and %q, reason %q", own, other, reason)
			}
		})
	}
}

// Another address takes the freed place in the GID table, so a remembered
// index would point at the wrong entry.
func TestAddressThatReturnsGetsItsNewGID(t *testing.T) {
	a, b := onRoCE(t, rds.TransportRDMA).start(t)
	forth, back := startFlows(t, a, b, Small, 0)
	awaitTraffic(t, forth, back)
	a.mayTimeOut, b.mayTimeOut = true, true
	a.guest.shell(t, addressCommand("delete", a.addr))
	waitFor(t, "the link to fail", func() bool { return a.connection(t).State != "up" })
	newSites(t, a.guest, b.guest, ipv4Lower)
	a.guest.shell(t, addressCommand("add", a.addr))
	awaitTraffic(t, forth, back)
	if gid := a.awaitLink(t, rds.TransportRDMA).Link.LocalGID; gid.Unmap() != a.addr {
		t.Errorf("the link uses GID %v for address %v", gid, a.addr)
	}
	forth.finishExact(t)
	back.finishExact(t)
}

// The party's parent may lock any amount, so the number must be the party's own.
func TestLowLockedMemoryLimitIsNamed(t *testing.T) {
	const limitKiB = 64
	p := onRoCE(t, rds.TransportAuto)
	p.nearStack.LockedKiB = limitKiB
	p.run(t, "FallsBackToTCP", func(t *testing.T, poor, rich *party) {
		datagramsBothWays(t, poor, rich)
		reason := poor.awaitLink(t, rds.TransportTCP).TransportReason
		t.Log(reason)
		requireMention(t, reason, fmt.Sprint(limitKiB<<10), "ulimit -l", "service manager")
	})
	t.Run("DemandedRDMAFails", func(t *testing.T) {
		near, _ := newSites(t, p.near, p.far, p.layout)
		_, err := near.tryStart(t, Stack{Transport: rds.TransportRDMA, LockedKiB: limitKiB})
		if err == nil {
			t.Fatal("the node started")
		}
		t.Log(err)
		requireMention(t, err.Error(), fmt.Sprint(limitKiB<<10), "ulimit -l", "service manager")
	})
}

func TestRegisteredMemoryOnRoCE(t *testing.T) {
	p := onRoCE(t, rds.TransportRDMA)
	p.run(t, "NewPagesAtAnOldAddress", func(t *testing.T, owner, server *party) {
		transfer(t, owner, server, Transfers{Rounds: 300, Memory: Remapped})
		requireReleased(t, owner, server)
	})
	p.run(t, "GarbageCollection", func(t *testing.T, owner, server *party) {
		transfer(t, owner, server, Transfers{Rounds: 2 * len(edgeSizes), Sizes: Edges, Memory: Collected})
	})
	p.run(t, "Subprocesses", func(t *testing.T, owner, server *party) {
		ping(t, owner, server)
		forked := make(chan error, 2)
		for _, p := range []*party{owner, server} {
			go func() { forked <- try(p.remote, "Party.Fork", 50, &None{}) }()
		}
		for len(forked) < 2 {
			transfer(t, owner, server, Transfers{Rounds: 20})
		}
		check(t, <-forked)
		check(t, <-forked)
	})
	p.run(t, "ChurnAddsNoMappings", func(t *testing.T, owner, server *party) {
		ping(t, owner, server)
		var before, after int
		check(t, try(owner.remote, "Party.Churn", 100, &before))
		check(t, try(owner.remote, "Party.Churn", 5000, &after))
		t.Logf("%d mappings before, %d after", before, after)
		// Each new thread of the runtime brings a few.
		if after > before+32 {
			t.Errorf("mappings grew from %d to %d", before, after)
		}
	})
}
