package path

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/memory/lease"
)

// TicksPerTimeout is how many ticks of a node's slow clock make its PeerTimeout.
// Counting ticks, rather than reading the time, means that a process that was
// stopped does not blame its peers when it goes on.
const TicksPerTimeout = 10

// Task gets a path its turns. [shard.Task] documents the methods.
type Task interface {
	Schedule()
	ScheduleAfter(time.Duration)
	Delay()
	MarkReady()
	Watch(transport.Link, transport.Interest) error
	Waits() uint32
	ReadInPassing()
	ExpectAnswer(wrote time.Duration)
}

// Env is what the paths of a node share. The exported fields are set before the first use.
type Env struct {
	Addr netip.Addr
	// Offer is announced in greetings, unless its Version is 0.
	Offer       ext.Offer
	PeerTimeout time.Duration
	BurstGap    time.Duration // or 0 for burstGap
	Inboxes     *inbox.Table
	Regions     *lease.Regions
	Counters    *stats.Counters
	Log         *stats.Log

	// Now is a monotonic clock, and Go runs what may wait for a device. A path has
	// no other time or goroutines than these and its task's, so that a test can
	// drive it from one goroutine.
	Now     func() time.Duration
	Go      func(func())
	NewTask func(shard.Worker) Task
	Ticks   atomic.Uint32

	memory      readMemory
	splicePools atomic.Int32
	addresses   atomic.Pointer[[]netip.Addr]

	mu        sync.Mutex // a leaf
	listeners map[Task]struct{}
}

// MapChanged schedules the paths that need to know of a change in the node's map.
func (e *Env) MapChanged() {
	e.mu.Lock()
	tasks := slices.Collect(maps.Keys(e.listeners))
	e.mu.Unlock()
	for _, t := range tasks {
		t.Schedule()
	}
}

// Announce has all links tell their peers the node's addresses, now and when they come up.
func (e *Env) Announce(addresses []netip.Addr) {
	if last := e.addresses.Load(); last == nil || !slices.Equal(*last, addresses) {
		e.addresses.Store(&addresses)
		e.MapChanged()
	}
}

func (e *Env) listen(t Task, on bool) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.listeners == nil {
		e.listeners = map[Task]struct{}{}
	}
	if on {
		e.listeners[t] = struct{}{}
	} else {
		delete(e.listeners, t)
	}
}

// SplicePools returns how many links have one.
func (e *Env) SplicePools() int { return int(e.splicePools.Load()) }

// TickPeriod returns that of the slow clock.
func (e *Env) TickPeriod() time.Duration { return max(e.PeerTimeout/TicksPerTimeout, time.Millisecond) }
