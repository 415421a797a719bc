package rds_test

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestAttachedProcessNeverStartsANode(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	daemon := daemonHost(t, ip, &rds.Config{})
	daemon.socket()
	must(t, daemon.node.Close())
	_, err := rds.Listen(rds.Addr{IP: ip}.String())
	wantError(t, err, syscall.ENETDOWN)
	_, err = rds.NewNode(ip.String(), nil)
	wantError(t, err, syscall.ENETDOWN)
	daemonHost(t, ip, &rds.Config{}).socket()
}

func TestAttachOnly(t *testing.T) {
	testnet.NeedLinux(t, "attaching")
	ips := testnet.Addrs(t, 3)
	embeddedHost(t, ips[1], nil)
	refused := func(config *rds.Config, want error, words string) {
		t.Helper()
		for _, ip := range ips[:2] {
			_, err := config.Listen(rds.Addr{IP: ip}.String())
			if wantError(t, err, want); !strings.Contains(err.Error(), words) {
				t.Errorf("%v does not name %s", err, words)
			}
		}
		_, err := rds.NewNode(ips[0].String(), config)
		wantError(t, err, want)
	}
	refused(&rds.Config{AttachOnly: true}, syscall.ENETDOWN, "Config.AttachOnly")
	for _, value := range []string{"1", " True\r"} {
		t.Setenv("GORDS_ATTACH_ONLY", value)
		refused(nil, syscall.ENETDOWN, "GORDS_ATTACH_ONLY")
	}
	t.Setenv("GORDS_ATTACH_ONLY", "2")
	refused(nil, syscall.EINVAL, "GORDS_ATTACH_ONLY")
	t.Setenv("GORDS_ATTACH_ONLY", "1")
	daemon := daemonHost(t, ips[2], &rds.Config{})
	if listen(t, nil, ips[2], 0); daemon.counter("attach_opened") != 1 {
		t.Error("Listen did not attach")
	}
	t.Setenv("GORDS_ATTACH_ONLY", "0")
	listen(t, nil, ips[0], 0)
}

func TestSocketOutlivesItsNodeWithAnExactReport(t *testing.T) {
	t.Parallel()
	ips, ctx, dead := testnet.Addrs(t, 2), patient(t), nowhere(t)
	daemon, peer := lastingHost(t, ips[0], &rds.Config{}), embeddedHost(t, ips[1], nil).socket()
	s := daemon.socket()
	must(t, errors.Join(s.SetReadBuffer(12345), s.SetLinger(50*time.Millisecond), s.Connect(peer.Addr())))
	lost := register(t, s, rds.Region{Data: make([]byte, 8), Access: readWrite})
	spent := register(t, s, rds.Region{Data: memory(t, make([]byte, 8)), Access: readWrite, UseOnce: true})
	must(t, operate(t, peer, s.Addr(), rds.RDMA{Op: rds.RemoteWrite, Cookie: spent, Local: [][]byte{{1}}}))
	send(t, s, peer.Addr(), nil)
	must(t, s.SendMsg(ctx, &rds.Message{Flags: rds.Notify, Token: 1}))
	testnet.WaitFor(t, "acknowledgements", func() bool { return daemon.node.State(rds.StateQuery{}).Sockets[0].Unacknowledged == 0 })
	send(t, s, dead, nil)
	must(t, s.SendMsg(ctx, &rds.Message{Addr: dead, Flags: rds.Notify, Token: 2}))
	_ = daemon.node.Close() // it has the same to report

	for _, want := range []rds.Notification{
		{Kind: rds.Completed, Addr: peer.Addr(), Token: 1},
		{Kind: rds.Completed, Addr: dead, Token: 2, Err: rds.ErrNodeRestarted},
		{Kind: rds.RegionLost, Token: uint64(lost), Err: rds.ErrNodeRestarted},
	} {
		if got, err := s.RecvNotification(ctx, 0); err != nil || got != want {
			t.Fatalf("got %+v, %v, want %+v", got, err, want)
		}
	}
	wantFailure(t, s.Flush(ctx), rds.DeliveryError{Addr: dead, Count: 1, Err: rds.ErrNodeRestarted})
	wantError(t, s.SendMsg(ctx, &rds.Message{Flags: rds.DontWait}), syscall.EAGAIN)
	brief, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	wantError(t, s.SendMsg(brief, &rds.Message{}), context.DeadlineExceeded)

	daemon = lastingHost(t, ips[0], &rds.Config{})
	must(t, s.SendMsg(ctx, &rds.Message{Data: []byte("again")}))
	if state := daemon.node.State(rds.StateQuery{}).Sockets[0]; state.Port != s.Addr().Port || state.ReadBuffer != 12345 {
		t.Errorf("the socket came back as %+v", state)
	}
	expect(t, peer, s.Addr(), nil)
	expect(t, peer, s.Addr(), nil)
	expect(t, peer, s.Addr(), []byte("again"))
	send(t, peer, s.Addr(), []byte("after"))
	expect(t, s, peer.Addr(), nil)
	err := s.RecvMsg(ctx, &rds.Message{Flags: rds.Peek})
	wantError(t, err, rds.ErrNodeRestarted)
	wantError(t, err, syscall.ENETRESET)
	must(t, s.RecvMsg(ctx, &rds.Message{Flags: rds.Peek}))
	expect(t, s, peer.Addr(), []byte("after"))
	stranger := daemon.socket()
	send(t, stranger, s.Addr(), nil)
	wantError(t, stranger.Flush(ctx), rds.ErrRefused)
}

func TestFullBatchDoesNotSwallowTheNewsOfARestart(t *testing.T) {
	t.Parallel()
	daemon := lastingHost(t, testnet.Addr(t), &rds.Config{})
	s, batch := daemon.socket(), make([]rds.Message, 1024)
	for range 256 {
		send(t, s, s.Addr(), nil)
	}
	must(t, errors.Join(s.Flush(patient(t)), daemon.node.Close(), s.Flush(patient(t))))
	if n, err := s.RecvBatch(patient(t), batch); n != 256 || err != nil {
		t.Fatalf("RecvBatch = %d, %v", n, err)
	}
	_, err := s.RecvBatch(patient(t), batch)
	wantError(t, err, rds.ErrNodeRestarted)
	must(t, errors.Join(s.SetLinger(0), s.Close()))
}

func TestDirectDatagramsComeBeforeTheNewsOfARestart(t *testing.T) {
	t.Parallel()
	daemon := lastingHost(t, testnet.Addr(t), &rds.Config{})
	a, b := daemon.socket(), daemon.socket()
	for range 3 {
		sent := 0
		testnet.WaitFor(t, "a direct datagram", func() bool {
			for range 20 {
				send(t, a, b.Addr(), pattern(8, sent))
				sent++
			}
			return daemon.counter("attach_direct_sent") > 0
		})
		must(t, errors.Join(a.Flush(patient(t)), daemon.node.Close()))
		daemon = lastingHost(t, a.Addr().IP, &rds.Config{})
		testnet.WaitFor(t, "the sockets to return", func() bool { return len(daemon.node.State(rds.StateQuery{}).Sockets) == 2 })
		for i := range sent {
			expect(t, b, a.Addr(), pattern(8, i))
		}
		wantError(t, b.RecvMsg(patient(t), &rds.Message{}), rds.ErrNodeRestarted)
		// The node lists b before it has b's memory, and until then offers no ring. A send waits for that.
		send(t, b, a.Addr(), nil)
	}
}

func TestStoppedNodeHasHandedOverAllThatItAcknowledged(t *testing.T) {
	t.Parallel()
	const count = 3500
	for want, newHost := range map[error]func(*testing.T, netip.Addr, *rds.Config) *host{syscall.ENETDOWN: daemonHost, rds.ErrNodeRestarted: lastingHost} {
		ips := testnet.Addrs(t, 2)
		daemon, peer := newHost(t, ips[0], &rds.Config{}), embeddedHost(t, ips[1], nil).socket()
		s := daemon.socket()
		for i := range count {
			send(t, peer, s.Addr(), pattern(1000, i))
		}
		must(t, errors.Join(peer.Flush(patient(t)), daemon.node.Close()))
		for i := range count {
			expect(t, s, peer.Addr(), pattern(1000, i))
		}
		wantError(t, s.RecvMsg(patient(t), &rds.Message{}), want)
	}
}

func TestStoppedNodeHasHandedOverItsNotifications(t *testing.T) {
	t.Parallel()
	ips, ctx := testnet.Addrs(t, 2), patient(t)
	daemon, peer := daemonHost(t, ips[0], &rds.Config{}), embeddedHost(t, ips[1], nil).socket()
	s := daemon.socket()
	must(t, s.SetLinger(50*time.Millisecond))
	fates := []rds.Notification{
		{Kind: rds.Completed, Addr: peer.Addr(), Token: 1},
		{Kind: rds.Completed, Addr: rds.Addr{IP: ips[1], Port: 9}, Token: 2, Err: rds.ErrRefused},
		{Kind: rds.Completed, Addr: nowhere(t), Token: 3, Err: rds.ErrUndelivered},
	}
	for _, fate := range fates {
		testnet.WaitFor(t, "the last fate", func() bool { return daemon.node.State(rds.StateQuery{}).Sockets[0].Unacknowledged == 0 })
		must(t, s.SendMsg(ctx, &rds.Message{Addr: fate.Addr, Flags: rds.Notify, Token: fate.Token}))
	}
	_ = daemon.node.Close() // it has the same to report
	for _, want := range fates {
		if got, err := s.RecvNotification(ctx, 0); err != nil || got != want {
			t.Fatalf("got %+v, %v, want %+v", got, err, want)
		}
	}
	_, err := s.RecvNotification(ctx, 0)
	wantError(t, err, syscall.ENETDOWN)
}

func wantNotification(t *testing.T, s *rds.Socket, kind rds.NotificationKind, ip netip.Addr) {
	t.Helper()
	if n, err := s.RecvNotification(patient(t), 0); err != nil || n.Kind != kind || n.Addr.IP != ip {
		t.Fatalf("got %+v, %v, want kind %v of %v", n, err, kind, ip)
	}
}

func TestOptionIsKeptForTheNextNode(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	daemon := lastingHost(t, ips[0], &rds.Config{})
	s, sender := daemon.socket(), embeddedHost(t, ips[1], nil).socket()
	must(t, errors.Join(daemon.node.Close(), s.SetReadBuffer(100), sender.SetLinger(0)))
	wantError(t, s.SetReadBuffer(0), syscall.EINVAL)
	next := lastingHost(t, ips[0], &rds.Config{})
	must(t, s.Connect(sender.Addr())) // which waits for the next node
	send(t, sender, s.Addr(), make([]byte, 100))
	testnet.WaitFor(t, "one datagram to fill the buffer", func() bool { return next.node.State(rds.StateQuery{}).Sockets[0].Congested })
}

func TestCongestionWakeUpOutlivesTheNode(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	daemon, deaf := lastingHost(t, ips[0], &rds.Config{}), embeddedHost(t, ips[1], nil).socket()
	s := daemon.socket()
	must(t, errors.Join(s.SetCongestionMonitor(true), s.SetLinger(0), deaf.SetReadBuffer(100)))
	testnet.WaitFor(t, "congestion", func() bool {
		return errors.Is(s.SendMsg(patient(t), &rds.Message{Addr: deaf.Addr(), Data: make([]byte, 100), Flags: rds.DontWait}), syscall.ENOBUFS)
	})
	_ = daemon.node.Close() // some datagrams may be left
	lastingHost(t, ips[0], &rds.Config{})
	wantNotification(t, s, rds.Uncongested, ips[1])
	_, err := s.RecvNotification(patient(t), rds.DontWait)
	wantError(t, err, syscall.EAGAIN)
}

func TestNewsOfPeersOutlivesTheNode(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	config := &rds.Config{PeerTimeout: 300 * time.Millisecond}
	daemon, peer := lastingHost(t, ips[0], config), embeddedHost(t, ips[1], nil)
	s := daemon.socket()
	must(t, s.SetPeerMonitor(true))
	send(t, peer.socket(), s.Addr(), nil)
	wantNotification(t, s, rds.PeerUp, ips[1])
	must(t, daemon.node.Close())
	daemon = lastingHost(t, ips[0], config)
	testnet.WaitFor(t, "the next node to reach the peer", func() bool {
		state := daemon.node.State(rds.StateQuery{})
		return len(state.Sockets) > 0 && len(state.Connections) > 0 && state.Connections[0].State == "up"
	})
	must(t, peer.node.Close())
	wantNotification(t, s, rds.PeerDown, ips[1])
}

func TestPeerThatRestartsWhileTheNodeIsAwayIsNews(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	daemon, peer := lastingHost(t, ips[0], &rds.Config{}), embeddedHost(t, ips[1], nil)
	s := daemon.socket()
	must(t, s.SetPeerMonitor(true))
	send(t, peer.socket(), s.Addr(), nil)
	wantNotification(t, s, rds.PeerUp, ips[1])
	for _, restarts := range []bool{true, false, true} {
		must(t, daemon.node.Close())
		if restarts {
			must(t, peer.node.Close())
			peer = embeddedHost(t, ips[1], nil)
		}
		daemon = lastingHost(t, ips[0], &rds.Config{})
		send(t, s, peer.socket().Addr(), nil)
		must(t, s.Flush(patient(t)))
		if restarts {
			wantNotification(t, s, rds.PeerRestarted, ips[1])
		}
		_, err := s.RecvNotification(patient(t), rds.DontWait)
		wantError(t, err, syscall.EAGAIN)
	}
	must(t, peer.node.Close())
	wantNotification(t, s, rds.PeerDown, ips[1])
}
