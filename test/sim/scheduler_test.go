package sim

import (
	"context"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing/synctest"
	"time"

	"github.com/gords/gords/test/enginetest"
)

// scheduler decides what runs when, and has the nodes that go with it. Its methods
// are called without the world's lock, except spawn, after and newNode, which may be
// called under any.
type scheduler interface {
	// spawn runs f as a program, which may block.
	spawn(f func())
	// after has f called when d has passed.
	after(d time.Duration, f func())
	// awaitEnds blocks a program until more than the given number have ended, and
	// returns how many have.
	awaitEnds(ended int) int
	// await blocks a program until it can take a token from changed or ctx ends, and
	// reports whether it has the token.
	await(ctx context.Context, changed chan struct{}) bool
	// sleep is for programs and the driver.
	sleep(d time.Duration)
	// preempt may let others run within a call on a link.
	preempt()

	// The driver lets some of the others run with yield, and all with settle, which
	// returns when they are blocked and passes no time. Idle passes time until there
	// is a token to take from changed.
	yield()
	settle()
	idle(limit time.Duration, changed chan struct{})

	newNode(*rand.Rand, *network, enginetest.Config) node
}

// goroutines runs whole engines, and leaves the order to Go.
type goroutines struct {
	ends  *sync.Cond
	ended int
}

func newGoroutines() *goroutines { return &goroutines{ends: sync.NewCond(new(sync.Mutex))} }

func (g *goroutines) spawn(f func()) {
	go func() {
		f()
		g.ends.L.Lock()
		defer g.ends.L.Unlock()
		g.ended++
		g.ends.Broadcast()
	}()
}

func (g *goroutines) awaitEnds(ended int) int {
	g.ends.L.Lock()
	defer g.ends.L.Unlock()
	for g.ended <= ended {
		g.ends.Wait()
	}
	return g.ended
}

func (*goroutines) await(ctx context.Context, changed chan struct{}) bool {
	select {
	case <-changed:
		return true
	case <-ctx.Done():
		return false
	}
}

func (*goroutines) after(d time.Duration, f func()) { time.AfterFunc(d, f) }

func (*goroutines) sleep(d time.Duration) { time.Sleep(d) }

func (*goroutines) preempt() { runtime.Gosched() }

func (*goroutines) yield() { runtime.Gosched() }

func (*goroutines) settle() { synctest.Wait() }

func (*goroutines) idle(limit time.Duration, changed chan struct{}) {
	timer := time.NewTimer(limit)
	defer timer.Stop()
	select {
	case <-changed:
	case <-timer.C:
	}
}

func (*goroutines) newNode(_ *rand.Rand, n *network, config enginetest.Config) node {
	config.Poller = n.newPoller()
	whole, err := enginetest.New(config)
	if err != nil {
		panic(err)
	}
	return engineNode{whole}
}
