//go:build linux && !gords_portable

package delivery_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

const (
	firstPort  = 4000
	sockets    = 4 // in each process
	perPair    = 31_250
	perProcess = sockets * sockets * perPair
)

// script gives the datagrams of one pair of sockets. Both ends run it.
type script struct {
	random *rand.Rand
	noise  []byte
	count  int
}

func newScripts(seed uint64) *[sockets][sockets]script {
	var key [32]byte
	binary.BigEndian.PutUint64(key[:], seed)
	noise := make([]byte, 2*rds.MaxDatagram)
	_, _ = rand.NewChaCha8(key).Read(noise)
	var scripts [sockets][sockets]script
	for from := range sockets {
		for to := range sockets {
			scripts[from][to] = script{random: rand.New(rand.NewPCG(seed, uint64(from*sockets+to))), noise: noise}
		}
	}
	return &scripts
}

func (s *script) next() []byte {
	var size int
	switch s.count++; {
	case s.count == perPair/2:
		size = rds.MaxDatagram
	case s.random.IntN(8000) == 0:
		size = s.random.IntN(rds.MaxDatagram)
	case s.random.IntN(200) == 0:
		size = s.random.IntN(32 << 10)
	default:
		size = s.random.IntN(128)
	}
	return s.noise[s.random.IntN(rds.MaxDatagram):][:size]
}

// prepareExchange binds one process's sockets. Its work is to send each of the
// peer's sockets their script, and to check what comes from them.
func prepareExchange(node *rds.Node, o order) (work func() error, err error) {
	var all [sockets]*rds.Socket
	for i := range all {
		if all[i], err = node.Listen(uint16(firstPort + i)); err != nil {
			return nil, err
		}
		if err = all[i].SetWriteBuffer(rds.MaxDatagram); err != nil {
			return nil, err
		}
	}
	return func() error {
		ctx, stop := context.WithTimeout(context.Background(), 4*testnet.Patience)
		defer stop()
		ctx, fail := context.WithCancelCause(ctx)
		defer fail(nil)
		outgoing, incoming := newScripts(o.Seed), newScripts(o.Seed)
		var tasks sync.WaitGroup
		run := func(task func() error) {
			tasks.Go(func() {
				if err := task(); err != nil {
					fail(err)
				}
			})
		}
		for i, s := range all {
			run(func() error { return sendScripts(ctx, s, o, &outgoing[i]) })
			run(func() error { return checkScripts(ctx, s, o, incoming) })
		}
		tasks.Wait()
		return context.Cause(ctx)
	}, nil
}

func sendScripts(ctx context.Context, s *rds.Socket, o order, scripts *[sockets]script) error {
	for range perPair {
		for to := range scripts {
			m := rds.Message{Addr: rds.Addr{IP: o.Peer, Port: uint16(firstPort + to)}, Data: scripts[to].next()}
			if err := s.SendMsg(ctx, &m); err != nil {
				return err
			}
		}
	}
	return s.Flush(ctx)
}

func checkScripts(ctx context.Context, s *rds.Socket, o order, scripts *[sockets][sockets]script) error {
	m := rds.Message{Data: make([]byte, rds.MaxDatagram)}
	for range sockets * perPair {
		if err := s.RecvMsg(ctx, &m); err != nil {
			return err
		}
		script := &scripts[m.Addr.Port-firstPort][s.Addr().Port-firstPort]
		if want := script.next(); m.Addr.IP != o.Peer || script.count > perPair || !bytes.Equal(m.Data[:m.N], want) {
			return fmt.Errorf("datagram %d from %v to %v is %d bytes %.8x, want %d bytes %.8x",
				script.count, m.Addr, s.Addr(), m.Size, m.Data[:m.N], len(want), want)
		}
	}
	return nil
}

func TestAMillionDatagramsArriveOnceAndInOrderThroughResets(t *testing.T) {
	addrs, seed := testnet.Addrs(t, 4), testnet.Seed(t)
	lower, lowerSeen, higherSeen, higher := addrs[0], addrs[1], addrs[2], addrs[3]
	var r relay
	t.Cleanup(r.tasks.Wait)
	r.forward(t, seed, higherSeen, lowerSeen, higher)
	r.forward(t, seed, lowerSeen, higherSeen, lower)

	node := startNode(t, lower)
	work, err := prepareExchange(node, order{Peer: higherSeen, Seed: seed})
	must(t, err)
	peer := startChild(t, order{"exchange", higher, lowerSeen, seed})
	peer.request(requestWork)
	if err := work(); err != nil {
		t.Fatalf("%v; the node's state is %+v", err, node.State(rds.StateQuery{}))
	}
	theirs, ours := peer.report(), countersOf(node)

	for _, name := range []string{"recv_queued", "copy_to_user", "conn_reset", "send_retransmitted", "recv_drop_old_seq"} {
		t.Logf("%s: %d at the lower address, %d at the higher", name, ours[name], theirs[name])
	}
	t.Logf("cuts: %d in a header, %d in a payload, %d between frames", r.inHeader.Load(), r.inPayload.Load(), r.between.Load())
	for _, c := range []counters{ours, theirs} {
		if c["recv_queued"] != perProcess || c["conn_reset"] < 100 || c["send_retransmitted"] == 0 {
			t.Errorf("want %d datagrams queued, 100 resets and some retransmissions in each process", perProcess)
		}
	}
	if ours["recv_drop_old_seq"]+theirs["recv_drop_old_seq"] == 0 {
		t.Error("no duplicate arrived, so the filter was not tested")
	}
	if r.inHeader.Load() == 0 || r.inPayload.Load() == 0 {
		t.Error("want cuts both in headers and in payloads")
	}
}
