package engine_test

import (
	"context"
	"fmt"
	"net/netip"
	"runtime"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/rds/tcp"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

// absentPeer returns one of many addresses that no test listens on.
func absentPeer(i int) address.Socket {
	return address.Socket{IP: netip.AddrFrom4([4]byte{198, 18, byte(i >> 8), byte(i)}), Port: 4000}
}

// refusing is a transport that finds nobody at those addresses, without trying.
type refusing struct {
	transport.Transport
	dials *atomic.Int64
}

func (r refusing) Dial(ctx context.Context, route transport.Route, tos uint8) (transport.Link, error) {
	if route.Remote.Addr().IsLoopback() {
		return r.Transport.Dial(ctx, route, tos)
	}
	r.dials.Add(1)
	return nil, fmt.Errorf("dial %v: %w", route.Remote, syscall.ECONNREFUSED)
}

func startRefusing(t *testing.T, addr netip.Addr, dials *atomic.Int64) *socket {
	s := startSocket(t, enginetest.Config{Addr: addr, TCP: func(h transport.Handler) (transport.Transport, error) {
		inner, err := tcp.Listen(tcp.Config{Addr: addr}, h)
		return refusing{inner, dials}, err
	}})
	s.set(endpoint.Linger, 0)
	return s
}

func heapInUse() int64 {
	var m runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

// It runs alone, since it measures the heap.
func TestAbsentPeersAreSmallAndShareOneRateOfDials(t *testing.T) {
	const peers, free, perSecond, burst = 2000, 3, 40, 20
	var dials atomic.Int64
	addrs := testnet.Addrs(t, 3)
	s, before, began := startRefusing(t, addrs[0], &dials), heapInUse(), time.Now()
	returning, fresh := address.Socket{IP: addrs[1], Port: 4000}, startSocket(t, enginetest.Config{Addr: addrs[2]})
	for i := range peers {
		s.send(absentPeer(i), nil)
	}
	s.send(returning, nil)
	testnet.WaitFor(t, "the rate limit to be in use", func() bool {
		return dials.Load() > peers*free+burst && s.host.connection(returning.IP).Attempts >= free
	})
	if each := (heapInUse() - before) / peers; each > 8<<10 {
		t.Errorf("an absent peer takes %d bytes", each)
	}

	// The queue of dials is longer than a test may wait.
	greet(s.host.bind(0), fresh)
	back := startSocket(t, enginetest.Config{Addr: returning.IP})
	back.send(s.Addr(), nil)
	back.expect(s.Addr(), nil)
	took := time.Since(began)
	if got, most := dials.Load(), peers*free+burst+int64(perSecond*took.Seconds()); got > most || got > peers*(free+1)-100 {
		t.Errorf("%d dials in %v, want at most %d", got, took, most)
	}
}

func TestAPeerIsNotDialledForWithdrawnDatagrams(t *testing.T) {
	t.Parallel()
	var dials atomic.Int64
	s := startRefusing(t, testnet.Addr(t), &dials)
	s.send(absentPeer(1), nil)
	s.host.awaitCounter("conn_dial_failed", 1)
	must(t, s.Cancel(absentPeer(1)))
	if c := s.host.connection(absentPeer(1).IP); c.State != "down" {
		t.Errorf("the connection is %s", c.State)
	}
}
