// Package presence carries news of peers to the sockets that have dealt with them.
//
// A monitor's lock comes before a presence's, and both before an account's.
package presence

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gords/gords/internal/core/account"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
)

// Presence is whether one peer is up, and who wants to know.
type Presence struct {
	Addr address.Peer
	// Watched is called, under locks, when the first monitor is turned on.
	Watched func()

	mu        sync.Mutex
	state     endpoint.News     // Up, Down, Gone, or 0 while that is not known
	monitors  map[*Monitor]bool // and whether each is on
	watchers  int               // those that are
	forgotten bool
	asking    map[*Monitor]struct{} // those that get the next news, even if it is none
}

// Tell passes news on, and reports whether it was any.
func (p *Presence) Tell(news endpoint.News) (changed bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	asking := p.asking
	p.asking = nil
	if news == p.state {
		for m := range asking {
			if p.monitors[m] {
				m.Account.Tell(*p.Addr.NameFor(m.Local), news)
			}
		}
		return false
	}
	if news != endpoint.Restarted {
		p.state = news
	}
	p.tellAll(news)
	return true
}

// Repeat tells the state again, so that monitors ask what else has changed.
func (p *Presence) Repeat() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.tellAll(p.state)
}

func (p *Presence) tellAll(news endpoint.News) {
	for m, on := range p.monitors {
		if on {
			m.Account.Tell(*p.Addr.NameFor(m.Local), news)
		}
	}
}

// Ask has m told the next news, even if that only repeats the last.
func (p *Presence) Ask(m *Monitor) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.asking == nil {
		p.asking = map[*Monitor]struct{}{}
	}
	p.asking[m] = struct{}{}
}

// IsUp reports whether that is the last news.
func (p *Presence) IsUp() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.state == endpoint.Up
}

// IsWatched reports whether a monitor is on.
func (p *Presence) IsWatched() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.watchers > 0
}

// Forget takes the peer off all monitors. One that adds it later only hears its last state.
func (p *Presence) Forget() {
	p.mu.Lock()
	p.forgotten = true
	monitors := slices.Collect(maps.Keys(p.monitors))
	p.mu.Unlock()
	for _, m := range monitors {
		m.mu.Lock()
		delete(m.peers, p)
		m.mu.Unlock()
	}
}

// set reports whether there may be more news.
func (p *Presence) set(m *Monitor, on, remove bool) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch was := p.monitors[m]; {
	case was && !on:
		p.watchers--
	case on && !was:
		if p.state != 0 {
			m.Account.Tell(*p.Addr.NameFor(m.Local), p.state)
		}
		p.watchers++
		if p.watchers == 1 {
			p.Watched()
		}
	}
	if p.monitors == nil {
		p.monitors = map[*Monitor]bool{}
	}
	p.monitors[m] = on
	if remove {
		delete(p.monitors, m)
		delete(p.asking, m)
	}
	return !p.forgotten
}

// Monitor is the peers that one socket has sent to or heard from.
type Monitor struct {
	Account *account.Account
	// Local is invalid, unless the socket is bound to one address of a wildcard.
	Local  netip.Addr
	latest atomic.Pointer[Presence]

	mu         sync.Mutex
	on, closed bool
	peers      map[*Presence]struct{}
}

// Add records a peer. Nil stands for the node itself.
func (m *Monitor) Add(p *Presence) {
	if p == nil || m.latest.Load() == p {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.latest.Store(p)
	if _, known := m.peers[p]; !known && !m.closed {
		if m.peers == nil {
			m.peers = map[*Presence]struct{}{}
		}
		remembered := p.set(m, m.on, false)
		if remembered {
			m.peers[p] = struct{}{}
		}
	}
}

// Set turns the monitor off, or on, which tells the present state of each peer.
func (m *Monitor) Set(on bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.on = on
	for p := range m.peers {
		p.set(m, on, false)
	}
}

// Close leaves all peers.
func (m *Monitor) Close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for p := range m.peers {
		p.set(m, false, true)
	}
	m.closed, m.peers = true, nil
}
