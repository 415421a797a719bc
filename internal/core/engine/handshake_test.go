package engine_test

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

var (
	currentOffer = ext.Offer{Version: 0x0301, Revision: 2, Features: ext.FeatureReliable | ext.FeatureRDMA}
	offers       = map[string]*ext.Offer{
		"unannounced": {},
		"old":         {Version: 0x0300, Revision: 2, Features: ext.FeatureReliable},
		"current":     nil,
		"newer":       {Version: 0x0402, Oldest: 0x0300, Revision: 7, Features: 0xff},
	}
)

func wantAgreement(t *testing.T, a, b *socket, names ...string) {
	t.Helper()
	want := "gords 4.2 [reliable rdma]"
	switch {
	case slices.Contains(names, "unannounced"):
		want = "kernel  []"
	case slices.Contains(names, "old"):
		want = "gords 3.0 [reliable]"
	case slices.Contains(names, "current"):
		want = "gords 3.1 [reliable rdma]"
	}
	for _, c := range []snapshot.ConnectionState{a.host.connection(b.host.addr), b.host.connection(a.host.addr)} {
		if got := fmt.Sprint(c.Stack, " ", c.Version, " ", c.Features); got != want {
			t.Errorf("%v agreed on %q, want %q", names, got, want)
		}
	}
}

func TestAllPairsOfVersionsUseTheHighestInCommon(t *testing.T) {
	t.Parallel()
	for lower := range offers {
		for higher := range offers {
			t.Run(lower+" with "+higher, func(t *testing.T) {
				t.Parallel()
				addrs := testnet.Addrs(t, 2)
				a := startSocket(t, enginetest.Config{Addr: addrs[0], Offer: offers[lower]})
				b := startSocket(t, enginetest.Config{Addr: addrs[1], Offer: offers[higher]})
				startStreams(t, stream{a, b, 50, []int{0, 8192, 70_000}}, stream{b, a, 50, []int{0, 8192}})()
				wantAgreement(t, a, b, lower, higher)
			})
		}
	}
}

func TestEachLinkNegotiatesAfresh(t *testing.T) {
	t.Parallel()
	for ours := range 2 {
		addrs := testnet.Addrs(t, 2)
		a := startSocket(t, enginetest.Config{Addr: addrs[ours]})
		for i, name := range []string{"old", "newer", "old", "unannounced", "current"} {
			b := startSocket(t, enginetest.Config{Addr: addrs[1-ours], Offer: offers[name]})
			greet(a, b)
			wantAgreement(t, a, b, "current", name)
			b.host.stop()
			a.host.awaitCounter("conn_reset", uint64(i)+1)
		}
		a.host.wantCounter("conn_peer_restarted", 4)
	}
}

func TestBothEndsNameBothVersionsWhenNoneIsCommon(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 2)
	a := startSocket(t, enginetest.Config{Addr: addrs[0]})
	b := startSocket(t, enginetest.Config{Addr: addrs[1], Offer: &ext.Offer{Version: 0x0502, Features: ext.FeatureReliable}})
	a.send(b.Addr(), nil)
	for s, peer := range map[*socket]netip.Addr{a: addrs[1], b: addrs[0]} {
		testnet.WaitFor(t, "both versions in the error", func() bool {
			text := s.host.connection(peer).ConnectError
			return strings.Contains(text, "3.1") && strings.Contains(text, "5.2")
		})
		s.host.awaitCounter("conn_drop_version", 1)
	}
	b.host.stop()
	startSocket(t, enginetest.Config{Addr: addrs[1]}).expect(a.Addr(), nil)
}

func TestRevisionOneIsRefusedWithTheUpgradeStep(t *testing.T) {
	t.Parallel()
	for ours := range 2 {
		addrs := testnet.Addrs(t, 2)
		outdated := currentOffer
		outdated.Revision = 1
		a := startSocket(t, enginetest.Config{Addr: addrs[ours]})
		b := startSocket(t, enginetest.Config{Addr: addrs[1-ours], Offer: &outdated})
		a.send(b.Addr(), nil)
		testnet.WaitFor(t, "the upgrade step in the error", func() bool {
			return strings.Contains(a.host.connection(b.host.addr).ConnectError, "upgrade it to commit ada5d78")
		})
		a.host.awaitCounter("conn_drop_version", 1)
		a.host.wantCounter("conn_up", 0)
		b.host.stop()
		startSocket(t, enginetest.Config{Addr: addrs[1-ours]}).expect(a.Addr(), nil)
	}
}

func TestOtherProtocolsAreDroppedAndCounted(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 4)
	a, b := startSocket(t, enginetest.Config{Addr: addrs[1]}), startSocket(t, enginetest.Config{Addr: addrs[2]})
	greet(a, b)
	finish := startStreams(t, stream{a, b, 20_000, []int{30}}, stream{b, a, 20_000, []int{30}})
	greeting := (&wire.Header{Len: 8192, Flags: wire.FlagMap}).Append(nil)
	var count uint64
	for _, from := range []netip.Addr{addrs[0], addrs[1], addrs[3]} { // the real peer's address too
		for _, text := range [][]byte{
			[]byte("hello?\r\n"),
			[]byte("GET / HTTP/1.1\r\nHost: localhost\r\nUser-Agent: curl/8.0\r\nAccept: */*\r\n\r\n"),
			payload(3, 5000), make([]byte, 100), greeting[:24], append(greeting, 1, 2, 3),
			(&wire.Header{Seq: 1, Len: 0xffff_ffff, SrcPort: 2, DstPort: 4000}).Append(nil),
		} {
			conn := dialTCP(t, from, b.host.addr)
			_, err := conn.Write(text)
			must(t, err)
			_ = conn.CloseWrite() // the node may have closed first
			if answer, _ := io.ReadAll(conn); len(answer) > 0 {
				t.Errorf("a stranger who sent %.16q got %d bytes", text, len(answer))
			}
			count++
			b.host.awaitCounter("conn_drop_stranger", count)
		}
	}
	finish()
	b.host.wantCounter("conn_reset", 0)
	if c := b.host.State(false).Connections; len(c) != 1 {
		t.Errorf("strangers left state behind: %+v", c)
	}
}

func TestSilentLinksDoNotKeepAPeerOut(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 3)
	b := startSocket(t, enginetest.Config{Addr: addrs[2], MaxHandshakes: 50, PeerTimeout: 10 * testnet.Patience})
	for range 200 {
		dialTCP(t, addrs[0], addrs[2])
	}
	b.host.awaitCounter("conn_drop_handshake_limit", 150)
	greet(startSocket(t, enginetest.Config{Addr: addrs[1]}), b)
}

func TestAHandshakeHasADeadline(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 3)
	a := startSocket(t, enginetest.Config{Addr: addrs[1], PeerTimeout: 300 * time.Millisecond})
	if answer, err := io.ReadAll(dialTCP(t, addrs[0], addrs[1])); err != nil || len(answer) > 0 {
		t.Errorf("a silent link got %d bytes and error %v, want to be closed", len(answer), err)
	}

	mute, err := net.ListenTCP("tcp", tcpAddr(addrs[2], tcpPort))
	must(t, err)
	defer mute.Close()
	a.send(address.Socket{IP: addrs[2], Port: 4000}, nil)
	a.host.awaitCounter("conn_dial_failed", 2)
	must(t, mute.Close())
	startSocket(t, enginetest.Config{Addr: addrs[2]}).expect(a.Addr(), nil)
}

func TestANodeClosesWhileItDials(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 3)
	a := startSocket(t, enginetest.Config{Addr: addrs[0], PeerTimeout: 100 * testnet.Patience})
	mute, err := net.ListenTCP("tcp", tcpAddr(addrs[1], tcpPort))
	must(t, err)
	defer mute.Close()
	a.set(endpoint.Linger, int64(10*time.Millisecond))
	for _, peer := range addrs[1:] {
		a.send(address.Socket{IP: peer, Port: 4000}, nil)
	}
	conn, err := mute.Accept()
	must(t, err)
	defer conn.Close()
	if failures := a.host.ClosePorts(); len(failures) != 2 {
		t.Errorf("closing reported %+v, want a failure for each peer", failures)
	}
	a.host.stop()
	a.host.wantCounter("send_fail_undelivered", 2)
}
