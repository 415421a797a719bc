//go:build linux && !gords_portable

package client

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/test/testnet"
)

// Senders share one socket and keep being interrupted. Exactly the datagrams whose
// send succeeded must arrive, in order, whichever path each took.
func TestInterruptedConcurrentSendsArriveExactlyWhenAccepted(t *testing.T) {
	const senders, each = 6, 500
	h, ctx, seed := newHost(t), patient(t), testnet.Seed(t)
	from, to := h.dial(t), h.dial(t)
	check(t, to.Set(endpoint.ReadBuffer, 20_000))
	var running sync.WaitGroup
	defer running.Wait()
	defer from.Close()
	for id := range uint64(senders) {
		running.Go(func() {
			for n, turn := uint64(0), seed+id; n < each; turn = turn*6364136223846793005 + 1 {
				data := binary.BigEndian.AppendUint64([]byte{byte(id)}, n)
				flags := []endpoint.Flags{0, 0, 0, endpoint.Notify}[turn>>62]
				brief, cancel := context.WithTimeout(ctx, time.Duration(turn>>40%300)*time.Microsecond)
				err := from.Send(brief, datagram(to, append(data, make([]byte, turn>>20%3000)...), flags))
				if cancel(); err == nil {
					n++
				} else if ctx.Err() != nil || !errors.Is(err, context.DeadlineExceeded) {
					t.Error(err)
					return
				}
			}
		})
	}
	running.Go(func() {
		for {
			if _, err := from.RecvNotification(ctx, 0); err != nil {
				if !errors.Is(err, net.ErrClosed) {
					t.Error(err)
				}
				return
			}
		}
	})

	var next [senders]uint64
	buf := make([]byte, 9)
	for range senders * each {
		_, err := to.Recv(ctx, endpoint.Payload{Data: buf}, 0)
		if check(t, err); binary.BigEndian.Uint64(buf[1:]) != next[buf[0]] {
			t.Fatalf("got datagram %x, want number %d", buf, next[buf[0]])
		}
		next[buf[0]]++
	}
	if failures, err := from.Flush(ctx); err != nil || failures != nil {
		t.Errorf("Flush = %v, %v", failures, err)
	}
}

func TestCloseRacesWithEveryKindOfCall(t *testing.T) {
	h, ctx := newHost(t), patient(t)
	for range 10 {
		p := h.dial(t)
		m := datagram(p, make([]byte, 1000), 0)
		var started, running sync.WaitGroup
		for _, call := range []func() error{
			func() error { p.SendPlain(m.To.AddrPort(), 0, m.Data); return p.Send(ctx, m) },
			func() error { p.RecvPlain(nil); _, err := p.Recv(ctx, endpoint.Payload{}, 0); return err },
			func() error { _, err := p.Flush(ctx); return err },
			func() error { return p.Set(endpoint.Timestamps, 0) },
		} {
			started.Add(1)
			running.Go(func() {
				err := call()
				for started.Done(); err == nil; {
					err = call()
				}
				if !errors.Is(err, net.ErrClosed) {
					t.Error(err)
				}
			})
		}
		started.Wait()
		_, err := p.Close()
		running.Wait()
		check(t, err)
	}
}

func TestCallThatCloseOvertakesDoesNotBlameTheNode(t *testing.T) {
	p := newHost(t).dial(t)
	err := p.attached(untilClose(), nil, func(a *attachment) error {
		_, err := p.Close()
		check(t, err)
		return a.call(untilClose().pastClose(), &request{Call: shm.Call{Op: shm.OpFlush}})
	})
	if !errors.Is(err, net.ErrClosed) {
		t.Errorf("got %v, want %v", err, net.ErrClosed)
	}
}

func TestBlockedSendersCostOtherTrafficNothing(t *testing.T) {
	const senders, trips = 200, 200
	h, ctx := newHost(t), patient(t)
	p, deaf := h.dial(t), h.dial(t)
	check(t, deaf.Set(endpoint.ReadBuffer, 1))
	check(t, p.Send(ctx, datagram(deaf, nil, 0)))
	_, err := p.Flush(ctx)
	check(t, err)
	var running sync.WaitGroup
	for range senders {
		running.Go(func() {
			if err := p.Send(ctx, datagram(deaf, nil, 0)); err != nil {
				t.Error(err)
			}
		})
	}
	a := p.current.Load()
	testnet.WaitFor(t, "the senders to block", func() bool {
		return p.waiters[shm.TopicPort].Len() == 2*senders-1 && h.counter("cong_send_blocked") == senders
	})
	undisturbed := p.waiters[shm.TopicPort].Ticket()
	for range trips {
		check(t, p.Send(ctx, datagram(p, nil, endpoint.Notify)))
		_, err := p.RecvNotification(ctx, 0)
		check(t, err)
		_, err = p.Recv(ctx, endpoint.Payload{}, 0)
		check(t, err)
	}
	if asked := h.counter("cong_send_blocked"); asked != senders || undisturbed.Stale() {
		t.Errorf("%d senders asked %d times; woken: %v", senders, asked, undisturbed.Stale())
	}

	check(t, a.calling.take(a, untilClose()))
	before := a.calls
	a.calling.give()
	for range senders + 1 {
		_, err := deaf.Recv(ctx, endpoint.Payload{}, 0)
		check(t, err)
	}
	running.Wait()
	if calls := a.calls - before; calls > 4*senders {
		t.Errorf("%d senders made %d calls to get through", senders, calls)
	}
}
