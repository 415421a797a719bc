package shard

import (
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/pace"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/sys"
)

// Config holds a group's settings.
type Config struct {
	Spin     time.Duration
	BusyPoll bool
	// NewPoller makes a shard's poller, which is gated if calls may spin.
	NewPoller func(gated bool) (transport.Poller, error)
}

// Group is the shards of a node. It has one until its sockets get in each other's way.
type Group struct {
	newPoller func(gated bool) (transport.Poller, error)
	spins     pace.Pace
	busyPoll  bool
	born      time.Time
	running   sync.WaitGroup
	shards    atomic.Pointer[[]*Shard] // only grows
	placement placement

	// parked counts the calls that sleep and have not been woken.
	parked atomic.Int32
	// runnable counts those that have been woken or have yielded, and have yet to run.
	runnable atomic.Int32
	// These only count, so that a change shows activity.
	wakeups, receives atomic.Uint32
	// receivesWanted spares receivers the count while no reader goroutine looks at it.
	receivesWanted atomic.Bool
}

// NewGroup starts the first shard.
func NewGroup(c Config) (*Group, error) {
	g := &Group{
		newPoller: c.NewPoller, spins: pace.ForLinks(c.Spin, runtime.NumCPU(), runtime.GOMAXPROCS(0), sys.CPUQuota()),
		busyPoll: c.BusyPoll, born: time.Now(),
	}
	g.shards.Store(new([]*Shard))
	return g, g.startShard()
}

func (g *Group) startShard() error {
	poller, err := g.newPoller(g.spins.Limit > 0 || g.busyPoll)
	if err != nil {
		return err
	}
	s := &Shard{
		group: g, poller: poller, tasks: map[int32]*Task{}, spins: g.spins,
		readerKick: make(chan struct{}, 1), flusherKick: make(chan struct{}, 1),
	}
	g.shards.Store(new(append(slices.Clone(g.all()), s)))
	g.running.Go(s.runReader)
	g.running.Go(s.runFlusher)
	g.running.Go(s.runTimer)
	return nil
}

func (g *Group) all() []*Shard { return *g.shards.Load() }

// First returns the shard on which all tasks start.
func (g *Group) First() *Shard { return g.all()[0] }

// Now is the node's monotonic clock.
func (g *Group) Now() time.Duration { return time.Since(g.born) }

// NewTask returns a task for w, which is idle.
func (g *Group) NewTask(w Worker) *Task {
	t := &Task{worker: w}
	t.shard.Store(g.First())
	return t
}

// Receiving records that the program has come to receive.
func (g *Group) Receiving() {
	if g.receivesWanted.Load() {
		g.receivesWanted.Store(false)
		g.receives.Add(1)
	}
}

// takeTurns lets the calls run that wait for a processor. A caller whose every wait
// ends at its first look would otherwise keep them out until Go preempts it, after 10 ms.
func (g *Group) takeTurns() {
	if g.runnable.Load() > 0 {
		g.runnable.Add(1)
		runtime.Gosched()
		g.runnable.Add(-1)
	}
}

func (g *Group) activity() uint32 {
	g.receivesWanted.Store(true)
	return g.wakeups.Load() + g.receives.Load()
}

// handOver is Shard.handOver for all shards but one.
func (g *Group) handOver(except *Shard) {
	for _, s := range g.all() {
		if s != except && (s.links.Load() > 0 || s == g.First()) {
			s.handOver()
		}
	}
}

// Close returns when the goroutines and pollers are gone. No link is watched any more.
func (g *Group) Close() {
	g.placement.close()
	for _, s := range g.all() {
		s.mu.Lock()
		s.closed = true
		s.poller.SetAlarm(0)
		s.poller.Interrupt()
		close(s.flusherKick)
		close(s.readerKick)
		s.mu.Unlock()
	}
	g.running.Wait()
	for _, s := range g.all() {
		for s.inPoller() { // calls that have just been ended are on their way out
			runtime.Gosched()
		}
		s.poller.Close()
	}
}

func (s *Shard) inPoller() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.polling || s.watcher != nil && s.watcher != &s.reader
}
