package rds_test

import (
	"bytes"
	"errors"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// awaitNews skips news of other kinds.
func awaitNews(t *testing.T, s *rds.Socket, peer *host, kind rds.NotificationKind) rds.Notification {
	t.Helper()
	for {
		n, err := s.RecvNotification(patient(t), 0)
		if must(t, err); n.Addr != (rds.Addr{IP: peer.node.IP()}) {
			t.Fatalf("got %+v", n)
		} else if n.Kind == kind {
			return n
		}
	}
}

func TestPeerMonitorFollowsARestart(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		s, peer := start(1)[0].socket(), embeddedHost(t, testnet.Addr(t), nil)
		must(t, s.SetPeerMonitor(true))
		send(t, s, peer.socket().Addr(), nil)
		awaitNews(t, s, peer, rds.PeerUp)
		must(t, errors.Join(s.Flush(patient(t)), peer.node.Close()))
		if n := awaitNews(t, s, peer, rds.PeerDown); !errors.Is(n.Err, syscall.ECONNREFUSED) {
			t.Errorf("the peer is down with %v", n.Err)
		}
		peer = embeddedHost(t, peer.node.IP(), nil)
		send(t, peer.socket(), s.Addr(), nil)
		awaitNews(t, s, peer, rds.PeerRestarted)
	})
}

func TestExpiredDatagramNeverArrivesAndTheRestDo(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		s, to, ctx := start(1)[0].socket(), nowhere(t), patient(t)
		soon := time.Now().Add(20 * time.Millisecond)
		for _, m := range []rds.Message{
			{Data: []byte("first")},
			{Expiry: soon},
			{Data: []byte("lasting"), Expiry: time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)},
			{Expiry: soon, Flags: rds.Notify, Token: 3},
		} {
			m.Addr = to
			must(t, s.SendMsg(ctx, &m))
		}
		if n, err := s.RecvNotification(ctx, 0); err != nil || n.Token != 3 || !errors.Is(n.Err, rds.ErrExpired) {
			t.Fatalf("got %+v, %v", n, err)
		}
		receiver := listen(t, nil, to.IP, to.Port)
		send(t, receiver, s.Addr(), nil) // spares the wait for the next dial
		wantFailure(t, s.Flush(ctx), rds.DeliveryError{Addr: to, Count: 1, Err: rds.ErrExpired})
		expect(t, receiver, s.Addr(), []byte("first"))
		expect(t, receiver, s.Addr(), []byte("lasting"))
	})
}

func TestBlockedSendEndsAtItsExpiry(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		a, b := pair(start)
		must(t, b.SetReadBuffer(1000))
		congest(t, a, b.Addr(), 2000)
		for _, wait := range []time.Duration{10 * time.Millisecond, -time.Hour} {
			wantError(t, a.SendMsg(patient(t), &rds.Message{Addr: b.Addr(), Expiry: time.Now().Add(wait)}), rds.ErrExpired)
		}
	})
}

func TestSendsToAPeerThatHasStoppedEndAsUnreachable(t *testing.T) {
	t.Parallel()
	for kind, newHost := range hostKinds {
		t.Run(kind, func(t *testing.T) {
			t.Parallel()
			s, peer := newHost(t, testnet.Addr(t), &rds.Config{}).socket(), embeddedHost(t, testnet.Addr(t), nil)
			m, ctx := rds.Message{Addr: peer.socket().Addr(), Data: make([]byte, 500)}, patient(t)
			err := errors.Join(s.SetWriteBuffer(1000), s.SendMsg(ctx, &m), s.Flush(ctx), peer.node.Close())
			for err == nil {
				err = s.SendMsg(ctx, &m)
			}
			wantError(t, err, rds.ErrUnreachable)
		})
	}
}

func TestLongCongestionLeavesTheLinksToOtherCalls(t *testing.T) {
	ips := testnet.Addrs(t, 2)
	s, deaf := embeddedHost(t, ips[0], nil).socket(), embeddedHost(t, ips[1], nil).socket()
	m := rds.Message{Addr: deaf.Addr(), Data: make([]byte, 100), Flags: rds.DontWait}
	must(t, errors.Join(deaf.SetReadBuffer(len(m.Data)), s.SetLinger(0)))
	testnet.WaitFor(t, "congestion", func() bool { return errors.Is(s.SendMsg(patient(t), &m), syscall.ENOBUFS) })
	m.Flags = 0
	sent, stacks := make(chan error, 1), make([]byte, 1<<20)
	go func() { sent <- s.SendMsg(patient(t), &m) }()
	testnet.WaitFor(t, "the sender to sleep outside the shard", func() bool {
		return bytes.Contains(stacks[:runtime.Stack(stacks, true)], []byte("engine.sleep("))
	})
	must(t, deaf.SetReadBuffer(4<<20))
	must(t, <-sent)
}
