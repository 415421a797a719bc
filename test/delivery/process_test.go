//go:build linux && !gords_portable

package delivery_test

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

const echoPort, deafPort = 7, 9

// prepareEcho binds a socket that returns each datagram, and one that is never read.
func prepareEcho(node *rds.Node, _ order) (work func() error, err error) {
	deaf, err := node.Listen(deafPort)
	if err != nil {
		return nil, err
	}
	echo, err := node.Listen(echoPort)
	if err != nil {
		return nil, err
	}
	go func() {
		ctx, m := context.Background(), rds.Message{Data: make([]byte, 64)}
		for echo.RecvMsg(ctx, &m) == nil {
			_ = echo.SendMsg(ctx, &rds.Message{Addr: m.Addr, Data: m.Data[:m.N]}) // the parent would miss it
		}
	}()
	return nil, deaf.SetReadBuffer(4096)
}

// prepareStarved is prepareEcho with few descriptors.
func prepareStarved(node *rds.Node, o order) (work func() error, err error) {
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 64, Max: 64}); err != nil {
		return nil, err
	}
	return prepareEcho(node, o)
}

// checkEchoes sends numbered datagrams, and wants each back in order.
func checkEchoes(t *testing.T, s *rds.Socket, echo rds.Addr, count uint64) {
	t.Helper()
	ctx := patient(t)
	for i := range count {
		must(t, s.SendMsg(ctx, &rds.Message{Addr: echo, Data: binary.BigEndian.AppendUint64(nil, i)}))
	}
	m := rds.Message{Data: make([]byte, 8)}
	for i := range count {
		must(t, s.RecvMsg(ctx, &m))
		if got := binary.BigEndian.Uint64(m.Data); got != i || m.Addr != echo {
			t.Fatalf("got echo %d from %v, want %d from %v", got, m.Addr, i, echo)
		}
	}
	must(t, s.Flush(ctx))
}

func TestAKilledPeerLeavesNoStateBehind(t *testing.T) {
	for name, ours := range map[string]int{"as the lower address": 0, "as the higher address": 1} {
		t.Run(name, func(t *testing.T) {
			addrs, ctx := testnet.Addrs(t, 2), patient(t)
			node, o := startNode(t, addrs[ours]), order{Role: "echo", Local: addrs[1-ours]}
			peer, s := startChild(t, o), listen(t, node)
			echo, deaf := rds.Addr{IP: o.Local, Port: echoPort}, rds.Addr{IP: o.Local, Port: deafPort}
			checkEchoes(t, s, echo, 10_000)
			must(t, s.SendMsg(ctx, &rds.Message{Addr: deaf, Data: make([]byte, 8192)}))
			must(t, s.Flush(ctx))
			if err := s.SendMsg(ctx, &rds.Message{Addr: deaf, Flags: rds.DontWait}); !errors.Is(err, syscall.ENOBUFS) {
				t.Fatalf("a send to the full port gave %v, want ENOBUFS", err)
			}

			// Stopped first, the peer dies with a datagram in flight.
			must(t, peer.cmd.Process.Signal(syscall.SIGSTOP))
			_, err := syscall.Wait4(peer.cmd.Process.Pid, nil, syscall.WUNTRACED, nil)
			must(t, err)
			must(t, s.SendMsg(ctx, &rds.Message{Addr: echo, Data: []byte("in flight")}))
			testnet.WaitFor(t, "the datagram to leave", func() bool {
				queued := node.State(rds.StateQuery{Datagrams: true}).Datagrams
				return len(queued) == 1 && queued[0].Queue == "retransmit"
			})
			peer.kill()
			testnet.WaitFor(t, "the link to drop", func() bool { return countersOf(node)["conn_reset"] > 0 })

			// Nothing but a new link can tell us that the port is no longer congested.
			peer = startChild(t, o)
			must(t, s.SendMsg(ctx, &rds.Message{Addr: deaf}))
			if err := s.Flush(ctx); !errors.Is(err, rds.ErrPeerRestarted) {
				t.Errorf("Flush gave %v, want word of the restart", err)
			}
			checkEchoes(t, s, echo, 1000)
			if got := peer.counters()["recv_queued"]; got != 1001 {
				t.Errorf("the new process got %d datagrams, want 1001", got)
			}
			if c := countersOf(node); c["conn_peer_restarted"] != 1 || c["send_fail_peer_restarted"] != 1 {
				t.Errorf("counted %d restarts and %d failures, want one of each", c["conn_peer_restarted"], c["send_fail_peer_restarted"])
			}
		})
	}
}

func TestANodeWithoutDescriptorsBacksOffAndRecovers(t *testing.T) {
	addrs := testnet.Addrs(t, 4)
	crowd, starved := addrs[2], addrs[3]
	peer, echo := startChild(t, order{Role: "starved", Local: starved}), rds.Addr{IP: starved, Port: echoPort}
	early := listen(t, startNode(t, addrs[0]))
	checkEchoes(t, early, echo, 1)

	start := time.Now()
	var silent []net.Conn
	for range 100 {
		conn, err := net.DialTCP("tcp", tcpAddr(crowd, 0), tcpAddr(starved, rds.DefaultPort))
		must(t, err)
		defer conn.Close()
		silent = append(silent, conn)
	}
	testnet.WaitFor(t, "accepts to fail", func() bool { return peer.counters()["tcp_accept_failed"] >= 4 })
	checkEchoes(t, early, echo, 1000)
	failed, elapsed := peer.counters()["tcp_accept_failed"], time.Since(start)
	if float64(failed) > 100*elapsed.Seconds() {
		t.Errorf("%d accepts failed in %v, want under 100 a second", failed, elapsed)
	}

	for _, conn := range silent {
		must(t, conn.Close())
	}
	checkEchoes(t, listen(t, startNode(t, addrs[1])), echo, 10)
	if resets := peer.counters()["conn_reset"]; resets != 0 {
		t.Errorf("%d links of real peers broke", resets)
	}
}
