package shard

import (
	"cmp"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/pace"
	"github.com/gords/gords/internal/core/transport"
)

// fullLoad is the load in a second, about a third of a core's worth, from which
// another shard pays. Links come together again below a quarter of it.
const fullLoad = 1 << 30

// Config holds a group's settings.
type Config struct {
	Spin     time.Duration
	BusyPoll bool
	// NewPoller makes a shard's poller, which is gated if calls may spin.
	NewPoller func(gated bool) (transport.Poller, error)
}

// Group is the shards of a node. It has one until there is load for more.
type Group struct {
	newPoller func(gated bool) (transport.Poller, error)
	spins     pace.Pace
	busyPoll  bool
	born      time.Time
	running   sync.WaitGroup
	// shards only grows, and the first inUse of them have links.
	shards atomic.Pointer[[]*Shard]
	inUse  int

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
		newPoller: c.NewPoller, spins: pace.ForLinks(c.Spin, runtime.NumCPU(), runtime.GOMAXPROCS(0)), busyPoll: c.BusyPoll,
		born: time.Now(), inUse: 1,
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

// Balance spreads the links over as many shards as their load, over the time since
// the last call, is good for. It returns how many shards it started. One goroutine
// at a time calls it, and not after Close.
func (g *Group) Balance(elapsed time.Duration) (started int) {
	type weighed struct {
		*Task
		load int64
	}
	var tasks []weighed
	var total, busyLinks int64
	for _, s := range g.all() {
		s.mu.Lock()
		for _, t := range s.tasks {
			if load := t.load.Swap(0); load > 0 || s != g.First() {
				tasks, total, busyLinks = append(tasks, weighed{t, load}), total+load, busyLinks+min(load, 1)
			}
		}
		s.mu.Unlock()
	}
	full := max(int64(fullLoad*elapsed.Seconds()), 1)
	least, most := 1+total/full, 1+4*total/full
	g.inUse = int(max(1, min(max(int64(g.inUse), least), most, busyLinks, int64(runtime.GOMAXPROCS(0)))))
	for ; len(g.all()) < g.inUse && g.startShard() == nil; started++ {
	}
	shards := g.all()[:min(g.inUse, len(g.all()))]

	// Heaviest first, each link stays where it is unless that shard has its share.
	slices.SortFunc(tasks, func(a, b weighed) int { return cmp.Compare(b.load, a.load) })
	loads, share := make([]int64, len(shards)), total/int64(len(shards))*5/4
	for _, t := range tasks {
		i := slices.Index(shards, t.Shard())
		if i < 0 || loads[i] > 0 && loads[i]+t.load > share {
			i = slices.Index(loads, slices.Min(loads))
		}
		loads[i] += t.load
		if shards[i] != t.Shard() {
			t.move(shards[i])
		}
	}
	return started
}

// Close returns when the goroutines and pollers are gone. No link is watched any more.
func (g *Group) Close() {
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
