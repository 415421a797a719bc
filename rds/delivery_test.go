package rds_test

import (
	"errors"
	"net"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

const errCongested = syscall.ENOBUFS

func wantFailure(t *testing.T, err error, want rds.DeliveryError) {
	t.Helper()
	var got *rds.DeliveryError
	if !errors.As(err, &got) || *got != want {
		t.Fatalf("got %v, want %v", err, &want)
	}
}

func TestUnboundPortIsReportedOnce(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(2)
		s := h[0].socket()
		for _, target := range h {
			open, unbound := target.socket(), rds.Addr{IP: target.node.IP(), Port: 9}
			for i := range 3 {
				send(t, s, unbound, nil)
				send(t, s, open.Addr(), pattern(5, i))
			}
			err := s.Flush(patient(t))
			wantError(t, err, syscall.ECONNREFUSED)
			wantFailure(t, err, rds.DeliveryError{Addr: unbound, Count: 3, Err: rds.ErrRefused})
			must(t, s.Flush(patient(t)))
			for i := range 3 {
				expect(t, open, s.Addr(), pattern(5, i))
			}
			if got := target.counter("recv_drop_no_sock"); got != 3 {
				t.Errorf("recv_drop_no_sock = %d, want 3", got)
			}
		}
	})
}

func TestNotificationReplacesTheReportOfFlush(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		unbound := rds.Addr{IP: b.Addr().IP, Port: 9}
		want := []rds.Notification{
			{Kind: rds.Completed, Addr: b.Addr(), Token: 1},
			{Kind: rds.Completed, Addr: unbound, Token: 2, Err: rds.ErrRefused},
		}
		for _, n := range want {
			must(t, a.SendMsg(patient(t), &rds.Message{Addr: n.Addr, Flags: rds.Notify, Token: n.Token}))
		}
		must(t, a.Flush(patient(t)))
		for _, n := range want {
			if got, err := a.RecvNotification(patient(t), 0); err != nil || got != n {
				t.Errorf("got %+v, %v, want %+v", got, err, n)
			}
		}
		_, err := a.RecvNotification(patient(t), rds.DontWait)
		wantError(t, err, syscall.EAGAIN)
	})
}

func TestFullSocketHoldsBackOnlyItsSenders(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(2)
		s := h[0].socket()
		must(t, s.SetCongestionMonitor(true))
		for _, target := range h {
			for _, size := range []int{0, 1000} { // empty datagrams count too
				full, healthy := target.socket(), target.socket()
				must(t, full.SetReadBuffer(4000))
				sent := congest(t, s, full.Addr(), size)
				send(t, s, healthy.Addr(), nil)
				expect(t, healthy, s.Addr(), nil)

				for i := range sent {
					expect(t, full, s.Addr(), pattern(size, i))
				}
				want := rds.Notification{Kind: rds.Uncongested, Addr: full.Addr()}
				if got, err := s.RecvNotification(patient(t), 0); err != nil || got != want {
					t.Fatalf("got %+v, %v, want %+v", got, err, want)
				}
				must(t, s.SendMsg(patient(t), &rds.Message{Addr: full.Addr(), Flags: rds.DontWait}))
			}
		}
	})
}

func TestClosingAFullSocketWakesItsSenders(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		must(t, b.SetReadBuffer(1000))
		congest(t, a, b.Addr(), 600)
		var closer sync.WaitGroup
		defer closer.Wait()
		closer.Go(func() { _ = b.Close() })
		send(t, a, b.Addr(), nil)
		wantError(t, a.Flush(patient(t)), rds.ErrRefused)
	})
}

func TestDeadDestinationLeavesSpaceAndCanBeCanceled(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		dead := nowhere(t)
		must(t, a.SetWriteBuffer(64<<10))
		fill := func() (sent int) {
			for ; ; sent++ {
				if err := a.SendMsg(patient(t), &rds.Message{Addr: dead, Data: make([]byte, 1000), Flags: rds.DontWait}); err != nil {
					wantError(t, err, syscall.EAGAIN)
					return sent
				}
			}
		}
		sent := fill()
		for i := range 20 {
			send(t, a, b.Addr(), pattern(64<<10, i))
			expect(t, b, a.Addr(), pattern(64<<10, i))
		}
		must(t, a.CancelSentTo(dead))
		wantFailure(t, a.Flush(patient(t)), rds.DeliveryError{Addr: dead, Count: sent, Err: rds.ErrCanceled})
		if again := fill(); again != sent {
			t.Errorf("after the cancel %d datagrams fitted, want %d as before", again, sent)
		}
	})
}

func TestCloseLingersAndReportsWhatStayed(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		must(t, a.SetLinger(testnet.Patience))
		send(t, a, b.Addr(), []byte("last words"))
		must(t, a.Close())
		expect(t, b, a.Addr(), []byte("last words"))
		wantError(t, a.Close(), net.ErrClosed)

		dead := nowhere(t)
		must(t, b.SetLinger(10*time.Millisecond))
		send(t, b, dead, nil)
		must(t, b.SendMsg(patient(t), &rds.Message{Addr: dead, Flags: rds.Notify}))
		wantFailure(t, b.Close(), rds.DeliveryError{Addr: dead, Count: 2, Err: rds.ErrUndelivered})
	})
}

// Many senders can have more on the way than the hard limit, before any has
// heard of the congestion.
func TestOverflowIsSentAgainInOrder(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		h := start(2)
		const senders, each, size = 4, 30, 100_000
		full, healthy := h[1].socket(), h[1].socket()
		must(t, full.SetReadBuffer(1000))
		var sending sync.WaitGroup
		defer sending.Wait()
		for range senders {
			s, batch := h[0].socket(), make([]rds.Message, each)
			for i := range batch {
				batch[i] = rds.Message{Addr: full.Addr(), Data: pattern(size, i)}
			}
			sending.Go(func() {
				_, err := s.SendBatch(patient(t), batch)
				if err = errors.Join(err, s.Flush(patient(t))); err != nil {
					t.Error(err)
				}
			})
		}
		other := h[0].socket()
		send(t, other, healthy.Addr(), nil)
		expect(t, healthy, other.Addr(), nil)

		next, m := map[rds.Addr]int{}, rds.Message{Data: make([]byte, size)}
		for range senders * each {
			for _, s := range h[1].node.State(rds.StateQuery{}).Sockets {
				if limit := 2*s.ReadBuffer + 2<<20 + size + 48; s.Unread > limit {
					t.Fatalf("%d bytes are unread, over the hard limit of %d", s.Unread, limit)
				}
			}
			must(t, full.RecvMsg(patient(t), &m))
			if string(m.Data[:m.N]) != string(pattern(size, next[m.Addr])) {
				t.Fatalf("datagram %d from %v is wrong", next[m.Addr], m.Addr)
			}
			next[m.Addr]++
		}
	})
}
