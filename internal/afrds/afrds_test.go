//go:build linux && !gords_portable

package afrds

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// The addresses of the first guest, and one on its network that nobody has.
var (
	guest4 = netip.MustParseAddr("192.0.2.1")
	guest6 = netip.MustParseAddr("2001:db8::1")
	absent = netip.MustParseAddrPort("192.0.2.99:4000")
)

func bound(t *testing.T, addr netip.Addr, cfg Config) (*Socket, context.Context) {
	t.Helper()
	if os.Getenv("GORDS_GUEST") == "" {
		testnet.Skip(t, "needs the kernel's RDS: go run ./test/kernel afrds")
	}
	cfg.Transport = TransportTCP
	s, err := Listen(netip.AddrPortFrom(addr, 0), cfg)
	check(t, err)
	t.Cleanup(func() { s.Close() })
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	return s, ctx
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestNothingLoadsTheModule(t *testing.T) {
	before := Loaded()
	_, err := Counters()
	if errors.Is(err, ErrNotLoaded) == before || Loaded() != before {
		t.Fatalf("loaded before: %v, after: %v; Counters: %v", before, Loaded(), err)
	}
}

func TestSockaddrKeepsAddress(t *testing.T) {
	for _, text := range []string{"192.0.2.1:4000", "[2001:db8::1]:65535", "[fe80::1%7]:2"} {
		var name sockaddr
		want := netip.MustParseAddrPort(text)
		if _, err := name.set(want); err != nil || name.get() != want {
			t.Errorf("%v came back as %v, %v", want, name.get(), err)
		}
	}
}

func TestDatagramsAndTables(t *testing.T) {
	for _, addr := range []netip.Addr{guest4, guest6} {
		from, ctx := bound(t, addr, Config{SendBuffer: 1 << 20})
		to, _ := bound(t, addr, Config{ReceiveBuffer: 2 << 20})
		payload := bytes.Repeat([]byte("rds!"), 1<<18)
		check(t, from.Send(ctx, &Message{Addr: to.Addr(), Data: payload}))

		testnet.WaitFor(t, "the datagram to show in the receive queue", func() bool {
			queue, err := ReceiveQueue()
			check(t, err)
			return len(queue) == 1 && queue[0].Local == to.Addr() && queue[0].Remote == from.Addr() && queue[0].Bytes == 1<<20
		})
		sockets, err := Sockets()
		if !slices.ContainsFunc(sockets, func(s SocketInfo) bool { return s.Bound == to.Addr() && s.ReceiveBuffer == 2<<20 }) {
			t.Errorf("%v is not among the sockets: %+v, %v", to.Addr(), sockets, err)
		}
		conns, err := Connections()
		if !slices.ContainsFunc(conns, func(c Connection) bool { return c.Local == addr && c.Remote == addr && c.Connected }) {
			t.Errorf("%v is not among the connections: %+v, %v", addr, conns, err)
		}

		m := Message{Data: make([]byte, len(payload)-1)}
		check(t, to.Recv(ctx, &m))
		if m.Kind != KindDatagram || m.Addr != from.Addr() || !m.Truncated || !bytes.Equal(m.Data[:m.N], payload[:len(payload)-1]) {
			t.Errorf("got kind %d, %d bytes from %v, truncated %v", m.Kind, m.N, m.Addr, m.Truncated)
		}
	}
	counters, err := Counters()
	if !slices.ContainsFunc(counters, func(c Counter) bool { return c.Name == "recv_delivered" && c.Value >= 2 }) {
		t.Errorf("counters: %v, %v", counters, err)
	}
}

func TestWaitsEndWithContextAndClose(t *testing.T) {
	s, ctx := bound(t, guest4, Config{})
	if err := s.Recv(ctx, &Message{DontWait: true}); !errors.Is(err, unix.EAGAIN) {
		t.Fatalf("empty socket: %v, want EAGAIN", err)
	}
	brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
	defer cancel()
	if err := s.Recv(brief, &Message{}); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("expired context: %v", err)
	}
	time.AfterFunc(50*time.Millisecond, func() { s.Close() })
	if err := s.Recv(ctx, &Message{}); !errors.Is(err, net.ErrClosed) {
		t.Fatalf("closed socket: %v", err)
	}
}

// fill sends until the kernel refuses with want, and returns how many it took.
func fill(ctx context.Context, t *testing.T, s *Socket, to netip.AddrPort, want unix.Errno) (sent int) {
	t.Helper()
	testnet.WaitFor(t, want.Error(), func() bool {
		err := s.Send(ctx, &Message{Addr: to, Data: make([]byte, 4096), DontWait: true})
		if err == nil {
			sent++
		}
		return errors.Is(err, want)
	})
	return sent
}

func TestEndOfCongestionWakesSenderAndMonitor(t *testing.T) {
	from, ctx := bound(t, guest4, Config{CongestionMonitor: true})
	to, _ := bound(t, guest4, Config{ReceiveBuffer: 8192})
	sent := fill(ctx, t, from, to.Addr(), unix.ENOBUFS)
	blocked := make(chan error)
	go func() { blocked <- from.Send(ctx, &Message{Addr: to.Addr()}) }()
	for range sent + 1 {
		check(t, to.Recv(ctx, &Message{}))
	}
	check(t, <-blocked)
	var update Message
	check(t, from.Recv(ctx, &update))
	if update.Kind != KindUncongested || update.Uncongested != 1<<(to.Addr().Port()%64) {
		t.Fatalf("got %+v for port %d", update, to.Addr().Port())
	}
}

func TestCancelFreesTheSendBuffer(t *testing.T) {
	s, ctx := bound(t, guest4, Config{SendBuffer: 8192})
	sent := fill(ctx, t, s, absent, unix.EAGAIN)
	if queue, err := SendQueue(); len(queue) < sent || queue[len(queue)-1].Remote != absent {
		t.Fatalf("sent %d, and the queue is %+v, %v", sent, queue, err)
	}
	blocked := make(chan error)
	go func() { blocked <- s.Send(ctx, &Message{Addr: absent, Data: []byte{1}}) }()
	check(t, s.CancelSentTo(absent))
	check(t, <-blocked)
}

func TestRegionsNeedTheRDMATransport(t *testing.T) {
	s, _ := bound(t, guest4, Config{})
	if _, err := s.GetMR(make([]byte, 4096), UseOnce); !errors.Is(err, unix.EOPNOTSUPP) {
		t.Errorf("GetMR: %v, want EOPNOTSUPP", err)
	}
	if err := s.FreeMR(1, 0); !errors.Is(err, unix.EINVAL) {
		t.Errorf("FreeMR: %v, want EINVAL", err)
	}
}

func TestSteadyTrafficAllocatesNothing(t *testing.T) {
	s, ctx := bound(t, guest4, Config{})
	m := Message{Addr: s.Addr(), Data: make([]byte, 64)}
	allocations := testing.AllocsPerRun(200, func() {
		check(t, s.Send(ctx, &m))
		check(t, s.Recv(ctx, &m))
	})
	if allocations != 0 {
		t.Fatalf("%v allocations for each datagram", allocations)
	}
}
