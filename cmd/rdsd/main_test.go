//go:build linux && !gords_portable

package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func wantError(t *testing.T, err, want error, words string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v; want %v with %q", err, want, words)
	}
}

func TestBadArgumentsNameCauseAndRemedy(t *testing.T) {
	ips := testnet.Addrs(t, 2)
	free, taken := ips[0].String(), ips[1].String()
	owner := startDaemon(t, ips[1])
	for want, args := range map[string][]string{
		"no address given":            nil,
		"wildcard":                    {free, "0.0.0.0"},
		"or :: for all":               {free, ""},
		"already has a node":          {free, free},
		`group "no such" is unknown`:  {"--group", "no such", free},
		"bad value \"0\" for --max-a": {"--max-attached", "0", free},
		fmt.Sprintf("rdsd (pid %d)", owner.Process.Pid): {taken},
	} {
		if output, err := spawn(t, "rdsd", nil, args...).wait(); err == nil || !strings.Contains(output, want) {
			t.Errorf("rdsd %v: %v, and wrote %q; want %q", args, err, output, want)
		}
	}
	if output, err := spawn(t, "rdsd", nil, "--version").wait(); err != nil || !strings.HasPrefix(output, "rdsd version ") {
		t.Errorf("--version: %v, and wrote %q", err, output)
	}
}

func TestReportsReadyAndAnswersPingsOnEveryAddress(t *testing.T) {
	ips := testnet.Addrs(t, 3)
	path := filepath.Join(t.TempDir(), "n")
	manager, err := net.ListenPacket("unixgram", path)
	check(t, err)
	defer manager.Close()
	check(t, manager.SetDeadline(time.Now().Add(testnet.Patience)))
	spawn(t, "rdsd", []string{"NOTIFY_SOCKET=" + path}, ips[0].String(), ips[1].String())
	buf := make([]byte, 64)
	if n, _, err := manager.ReadFrom(buf); err != nil || string(buf[:n]) != "READY=1" {
		t.Fatalf("the service manager heard %q, %v", buf[:n], err)
	}

	s := listen(t, ips[2], 0)
	for _, ip := range ips[:2] {
		var pong rds.Message
		check(t, s.SendMsg(patient(t), &rds.Message{Addr: rds.Addr{IP: ip}}))
		if check(t, s.RecvMsg(patient(t), &pong)); pong.Addr != (rds.Addr{IP: ip}) {
			t.Errorf("the pong came from %v", pong.Addr)
		}
	}
	node := awaitNode(t, ips[0])
	check(t, control.Reset(t.Context(), node, ips[2], 0))
	wantError(t, control.Reset(t.Context(), node, ips[2], 9), syscall.ENOTCONN, "TOS 9")
}

func TestDeathEndsCallsAndListenWorksAgain(t *testing.T) {
	ips := testnet.Addrs(t, 2)
	daemon := startDaemon(t, ips[0])
	s, ctx := listen(t, ips[0], 4000), patient(t)
	toNobody := rds.Message{Addr: rds.Addr{IP: ips[1], Port: 4000}, Data: make([]byte, rds.MaxDatagram)}
	check(t, s.SendMsg(ctx, &toNobody))
	calls := []func() error{
		func() error { return s.RecvMsg(ctx, &rds.Message{}) },
		func() error { return s.Flush(ctx) },
		func() error { _, err := s.RecvNotification(ctx, 0); return err },
		func() (err error) {
			for err == nil {
				err = s.SendMsg(ctx, &toNobody)
			}
			return err
		},
	}
	results := make(chan error)
	for _, call := range calls {
		go func() { results <- call() }()
	}
	awaitState(t, ips[0], "the sender to block", func(state rds.NodeState) bool { return state.Counters["send_queue_full"] > 0 })
	daemon.kill()

	words := fmt.Sprintf("rdsd (pid %d) has stopped", daemon.Process.Pid)
	for range calls {
		wantError(t, <-results, syscall.ENETDOWN, words)
	}
	wantError(t, s.SetReadBuffer(1), syscall.ENETDOWN, words)
	wantError(t, s.Close(), syscall.ENETDOWN, words)

	startDaemon(t, ips[0])
	listen(t, ips[0], 4000)
	awaitState(t, ips[0], "the new socket", func(state rds.NodeState) bool {
		return len(state.Sockets) == 1 && state.Sockets[0].PID == os.Getpid()
	})
}

func TestDeadlinesHoldWhileFrozenAndAFailedSendNeverArrives(t *testing.T) {
	ip := testnet.Addr(t)
	daemon := startDaemon(t, ip)
	s := listen(t, ip, 4000)
	daemon.freeze(t)
	_, err := control.State[rds.NodeState](t.Context(), awaitNode(t, ip), rds.StateQuery{})
	wantError(t, err, control.ErrFrozen, fmt.Sprint("pid ", daemon.Process.Pid))
	for _, flags := range []rds.Flags{0, rds.Notify} {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		wantError(t, s.SendMsg(ctx, &rds.Message{Addr: s.Addr(), Data: []byte("failed"), Flags: flags}), context.DeadlineExceeded, "")
		cancel()
	}
	daemon.signal(t, syscall.SIGCONT)

	check(t, s.SendMsg(patient(t), &rds.Message{Addr: s.Addr(), Data: []byte("sent")}))
	m := rds.Message{Data: make([]byte, 16)}
	if check(t, s.RecvMsg(patient(t), &m)); string(m.Data[:m.N]) != "sent" {
		t.Errorf("received %q", m.Data[:m.N])
	}
}

func TestSIGTERMDeliversWhatWasAccepted(t *testing.T) {
	ips := testnet.Addrs(t, 2)
	daemon, peer := startDaemon(t, ips[0], "--log-format", "json"), startDaemon(t, ips[1])
	sender, receiver := listen(t, ips[0], 0), listen(t, ips[1], 0)
	check(t, sender.SetLinger(testnet.Patience))
	peer.freeze(t)
	const count = 1000
	for n := range uint64(count) {
		check(t, sender.SendMsg(patient(t), &rds.Message{Addr: receiver.Addr(), Data: numbered(nil, n)}))
	}
	daemon.signal(t, syscall.SIGTERM)
	wantError(t, sender.RecvMsg(patient(t), &rds.Message{}), syscall.ENETDOWN, "has stopped")
	_, err := rds.Listen(netip.AddrPortFrom(ips[0], 0).String())
	wantError(t, err, syscall.ENETDOWN, "is stopping")
	peer.signal(t, syscall.SIGCONT)

	if output, err := daemon.wait(); err != nil || !strings.Contains(output, `"msg":"stopped"`) || strings.Contains(output, "warn") {
		t.Errorf("rdsd ended with %v, and wrote:\n%s", err, output)
	}
	m := rds.Message{Data: make([]byte, 4096), Flags: rds.DontWait}
	for n := range uint64(count) {
		if check(t, receiver.RecvMsg(patient(t), &m)); string(m.Data[:m.N]) != string(numbered(nil, n)) {
			t.Fatalf("datagram %d is wrong", n)
		}
	}
}

func TestAttachedSocketsAreLimitedAndCounted(t *testing.T) {
	ip := testnet.Addr(t)
	startDaemon(t, ip, "--max-attached", "2")
	first := listen(t, ip, 4000)
	_, err := rds.Listen(first.Addr().String())
	wantError(t, err, syscall.EADDRINUSE, fmt.Sprint("process ", os.Getpid()))
	listen(t, ip, 0)
	_, err = rds.Listen(netip.AddrPortFrom(ip, 0).String())
	wantError(t, err, syscall.EMFILE, "--max-attached")
	awaitState(t, ip, "the refusal to be counted", func(state rds.NodeState) bool { return state.Counters["attach_refused"] == 1 })
	check(t, first.Close())
	listen(t, ip, 4000)
}
