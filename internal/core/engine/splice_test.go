package engine_test

import (
	"context"
	"sync"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

// unticked keeps the slow clock still, so that a slow machine too reaches bulk.
var unticked = enginetest.Config{PeerTimeout: time.Hour}

func startUnticked(t *testing.T) *socket {
	config := unticked
	config.Addr = testnet.Addr(t)
	return startSocket(t, config)
}

// startFreezable is startUnticked for a node that reads nothing while frozen is locked.
func startFreezable(t *testing.T, frozen *sync.RWMutex) *socket {
	config := unticked
	config.Addr = testnet.Addr(t)
	config.TCP = func(h transport.Handler) (transport.Transport, error) {
		listener, err := tcp.Listen(tcp.Config{Addr: config.Addr}, freezingHandler{h, frozen})
		return freezingTransport{listener, frozen}, err
	}
	return startSocket(t, config)
}

type freezingHandler struct {
	transport.Handler
	frozen *sync.RWMutex
}

func (h freezingHandler) Accept(link transport.Link) { h.Handler.Accept(freezingLink{link, h.frozen}) }

type freezingTransport struct {
	transport.Transport
	frozen *sync.RWMutex
}

func (f freezingTransport) Dial(ctx context.Context, route transport.Route, tos uint8) (transport.Link, error) {
	link, err := f.Transport.Dial(ctx, route, tos)
	return freezingLink{link, f.frozen}, err
}

type freezingLink struct {
	transport.Link
	frozen *sync.RWMutex
}

func (l freezingLink) Read(bufs [][]byte) (int, error) {
	l.frozen.RLock()
	defer l.frozen.RUnlock()
	return l.Link.Read(bufs)
}

func (h *host) spliced() uint64 { return h.State(false).Counters["tcp_spliced_bytes"] }

// sendBulk sends enough for the link to get a splice pool.
func sendBulk(t *testing.T, from, to *socket) {
	t.Helper()
	greet(from, to)
	startStreams(t, stream{from, to, 16, []int{mebibyte}})()
}

func TestSplicedDatagramsSurviveCuts(t *testing.T) {
	t.Parallel()
	random := testnet.Rand(t)
	p, b, a := relayedPair(t, unticked) // the relay hides Splice from the end that dials
	for range 3 {
		before, resets := a.host.spliced(), a.host.counter("conn_reset")
		p.higher.inject(fault{after: 12*mebibyte + random.IntN(mebibyte), action: cut})
		startStreams(t, stream{a, b, 40, []int{mebibyte, 5, 256 << 10, 700_001, mebibyte - 1}})()
		a.host.wantCounter("conn_reset", resets+1)
		if a.host.spliced() == before {
			t.Error("nothing was spliced")
		}
	}
	a.host.awaitCounter("send_retransmitted", 1)
}

func TestPagesOfACanceledDatagramStayAsTheyAreUntilThePeerReadsThem(t *testing.T) {
	t.Parallel()
	const size = 256 << 10
	for name, meanwhile := range map[string]func(t *testing.T, a, b *socket){
		"the peer is sent more": func(t *testing.T, a, b *socket) {
			testnet.WaitFor(t, "the queue to let go of it", func() bool { return a.host.connection(b.host.addr).Unacknowledged == 0 })
			a.send(b.Addr(), payload(2, size))
		},
		"another peer takes the pool": func(t *testing.T, a, _ *socket) {
			a.host.Tick()
			a.host.Tick()
			sendBulk(t, a.host.bind(0), startUnticked(t))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var frozen sync.RWMutex
			a, b := startUnticked(t), startFreezable(t, &frozen)
			must(t, b.Set(endpoint.ReadBuffer, 64*mebibyte)) // after congestion, the sender would wait for a grant
			sendBulk(t, a, b)
			testnet.WaitFor(t, "the last write to be counted", func() bool { return !a.host.connection(b.host.addr).Sending })
			frozen.Lock()
			thaw := sync.OnceFunc(frozen.Unlock)
			defer thaw()
			before := a.host.spliced()
			a.send(b.Addr(), payload(1, size))
			testnet.WaitFor(t, "the socket to take the pages", func() bool {
				return a.host.spliced() == before+size && !a.host.connection(b.host.addr).Sending
			})
			must(t, a.Cancel(b.Addr()))
			meanwhile(t, a, b)
			thaw()
			b.expect(a.Addr(), payload(1, size))
		})
	}
}

func TestSplicePoolsAreFewAndEndWithTheirTraffic(t *testing.T) {
	t.Parallel()
	a := startUnticked(t)
	wantSplicePools := func(want int, when string) {
		t.Helper()
		if got := a.host.SplicePools(); got != want {
			t.Fatalf("%s there are %d pools, want %d", when, got, want)
		}
	}
	b := startUnticked(t)
	greet(a, b)
	startStreams(t, stream{a, b, 4, []int{mebibyte}})()
	wantSplicePools(0, "after a few datagrams")
	sendBulk(t, a, b)
	for range 4 {
		sendBulk(t, a, startUnticked(t))
	}
	wantSplicePools(4, "after bulk to five peers")
	must(t, a.host.Reset(b.host.addr, 0))
	wantSplicePools(3, "after a reset")
	a.host.Tick()
	wantSplicePools(3, "after a busy tick")
	a.host.Tick()
	wantSplicePools(0, "after an idle tick")
}
