package path

import (
	"sync"
	"sync/atomic"
)

// Abandoned knows which paths of a peer carry RDMA writes that were withdrawn. The other
// paths start no write meanwhile, or the old bytes could land on the new. The zero value is ready.
type Abandoned struct {
	paths atomic.Int32

	mu   sync.Mutex // taken after Path.mu
	held map[*Path]struct{}
}

// holdsBack reports whether another path has any, and then has p written when one has no more.
func (a *Abandoned) holdsBack(p *Path) bool {
	own := int32(0)
	if p.hasAbandoned {
		own = 1
	}
	if a.paths.Load() == own {
		return false
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.held == nil {
		a.held = map[*Path]struct{}{}
	}
	a.held[p] = struct{}{}
	return a.paths.Load() > own
}

func (a *Abandoned) clearOne() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.paths.Add(-1)
	for p := range a.held {
		p.task.Schedule()
	}
	a.held = nil
}

// reportAbandoned tells the peer's other paths of a change.
func (p *Path) reportAbandoned() {
	has := p.queue.HasAbandonedWrites()
	if has == p.hasAbandoned || p.peer == nil {
		return
	}
	p.hasAbandoned = has
	if !has {
		p.peer.Abandoned().clearOne()
		return
	}
	p.peer.Abandoned().paths.Add(1)
	p.schedule()
}

// expireAbandoned keeps a path that finds no new link from holding the others for ever.
func (p *Path) expireAbandoned() {
	if !p.hasAbandoned || p.link != nil {
		p.abandonedTicks = 0
		return
	}
	p.abandonedTicks++
	if p.abandonedTicks > TicksPerTimeout {
		p.queue.ForgetAbandonedWrites()
		p.reportAbandoned()
	}
}
