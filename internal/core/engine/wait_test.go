package engine_test

import (
	"context"
	"errors"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"weak"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

// watchedContext counts the looks at it, of which a call takes one each time that it is woken.
type watchedContext struct {
	context.Context
	looks *atomic.Int64
}

func (c watchedContext) Err() error {
	c.looks.Add(1)
	return c.Context.Err()
}

func TestTrafficToOnePeerWakesNoCallThatWaitsForAnother(t *testing.T) {
	t.Parallel()
	const waiters, trips = 50, 200
	start := func() *socket { return startSocket(t, enginetest.Config{Addr: testnet.Addr(t)}) }
	a, echo, deaf := start(), start(), start()
	dead := address.Socket{IP: testnet.Addr(t), Port: 4000}
	a.set(endpoint.WriteBuffer, 10000)
	congest(a, deaf)
	a.send(dead, payload(0, 5000))
	calls := map[string]func(context.Context) error{
		"congested send":    func(ctx context.Context) error { return a.Send(ctx, datagram(deaf.Addr(), nil)) },
		"send with no room": func(ctx context.Context) error { return a.Send(ctx, datagram(dead, nil)) },
		"flush": func(ctx context.Context) error {
			_, err := a.Flush(ctx)
			return err
		},
	}
	ctx, cancel := context.WithCancel(patient(t))
	looks := map[string]*atomic.Int64{}
	var all sync.WaitGroup
	defer all.Wait()
	defer cancel()
	for name, call := range calls {
		count := new(atomic.Int64)
		looks[name] = count
		for range waiters {
			all.Go(func() {
				if err := call(watchedContext{ctx, count}); !errors.Is(err, context.Canceled) {
					t.Errorf("a %s ended with %v", name, err)
				}
			})
		}
		testnet.WaitFor(t, "the calls to begin", func() bool { return count.Load() >= waiters })
	}
	for range trips {
		a.send(echo.Addr(), nil)
		echo.expect(a.Addr(), nil)
		echo.send(a.Addr(), nil)
		a.expect(echo.Addr(), nil)
		must(t, a.SetReadDeadline(time.Now()))
		if _, err := a.Recv(ctx, endpoint.Payload{}, 0); !errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("a receive past its deadline gave %v", err)
		}
		must(t, a.SetReadDeadline(time.Time{}))
	}
	// One call at a time polls the links for all, and looks at its context for each read.
	for name, count := range looks {
		if got := count.Load(); got > waiters*trips/2 {
			t.Errorf("%d calls of the kind %q looked up %d times during %d round trips", waiters, name, got, trips)
		}
	}
}

func TestOverlappingFlushesEachHearOfAFailure(t *testing.T) {
	t.Parallel()
	s, dead := startSocket(t, enginetest.Config{Addr: testnet.Addr(t)}), address.Socket{IP: testnet.Addr(t), Port: 4000}
	s.send(dead, nil)
	var flushes []func() error
	for range 3 {
		var looks atomic.Int64
		flushes = append(flushes, background(t, func(ctx context.Context) error {
			got, err := s.Flush(watchedContext{ctx, &looks})
			if want := (endpoint.Failure{To: dead, Status: endpoint.Canceled, Count: 1}); len(got) != 1 || got[0] != want {
				t.Errorf("Flush gave %v, want %v", got, want)
			}
			return err
		}))
		testnet.WaitFor(t, "the flush to wait", func() bool { return looks.Load() > 0 })
	}
	must(t, s.Cancel(dead))
	for _, wait := range flushes {
		must(t, wait())
	}
	s.flush()
}

func TestAnExpiryKeepsNoClosedNodeInMemory(t *testing.T) {
	t.Parallel()
	var node weak.Pointer[engine.Node]
	t.Run("node", func(t *testing.T) {
		a, b := startSocket(t, enginetest.Config{Addr: testnet.Addr(t)}), startSocket(t, enginetest.Config{Addr: testnet.Addr(t)})
		m := datagram(b.Addr(), nil)
		m.Expiry = time.Now().Add(time.Hour)
		must(t, a.Send(patient(t), m))
		a.flush()
		node = weak.Make(a.host.Node)
	})
	testnet.WaitFor(t, "the node to be collected", func() bool {
		runtime.GC()
		return node.Value() == nil
	})
}
