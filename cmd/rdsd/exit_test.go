//go:build linux && !gords_portable

package main

import (
	"encoding/binary"
	"net/netip"
	"strconv"
	"syscall"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

const notices = 200

// notifier sends numbers from a given one on, and returns without Close.
func notifier(args []string) error {
	s, err := rds.Listen(args[0])
	to, _ := rds.ResolveAddr(args[1])
	first, _ := strconv.Atoi(args[2])
	for n := first; err == nil && n < first+notices; n++ {
		_, err = s.WriteTo(append(number(n), make([]byte, 10_000)...), to)
	}
	return err
}

func runNotifier(t *testing.T, from netip.Addr, to rds.Addr, first int) {
	t.Helper()
	_, err := spawn(t, "notifier", nil, netip.AddrPortFrom(from, 4000).String(), to.String(), strconv.Itoa(first)).wait()
	check(t, err)
}

// The runs share a port, and the receiver's small buffer makes them all ask for room.
func TestWhatProgramsSentArrivesAfterTheyExit(t *testing.T) {
	t.Parallel()
	const runs = 4
	ips := testnet.Addrs(t, 2)
	startDaemon(t, ips[0])
	peer := startDaemon(t, ips[1])
	receiver := listen(t, ips[1], 0)
	check(t, receiver.SetReadBuffer(20_000))
	peer.freeze(t)
	for run := range runs {
		runNotifier(t, ips[0], receiver.Addr(), run*notices)
	}
	peer.signal(t, syscall.SIGCONT)
	var next [runs]int
	for range runs * notices {
		m := rds.Message{Data: make([]byte, 4)}
		check(t, receiver.RecvMsg(patient(t), &m))
		n := int(binary.BigEndian.Uint32(m.Data))
		if n%notices != next[n/notices] {
			t.Fatalf("got %d after %v", n, next)
		}
		next[n/notices]++
	}
}

func TestOldestOrphanGivesWayAtTheLimit(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	_, log := startLoggingDaemon(t, "--max-attached", "2", ips[0].String())
	for port := range uint16(3) {
		runNotifier(t, ips[0], rds.Addr{IP: ips[1], Port: 5000 + port}, 0)
	}
	log.await(t, "were not delivered", ":5000")
	awaitState(t, ips[0], "one program's datagrams to be given up", func(state rds.NodeState) bool {
		return len(state.Sockets) == 0 && state.Counters["send_fail_undelivered"] == notices
	})
}
