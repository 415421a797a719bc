//go:build linux && !gords_portable

package shard

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/poll"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/test/testnet"
)

// busyWorker has something for every queue at every read.
type busyWorker struct {
	Job
	queues *[2]wait.Queue
}

func (w busyWorker) Read([]byte, bool) int {
	for i := range w.queues {
		w.queues[i].WakeAll()
	}
	return 1
}

// playTurns has two calls wait again and again on a link that is always ready, and
// returns whose wait ended each time.
func playTurns(t *testing.T, waits int) (order []int) {
	g, err := NewGroup(Config{Spin: time.Second, BusyPoll: true, NewPoller: func(gated bool) (transport.Poller, error) { return poll.New(gated) }})
	if err != nil {
		t.Fatal(err)
	}
	defer g.Close()
	ready, err := unix.Eventfd(1, unix.EFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(ready)

	var queues [2]wait.Queue
	var calls sync.WaitGroup
	var turn atomic.Int32
	order = make([]int, len(queues)*waits)
	for i := range queues {
		calls.Go(func() {
			var callers Callers
			defer callers.Close()
			for range waits {
				callers.Wait(t.Context(), queues[i].Ticket(), callers.Interrupts.Ticket(), g.First())
				order[turn.Add(1)-1] = i
			}
		})
	}
	testnet.WaitFor(t, "one call to spin and one to sleep", func() bool { return g.parked.Load() == 1 })
	task := g.NewTask(busyWorker{func() {}, &queues})
	if err := task.Watch(asLink{fd: ready}, transport.Readable); err != nil {
		t.Error(err)
	}
	calls.Wait()
	return order
}

func TestBusyCallsTakeTurnsOnOneProcessor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	const waits = 20
	var order []int
	for range 3 { // a call that Go happens to preempt loses its place
		if order = playTurns(t, waits); len(slices.Compact(slices.Clone(order))) >= waits {
			return
		}
	}
	t.Errorf("the waits of calls 0 and 1 ended in the order %v, want them to alternate", order)
}
