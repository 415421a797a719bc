//go:build linux && !gords_portable

package limittest

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

const (
	echoPort   = 4000
	unreadPort = 4001
	// hardLimit is that of a port with the default read buffer.
	hardLimit = 10 << 20
)

func TestMain(m *testing.M) {
	if address := os.Getenv(serverEnv); address != "" {
		serve(address)
		return
	}
	goleak.VerifyTestMain(m)
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

type node struct {
	*rds.Node
	t *testing.T
}

func startNode(t *testing.T, ip netip.Addr, config *rds.Config) node {
	n, err := rds.NewNode(ip.String(), config)
	must(t, err)
	t.Cleanup(func() { _ = n.Close() })
	return node{n, t}
}

func (n node) socket(port uint16) *rds.Socket {
	s, err := n.Listen(port)
	must(n.t, err)
	must(n.t, s.SetLinger(0))
	return s
}

func (n node) state() rds.NodeState { return n.State(rds.StateQuery{}) }

func (n node) await(counter string, least int) {
	n.t.Helper()
	testnet.WaitFor(n.t, counter+" to grow", func() bool { return n.state().Counters[counter] >= uint64(least) })
}

// deliver checks that a datagram of the given size gets from one socket to another.
func deliver(t *testing.T, from, to *rds.Socket, size int) {
	t.Helper()
	must(t, from.SendMsg(patient(t), &rds.Message{Addr: to.Addr(), Data: make([]byte, size)}))
	var m rds.Message
	if must(t, to.RecvMsg(patient(t), &m)); m.Size != size || m.Addr != from.Addr() {
		t.Fatalf("got %d bytes from %v, want %d from %v", m.Size, m.Addr, size, from.Addr())
	}
}

// rawPeer is a stream to a node, over which a test speaks for itself.
type rawPeer struct {
	*net.TCPConn
	t   *testing.T
	seq uint64
}

func connect(t *testing.T, from, to netip.Addr) *rawPeer {
	t.Helper()
	// Binding a port first would search all that are in use, for each of thousands.
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1) })
	}}
	conn, err := dialer.DialTCP(t.Context(), "tcp", netip.AddrPortFrom(from, 0), netip.AddrPortFrom(to, rds.DefaultPort))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, conn.SetReadDeadline(time.Now().Add(testnet.Patience)))
	return &rawPeer{TCPConn: conn, t: t}
}

// kernelPeer greets as Linux does. Its address must be below the node's.
func kernelPeer(t *testing.T, from, to netip.Addr) *rawPeer {
	p := connect(t, from, to)
	p.send(frame(wire.Header{Flags: wire.FlagMap, Len: cong.Size}))
	return p
}

// gordsPeer greets as a gords node does. Its address must be below the node's.
func gordsPeer(t *testing.T, from, to netip.Addr, tos uint8) *rawPeer {
	p := connect(t, from, to)
	offer := ext.Offer{Version: 0x0301, Revision: 2, TOS: tos, Features: ext.FeatureReliable | ext.FeatureRDMA}
	p.send(frame(wire.Header{Seq: 1, Flags: wire.FlagMap, Len: cong.Size, Ext: offer.Encode()}))
	return p
}

func frame(h wire.Header) []byte { return append(h.Append(nil), make([]byte, h.Len)...) }

func (p *rawPeer) send(data []byte) {
	p.t.Helper()
	_, err := p.Write(data)
	must(p.t, err)
}

// datagrams returns the next count frames.
func (p *rawPeer) datagrams(count, size int, ports ...uint16) []byte {
	var stream []byte
	for i := range count {
		f := frame(wire.Header{Len: uint32(size), SrcPort: 9, DstPort: ports[i%len(ports)]})
		p.number(f)
		stream = append(stream, f...)
	}
	return stream
}

// number makes a frame the next one. A payload with room begins with that number too.
func (p *rawPeer) number(frame []byte) {
	p.seq++
	if wire.SetSeq(frame, p.seq); len(frame) >= wire.HeaderLen+8 {
		binary.BigEndian.PutUint64(frame[wire.HeaderLen:], p.seq)
	}
}

// flood sends datagrams, whatever the node's map says, until the peer is closed
// or the link ends.
func (p *rawPeer) flood(size int, ports ...uint16) *rawPeer {
	done := make(chan struct{})
	p.t.Cleanup(func() { _ = p.Close(); <-done })
	go func() {
		defer close(done)
		stream := p.datagrams(1+(64<<10)/(size+wire.HeaderLen), size, ports...)
		for err := error(nil); err == nil; {
			_, err = p.Write(stream)
			for f := range slices.Chunk(stream, wire.HeaderLen+size) {
				p.number(f)
			}
		}
	}()
	return p
}

// answer returns the node's reason for refusing the link, or nil if it greeted.
func (p *rawPeer) answer() error {
	p.t.Helper()
	raw := make([]byte, wire.HeaderLen)
	_, err := io.ReadFull(p, raw)
	must(p.t, err)
	var h wire.Header
	h.Parse(raw)
	if rejection, refused := transport.ParseRejection(&h); refused {
		return rejection
	}
	return nil
}
