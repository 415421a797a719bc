package rds_test

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
)

func TestDatagramsOfAllSizesArriveBothWays(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(2)
		a, b, sibling := h[0].socket(), h[1].socket(), h[1].socket()
		sizes := []int{0, 1, 64, 8192, 16 << 10, 16<<10 + 1, 100_000, rds.MaxDatagram}
		for _, way := range [][2]*rds.Socket{{b, a}, {a, b}, {b, sibling}, {b, b}} {
			for i, size := range sizes {
				send(t, way[0], way[1].Addr(), pattern(size, i))
			}
			for i, size := range sizes {
				expect(t, way[1], way[0].Addr(), pattern(size, i))
			}
			must(t, way[0].Flush(patient(t)))
		}
		if n := len(h[1].node.State(rds.StateQuery{}).Connections); n != 1 {
			t.Errorf("the node has %d connections, want one for the peer and none for itself", n)
		}
	})
}

func TestBlockedReceiverGetsLargeDatagramsInOrder(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		size := func(i int) int { return []int{rds.MaxDatagram, 300_000, 10, 60_000}[i%4] }
		var sender sync.WaitGroup
		defer sender.Wait()
		sender.Go(func() {
			for i := range 40 {
				if _, err := a.WriteTo(pattern(size(i), i), b.Addr()); err != nil {
					t.Error(err)
				}
			}
		})
		for i := range 40 {
			expect(t, b, a.Addr(), pattern(size(i), i))
		}
	})
}

func TestGatherScatterPeekAndTruncation(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		ctx := patient(t)
		must(t, a.SendMsg(ctx, &rds.Message{Addr: b.Addr(), Data: []byte("ab"), More: [][]byte{nil, []byte("cdefg")}}))

		measure := rds.Message{Flags: rds.Peek}
		must(t, b.RecvMsg(ctx, &measure))
		if measure.N != 0 || measure.Size != 7 {
			t.Errorf("peek with no buffer gave N %d and Size %d, want 0 and 7", measure.N, measure.Size)
		}
		m := rds.Message{Data: make([]byte, 3), More: [][]byte{make([]byte, 2)}}
		must(t, b.RecvMsg(ctx, &m))
		if got := string(m.Data) + "|" + string(m.More[0]); got != "abc|de" || m.N != 5 || m.Size != 7 {
			t.Errorf("got %q with N %d and Size %d, want abc|de, 5 and 7", got, m.N, m.Size)
		}
		wantError(t, b.RecvMsg(ctx, &rds.Message{Flags: rds.DontWait}), syscall.EAGAIN)
	})
}

func TestTimestamps(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		send(t, a, b.Addr(), nil)
		if m := expect(t, b, a.Addr(), nil); !m.Time.IsZero() {
			t.Errorf("got time %v without asking for it", m.Time)
		}
		must(t, b.SetTimestamps(true))
		before := time.Now()
		send(t, a, b.Addr(), nil)
		must(t, a.Flush(patient(t)))
		after := time.Now()
		if m := expect(t, b, a.Addr(), nil); m.Time.Before(before) || m.Time.After(after) {
			t.Errorf("arrival time %v is not between %v and %v", m.Time, before, after)
		}
	})
}

func TestBatches(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		const count = 300
		out, in := make([]rds.Message, count+2), make([]rds.Message, count+2)
		for i := range out {
			out[i], in[i] = rds.Message{Addr: b.Addr(), Data: pattern(i, i)}, rds.Message{Data: make([]byte, 512)}
		}
		out[count].Data = make([]byte, rds.MaxDatagram+1)
		sent, err := a.SendBatch(patient(t), out)
		if wantError(t, err, syscall.EMSGSIZE); sent != count {
			t.Fatalf("sent %d, want the %d before the bad one", sent, count)
		}
		must(t, a.Flush(patient(t)))
		got, err := b.RecvBatch(patient(t), in)
		if must(t, err); got != count {
			t.Fatalf("received %d, want %d", got, count)
		}
		for i, m := range in[:count] {
			if m.Addr != a.Addr() || string(m.Data[:m.N]) != string(pattern(i, i)) {
				t.Fatalf("message %d is wrong: %d bytes from %v", i, m.N, m.Addr)
			}
		}
	})
}

func TestPacketConn(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		for _, to := range []net.Addr{b.LocalAddr(), net.UDPAddrFromAddrPort(b.Addr().AddrPort()),
			&net.UDPAddr{IP: net.ParseIP(b.Addr().IP.String()), Port: int(b.Addr().Port)}} {
			_, err := a.WriteTo([]byte("hello"), to)
			must(t, err)
			buf := make([]byte, 5)
			if n, from, err := b.ReadFrom(buf); err != nil || string(buf[:n]) != "hello" || from != a.LocalAddr() {
				t.Fatalf("ReadFrom = %q, %v, %v", buf[:n], from, err)
			}
		}
		send(t, a, b.Addr(), []byte("too long"))
		n, from, err := b.ReadFrom(make([]byte, 3))
		if wantError(t, err, syscall.EMSGSIZE); n != 3 || from != a.LocalAddr() {
			t.Errorf("a short read gave %d bytes from %v", n, from)
		}
		for _, bad := range []net.Addr{nil, &net.TCPAddr{}, (*net.UDPAddr)(nil), &net.UDPAddr{Port: 5}} {
			_, err = a.WriteTo(nil, bad)
			wantError(t, err, syscall.EINVAL)
		}
	})
}

func TestConnectedSocketRefusesOthers(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(2)
		a, other, b := h[0].socket(), h[0].socket(), h[1].socket()
		_, err := b.Write(nil)
		wantError(t, err, syscall.ENOTCONN)
		must(t, b.Connect(a.Addr()))
		if b.RemoteAddr() != a.LocalAddr() {
			t.Errorf("RemoteAddr = %v", b.RemoteAddr())
		}
		_, err = b.Write([]byte("out"))
		must(t, err)
		expect(t, a, b.Addr(), []byte("out"))

		send(t, other, b.Addr(), []byte("refused"))
		wantError(t, other.Flush(patient(t)), rds.ErrRefused)
		send(t, a, b.Addr(), []byte("in"))
		expect(t, b, a.Addr(), []byte("in"))

		must(t, b.Connect(rds.Addr{}))
		send(t, other, b.Addr(), []byte("welcome"))
		expect(t, b, other.Addr(), []byte("welcome"))
	})
}

func TestPing(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(2)
		s := h[1].socket()
		for _, target := range h {
			stack := rds.Addr{IP: target.node.IP()}
			send(t, s, stack, []byte("not echoed"))
			expect(t, s, stack, nil)
		}
	})
}

func TestEachTypeOfServiceHasItsConnection(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(2)
		for i, tos := range []uint8{5, 6} {
			from, to := h[i].socket(), h[1-i].socket()
			must(t, from.SetTOS(tos))
			send(t, from, to.Addr(), []byte{tos})
			expect(t, to, from.Addr(), []byte{tos})
			wantError(t, from.SetTOS(1), syscall.EINVAL)
		}
		var got []byte
		for _, c := range h[0].node.State(rds.StateQuery{}).Connections {
			got = append(got, c.TOS)
		}
		if string(got) != "\x00\x05\x06" {
			t.Errorf("connections have TOS %v, want 0, 5 and 6", got)
		}
	})
}

func TestBadCallsAreRefused(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(1)[0]
		s := h.socket()
		to := func(address string) rds.Addr {
			addr, err := rds.ResolveAddr(address)
			must(t, err)
			return addr
		}
		for want, messages := range map[syscall.Errno][]rds.Message{
			syscall.EINVAL:     {{Addr: to("0.0.0.0:5")}, {Addr: to("224.0.0.1:5")}, {Addr: rds.Addr{Port: 5}}, {Addr: s.Addr(), Cookie: 7}},
			syscall.EOPNOTSUPP: {{Addr: to("[::1]:5")}, {Addr: s.Addr(), Flags: rds.Peek}, {Addr: s.Addr(), Flags: 1 << 20}},
			syscall.EMSGSIZE:   {{Addr: s.Addr(), Data: make([]byte, rds.MaxDatagram), More: [][]byte{{1}}}},
			syscall.ENOTCONN:   {{}},
		} {
			for i := range messages {
				wantError(t, s.SendMsg(patient(t), &messages[i]), want)
			}
		}
		wantError(t, s.SetReadBuffer(0), syscall.EINVAL)
		wantError(t, s.SetWriteBuffer(-1), syscall.EINVAL)
		must(t, s.SetWriteBuffer(100))
		wantError(t, s.SendMsg(patient(t), &rds.Message{Addr: s.Addr(), Data: make([]byte, 101)}), syscall.EMSGSIZE)
		wantError(t, s.RecvMsg(patient(t), &rds.Message{Flags: rds.DontWait}), syscall.EAGAIN)

		_, err := h.open(s.Addr().Port)
		wantError(t, err, syscall.EADDRINUSE)
		_, err = h.open(1)
		wantError(t, err, syscall.EINVAL)
	})
}

func TestBlockedCallsCanBeEnded(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(2)
		enders := map[error]func(*rds.Socket, context.CancelFunc){
			context.Canceled:       func(_ *rds.Socket, cancel context.CancelFunc) { cancel() },
			os.ErrDeadlineExceeded: func(s *rds.Socket, _ context.CancelFunc) { _ = s.SetDeadline(time.Now().Add(time.Millisecond)) },
			net.ErrClosed:          func(s *rds.Socket, _ context.CancelFunc) { _, _ = s.SetLinger(0), s.Close() },
		}
		for want, end := range enders {
			s, full := h[0].socket(), h[1].socket()
			must(t, full.SetReadBuffer(1000))
			congest(t, s, full.Addr(), 500)
			send(t, s, nowhere(t), nil)

			ctx, cancel := context.WithCancel(patient(t))
			calls := []func() error{
				func() error { return s.RecvMsg(ctx, &rds.Message{}) },
				func() error { return s.RecvMsg(ctx, &rds.Message{Data: make([]byte, 1<<16)}) },
				func() error { return s.SendMsg(ctx, &rds.Message{Addr: full.Addr()}) },
				func() error { return s.Flush(ctx) },
				func() error { _, err := s.RecvNotification(ctx, 0); return err },
			}
			results := make(chan error)
			for _, call := range calls {
				go func() { results <- call() }()
			}
			// A round trip on another socket gives the calls time to block.
			probe := h[0].socket()
			send(t, probe, rds.Addr{IP: h[1].node.IP()}, nil)
			expect(t, probe, rds.Addr{IP: h[1].node.IP()}, nil)
			end(s, cancel)
			for range calls {
				if err := <-results; !errors.Is(err, want) {
					t.Errorf("got %v, want %v", err, want)
				}
			}
			cancel()
		}
	})
}

func TestDeadlineCanBeLifted(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		must(t, b.SetReadDeadline(time.Now().Add(time.Millisecond)))
		_, _, err := b.ReadFrom(nil)
		if timeout, ok := err.(net.Error); !ok || !timeout.Timeout() { //nolint:errorlint // as UDP programs test it
			t.Fatalf("got %v, want a timeout", err)
		}
		must(t, b.SetReadDeadline(time.Time{}))
		send(t, a, b.Addr(), nil)
		expect(t, b, a.Addr(), nil)
	})
}
