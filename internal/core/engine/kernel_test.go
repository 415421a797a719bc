package engine_test

import (
	"context"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

const greetingLen = wire.HeaderLen + cong.Size

// script is a peer whose every frame the test writes. It has the lower address.
type script struct {
	t    *testing.T
	conn *net.TCPConn
	addr address.Socket
	to   *socket
	seq  uint64
}

func dialTCP(t *testing.T, from, to netip.Addr) *net.TCPConn {
	t.Helper()
	conn, err := net.DialTCP("tcp", tcpAddr(from, 0), tcpAddr(to, tcpPort))
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	must(t, conn.SetDeadline(time.Now().Add(testnet.Patience)))
	return conn
}

func newScript(t *testing.T, config enginetest.Config) (*script, *socket) {
	addrs := testnet.Addrs(t, 2)
	config.Addr = addrs[1]
	s := startSocket(t, config)
	return &script{t: t, addr: address.Socket{IP: addrs[0], Port: 4000}, to: s}, s
}

// dial greets as a kernel does, with a bare map.
func (k *script) dial() { k.dialWith(wire.Header{Flags: wire.FlagMap}) }

// redial opens a new stream for the same path, without a word, and leaves the last one open.
func (k *script) redial() { k.dialPath(k.conn.LocalAddr().(*net.TCPAddr).Port % wire.MaxPaths) }

func (k *script) dialWith(greeting wire.Header) {
	k.t.Helper()
	k.conn = dialTCP(k.t, k.addr.IP, k.to.host.addr)
	must(k.t, k.write(greeting, make([]byte, cong.Size)))
	if h, _ := k.read(); !h.IsMap() {
		k.t.Fatalf("the first frame is %+v, want a map", h)
	}
}

func (k *script) write(h wire.Header, data []byte) error {
	h.Len = uint32(len(data))
	_, err := k.conn.Write(append(h.Append(nil), data...))
	return err
}

func (k *script) next() wire.Header {
	k.seq++
	return wire.Header{Seq: k.seq, SrcPort: k.addr.Port, DstPort: k.to.Addr().Port}
}

func (k *script) read() (h wire.Header, data []byte) {
	k.t.Helper()
	var raw [wire.HeaderLen]byte
	_, err := io.ReadFull(k.conn, raw[:])
	must(k.t, err)
	h.Parse(raw[:])
	data = make([]byte, h.Len)
	_, err = io.ReadFull(k.conn, data)
	must(k.t, err)
	return h, data
}

// readToPing returns the next confirmation ping, and the datagrams before it.
func (k *script) readToPing() (ping wire.Header, datagrams []wire.Header) {
	k.t.Helper()
	for {
		switch h, _ := k.read(); {
		case h.IsMap() || h.SrcPort <= wire.ProbePort:
		case h.Flags == wire.FlagMap || h.Ack != 0 || h.Seq == 0:
			k.t.Fatalf("a kernel was sent %+v", h)
		case h.DstPort == wire.PingPort:
			return h, datagrams
		default:
			datagrams = append(datagrams, h)
		}
	}
}

func (k *script) pong(ping wire.Header) {
	h := k.next()
	h.SrcPort, h.DstPort = wire.PingPort, ping.SrcPort
	must(k.t, k.write(h, nil))
}

// sync returns when the node has handled all that was written.
func (k *script) sync() {
	k.t.Helper()
	must(k.t, k.write(k.next(), nil))
	k.to.expect(k.addr, nil)
}

// withoutFallback keeps a node from ever settling for TCP's acknowledgements.
var withoutFallback = enginetest.Config{PeerTimeout: 10 * testnet.Patience}

func TestOnlyItsPongReleasesWhatWasSentToAKernel(t *testing.T) {
	t.Parallel()
	k, s := newScript(t, withoutFallback)
	k.dial()
	s.send(k.addr, []byte("one"))
	stale, first := k.readToPing()
	for len(first) == 0 { // a ping may have come first, because of the knock
		k.pong(stale)
		stale, first = k.readToPing()
	}
	must(t, k.conn.Close())

	k.dial()
	ping, again := k.readToPing()
	if len(again) != 1 || again[0].Seq != first[0].Seq || again[0].Flags&wire.FlagRetransmitted == 0 {
		t.Fatalf("got %+v on the new link, want %+v marked as retransmitted", again, first)
	}
	k.pong(stale)
	k.sync()
	if s.host.State(false).Sockets[0].Unacknowledged == 0 {
		t.Fatal("the answer to an earlier link's ping released the datagram")
	}
	k.pong(ping)
	s.flush()
	s.expectNothing()
}

func TestALongQueueDoesNotHoldBackTheConfirmationPing(t *testing.T) {
	t.Parallel()
	k, s := newScript(t, withoutFallback)
	const count = 40_000 // more than a gords peer gets at once
	empty := make([]endpoint.Outgoing, count)
	for i := range empty {
		empty[i] = endpoint.Outgoing{To: k.addr, Flags: endpoint.Notify}
	}
	_, err := s.SendBatch(patient(t), empty)
	must(t, err)
	k.dial()
	for got := 0; got < count; {
		ping, datagrams := k.readToPing()
		got += len(datagrams)
		k.pong(ping)
	}
	s.flush()
}

func TestTCPsAcknowledgementsDoForAKernelThatAnswersNoPing(t *testing.T) {
	t.Parallel()
	k, s := newScript(t, enginetest.Config{PeerTimeout: time.Second})
	k.dial()
	for range 3 {
		s.send(k.addr, payload(1, 100))
		s.flush()
	}
	s.host.wantCounter("conn_reset", 0)
}

func TestAKernelsRepeatsAreFilteredAndItsRestartIsNot(t *testing.T) {
	t.Parallel()
	k, s := newScript(t, enginetest.Config{})
	k.seq = 100
	k.dial()
	repeat := k.next()
	must(t, k.write(repeat, nil))
	s.expect(k.addr, nil)
	k.redial()
	repeat.Flags = wire.FlagRetransmitted
	must(t, k.write(repeat, []byte("repeat")))
	k.seq = 0
	k.sync()
	s.host.wantCounter("recv_drop_old_seq", 1)
}

func TestAKernelThatIgnoresTheMapIsPausedAndResumed(t *testing.T) {
	t.Parallel()
	for _, how := range []string{"on one link", "with a new link waiting"} {
		t.Run(how, func(t *testing.T) {
			t.Parallel()
			k, s := newScript(t, enginetest.Config{})
			s.set(endpoint.ReadBuffer, 1)
			k.dial()
			const size = 16 << 10
			count := 600
			if how != "on one link" {
				count = 130 // what is over the limit fits in the sockets
			}
			wait := background(t, func(context.Context) (err error) {
				for i := 0; i < count && err == nil; i++ {
					err = k.write(k.next(), payload(i, size))
				}
				return err
			})
			s.host.awaitCounter("recv_link_paused", 1)
			if unread := s.host.State(false).Sockets[0].Unread; unread > 2*mebibyte+512<<10 {
				t.Errorf("the port holds %d bytes", unread)
			}
			if how != "on one link" {
				must(t, wait())
				k.redial()
				must(t, k.write(k.next(), payload(count, size))) // ahead of its map, as a kernel may
				count++
			}
			for i := range count {
				s.expect(k.addr, payload(i, size))
			}
			must(t, wait())
		})
	}
}

func TestUnknownExtensionsAndControlFramesDoNoHarm(t *testing.T) {
	t.Parallel()
	k, s := newScript(t, enginetest.Config{})
	offer := ext.Offer{Version: 0x0309, Revision: 9, Features: 0xffff_ffff &^ ext.FeatureTokens}
	k.dialWith(wire.Header{Seq: 77, Flags: wire.FlagMap, Ext: offer.Encode()})
	must(t, k.write((&wire.Control{Op: 0xfd}).Header(), payload(0, 500)))
	for _, area := range []ext.Area{{15, 1, 2, 3}, {200, 3}, {3, 0, 0, 0, 7, 0, 0, 0, 9, 6, 1, 2, 3, 4, 8, 0}, {8, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 3, 1, 1, 1}} {
		h := k.next()
		h.Ext = area
		must(t, k.write(h, area[:]))
		s.expect(k.addr, area[:])
	}
	s.host.wantCounter("recv_unknown_control", 1)
	s.host.wantCounter("conn_reset", 0)
}

func TestAPeerThatBreaksTheProtocolLosesItsLink(t *testing.T) {
	t.Parallel()
	k, s := newScript(t, enginetest.Config{})
	short := (&wire.Control{Op: wire.OpWrite, Seq: 1, Length: 100}).Header()
	short.Len = 0
	for i, h := range []wire.Header{
		{Seq: 1, Len: 0xffff_ffff, SrcPort: 2, DstPort: 4000},
		(&wire.Control{Op: wire.OpAck, Ack: 1 << 63}).Header(),
		(&wire.Control{Op: wire.OpReadReply, Seq: 5}).Header(),
		short,
	} {
		k.dialWith(wire.Header{Seq: 77, Flags: wire.FlagMap, Ext: currentOffer.Encode()})
		_, err := k.conn.Write(h.Append(nil))
		must(t, err)
		s.host.awaitCounter("conn_drop_protocol", uint64(i)+1)
		s.host.awaitCounter("conn_reset", uint64(i)+1)
	}
	s.expectNothing()
}

func TestAKernelsDatagramMayBeAPageOverTheLimit(t *testing.T) {
	t.Parallel()
	k, s := newScript(t, withoutFallback)
	k.dial()
	must(t, k.write(k.next(), payload(1, wire.MaxPayload+4096)))
	s.expect(k.addr, payload(1, wire.MaxPayload+4096))
	s.host.wantCounter("conn_drop_protocol", 0)
}
