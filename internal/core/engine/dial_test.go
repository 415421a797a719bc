package engine_test

import (
	"context"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

// outage is a network on which every dial fails, and a poller with no links.
type outage struct {
	transport.Poller
	interrupt chan struct{}
	alarm     *time.Timer
	err       error
	handler   transport.Handler
	mu        sync.Mutex
	dials     []time.Time
}

func newOutage(err error) *outage {
	return &outage{interrupt: make(chan struct{}, 1), alarm: time.NewTimer(time.Hour), err: err}
}

func (o *outage) open(h transport.Handler) (transport.Transport, error) {
	o.handler = h
	return outageTransport{o}, nil
}

// dialsWithin lets virtual time pass, and returns when the dials so far were made.
func (o *outage) dialsWithin(d time.Duration) []time.Time {
	time.Sleep(d)
	synctest.Wait()
	o.mu.Lock()
	defer o.mu.Unlock()
	return slices.Clone(o.dials)
}

func (o *outage) Dial(context.Context, transport.Route, uint8) (transport.Link, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.dials = append(o.dials, time.Now())
	return nil, o.err
}

type outageTransport struct{ *outage }

func (outageTransport) Registrar() mr.Registrar { return nil }
func (outageTransport) Close() error            { return nil }

func (o *outage) Wait(ids []int32) []int32 { <-o.interrupt; return ids }
func (*outage) Poll(ids []int32) []int32   { return ids }
func (*outage) Arm(bool)                   {}
func (*outage) Mute()                      {}
func (o *outage) SetAlarm(d time.Duration) { o.alarm.Reset(d) }
func (o *outage) AwaitAlarm()              { <-o.alarm.C }
func (*outage) Close()                     {}

func (o *outage) Interrupt() {
	select {
	case o.interrupt <- struct{}{}:
	default:
	}
}

func TestRedialsSpreadOutAndNeverStop(t *testing.T) {
	t.Parallel()
	seed := testnet.Seed(t)
	synctest.Test(t, func(t *testing.T) {
		const nodes, backoffCap, slot = 200, time.Second, 100 * time.Millisecond
		start := time.Now()
		var all []*outage
		for i := range nodes {
			o := newOutage(syscall.ECONNREFUSED)
			all = append(all, o)
			s := startSocket(t, enginetest.Config{
				Addr: netip.AddrFrom4([4]byte{127, 0, 1, byte(1 + i)}), Poller: o, TCP: o.open, Seed: seed + uint64(i),
			})
			must(t, s.Send(t.Context(), datagram(address.SocketFrom(netip.MustParseAddrPort("127.0.2.1:4000")), nil)))
		}
		time.Sleep(time.Minute)

		crowd := map[time.Duration]int{}
		for _, o := range all {
			dials, last := o.dialsWithin(0), start
			for _, at := range append(dials, time.Now()) {
				if at.Sub(last) > backoffCap {
					t.Fatalf("a node did not dial for %v", at.Sub(last))
				}
				last = at
			}
			for _, at := range dials {
				crowd[at.Sub(start).Truncate(slot)]++
			}
		}
		for at, dials := range crowd {
			if at > 5*time.Second && dials > nodes/3 {
				t.Errorf("%d of %d nodes dialled within %v at %v", dials, nodes, slot, at)
			}
		}
	})
}

// An outage binds nothing, so its tests can share these.
var lowerAddr, higherAddr = netip.MustParseAddr("127.0.1.1"), netip.MustParseAddr("127.0.1.2")

func TestOnlyAKnockMayBeAbortedWithoutFailing(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		from, to netip.Addr
		err      error
		fails    bool
	}{
		{higherAddr, lowerAddr, syscall.ECONNRESET, false},
		{higherAddr, lowerAddr, syscall.EPIPE, false},
		{higherAddr, lowerAddr, syscall.ECONNREFUSED, true},
		{lowerAddr, higherAddr, syscall.ECONNRESET, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			o := newOutage(c.err)
			s := startSocket(t, enginetest.Config{Addr: c.from, Poller: o, TCP: o.open, Seed: testnet.Seed(t)})
			s.send(address.Socket{IP: c.to, Port: 4000}, nil)
			dials := len(o.dialsWithin(time.Second))
			if failed := s.host.counter("conn_dial_failed") > 0; dials < 2 || failed != c.fails {
				t.Errorf("%v, with %v: after %d dials, a failure is counted: %v", c.from, c.err, dials, failed)
			}
		})
	}
}

// Linux drops an established queue pair when another request comes.
func TestNoQueuePairIsDialledWhileAnAcceptedOneComesUp(t *testing.T) {
	t.Parallel()
	for from, to := range map[netip.Addr]netip.Addr{lowerAddr: higherAddr, higherAddr: lowerAddr} {
		synctest.Test(t, func(t *testing.T) {
			tcp, rdma := newOutage(syscall.ECONNREFUSED), newOutage(syscall.ECONNREFUSED)
			s := startSocket(t, enginetest.Config{Addr: from, Poller: tcp, TCP: tcp.open, RDMA: rdma.open, Seed: testnet.Seed(t)})
			s.send(address.Socket{IP: to, Port: 4000}, nil)
			before := len(rdma.dialsWithin(time.Second))
			must(t, rdma.handler.Admit(routeTo(to), 0))
			during := len(rdma.dialsWithin(1900 * time.Millisecond))
			after := len(rdma.dialsWithin(time.Second)) // the accepted one never came up
			if before == 0 || during != before || after == during {
				t.Errorf("%v had dialled %d times before it accepted, %d times 1.9 s later, and then %d times", from, before, during, after)
			}
		})
	}
}

func TestManyNodesReturnToAPeerAfterItsOutage(t *testing.T) {
	t.Parallel()
	addrs := testnet.Addrs(t, 21)
	server := address.Socket{IP: addrs[10], Port: 4000}
	var clients []*socket
	for _, addr := range slices.Delete(addrs, 10, 11) {
		s := startSocket(t, enginetest.Config{Addr: addr})
		s.send(server, nil)
		clients = append(clients, s)
	}
	clients[len(clients)-1].host.awaitCounter("conn_dial_failed", 7)
	s := startSocket(t, enginetest.Config{Addr: server.IP})
	for _, client := range clients {
		client.flush()
	}
	s.host.wantCounter("recv_queued", uint64(len(clients)))
}

func routeTo(peer netip.Addr) transport.Route {
	return transport.Route{Remote: netip.AddrPortFrom(peer, 0)}
}
