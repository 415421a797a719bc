package stream

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testdaemon"
	"github.com/gords/gords/test/testnet"
)

// closeIdle closes the sockets that wait for another dial.
func closeIdle() {
	shared.Lock()
	all := slices.Collect(maps.Values(shared.places))
	shared.Unlock()
	for _, s := range all {
		s.closeIfUnused()
	}
}

func TestDialWithNoAddressUsesANodeOrOneClient(t *testing.T) {
	if !testnet.Isolated(t) {
		return
	}
	l, err := Listen("127.0.0.2:4000")
	must(t, err)
	defer l.Close()
	caller := func() rds.Addr {
		a, err := Dial(sessiontest.Context(t), "", "127.0.0.2:4000")
		must(t, err)
		b, err := l.Accept()
		must(t, errors.Join(err, a.Close(), b.Close()))
		return b.(*conn).session.Remote()
	}
	if first, second := caller(), caller(); !first.Node.IsDrawn() || first != second {
		t.Errorf("one stream came from %v, and the next from %v", first, second)
	}
	node, err := rds.NewNode("127.0.0.1", nil) // the client has left the address free
	must(t, err)
	defer node.Close()
	closeIdle()
	if from := caller(); from.Node != 0 || from.IP != node.IP() {
		t.Errorf("beside a node, a stream came from %v", from)
	}
}

func TestStoppedRdsdHoldsUpOnlyItsOwnDials(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	daemon := testdaemon.Start(t, testdaemon.Build(t), ip)
	server := newSide(t, sessiontest.Node(t), 0, Config{})
	daemon.Signal(testnet.SIGSTOP)
	ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	_, err := Dial(ctx, ip.String(), server.Addr().String())
	wantError(t, err, context.DeadlineExceeded)
	c, err := Dial(sessiontest.Context(t), testnet.Addr(t).String(), server.Addr().String())
	must(t, err)
	must(t, c.Close())

	daemon.Signal(testnet.SIGCONT)
	c, err = Dial(sessiontest.Context(t), ip.String(), server.Addr().String())
	must(t, err)
	must(t, c.Close())
}

func TestAcceptedStreamHasItsCallersCertificate(t *testing.T) {
	t.Parallel()
	ca, ips := testcert.New(t), testnet.Addrs(t, 2)
	secure := ca.Config(ips[0])
	client := newSide(t, sessiontest.NodeAt(t, ips[0], rds.Config{TLS: secure}), 0, Config{})
	server := newSide(t, sessiontest.NodeAt(t, ips[1], rds.Config{TLS: ca.Config(ips[1])}), 0, Config{})
	server.listener = TCPListener(server.listener)
	a, b := connect(t, client, server)
	if !Certificate(b).Equal(secure.Certificates[0].Leaf) || Certificate(a) != nil || b.RemoteAddr().(*net.TCPAddr).AddrPort() != client.Addr().AddrPort() {
		t.Errorf("%v has the certificate %v", b.RemoteAddr(), Certificate(b))
	}
}

func TestStatsFollowTheStreams(t *testing.T) {
	t.Parallel()
	client, server := twoSides(t, Config{})
	a, b := connect(t, client, server)
	must(t, errors.Join(a.Close(), b.Close()))
	a, _ = connect(t, client, server)
	server.socket.Close()
	wantRest(t, a, "", syscall.ECONNRESET)
	_, err := client.Dial(sessiontest.Context(t), server.Addr().String())
	wantError(t, err, syscall.ECONNREFUSED)
	got := client.Stats()
	if got.Stray = 0; got != (Stats{Dialed: 2, Open: 1, DialsRefused: 1, Reset: 1}) {
		t.Errorf("the client counts %+v", got)
	}
	if got := server.Stats(); got.Accepted != 2 || got.Open != 1 || len(server.ports) != 1 {
		t.Errorf("the server counts %+v, and has the ports %v", got, server.ports)
	}
}

// finalWindow plays two seconds of a transfer, in virtual time.
func finalWindow(roundTrip time.Duration, bytesPerMilli, readSize int) uint64 {
	w, now := window{granted: firstWindow, size: firstWindow}, time.Duration(0)
	clock := func() time.Duration { return now }
	limit, grants := w.granted, map[time.Duration]uint64{}
	for ; now < 2*time.Second; now += time.Millisecond {
		limit = max(limit, grants[now])
		w.receive(min(bytesPerMilli, int(limit-w.received)), clock)
		for w.consumed < w.received {
			if grant := w.consume(min(readSize, int(w.received-w.consumed)), clock); grant != 0 {
				grants[now+roundTrip] = grant
			}
		}
	}
	return w.size
}

func TestWindowStaysSmallWhereTheLinkNeedsNoMore(t *testing.T) {
	w, now := window{granted: firstWindow, size: firstWindow}, time.Duration(0)
	clock := func() time.Duration { return now }
	for ; now < time.Second; now += 100 * time.Microsecond { // 320 MB/s, and grants take effect at once
		w.receive(min(32<<10, int(w.granted-w.received)), clock)
		w.consume(int(w.received-w.consumed), clock)
	}
	if w.size != cachedWindow {
		t.Errorf("the window is %d, want %d", w.size, cachedWindow)
	}
}

func TestWindowFollowsTheLinkAndNotTheReads(t *testing.T) {
	for _, readSize := range []int{512, 32 << 10, 1 << 20} {
		for _, roundTrip := range []time.Duration{time.Millisecond, 100 * time.Millisecond} {
			if size := finalWindow(roundTrip, 1<<20, readSize); size != maxWindow {
				t.Errorf("reads of %d bytes on a fast link of %v give a window of %d", readSize, roundTrip, size)
			}
			if size := finalWindow(roundTrip, 500, readSize); size > 4*firstWindow {
				t.Errorf("reads of %d bytes on a slow link of %v give a window of %d", readSize, roundTrip, size)
			}
		}
	}
}
