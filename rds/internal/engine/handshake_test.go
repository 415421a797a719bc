package engine_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/testnet"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/engine"
	"github.com/gords/gords/rds/internal/transport"
	"github.com/gords/gords/rds/internal/wire"
)

var (
	currentOffer = ext.Offer{Version: 0x0301, Revision: 1, Features: ext.FeatureReliable | ext.FeatureRDMA}
	offers       = map[string]*ext.Offer{
		"unannounced": {},
		"old":         {Version: 0x0300, Revision: 1, Features: ext.FeatureReliable},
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
	for _, c := range []engine.ConnectionState{a.host.connection(b.host.addr), b.host.connection(a.host.addr)} {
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
				a := startSocket(t, engine.Config{Addr: addrs[0], Offer: offers[lower]})
				b := startSocket(t, engine.Config{Addr: addrs[1], Offer: offers[higher]})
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
		a := startSocket(t, engine.Config{Addr: addrs[ours]})
		for i, name := range []string{"old", "newer", "old", "unannounced", "current"} {
			b := startSocket(t, engine.Config{Addr: addrs[1-ours], Offer: offers[name]})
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
	a := startSocket(t, engine.Config{Addr: addrs[0]})
	b := startSocket(t, engine.Config{Addr: addrs[1], Offer: &ext.Offer{Version: 0x0502, Features: ext.FeatureReliable}})
	a.send(b.Addr(), nil)
	for s, peer := range map[*socket]netip.Addr{a: addrs[1], b: addrs[0]} {
		testnet.WaitFor(t, "both versions in the error", func() bool {
			text := s.host.connection(peer).ConnectError
			return strings.Contains(text, "3.1") && strings.Contains(text, "5.2")
		})
		s.host.awaitCounter("conn_drop_version", 1)
	}
	b.host.stop()
	startSocket(t, engine.Config{Addr: addrs[1]}).expect(a.Addr(), nil)
}

func TestStrangersAreDroppedAndCounted(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 4)
	a, b := startSocket(t, engine.Config{Addr: addrs[1]}), startSocket(t, engine.Config{Addr: addrs[2]})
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
	b := startSocket(t, engine.Config{Addr: addrs[2], MaxHandshakes: 50, PeerTimeout: 10 * testnet.Patience})
	for range 200 {
		dialTCP(t, addrs[0], addrs[2])
	}
	b.host.awaitCounter("conn_drop_handshake_limit", 150)
	greet(startSocket(t, engine.Config{Addr: addrs[1]}), b)
}

func TestAHandshakeHasADeadline(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 3)
	a := startSocket(t, engine.Config{Addr: addrs[1], PeerTimeout: 300 * time.Millisecond})
	if answer, err := io.ReadAll(dialTCP(t, addrs[0], addrs[1])); err != nil || len(answer) > 0 {
		t.Errorf("a silent link got %d bytes and error %v, want to be closed", len(answer), err)
	}

	mute, err := net.ListenTCP("tcp", tcpAddr(addrs[2], tcpPort))
	must(t, err)
	defer mute.Close()
	a.send(netip.AddrPortFrom(addrs[2], 4000), nil)
	a.host.awaitCounter("conn_dial_failed", 2)
	must(t, mute.Close())
	startSocket(t, engine.Config{Addr: addrs[2]}).expect(a.Addr(), nil)
}

func TestANodeClosesWhileItDials(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 3)
	a := startSocket(t, engine.Config{Addr: addrs[0], PeerTimeout: 100 * testnet.Patience})
	mute, err := net.ListenTCP("tcp", tcpAddr(addrs[1], tcpPort))
	must(t, err)
	defer mute.Close()
	a.set(endpoint.Linger, int64(10*time.Millisecond))
	for _, peer := range addrs[1:] {
		a.send(netip.AddrPortFrom(peer, 4000), nil)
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

// outage is a network on which every dial fails, and a poller with no links.
type outage struct {
	transport.Poller
	interrupt chan struct{}
	alarm     *time.Timer
	mu        sync.Mutex
	dials     []time.Time
}

func (o *outage) Dial(context.Context, netip.Addr, uint8) (transport.Link, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.dials = append(o.dials, time.Now())
	return nil, syscall.ECONNREFUSED
}

type outageTransport struct{ *outage }

func (outageTransport) Registrar() mr.Registrar { return nil }
func (outageTransport) Close() error            { return nil }

func (o *outage) Wait(ids []int32) []int32 { <-o.interrupt; return ids }
func (*outage) Poll(ids []int32) []int32   { return ids }
func (*outage) Arm(bool)                   {}
func (o *outage) SetAlarm(d time.Duration) { o.alarm.Reset(d) }
func (o *outage) AwaitAlarm()              { <-o.alarm.C }
func (*outage) Close()                     {}

func (o *outage) Interrupt() {
	select {
	case o.interrupt <- struct{}{}:
	default:
	}
}

func TestRedialsSpreadOutAndNeverStop(t *testing.T) {
	t.Parallel()
	seed := testnet.Seed(t)
	synctest.Test(t, func(t *testing.T) {
		const nodes, backoffCap, slot = 200, time.Second, 100 * time.Millisecond
		start := time.Now()
		var all []*outage
		for i := range nodes {
			o := &outage{interrupt: make(chan struct{}, 1), alarm: time.NewTimer(time.Hour)}
			all = append(all, o)
			s := startSocket(t, engine.Config{
				Addr: netip.AddrFrom4([4]byte{127, 0, 1, byte(1 + i)}), Poller: o, Seed: seed + uint64(i),
				TCP: func(transport.Handler) (transport.Transport, error) { return outageTransport{o}, nil },
			})
			must(t, s.Send(t.Context(), datagram(netip.MustParseAddrPort("127.0.2.1:4000"), nil)))
		}
		time.Sleep(time.Minute)
		synctest.Wait()

		crowd := map[time.Duration]int{}
		for _, o := range all {
			o.mu.Lock()
			last := start
			for _, at := range append(o.dials, time.Now()) {
				if at.Sub(last) > backoffCap {
					t.Fatalf("a node did not dial for %v", at.Sub(last))
				}
				last = at
			}
			for _, at := range o.dials {
				crowd[at.Sub(start).Truncate(slot)]++
			}
			o.mu.Unlock()
		}
		for at, dials := range crowd {
			if at > 5*time.Second && dials > nodes/3 {
				t.Errorf("%d of %d nodes dialled within %v at %v", dials, nodes, slot, at)
			}
		}
	})
}

func TestManyNodesReturnToAPeerAfterItsOutage(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 21)
	server := netip.AddrPortFrom(addrs[10], 4000)
	var clients []*socket
	for _, addr := range slices.Delete(addrs, 10, 11) {
		s := startSocket(t, engine.Config{Addr: addr})
		s.send(server, nil)
		clients = append(clients, s)
	}
	clients[len(clients)-1].host.awaitCounter("conn_dial_failed", 7)
	s := startSocket(t, engine.Config{Addr: server.Addr()})
	for _, client := range clients {
		client.flush()
	}
	s.host.wantCounter("recv_queued", uint64(len(clients)))
}
