//go:build linux && !gords_portable

package ibtest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/rds/ib"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantText(t testing.TB, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("%q does not say %q", text, phrase)
		}
	}
}

// node is an engine and its adapter.
type node struct {
	*engine.Node
	*softdev.Adapter
	t      *testing.T
	ctx    context.Context
	config enginetest.Config
	ib     ib.Config
	stop   func()
}

// plan returns nodes, in the order of their addresses, to adjust and then start.
// They send no heartbeat within a test, so none can hide a lost wake-up.
func plan(t *testing.T, count int) []*node {
	t.Helper()
	fabric := verbstest.NewFabric(t)
	nodes := planOn(t, fabric, testnet.Addrs(t, count)...)
	for _, n := range nodes {
		n.Adapter = fabric.Attach(n.config.Addr)
	}
	return nodes
}

func planOn(t *testing.T, provider verbs.Provider, addresses ...netip.Addr) []*node {
	ctx, cancel := context.WithTimeout(context.Background(), testnet.Patience)
	t.Cleanup(cancel)
	var nodes []*node
	for _, address := range addresses {
		n := &node{t: t, ctx: ctx, ib: ib.Config{Addr: address, Provider: provider}}
		n.config = enginetest.Config{
			Addr: address, PeerTimeout: time.Hour,
			TCP: func(h transport.Handler) (transport.Transport, error) {
				return tcp.Listen(tcp.Config{Addr: address}, h)
			},
			RDMA: func(h transport.Handler) (transport.Transport, error) { return ib.Listen(n.ib, h) },
		}
		nodes = append(nodes, n)
	}
	return nodes
}

func (n *node) tryStart() (err error) {
	n.Node, err = enginetest.New(n.config)
	must(n.t, err)
	n.stop = sync.OnceFunc(func() {
		n.ClosePorts()
		n.Close()
	})
	n.t.Cleanup(func() {
		if n.t.Failed() {
			for _, c := range n.State(false).Connections {
				n.t.Logf("%v to %v: %s, %s, %d unacknowledged; %s; last drop: %s",
					n.config.Addr, c.Peer, c.State, c.Transport, c.Unacknowledged, c.TransportReason, c.DropReason)
			}
		}
		n.stop()
	})
	// Faults that a test sets from now on must not reach the proof of the keys.
	n.ib.Distrust = new(atomic.Pointer[string])
	if err = n.Start(); err == nil && n.State(false).RDMAError == "" {
		testnet.WaitFor(n.t, "the proof", func() bool { return n.ib.Distrust.Load() != nil })
	}
	return err
}

func start(nodes ...*node) {
	for _, n := range nodes {
		must(n.t, n.tryStart())
	}
}

// startWithoutTCP leaves the nodes no way round a fault.
func startWithoutTCP(nodes ...*node) {
	for _, n := range nodes {
		n.config.TCP = nil
	}
	start(nodes...)
}

func (n *node) bind() *engine.Port {
	p, err := n.Bind(0)
	must(n.t, err)
	must(n.t, p.Set(endpoint.Linger, 0))
	return p
}

func (n *node) counter(name string) uint64 { return n.State(false).Counters[name] }

func (n *node) connection(peer *node) snapshot.ConnectionState {
	for _, c := range n.State(false).Connections {
		if c.Peer == peer.config.Addr {
			return c
		}
	}
	return snapshot.ConnectionState{}
}

func (n *node) awaitLink(peer *node, kind string) {
	n.t.Helper()
	testnet.WaitFor(n.t, "a link over "+kind, func() bool {
		near, far := n.connection(peer), peer.connection(n)
		return near.State == "up" && near.Transport == kind && far.State == "up" && far.Transport == kind
	})
}

// failCalls spares the connection that the node makes to itself to try its keys.
func (n *node) failCalls(which softdev.Call, fails func(peer netip.Addr) error) {
	n.OnCall(func(call softdev.Call, peer netip.Addr) error {
		if call == which && peer != n.config.Addr {
			return fails(peer)
		}
		return nil
	})
}

func datagram(to *engine.Port, data []byte) endpoint.Outgoing {
	return endpoint.Outgoing{To: to.Addr(), Payload: endpoint.Payload{Data: data}}
}

// flow sends numbered datagrams, and checks that each arrives once, whole and in order.
type flow struct {
	from      *node
	received  atomic.Uint64
	ending    atomic.Bool
	end       func()
	maxLength int
}

func (f *flow) payload(number uint64) []byte {
	if number%50 == 7 {
		return bytes.Repeat([]byte{byte(number)}, int(number*7919)%f.maxLength+1)
	}
	return binary.BigEndian.AppendUint64(make([]byte, number%200), number)
}

// startFlow runs a flow until its end is called, or the test ends.
func startFlow(from, to *node, maxLength int) *flow {
	f := &flow{from: from, maxLength: maxLength}
	source, sink := from.bind(), to.bind()
	must(from.t, source.Set(endpoint.WriteBuffer, int64(4*maxLength)))
	var tasks sync.WaitGroup
	var sent uint64
	var sendErr, recvErr error
	tasks.Go(func() {
		for ; !f.ending.Load() && sendErr == nil; sent++ {
			sendErr = source.Send(from.ctx, datagram(sink, f.payload(sent)))
		}
		sendErr = errors.Join(sendErr, source.Send(from.ctx, datagram(sink, nil)))
		if failures, err := source.Flush(from.ctx); err != nil || len(failures) > 0 {
			sendErr = errors.Join(sendErr, err, fmt.Errorf("flush: %+v", failures))
		}
	})
	tasks.Go(func() {
		for buf := make([]byte, maxLength+256); ; f.received.Add(1) {
			var r endpoint.Receipt
			if r, recvErr = sink.Recv(to.ctx, endpoint.Payload{Data: buf}, 0); recvErr != nil || r.Size == 0 {
				return
			}
			if number := f.received.Load(); !bytes.Equal(buf[:r.N], f.payload(number)) {
				recvErr = fmt.Errorf("datagram %d is wrong", number)
				return
			}
		}
	})
	f.end = sync.OnceFunc(func() {
		f.ending.Store(true)
		tasks.Wait()
		if err := errors.Join(sendErr, recvErr); err != nil || sent != f.received.Load() {
			from.t.Errorf("%d sent and %d received: %v", sent, f.received.Load(), err)
		}
	})
	from.t.Cleanup(f.end)
	return f
}

// advance waits until each flow has delivered more.
func advance(flows ...*flow) {
	for _, f := range flows {
		goal := f.received.Load() + 100
		testnet.WaitFor(f.from.t, "datagrams to flow", func() bool { return f.received.Load() >= goal })
	}
}

// ping waits for the answer of the peer's node.
func ping(ctx context.Context, from *engine.Port, to *node) error {
	if err := from.Send(ctx, endpoint.Outgoing{To: address.Socket{IP: to.config.Addr, Port: 0}}); err != nil {
		return err
	}
	_, err := from.Recv(ctx, endpoint.Payload{}, 0)
	return err
}
