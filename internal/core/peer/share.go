package peer

import (
	"net/netip"
	"syscall"

	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/syserr"
)

// A host can be any number of peers: clients, and nodes on other link ports. So that it
// cannot use up MaxPeers, those get half of the room that all others leave.

// host returns the one whose share the peer's connections count against, if there is one.
func (p *Peer) host() (_ netip.Prefix, shares bool) {
	host, _ := p.addr.Prefix(min(p.addr.BitLen(), 64)) // one host may have all of an IPv6 subnet
	return host, p.name.ID != 0
}

// room returns how many more connections there may be in all, and how many the peer's host has.
func (p *Peer) room() (free, held int) {
	t := p.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if host, shares := p.host(); shares {
		held = t.heldBy[host]
	}
	return t.config.MaxPeers - int(t.connections.Load()), held
}

func (p *Peer) checkShare() error {
	if free, held := p.room(); held == 0 || held < free {
		return nil
	}
	p.env.Counters.Inc(stats.ConnDropPeerLimit)
	return syserr.Errorf(syscall.EMFILE,
		"the nodes at %v have their share of this node's %d connections; raise Config.MaxPeers (--max-peers)", p.addr, p.table.config.MaxPeers)
}

func (p *Peer) addToShare(connections int) {
	host, shares := p.host()
	if !shares {
		return
	}
	t := p.table
	t.mu.Lock()
	defer t.mu.Unlock()
	t.heldBy[host] += connections
	if t.heldBy[host] == 0 {
		delete(t.heldBy, host)
	}
}
