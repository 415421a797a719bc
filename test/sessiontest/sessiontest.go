// Package sessiontest holds what the tests of streams and calls share.
package sessiontest

import (
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// Must ends the test if there is an error.
func Must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// WantError fails the test unless err matches every target.
func WantError(tb testing.TB, err error, targets ...error) {
	tb.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			tb.Errorf("got the error %v, want one that matches %q", err, target)
		}
	}
}

// Context ends when a test has waited too long.
func Context(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testnet.Patience)
	tb.Cleanup(cancel)
	return ctx
}

// Node starts a node on TCP, at an address of its own, for the length of a test.
func Node(tb testing.TB) *rds.Node {
	return NodeAt(tb, testnet.Addr(tb), rds.Config{Transport: rds.TransportTCP})
}

// NodeAt starts a node for the length of a test.
func NodeAt(tb testing.TB, ip netip.Addr, config rds.Config) *rds.Node {
	tb.Helper()
	node, err := rds.NewNode(ip.String(), &config)
	Must(tb, err)
	tb.Cleanup(func() { node.Close() })
	return node
}

// Socket binds a socket that does not linger, so that closing it under an endpoint is
// a crash.
func Socket(tb testing.TB, node *rds.Node, port uint16) *rds.Socket {
	tb.Helper()
	socket, err := node.Listen(port)
	Must(tb, err)
	Must(tb, socket.SetLinger(0))
	return socket
}

// Counter returns one of a node's counters.
func Counter(node *rds.Node, name string) uint64 { return node.State(rds.StateQuery{}).Counters[name] }

// ResetLinks breaks links between the nodes, count times. After each it waits until
// progress, which the test's traffic raises, has grown.
func ResetLinks(tb testing.TB, count int, progress func() int64, nodes ...*rds.Node) {
	tb.Helper()
	random := testnet.Rand(tb)
	for range count {
		testnet.WaitFor(tb, "a link to reset", func() bool {
			return nodes[random.IntN(len(nodes))].Reset(nodes[random.IntN(len(nodes))].IP(), 0) == nil
		})
		before := progress()
		testnet.WaitFor(tb, "progress after a reset", func() bool { return progress() > before || tb.Failed() })
	}
}

// Peer is a scripted peer that has a session with an endpoint. It spells the format
// out, so that the tests notice a change in it.
type Peer struct {
	Socket   *rds.Socket
	tb       testing.TB
	to       rds.Addr
	protocol byte
	session  uint64
}

const hello, welcome, reset = 1, 2, 5

// Dial begins a session from a new socket of node.
func Dial(tb testing.TB, node *rds.Node, to rds.Addr, protocol byte) *Peer {
	tb.Helper()
	p := &Peer{Socket(tb, node, 0), tb, to, protocol, 42}
	Must(tb, p.Socket.SetDeadline(time.Now().Add(testnet.Patience)))
	p.Send(hello, 0, 0, nil)
	p.Expect(welcome)
	return p
}

// Accept welcomes the first endpoint that dials socket.
func Accept(tb testing.TB, socket *rds.Socket) *Peer {
	tb.Helper()
	Must(tb, socket.SetDeadline(time.Now().Add(testnet.Patience)))
	m := rds.Message{Data: make([]byte, session.HeaderLen)}
	Must(tb, socket.RecvMsg(context.Background(), &m))
	p := &Peer{socket, tb, m.Addr, m.Data[1], binary.BigEndian.Uint64(m.Data[4:]) + 1}
	p.Send(welcome, 0, 0, nil)
	return p
}

// Header returns the header of a datagram of the peer's session.
func (p *Peer) Header(kind session.Kind, id, value uint64) []byte {
	b := binary.BigEndian.AppendUint64([]byte{'g', p.protocol, 1, byte(kind)}, p.session)
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(b, id), value)
}

// Sync returns when the endpoint has read what was sent.
func (p *Peer) Sync() {
	p.tb.Helper()
	p.SendRaw(append([]byte{'g', 0, 0, hello}, make([]byte, session.HeaderLen)...))
	p.Expect(reset)
}

// Congesting is a number of bytes that is enough for [Peer.Congest].
const Congesting = 8 << 10

// Congest has fill send the peer more than it may leave unread, and returns when the
// sender's node holds back what follows.
func (p *Peer) Congest(sender *rds.Node, fill func()) {
	p.tb.Helper()
	Must(p.tb, p.Socket.SetReadBuffer(Congesting/2))
	fill()
	testnet.WaitFor(p.tb, "the peer's port to be congested", func() bool {
		return slices.ContainsFunc(sender.State(rds.StateQuery{}).Connections, func(c rds.ConnectionState) bool { return len(c.CongestedPorts) > 0 })
	})
}

// Send sends a datagram of the session.
func (p *Peer) Send(kind session.Kind, id, value uint64, payload []byte) {
	p.tb.Helper()
	p.SendRaw(append(p.Header(kind, id, value), payload...))
}

// SendRaw sends any bytes.
func (p *Peer) SendRaw(b []byte) {
	p.tb.Helper()
	_, err := p.Socket.WriteTo(b, p.to)
	Must(p.tb, err)
}

// Expect skips datagrams up to one of that kind, and returns its ID and Value.
func (p *Peer) Expect(kind session.Kind) (id, value uint64) {
	p.tb.Helper()
	for m := (rds.Message{Data: make([]byte, session.HeaderLen)}); ; {
		Must(p.tb, p.Socket.RecvMsg(context.Background(), &m))
		if m.Data[3] == byte(kind) {
			return binary.BigEndian.Uint64(m.Data[12:]), binary.BigEndian.Uint64(m.Data[20:])
		}
	}
}

// Play sends the datagrams that a fuzzer's script stands for. Each takes a byte for its
// kind, its ID and the length of its payload, two for its value, and then the payload.
func (p *Peer) Play(script []byte) {
	p.tb.Helper()
	for len(script) >= 5 {
		end := min(5+int(script[2]), len(script))
		p.Send(session.Kind(script[0]%32), uint64(script[1]%4), uint64(script[3])<<(script[4]%64), script[5:end])
		script = script[end:]
	}
}
