//go:build linux && !gords_portable

package limittest

import (
	"errors"
	"io"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func TestPeerOverTheLimitIsToldSoAndJoinsOnceIdleStateIsForgotten(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 4)
	full := startNode(t, ips[3], &rds.Config{MaxPeers: 2, PeerTimeout: 500 * time.Millisecond})
	sink := full.socket(0)
	leaver := startNode(t, ips[0], nil)
	deliver(t, leaver.socket(0), sink, 1)
	stayer := startNode(t, ips[1], nil).socket(0)
	deliver(t, stayer, sink, 2)

	late := startNode(t, ips[2], nil)
	must(t, late.socket(0).SendMsg(patient(t), &rds.Message{Addr: sink.Addr(), Data: []byte("late")}))
	late.await("conn_refused_by_peer", 1)
	full.await("conn_drop_peer_limit", 1)
	if why := late.state().Connections[0].ConnectError; !strings.Contains(why, "MaxPeers") {
		t.Errorf("the refused node sees %q", why)
	}
	if err := sink.SendMsg(patient(t), &rds.Message{Addr: rds.Addr{IP: ips[2], Port: 9}}); !errors.Is(err, syscall.EMFILE) {
		t.Errorf("a send to one peer more gave %v, want EMFILE", err)
	}

	must(t, leaver.Close())
	var m rds.Message
	if must(t, sink.RecvMsg(patient(t), &m)); m.Addr.IP != ips[2] {
		t.Errorf("got a datagram from %v", m.Addr)
	}
	deliver(t, stayer, sink, 3)
	if counters := full.state().Counters; counters["conn_forgotten"] != 1 || counters["conn_peer_restarted"] != 0 {
		t.Errorf("only the peer that left may be forgotten: %v", counters)
	}
}

func TestStateWithDatagramsIsNeverForgotten(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 3)
	n := startNode(t, ips[2], &rds.Config{MaxPeers: 2, PeerTimeout: 200 * time.Millisecond})
	source, absent := n.socket(0), rds.Addr{IP: ips[0], Port: echoPort}
	must(t, source.SendMsg(patient(t), &rds.Message{Addr: absent, Data: []byte("kept")}))
	testnet.WaitFor(t, "an idle peer to be heard", func() bool {
		return gordsPeer(t, ips[1], ips[2], 0).Close() == nil && n.state().Counters["conn_up"] > 0
	})
	n.await("conn_forgotten", 1)

	sink, err := rds.Listen(absent.String())
	must(t, err)
	defer sink.Close()
	var m rds.Message
	if must(t, sink.RecvMsg(patient(t), &m)); m.Size != len("kept") {
		t.Errorf("got %d bytes", m.Size)
	}
}

func TestOnePeerCannotFillTheTableWithTypesOfService(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 3)
	n := startNode(t, ips[2], &rds.Config{MaxPeers: 20})
	admitted := 0
	for tos := 255; tos >= 0; tos-- {
		if err := gordsPeer(t, ips[0], ips[2], uint8(tos)).answer(); err == nil {
			admitted++
		} else if tos == 0 || !errors.Is(err, transport.ErrRefused) {
			t.Errorf("TOS %d: %v", tos, err)
		}
	}
	if refused := n.state().Counters["conn_drop_service_limit"]; admitted != 17 || refused != 256-17 {
		t.Errorf("%d admitted and %d refused", admitted, refused)
	}
	deliver(t, startNode(t, ips[1], nil).socket(0), n.socket(0), 1)
}

func TestSilentLinksAreDisplacedOrTimedOut(t *testing.T) {
	t.Parallel()
	ca := testcert.New(t)
	for name, configure := range map[string]func(netip.Addr) *rds.Config{
		"plain": func(netip.Addr) *rds.Config { return &rds.Config{} },
		"TLS":   func(ip netip.Addr) *rds.Config { return &rds.Config{TLS: ca.Config(ip)} },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			ips := testnet.Addrs(t, 4)
			config := configure(ips[2])
			config.MaxHandshakes, config.PeerTimeout = 4, time.Hour
			n := startNode(t, ips[2], config)
			oldest := connect(t, ips[0], ips[2])
			for range 9 {
				connect(t, ips[0], ips[2]).send([]byte{0x16, 3}) // as TLS begins
			}
			n.await("conn_drop_handshake_limit", 6)
			if _, err := oldest.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
				t.Errorf("the oldest link gave %v, want its end", err)
			}
			deliver(t, startNode(t, ips[1], configure(ips[1])).socket(0), n.socket(0), 1)

			config = configure(ips[3])
			config.PeerTimeout = 50 * time.Millisecond
			impatient := startNode(t, ips[3], config)
			connect(t, ips[0], ips[3]).send([]byte{0x16, 3})
			impatient.await("conn_drop_stranger", 1)
		})
	}
}

func TestHugeTLSHandshakeIsCutOff(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	n := startNode(t, ips[1], &rds.Config{TLS: testcert.New(t).Config(ips[1]), PeerTimeout: time.Hour})
	// A hello of 65,535 bytes, in records of one byte.
	var stream []byte
	for _, b := range append([]byte{1, 0, 0xff, 0xff}, make([]byte, 20000)...) {
		stream = append(stream, 0x16, 3, 1, 0, 1, b)
	}
	_, _ = connect(t, ips[0], ips[1]).Write(stream) // the node may hang up first
	n.await("conn_drop_untrusted", 1)
	if why := n.state().Refusals[0].Reason; !strings.Contains(why, "over the limit") {
		t.Errorf("refused with %q", why)
	}
}

func TestRefusalsFloodNeitherLogNorState(t *testing.T) {
	t.Parallel()
	const strangers = 200
	ips := testnet.Addrs(t, strangers+1)
	core, log := observer.New(zap.InfoLevel)
	start := time.Now()
	n := startNode(t, ips[0], &rds.Config{Logger: zap.New(core), Allow: []netip.Prefix{netip.PrefixFrom(ips[0], 32)}})
	for _, ip := range ips[1:] {
		if connect(t, ip, ips[0]).answer() == nil {
			t.Fatalf("%v was let in", ip)
		}
	}
	logged := func() int { return log.FilterFieldKey("peer").Len() }
	testnet.WaitFor(t, "each refusal to be logged or counted", func() bool {
		return logged()+int(n.state().Counters["log_suppressed"]) >= strangers
	})
	state, most := n.state(), 20*(1+int(time.Since(start).Seconds()))
	if lines := logged(); lines > most || lines+int(state.Counters["log_suppressed"]) < strangers {
		t.Errorf("%d lines, of at most %d, and %d suppressed", lines, most, state.Counters["log_suppressed"])
	}
	if len(state.Refusals) != 32 || state.Refusals[31].Peer != ips[strangers] || len(state.Connections) != 0 {
		t.Errorf("got %+v", state)
	}
}
