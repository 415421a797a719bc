//go:build linux && !gords_portable

package limittest

import (
	"encoding/binary"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// reservations is how many of the largest datagrams may be half received.
const reservations = 128

func TestPeerThatIgnoresTheMapStopsAtTheHardLimit(t *testing.T) {
	t.Parallel()
	for name, size := range map[string]int{"empty": 0, "small": 1000, "largest": rds.MaxDatagram} {
		t.Run(name, func(t *testing.T) {
			ips := testnet.Addrs(t, 3)
			n := startNode(t, ips[2], nil)
			n.socket(unreadPort)
			gordsPeer(t, ips[0], ips[2], 0).flood(size, unreadPort)
			n.await("recv_deferred", 10)
			if unread := n.state().Sockets[0].Unread; unread < hardLimit || unread >= hardLimit+wire.HeaderLen+size {
				t.Errorf("%d bytes are queued, want the first datagram past %d", unread, hardLimit)
			}
			deliver(t, startNode(t, ips[1], nil).socket(0), n.socket(0), rds.MaxDatagram)
		})
	}
}

func TestKernelsStopAtTheHardLimitTogetherAndLoseNothing(t *testing.T) {
	t.Parallel()
	const kernels, size = 20, 4000
	ips := testnet.Addrs(t, kernels+1)
	n := startNode(t, ips[kernels], nil)
	sink := n.socket(unreadPort)
	for _, ip := range ips[:kernels] {
		kernelPeer(t, ip, n.IP()).flood(size, unreadPort)
	}
	n.await("recv_link_paused", kernels)
	// Each link may have been in the middle of one datagram.
	if unread := n.state().Sockets[0].Unread; unread > hardLimit+kernels*(wire.HeaderLen+size) {
		t.Errorf("%d bytes are queued, over the limit of %d", unread, hardLimit)
	}

	last, ctx := map[netip.Addr]uint64{}, patient(t)
	m := rds.Message{Data: make([]byte, 8)}
	for i := 0; i < 3*hardLimit/size || len(last) < kernels; i++ {
		must(t, sink.RecvMsg(ctx, &m))
		if last[m.Addr.IP]++; binary.BigEndian.Uint64(m.Data) != last[m.Addr.IP] {
			t.Fatalf("got datagram %d from %v, want %d", binary.BigEndian.Uint64(m.Data), m.Addr, last[m.Addr.IP])
		}
	}
}

func TestMoreLargeDatagramsThanFitTakeTurnsAndAllArrive(t *testing.T) {
	t.Parallel()
	const peers = reservations + 12
	ips := testnet.Addrs(t, peers+2)
	n := startNode(t, ips[peers+1], &rds.Config{PeerTimeout: time.Hour})
	sink, other := n.socket(unreadPort), n.socket(0)
	var links []*rawPeer
	for i, ip := range ips[:peers] {
		links = append(links, gordsPeer(t, ip, n.IP(), 0))
		links[i].send(links[i].datagrams(1, rds.MaxDatagram, unreadPort)[:100])
		testnet.WaitFor(t, "the header to be read", func() bool {
			s := n.state()
			return len(s.Connections) > i && s.Connections[i].Link.DataRemain > 0 || i >= reservations && int(s.Counters["recv_link_starved"]) > i-reservations
		})
	}
	deliver(t, startNode(t, ips[peers], nil).socket(0), other, 16<<10)

	rest := make([]byte, wire.HeaderLen+rds.MaxDatagram-100)
	for i, link := range links {
		link.send(rest)
		m := rds.Message{Data: make([]byte, 8)}
		if must(t, sink.RecvMsg(patient(t), &m)); m.Size != rds.MaxDatagram || m.Addr.IP != ips[i] || binary.BigEndian.Uint64(m.Data) != 1 {
			t.Fatalf("got %d bytes %x from %v", m.Size, m.Data, m.Addr)
		}
	}
	if counters := n.state().Counters; counters["conn_reset"] != 0 || counters["recv_link_starved"] != peers-reservations {
		t.Errorf("got %v", counters)
	}
}

func TestStalledDatagramsGiveWayToAGoodPeer(t *testing.T) {
	t.Parallel()
	const peers = reservations + 12
	ips := testnet.Addrs(t, peers+2)
	n := startNode(t, ips[peers+1], nil)
	for _, ip := range ips[:peers] {
		gordsPeer(t, ip, n.IP(), 0).send((&wire.Header{Seq: 1, Len: rds.MaxDatagram, SrcPort: 9, DstPort: unreadPort}).Append(nil))
	}
	n.await("recv_link_starved", 1)
	deliver(t, startNode(t, ips[peers], nil).socket(0), n.socket(0), rds.MaxDatagram)
	n.await("conn_drop_slow_frame", 1)
}

func TestPingsOfAPeerThatNeverAcknowledgesAreDropped(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	n := startNode(t, ips[1], nil)
	peer := gordsPeer(t, ips[0], ips[1], 0)
	peer.send(peer.datagrams(5000, 0, wire.PingPort))
	n.await("recv_ping", 5000)
	if counters := n.state().Counters; counters["send_pong"] != 4096 || counters["send_drop_pong"] != 5000-4096 {
		t.Errorf("got %v", counters)
	}
}

func (n node) awaitViolation(want string) {
	n.t.Helper()
	n.await("conn_drop_protocol", 1)
	if why := n.state().Connections[0].DropReason; !strings.Contains(why, want) {
		n.t.Errorf("the link was dropped with %q, want %q", why, want)
	}
}

func TestPeerThatNeverConfirmsRefusalsIsDropped(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	n := startNode(t, ips[1], nil)
	// The pings keep the refusals from merging into one run.
	gordsPeer(t, ips[0], ips[1], 0).flood(0, unreadPort, wire.PingPort)
	n.awaitViolation("has not confirmed 65536")
}

func TestPeerThatListsRangesWronglyIsDropped(t *testing.T) {
	t.Parallel()
	const size = 4096
	for violation, c := range map[string]struct{ offset, count, repeats int }{
		"does not fit the ranges": {size, 1, 1},
		"more than 512 ranges":    {0, wire.MaxRanges + 1, 1},
		"more than 4096 reads":    {0, wire.MaxRanges, 30},
	} {
		ips := testnet.Addrs(t, 2)
		n := startNode(t, ips[1], nil)
		cookie, err := n.socket(unreadPort).Register(rds.Region{Data: make([]byte, size), Access: rds.RemoteRead})
		must(t, err)
		frames := (&wire.Control{Op: wire.OpRanges, Length: c.count * wire.RangeLen}).Append(nil)
		for range c.count {
			frames = wire.Range{Offset: uint32(c.offset), Size: 1024}.Append(frames)
		}
		for seq := range uint64(c.repeats) {
			read := wire.Control{Op: wire.OpReadPiece, Code: wire.ListedPiece, Seq: seq + 1, Port: unreadPort, Value: uint64(cookie), End: 1024}
			frames = wire.Operands{Operand: uint64(c.count) * 1024}.Append(read.Append(frames))
		}
		gordsPeer(t, ips[0], ips[1], 0).send(frames)
		n.awaitViolation(violation)
	}
}

func TestPeerThatAsksForTooManyReadsIsDropped(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	n := startNode(t, ips[1], nil)
	cookie, err := n.socket(unreadPort).Register(rds.Region{Data: make([]byte, rds.MaxDatagram), Access: rds.RemoteRead})
	must(t, err)
	var requests []byte
	for seq := range uint64(100) {
		requests = (&wire.Control{Op: wire.OpRead, Seq: seq + 1, Port: unreadPort, Value: uint64(cookie), Length: rds.MaxDatagram}).Append(requests)
	}
	gordsPeer(t, ips[0], ips[1], 0).send(requests)
	n.awaitViolation("more than 4096 reads or 16777216 bytes")
}
