//go:build linux && !gords_portable

package client

import (
	"bytes"
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/gords/gords/internal/attach/direct"
	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/testnet"
)

// stall holds the node's table of regions, so that a call which needs it is
// accepted and not answered, as when the node is stopped in the middle of it.
func (h *host) stall(t *testing.T) (resume func()) {
	const owner = 1
	table, held, released := h.node.Regions(), make(chan struct{}), make(chan struct{})
	cookie, err := table.Register(owner, make([]byte, 1), mr.RemoteRead, true)
	check(t, err)
	table.OnSpend(owner, func(mr.Cookie) { close(held); <-released })
	go table.Retire(owner, cookie.Key())
	<-held
	resume = sync.OnceFunc(func() { close(released) })
	t.Cleanup(resume)
	return resume
}

func (h *host) regions() int { return len(h.node.Regions().Regions(0, 1<<32-1)) }

func soon(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

func TestRegionOfAnAbandonedCallIsFreed(t *testing.T) {
	t.Parallel()
	h := newHost(t)
	p := h.dial(t)
	resume := h.stall(t)
	if _, err := p.Map(soon(t), 0, p.Addr(), arena.Region{Data: make([]byte, 8), Size: 8, Access: mr.RemoteRead}); !errors.Is(err, context.DeadlineExceeded) {
		t.Fatalf("Map = %v", err)
	}
	resume()
	testnet.WaitFor(t, "the late calls to end", func() bool { return p.current.Load().overdue.Load() == 0 })
	if mustEcho(t, p); h.regions() != 0 || p.lender.Lending() {
		t.Errorf("%d regions remain, and lending is %v", h.regions(), p.lender.Lending())
	}
}

func TestAbandonedSendThatTheNodeRefusesIsReported(t *testing.T) {
	t.Parallel()
	h := newHost(t)
	p := h.dial(t)
	resume := h.stall(t)
	m := datagram(p, nil, endpoint.Notify)
	m.Cookie, m.Token = 7, 9 // the node looks the cookie up
	testnet.WaitFor(t, "the node to accept the call", func() bool { return p.Send(soon(t), m) == nil })
	resume()
	want := endpoint.Notification{Peer: p.Addr(), Token: 9, Status: endpoint.Undelivered}
	if n, err := p.RecvNotification(patient(t), 0); err != nil || n != want {
		t.Errorf("got %+v, %v", n, err)
	}
}

func TestMemoryIsTakenFromANodeThatDoesNotAnswer(t *testing.T) {
	t.Parallel()
	h := newHost(t)
	p := h.dial(t)
	p.revokeAfter, p.closeMargin = time.Millisecond, time.Millisecond
	check(t, p.Set(endpoint.Linger, 0))
	var bufs, views [2][]byte
	var cookies [2]mr.Cookie
	for i := range bufs {
		var err error
		bufs[i], err = arena.Alloc(1 << 16)
		check(t, err)
		cookies[i], err = p.Register(bufs[i], mr.RemoteWrite, false)
		check(t, err)
		views[i], err = h.node.Regions().Resolve(p.Addr().Port, cookies[i], 0, len(bufs[i]), mr.RemoteWrite)
		check(t, err)
	}
	resume := h.stall(t)
	check(t, p.Unregister(cookies[0]))
	if views[0][1] = 1; bufs[0][1] != 0 {
		t.Error("the node reaches a region after Unregister")
	}
	views[1][0] = 1
	if _, err := p.Close(); !errors.Is(err, control.ErrFrozen) {
		t.Errorf("Close = %v", err)
	}
	if views[1][1] = 1; !bytes.HasPrefix(bufs[1], []byte{1, 0}) {
		t.Errorf("after Close the region starts with %v", bufs[1][:2])
	}
	check(t, errors.Join(arena.Free(bufs[0]), arena.Free(bufs[1])))
	resume()
	testnet.WaitFor(t, "the node to let go", p.current.Load().settled.Load)
	if _, _, shared := arena.Find(bufs[1]); !shared {
		t.Error("the freed pages stay private")
	}
}

func TestOnlyOneOfManyReceiversListensToTheBell(t *testing.T) {
	const receivers = 100
	p, ctx := newHost(t).dial(t), patient(t)
	sources := make(chan address.Socket)
	for range receivers {
		go func() {
			r, _ := p.Recv(ctx, endpoint.Payload{}, 0)
			sources <- r.From
		}()
	}
	for left := receivers; left > 0; left-- {
		testnet.WaitFor(t, "the receivers to queue", func() bool {
			// All wait on the port, and all but the one that listens do so twice.
			return p.waiters[shm.TopicDatagram].Len() == 1 && p.waiters[shm.TopicPort].Len() == 2*left-1
		})
		if check(t, p.Send(ctx, datagram(p, nil, 0))); <-sources != p.Addr() {
			t.Fatal("a receiver failed")
		}
	}
}

func TestStopDeliversWhatWasStillInANeighboursRing(t *testing.T) {
	h := newHost(t)
	sender, receiver := h.dial(t), h.dial(t)
	mustSend(t, sender, receiver, "first")
	a := sender.current.Load()
	testnet.WaitFor(t, "the session to sleep", func() bool { return a.shared.Asleep.Load() != 0 && a.shared.SendTail.Load() == a.out.Position })
	sender.sendMu.Lock()
	for range direct.AskSoon - 1 { // without ringing
		a.write(a.destinations.to(new(shm.Pack(receiver.Addr()))), &endpoint.Payload{}, 0)
	}
	a.out.Publish()
	sender.sendMu.Unlock()
	h.server.Close()
	mustReceive(t, sender, receiver, "first")
	for range direct.AskSoon - 1 {
		mustReceive(t, sender, receiver, "")
	}
}
