//go:build linux && !gords_portable

package soak

import (
	"context"
	"errors"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// kernelCounter returns a counter from a file such as /proc/net/snmp, in which
// a line of names is followed by a line of values.
func kernelCounter(t *testing.T, file, group, name string) int {
	text, err := os.ReadFile(file)
	must(t, err)
	var lines [][]string
	for line := range strings.Lines(string(text)) {
		if strings.HasPrefix(line, group+":") {
			lines = append(lines, strings.Fields(line))
		}
	}
	value, err := strconv.Atoi(lines[1][slices.Index(lines[0], name)])
	must(t, err)
	return value
}

func TestExactDeliveryOnADamagedNetwork(t *testing.T) {
	if os.Getenv("GORDS_GUEST") == "" {
		testnet.Skip(t, "needs netem on the loopback device; run go run ./test/kernel netem")
	}
	const count, resets = 50_000, 10
	damage := func() [3]int {
		return [...]int{
			kernelCounter(t, "/proc/net/snmp", "Tcp", "RetransSegs"), kernelCounter(t, "/proc/net/snmp", "Tcp", "InCsumErrors"),
			kernelCounter(t, "/proc/net/netstat", "TcpExt", "TCPDSACKOldSent"),
		}
	}
	before := damage()
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Minute)
	defer cancel()
	var nodes []*rds.Node
	var sockets []*rds.Socket
	for _, ip := range testnet.Addrs(t, 2) {
		node, err := rds.NewNode(ip.String(), &rds.Config{Transport: rds.TransportTCP})
		must(t, err)
		defer node.Close()
		socket, err := node.Listen(port)
		must(t, err)
		nodes, sockets = append(nodes, node), append(sockets, socket)
	}
	// A small buffer keeps datagrams leaving until the last reset.
	must(t, sockets[0].SetWriteBuffer(2*maxSize))

	flushed := make(chan error, 1)
	go func() {
		var err error
		for number := uint64(0); number < count && err == nil; number++ {
			err = sockets[0].SendMsg(ctx, &rds.Message{Addr: sockets[1].Addr(), Data: stamp{Number: number}.append(nil)})
		}
		flushed <- errors.Join(err, sockets[0].Flush(ctx))
	}()
	m, done := rds.Message{Data: make([]byte, maxSize)}, uint64(0)
	for number := range uint64(count) {
		must(t, sockets[1].RecvMsg(ctx, &m))
		got, err := parse(m.Data[:m.N])
		if must(t, err); got.Number != number {
			t.Fatalf("got datagram %d, want %d", got.Number, number)
		}
		if side := done % 2; number/(count/(resets+1)) > done && done < resets && nodes[side].Reset(nodes[1-side].IP(), 0) == nil {
			done++
		}
	}
	must(t, <-flushed)

	after := damage()
	sender, receiver := nodes[0].State(rds.StateQuery{}).Counters, nodes[1].State(rds.StateQuery{}).Counters
	t.Logf("%d resets, %d datagrams sent again, %d filtered; TCP repeated %d segments, found %d corrupt and %d duplicate",
		done, sender["send_retransmitted"], receiver["recv_drop_old_seq"], after[0]-before[0], after[1]-before[1], after[2]-before[2])
	if receiver["recv_queued"] != count {
		t.Errorf("%d datagrams were queued, want %d", receiver["recv_queued"], count)
	}
	if done < resets || sender["send_retransmitted"] == 0 || after[0] == before[0] || after[1] == before[1] || after[2] == before[2] {
		t.Error("a kind of fault did not occur")
	}
}
