package shard

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// Which shard a link is in.
//
// Links start in the first, where one call polls for all. That is best for a socket
// with many peers. But two sockets that each keep to a link of their own would take
// turns there, although each has a core. So when the calls of such a socket keep
// finding another link's spinner in their way, its link moves to another shard. All
// links come back now and then, so that none stays apart without need.

const (
	// maxCollisions is how often a socket's calls give way before its link moves.
	maxCollisions = 32
	// gatherPeriod is the least time between two returns to the first shard.
	gatherPeriod = time.Second
)

// Partner is the task of the path that a socket last dealt with. The zero value has none.
type Partner struct {
	task       atomic.Pointer[Task]
	collisions atomic.Int32 // since the task changed
}

// Set does nothing if t is nil.
func (p *Partner) Set(t *Task) {
	if t != nil && p.task.Load() != t {
		p.task.Store(t)
		p.collisions.Store(0)
	}
}

// ShardOf returns the one whose links a socket's calls are likeliest to wait for.
func (g *Group) ShardOf(p *Partner) *Shard {
	if t := p.task.Load(); t != nil {
		return t.Shard()
	}
	return g.First()
}

// placement is where links have been moved to.
type placement struct {
	// mu comes before Task.mu. It guards the fields below, and the start of a shard.
	mu         sync.Mutex
	closed     bool
	started    int                // shards, since the last Gather
	placed     map[*Task]struct{} // since gatheredAt
	gatheredAt time.Duration
}

func (p *placement) close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
}

// collide records that a call that waits for t found a spinner who waits for another task.
func (g *Group) collide(p *Partner, t *Task) {
	if p.collisions.Add(1)%maxCollisions == 0 {
		g.separate(t)
	}
}

// separate gives t the next shard in turn, of one for each processor.
func (g *Group) separate(t *Task) {
	p := &g.placement
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, placed := p.placed[t]; placed || p.closed || !t.isWatched() {
		return
	}
	next := min((len(p.placed)+1)%runtime.GOMAXPROCS(0), len(g.all()))
	if next == len(g.all()) {
		err := g.startShard()
		if err != nil {
			return // the link is served where it is
		}
		p.started++
	}
	if p.placed == nil {
		p.placed = map[*Task]struct{}{}
	}
	p.placed[t] = struct{}{}
	t.move(g.all()[next])
}

// Gather brings all links back to the first shard, if that is due. It returns how many
// shards have been started since the last call, and is not called after Close.
func (g *Group) Gather() (started int) {
	p := &g.placement
	p.mu.Lock()
	defer p.mu.Unlock()
	if now := g.Now(); now-p.gatheredAt >= gatherPeriod {
		for t := range p.placed {
			t.move(g.First())
		}
		p.placed, p.gatheredAt = nil, now
	}
	started, p.started = p.started, 0
	return started
}
