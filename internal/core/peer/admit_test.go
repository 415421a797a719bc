package peer

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/test/testnet"
)

func TestAKnockIsAnsweredByADial(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 2)
	low, high := onTCP(t, addrs[0], Config{}), onTCP(t, addrs[1], Config{})
	high.ping(addrs[0], 0)
	if c := low.awaitUp(1)[0]; c.Link.RemotePort != 16385 || c.Stack != "gords" {
		t.Errorf("the lower address has the link %+v", c)
	}
	must(t, low.Reset(addrs[1], 0))
	low.awaitCounter("conn_up", 2)
	if err := low.Reset(addrs[1], 9); !errors.Is(err, syscall.ENOTCONN) {
		t.Errorf("a reset of no link gave %v", err)
	}
}

func TestFlowsSpreadOverThePathsOfTheirService(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 2)
	a, b := onTCP(t, addrs[0], Config{Paths: 2}), onTCP(t, addrs[1], Config{})
	a.ping(addrs[1], 4)
	second := a.ping(addrs[1], 4)
	// If its first ping leaves on another path, it moves at a tick that finds nothing in flight.
	testnet.WaitFor(t, "the second flow to use its path", func() bool {
		a.Tick()
		must(t, second.Send(&endpoint.Outgoing{To: second.To}, sendq.Ticket{}, path.Mode{}))
		return len(b.States(nil)) == 3
	})
	var keys []path.Key
	for _, c := range b.awaitUp(3) {
		keys = append(keys, path.Key{TOS: c.TOS, Index: c.Path})
	}
	if want := []path.Key{{}, {TOS: 4}, {TOS: 4, Index: 1}}; !slices.Equal(keys, want) {
		t.Errorf("the paths are %v, want %v", keys, want)
	}
}

func TestARefusalIsExplainedAtBothEnds(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 3)
	a := onTCP(t, addrs[0], Config{})
	b := onTCP(t, addrs[1], Config{Allow: []netip.Prefix{netip.PrefixFrom(addrs[2], 32)}})
	a.ping(addrs[1], 0)
	testnet.WaitFor(t, "the reason to be known", func() bool {
		c := a.States(nil)[0]
		return strings.Contains(c.ConnectError, "allow-list") && c.PeerDown
	})
	if refusals := b.Refusals(); len(refusals) != 1 || refusals[0].Peer != addrs[0] || len(b.States(nil)) != 0 {
		t.Errorf("the refusals are %+v, and the paths %+v", refusals, b.States(nil))
	}
}

func TestAConnectionOverTheLimitIsRefused(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 3)
	full := onTCP(t, addrs[2], Config{MaxPeers: 1})
	onTCP(t, addrs[0], Config{}).ping(addrs[2], 0)
	full.awaitUp(1)
	late := onTCP(t, addrs[1], Config{})
	late.ping(addrs[2], 0)
	late.awaitCounter("conn_refused_by_peer", 1)
	if full.counter("conn_drop_peer_limit") == 0 || len(full.States(nil)) != 1 {
		t.Errorf("the paths are %+v", full.States(nil))
	}
}

// kernelStream plays one path of a lower kernel that names it by the source port.
type kernelStream struct {
	*net.TCPConn
	t *testing.T
}

func dialAsKernel(t *testing.T, from, to netip.Addr, named int, answers bool) kernelStream {
	t.Helper()
	for port := 20000 + named; ; port += wire.MaxPaths {
		conn, err := net.DialTCP("tcp", &net.TCPAddr{IP: from.AsSlice(), Port: port}, &net.TCPAddr{IP: to.AsSlice(), Port: 16385})
		if errors.Is(err, syscall.EADDRINUSE) || errors.Is(err, syscall.EADDRNOTAVAIL) {
			continue
		}
		must(t, err)
		k, ended := kernelStream{conn, t}, make(chan struct{})
		t.Cleanup(func() {
			_ = conn.Close()
			<-ended
		})
		must(t, conn.SetDeadline(time.Now().Add(testnet.Patience)))
		_, err = conn.Write(append((&wire.Header{Flags: wire.FlagMap, Len: cong.Size}).Append(nil), make([]byte, cong.Size)...))
		must(t, err)
		go func() {
			defer close(ended)
			if answers {
				k.answerPings()
			}
		}()
		return k
	}
}

// answerPings leaves probes alone, so that the test says when the kernel's kind is known.
func (k kernelStream) answerPings() {
	raw := make([]byte, wire.HeaderLen)
	for seq := uint64(1); ; seq++ {
		if _, err := io.ReadFull(k, raw); err != nil {
			return
		}
		var h wire.Header
		h.Parse(raw)
		_, _ = io.CopyN(io.Discard, k, int64(h.Len))
		if !h.IsMap() && h.DstPort == wire.PingPort && h.SrcPort != wire.ProbePort {
			_, _ = k.Write((&wire.Header{Seq: seq, DstPort: h.SrcPort}).Append(nil))
		}
	}
}

func (k kernelStream) probe() {
	area, err := (&ext.Headers{Present: ext.Types(0).With(ext.TypePaths).With(ext.TypePathIndex), Paths: wire.MaxPaths}).Encode()
	must(k.t, err)
	_, err = k.Write((&wire.Header{Seq: 1 << 20, SrcPort: wire.ProbePort, Ext: area}).Append(nil))
	must(k.t, err)
}

func namedPaths(states []snapshot.ConnectionState) (named []uint16) {
	for _, c := range states {
		named = append(named, c.Link.RemotePort%wire.MaxPaths)
	}
	return named
}

func TestAKernelsStreamsKeepTheirPathsInWhateverOrderTheyCome(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 2)
	n := onTCP(t, addrs[1], Config{})
	var streams []kernelStream
	order := testnet.Rand(t).Perm(wire.MaxPaths)
	for _, named := range order {
		k := dialAsKernel(t, addrs[0], addrs[1], named, true)
		streams = append(streams, k)
		n.awaitUp(len(streams))
		if named == 0 {
			k.probe()
			n.awaitCounter("send_pong", 1)
		}
	}
	before := namedPaths(n.awaitUp(wire.MaxPaths))
	if resets := n.counter("conn_reset"); resets != 0 {
		t.Fatalf("in the order %v, %d streams were dropped", order, resets)
	}

	for _, k := range streams {
		must(t, k.Close())
	}
	n.awaitCounter("conn_reset", wire.MaxPaths)
	for _, named := range slices.Backward(order) {
		dialAsKernel(t, addrs[0], addrs[1], named, true)
	}
	if after := namedPaths(n.awaitUp(wire.MaxPaths)); !slices.Equal(before, after) {
		t.Errorf("our paths had the kernel's %v, and then %v", before, after)
	}
}

func TestAKernelsSlowStreamIsNotReplacedByAnotherPaths(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 2)
	n := onTCP(t, addrs[1], Config{})
	dialAsKernel(t, addrs[0], addrs[1], 5, false)
	n.awaitUp(1)
	dialAsKernel(t, addrs[0], addrs[1], 2, false)
	n.awaitCounter("conn_up", 2)
	if resets := n.counter("conn_reset"); resets != 0 {
		t.Errorf("%d streams were dropped", resets)
	}
}

func TestAHostThatMovesFromTheKernelToGordsHasRestarted(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 2)
	n := onTCP(t, addrs[1], Config{})
	k := dialAsKernel(t, addrs[0], addrs[1], 0, true)
	if c := n.awaitUp(1)[0]; c.Stack != "kernel" {
		t.Errorf("the peer is shown as %q", c.Stack)
	}
	must(t, k.Close())
	onTCP(t, addrs[0], Config{}).ping(addrs[1], 0)
	n.awaitCounter("conn_peer_restarted", 1)
	if c := n.awaitUp(1)[0]; c.Stack != "gords" || len(n.States(nil)) != 1 {
		t.Errorf("the paths are %+v", n.States(nil))
	}
}
