//go:build linux && !gords_portable

package ib

import (
	"maps"
	"net/netip"
	"slices"
	"sync"
)

// gate gives remote access to the links of trusted peers. A queue pair that has it
// reaches every key of the device.
type gate struct {
	mu      sync.Mutex // never held while the device works
	trusted func(netip.Addr) bool
	links   map[netip.Addr][]*link // by address, with no zone
}

// enter is for a link that has its queue pair, and is yet to connect.
func (g *gate) enter(l *link) error {
	peer := l.peer.WithZone("")
	g.mu.Lock()
	g.links[peer] = append(g.links[peer], l)
	trusted := g.trusted
	g.mu.Unlock()
	if trusted == nil || !trusted(peer) {
		return nil
	}
	return l.endpoint.AllowRemoteAccess()
}

// leave returns when the gate is done with a link's endpoint.
func (g *gate) leave(l *link) {
	peer := l.peer.WithZone("")
	g.mu.Lock()
	g.links[peer] = slices.DeleteFunc(g.links[peer], func(other *link) bool { return other == l })
	if len(g.links[peer]) == 0 {
		delete(g.links, peer)
	}
	g.mu.Unlock()
	l.admitting.Wait()
}

func (g *gate) SetTrust(trusted func(netip.Addr) bool) {
	g.mu.Lock()
	g.trusted = trusted
	peers := slices.Collect(maps.Keys(g.links))
	g.mu.Unlock()
	for _, peer := range peers {
		if trusted(peer) {
			g.Admit(peer)
		}
	}
}

func (g *gate) Admit(peer netip.Addr) {
	g.mu.Lock()
	links := slices.Clone(g.links[peer])
	for _, l := range links {
		l.admitting.Add(1)
	}
	g.mu.Unlock()
	for _, l := range links {
		err := l.endpoint.AllowRemoteAccess()
		if err != nil {
			l.endpoint.Disconnect() // the next link has access from its start
		}
		l.admitting.Done()
	}
}
