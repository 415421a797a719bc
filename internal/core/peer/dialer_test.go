package peer

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/mr"
)

// A void binds nothing, so its tests can share these.
var lower, higher = netip.MustParseAddr("127.0.1.1"), netip.MustParseAddr("127.0.1.2")

// void is a transport whose dials fail with err or, without one, get no answer.
type void struct {
	err          error
	handler      transport.Handler
	opens, dials atomic.Int32
}

func (v *void) open(h transport.Handler) (transport.Transport, error) {
	v.handler = h
	v.opens.Add(1)
	return v, nil
}

func (v *void) Dial(ctx context.Context, _ transport.Route, _ uint8) (transport.Link, error) {
	v.dials.Add(1)
	if v.err != nil {
		return nil, v.err
	}
	<-ctx.Done()
	return nil, ctx.Err()
}

func (*void) Registrar() mr.Registrar { return nil }

func (*void) Close() error { return nil }

// noTask serves a path that never gets a link.
type noTask struct{ path.Task }

func (noTask) ScheduleAfter(time.Duration) {}

func inVoid(t *testing.T, addr netip.Addr, kinds ...transport.Kind) *node {
	return newNode(t, addr, Config{Transports: kinds}, func(shard.Worker) path.Task { return noTask{} })
}

func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func (n *node) wantState(addr netip.Addr, key path.Key, rank int, want dialState) {
	n.t.Helper()
	synctest.Wait()
	got := dialState(255)
	n.ifKnown(ends{name: address.Node{IP: addr}}, func(p *Peer) { got = p.find(key).dialers[rank].state })
	if got != want {
		n.t.Fatalf("the dialer of %+v on transport %d is in state %d, want %d", key, rank, got, want)
	}
}

func TestALesserTransportWaitsForTheHeadStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var rdma, stream void
		n := inVoid(t, lower, transport.RDMA(rdma.open), transport.TCP(stream.open))
		n.ping(higher, 0)
		pass(999 * time.Millisecond)
		n.wantState(higher, path.Key{}, 0, dialling)
		n.wantState(higher, path.Key{}, 1, planned)
		pass(time.Millisecond)
		n.wantState(higher, path.Key{}, 1, dialling)
	})
}

func TestAFailureEndsTheHeadStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rdma, stream := &void{err: syscall.ECONNREFUSED}, new(void)
		n := inVoid(t, lower, transport.RDMA(rdma.open), transport.TCP(stream.open))
		n.ping(higher, 0)
		pass(10 * time.Millisecond)
		n.wantState(higher, path.Key{}, 1, dialling)
		if c := n.States(nil)[0]; c.State != "connecting" || c.ConnectError != "" || c.PeerDown {
			t.Errorf("with a transport still to try, the path is %+v", c)
		}
	})
}

func TestTheLowerAddressWinsARaceOfRequests(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var ofLower, ofHigher void
		a, b := inVoid(t, lower, transport.RDMA(ofLower.open)), inVoid(t, higher, transport.RDMA(ofHigher.open))
		a.ping(higher, 0)
		b.ping(lower, 0)
		synctest.Wait()
		if err := ofLower.handler.Admit(routeTo(higher), 0); !errors.Is(err, errDialRace) {
			t.Errorf("the lower address answered %v", err)
		}
		must(t, ofHigher.handler.Admit(routeTo(lower), 0))
		a.wantState(higher, path.Key{}, 0, dialling)
		b.wantState(lower, path.Key{}, 0, planned)
		pass(acceptPause)
		b.wantState(lower, path.Key{}, 0, dialling)
	})
}

func TestAnotherTypeOfServiceWaitsForItsBase(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stream void
		n := inVoid(t, lower, transport.TCP(stream.open))
		n.ping(higher, 4)
		n.wantState(higher, path.Key{TOS: 4}, 0, awaitingBase)
		n.wantState(higher, path.Key{}, 0, dialling)
	})
}

func TestDiallingEndsWithItsReasonAndThePeerIsForgotten(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stream := &void{err: syscall.ECONNREFUSED}
		n := inVoid(t, lower, transport.TCP(stream.open))
		f := n.ping(higher, 0)
		n.wantState(higher, path.Key{}, 0, planned)
		f.Withdraw(endpoint.Canceled, nil)
		f.Retire()
		pass(maxBackoff)
		n.wantState(higher, path.Key{}, 0, idle)
		n.tick(2 * path.TicksPerTimeout)
		if left := n.States(nil); len(left) > 0 || n.connections.Load() != 0 {
			t.Errorf("%d connections are counted, and these paths are left: %+v", n.connections.Load(), left)
		}
	})
}

func TestAReportPlansNoDial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var stream void
		n := inVoid(t, lower, transport.TCP(stream.open))
		n.with(ends{name: address.Node{IP: higher}}, func(p *Peer) {
			s, err := p.open(path.Key{})
			must(t, err)
			s.restoring = true // a reason to dial that no review has seen
		})
		if c := n.States(nil)[0]; c.State != "connecting" {
			t.Errorf("the path is %s", c.State)
		}
		n.wantState(higher, path.Key{}, 0, idle)
		n.tick(1)
		n.wantState(higher, path.Key{}, 0, dialling)
	})
}

func TestRepeatedDialsShareOneRate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const peers, period = 200, 10 * time.Second
		stream := &void{err: syscall.ECONNREFUSED}
		n := inVoid(t, lower, transport.TCP(stream.open))
		for i := range byte(peers) {
			n.ping(netip.AddrFrom4([4]byte{127, 0, 2, 1 + i}), 0)
		}
		pass(period)
		repeated, want := int(stream.dials.Load())-peers*freeAttempts, int(period/redialInterval)
		if repeated < want || repeated > want+redialBurst {
			t.Errorf("%d dials were repeated in %v, want about %d", repeated, period, want)
		}
		n.stop()
		pass(redialNap)
	})
}

func TestALostTransportIsOpenedAndDialledAgain(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var rdma void
		n := inVoid(t, lower, transport.RDMA(rdma.open))
		n.ping(higher, 0)
		synctest.Wait()
		rdma.handler.Lost(syscall.ENODEV)
		n.wantState(higher, path.Key{}, 0, dialling)
		if opens, dials := rdma.opens.Load(), rdma.dials.Load(); opens != 2 || dials != 2 || n.TransportError("rdma") != nil {
			t.Errorf("it was opened %d times and dialled %d times", opens, dials)
		}
	})
}
