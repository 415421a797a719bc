//go:build linux && !gords_portable

package main

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// These tests attach eBPF programs, load modules and make the network lose
// packets, so they run only in the kernel suite's guests.

func needGuest(t *testing.T) {
	t.Helper()
	if os.Getenv("GORDS_GUEST") != "1" {
		t.Skip("runs only in a guest: go run ./test/kernel info")
	}
}

func shell(t *testing.T, script string) {
	t.Helper()
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", script, err, out)
	}
}

func TestGuestTraceShowsOurLinks(t *testing.T) {
	needGuest(t)
	addrs, config := testnet.Addrs(t, 2), &rds.Config{Port: 17000, PeerTimeout: testnet.Patience}
	node, from := listen(t, addrs[0], config)
	_, to := listen(t, addrs[1], config)
	trace := background(t, "--trace")
	trace.await(t, `tracing TCP links on ports \[16385 17000 18634\]`)
	link := fmt.Sprintf(`gords +tcp +%v:\d+ +%v:17000 +`, addrs[0], addrs[1])

	deliver(t, from, to.Addr())
	trace.await(t, "connect +"+link+"dialled by this end")

	shell(t, "tc qdisc add dev lo root netem loss 100%")
	t.Cleanup(func() { shell(t, "tc qdisc delete dev lo root || true") })
	must(t, from.SendMsg(t.Context(), &rds.Message{Addr: to.Addr(), Data: make([]byte, 1000)}))
	trace.await(t, "retransmit +"+link+`\d+ bytes`)
	shell(t, "tc qdisc delete dev lo root")
	deliver(t, from, to.Addr())

	shell(t, fmt.Sprintf("ss -K dst %v:17000", addrs[1]))
	trace.await(t, "reset +"+link+"sent by this end", fmt.Sprintf(`reset +gords +tcp +%v:17000 .* received from the peer`, addrs[1]))
	deliver(t, from, to.Addr())

	must(t, node.Reset(addrs[1], 0))
	trace.await(t, "close +"+link+"by this end")

	expect(t, "", 0, "running")
	rdsInfo(t, "--check")
	if afrds.Loaded() {
		t.Error("rds-info has loaded the kernel's RDS")
	}
}

func TestGuestTraceNamesBothEndsOnEachTransportAndFamily(t *testing.T) {
	needGuest(t)
	shell(t, "ip address add 192.0.2.101/24 dev eth0; ip address add 2001:db8::101/64 dev eth0")
	t.Cleanup(func() {
		shell(t, "ip address delete 192.0.2.101/24 dev eth0; ip address delete 2001:db8::101/64 dev eth0")
	})
	trace := background(t, "--trace")
	trace.await(t, "tracing TCP links", "tracing RDMA links")
	for name, transport := range map[string]rds.Transport{"tcp": rds.TransportTCP, "rdma": rds.TransportRDMA} {
		for lower, higher := range map[string]string{"192.0.2.1": "192.0.2.101", "2001:db8::1": "2001:db8::101"} {
			t.Run(name+"/"+lower, func(t *testing.T) {
				config := &rds.Config{Transport: transport, PeerTimeout: testnet.Patience}
				node, from := listen(t, netip.MustParseAddr(lower), config)
				_, to := listen(t, netip.MustParseAddr(higher), config)
				link := fmt.Sprintf(` +gords +%s +\[?%s\]?:\d+ +\[?%s\]?:\d+ .*by this end`, name, lower, higher)
				deliver(t, from, to.Addr())
				trace.await(t, "connect"+link)
				must(t, node.Reset(to.Addr().IP, 0))
				trace.await(t, "close"+link)
			})
		}
	}
}

func TestGuestKernelIsListedAndTraced(t *testing.T) {
	needGuest(t)
	trace := background(t, "--trace")
	trace.await(t, "tracing TCP links")
	// The kernel is its own peer, in a namespace whose events must not show.
	shell(t, `modprobe -a rds_tcp veth; ip netns add far; ip link add near type veth peer name far netns far
		ip address add 10.9.0.1/24 dev near; ip link set near up
		ip -n far address add 10.9.0.2/24 dev far; ip -n far link set far up`)
	t.Cleanup(func() { shell(t, "rmmod rds_tcp rds; ip netns delete far") })
	trace.await(t, "tracing drops of the kernel's RDS")

	s, err := afrds.Listen(netip.MustParseAddrPort("10.9.0.1:4000"), afrds.Config{Transport: afrds.TransportTCP})
	must(t, err)
	defer s.Close()
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	defer cancel()
	must(t, s.Send(ctx, &afrds.Message{Addr: netip.MustParseAddrPort("10.9.0.2:0")}))
	trace.await(t, `connect +kernel tcp +10.9.0.1:\d+ +10.9.0.2:16385 `)
	eventually(t, "", "no node runs", `^kernel +kernel +running`, `10.9.0.1 +10.9.0.2 +0 +\d+ +\d+ --C-`,
		`10.9.0.1 +\d+ +10.9.0.2 16385 +48 `, ` send_queued +[1-9]`,
		fmt.Sprintf(`10.9.0.1 +4000 +0.0.0.0 +0 +\d+ +\d+ +[1-9]\d* +0 +%d +rds-info.test`, os.Getpid()),
		`10.9.0.1 +4000 +10.9.0.2 +0 +0 +\d+ +0$`) // the pong, which we have not read
	expect(t, "--check", 0, "rds_tcp holds TCP port 16385")

	shell(t, "ss -K dst 10.9.0.2")
	trace.await(t, `reset +kernel tcp +10.9.0.1:\d+ +10.9.0.2:16385 +sent`,
		`drop +kernel tcp +10.9.0.1 +10.9.0.2 +in rds_tcp_state_change, called by tcp_`)
	if matches(trace.String(), []string{`tcp +10.9.0.2`}) {
		t.Errorf("another namespace's events are shown:\n%s", trace)
	}
}

func TestGuestCheckFindsSoftRoCE(t *testing.T) {
	needGuest(t)
	expect(t, "--check", 0, `^ok +library +libibverbs.so.1 is /`, `^ok +gid +rxe0/1 192.0.2.1 RoCE v2 eth0`, "can do RDMA",
		`^ok +keys +rxe0 at 192.0.2.1: reads and writes`)
}

func TestGuestUserIsToldWhatPrivilegeIsMissing(t *testing.T) {
	needGuest(t)
	listen(t, testnet.Addr(t), nil)
	for _, c := range []struct {
		flag string
		held []uintptr
		want string
	}{
		{"--trace", []uintptr{unix.CAP_BPF}, "tracing needs CAP_PERFMON, which"},
		{"--why", nil, fmt.Sprintf(`embedded +denied +%d (?s:.*)as uid 0 or root`, os.Getpid())},
	} {
		cmd := role("rds-info", c.flag)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}, AmbientCaps: c.held}
		if out, err := cmd.CombinedOutput(); !matches(string(out), []string{c.want}) {
			t.Errorf("%s: want %q, got %v:\n%s", c.flag, c.want, err, out)
		}
	}
}
