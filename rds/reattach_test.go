package rds_test

import (
	"context"
	"errors"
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
		{Kind: rds.RegionLost, Token: uint64(lost), Err: rds.ErrNodeRestarted},
		{Kind: rds.Completed, Addr: peer.Addr(), Token: 1},
		{Kind: rds.Completed, Addr: dead, Token: 2, Err: rds.ErrNodeRestarted},
	} {
		if got, err := s.RecvNotification(ctx, 0); err != nil || got != want {
			t.Fatalf("got %+v, %v, want %+v", got, err, want)
		}
	}
	wantFailure(t, s.Flush(ctx), rds.DeliveryError{Addr: dead, Count: 2, Err: rds.ErrUndelivered})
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
	wantError(t, s.RecvMsg(ctx, &rds.Message{Flags: rds.Peek}), rds.ErrNodeRestarted)
	wantError(t, s.RecvMsg(ctx, &rds.Message{}), syscall.ENETRESET)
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
	}
}
