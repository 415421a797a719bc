//go:build linux && !gords_portable

package scenario

import (
	"context"
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func kernelOverTCP(t *testing.T) pairing {
	t.Helper()
	near, far := guests(t)
	far.load(t, "rds_tcp")
	return pairing{near, far, Stack{}, Stack{Kernel: true}, ipv4Lower}
}

func TestKernelOverTCP(t *testing.T) {
	p := kernelOverTCP(t)
	for _, p.layout = range []layout{ipv4Lower, ipv4Higher, ipv6Lower, ipv6Higher} {
		// Who speaks first decides between dialling and knocking.
		p.run(t, "WePingFirst", func(t *testing.T, us, kernel *party) {
			bothWays(ping)(t, us, kernel)
			if c := us.connection(t); c.Stack != "kernel" || c.Transport != "tcp" {
				t.Errorf("the peer is shown as %q over %q", c.Stack, c.Transport)
			}
		})
		p.run(t, "KernelPingsFirst", func(t *testing.T, us, kernel *party) { bothWays(ping)(t, kernel, us) })
		p.run(t, "Datagrams", datagramsBothWays)
		p.run(t, "Congestion", bothWays(congestion))
		p.run(t, "LinkResets", tcpResets)
		p.run(t, "WeRestart", weRestart)
		p.run(t, "KernelRestarts", kernelRestarts)
	}
	for _, p.layout = range []layout{linkLocalLower, linkLocalHigher} {
		p.run(t, "Datagrams", datagramsBothWays)
	}
}

func abortLinks(a, b *party) string {
	return "ss --kill --tcp state established dst [" + a.addr.String() + "] or dst [" + b.addr.String() + "]"
}

// tcpResets holds our datagrams to the whole promise. The kernel forgets its
// own once TCP has acknowledged them, so an abort may lose some.
func tcpResets(t *testing.T, us, kernel *party) {
	const rounds = 4
	abort := abortLinks(us, kernel)
	ours, theirs := underResets(t, us, kernel, rounds,
		func() { order(t, us, "Reset", kernel.addr) },
		func() { us.guest.shell(t, abort) },
		func() { kernel.guest.shell(t, abort) },
		// Setting a buffer size makes the kernel close its links.
		func() { kernel.guest.shell(t, "echo 1048576 >/proc/sys/net/rds/tcp/rds_tcp_sndbuf") },
	)
	ours.finishExact(t)
	order(t, us, "Flush", None{})
	arrived, end := theirs.finish(t)
	theirs.requireOrdered(t, arrived, end)
	t.Logf("%v: %d of %d lost in %d resets", theirs, end-len(arrived), end, rounds)
}

// restart kills a party under load, calls between, and starts it again. What
// was on its way to the first life may be lost, or reach the second as well.
func restart(t *testing.T, victim, survivor *party, between func()) {
	t.Helper()
	outbound, inbound := startFlows(t, victim, survivor, Small, 0)
	awaitTraffic(t, outbound, inbound)
	before := inbound.arrived(t)
	inbound.requireExact(t, before, 0, len(before))
	victim.kill(t)
	between()

	victim = victim.start(t, victim.stack)
	outbound.from, inbound.to = victim, victim
	inbound.collect(t)
	outbound.send(t, secondLife, 0)
	awaitTraffic(t, outbound, inbound)
	outbound.finishRestarted(t)
	after, end := inbound.finish(t)
	inbound.requireOrdered(t, after, end)
	t.Logf("%v: the first life had at least %d; the second had %d of those from %d to %d",
		inbound, len(before), len(after), after[0], end-1)
}

func weRestart(t *testing.T, us, kernel *party) { restart(t, us, kernel, func() {}) }

func kernelRestarts(t *testing.T, us, kernel *party) {
	restart(t, kernel, us, func() { kernel.guest.shell(t, "rmmod rds_tcp rds; modprobe rds_tcp") })
}

// A congestion map outlives its link, so a restarted side must replace it.
func TestRestartEndsCongestion(t *testing.T) {
	scenario := func(t *testing.T, sender, victim *party, between string) {
		f := newFlow(sender, victim, narrowPort, Small)
		next := f.fill(t)
		ping(t, sender, victim)
		victim.kill(t)
		victim.guest.shell(t, between)
		f.to = victim.start(t, victim.stack)
		f.collect(t)
		// A lower address that has nothing queued has no reason to dial.
		ping(t, f.to, sender)
		f.send(t, next, tail)
		f.requireOrdered(t, f.await(t, next+tail-1), next+tail)
	}
	p := kernelOverTCP(t)
	for _, p.layout = range []layout{ipv4Lower, ipv4Higher} {
		p.run(t, "Ours", func(t *testing.T, us, kernel *party) { scenario(t, kernel, us, "true") })
		p.run(t, "Kernels", func(t *testing.T, us, kernel *party) {
			scenario(t, us, kernel, "rmmod rds_tcp rds; modprobe rds_tcp")
		})
	}
}

// Without pongs we have only TCP's acknowledgements to free our send buffer,
// and the datagrams are more than it holds.
func TestKernelThatAnswersNoPings(t *testing.T) {
	p := kernelOverTCP(t)
	p.far.shell(t, "echo 0 >/proc/sys/net/rds/ping_enable")
	for _, p.layout = range []layout{ipv4Lower, ipv4Higher} {
		p.run(t, "Datagrams", datagramsBothWays)
	}
}

func TestPortHeldByKernelIsExplained(t *testing.T) {
	near, _ := guests(t)
	near.load(t, "rds_tcp")
	for _, address := range []string{"192.0.2.1:4000", "[2001:db8::1]:4000", "127.0.0.1:4000"} {
		s, err := rds.Listen(address)
		if err == nil {
			s.Close()
		}
		if !errors.Is(err, syscall.EADDRINUSE) {
			t.Fatalf("Listen(%q): %v, want EADDRINUSE", address, err)
		}
		t.Log(err)
		requireMention(t, err.Error(), "16385", "rds_tcp", "Port")

		s, err = (&rds.Config{Port: 16386}).Listen(address)
		check(t, err)
		check(t, s.Close())
	}
}

func TestRDMAToKernelOverTCPIsUnsupported(t *testing.T) {
	p := kernelOverTCP(t)
	near, far := newSites(t, p.near, p.far, p.layout)
	kernel := far.start(t, p.farStack)
	s, err := rds.Listen(netip.AddrPortFrom(near.addr, mainPort).String())
	check(t, err)
	defer s.Close()
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	defer cancel()

	// Whatever reaches the kernel's socket, other than datagram 0, fails the flow.
	f := newFlow(&party{site: near}, kernel, mainPort, Small)
	f.collect(t)
	to, memory := rdsAddr(f.stream.To), make([]byte, 4096)
	write := rds.Message{Addr: to, RDMA: &rds.RDMA{Op: rds.RemoteWrite, Cookie: 1, Local: [][]byte{memory}}}
	read := rds.Message{Addr: to, RDMA: &rds.RDMA{Op: rds.RemoteRead, Cookie: 1, Local: [][]byte{memory}}}
	offer := rds.Message{Addr: to, Map: &rds.Region{Data: memory, Access: rds.RemoteRead}}

	// Before the first link nobody knows what the peer is.
	if err := errors.Join(s.SendMsg(ctx, &write), s.Flush(ctx)); !errors.Is(err, syscall.EOPNOTSUPP) {
		t.Errorf("write before the first link: %v, want EOPNOTSUPP", err)
	}
	for name, m := range map[string]rds.Message{"write": write, "read": read, "offer": offer} {
		err := s.SendMsg(ctx, &m)
		if !errors.Is(err, syscall.EOPNOTSUPP) {
			t.Fatalf("%s: %v, want EOPNOTSUPP", name, err)
		}
		requireMention(t, err.Error(), "kernel")
	}
	check(t, s.SendMsg(ctx, &rds.Message{Addr: to, Data: newContent(near.seed).datagram(newBuffer(), Small, 0)}))
	f.requireCount(t, 1)
}
