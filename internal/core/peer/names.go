package peer

import (
	"cmp"
	"errors"
	"net/netip"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/hostaddr"
)

// How the table finds a peer by its name. As in Linux, a connection is between two
// addresses, so a wildcard has a peer for each of its addresses that a node deals with.
// The one at the address which the host's routes chose when it was made has the node's
// name in the table. The others are there under aliases: see [address.Peer].
//
// known, named and add are called with the table's lock.

// ends is a node's name, and our address for it. That is invalid where any will do.
type ends struct {
	local netip.Addr
	name  address.Node
}

// nameAt returns that of the node with a link port. A peer that names none has ours.
func (t *Table) nameAt(ip netip.Addr, linkPort uint16) address.Node {
	linkPort = cmp.Or(linkPort, t.config.LinkPort)
	if linkPort == t.config.DefaultLinkPort {
		return address.Node{IP: ip}
	}
	return address.Node{IP: ip, ID: address.ID(linkPort)}
}

// source returns the address from which a wildcard starts to talk to a node. It reaches
// each of its own from itself, as its sockets' loopbacks do.
func (t *Table) source(name address.Node) (netip.Addr, error) {
	switch {
	case t.config.Source != nil:
		return t.config.Source(name.IP)
	case name == t.nameAt(name.IP, 0) && hostaddr.IsOwn(name.IP):
		return name.IP, nil
	}
	return hostaddr.Source(name.IP)
}

// known returns the peer with those ends, or nil.
func (t *Table) known(e ends) *Peer {
	if p := t.peers[e.name]; p != nil && (!t.config.Wildcard || !e.local.IsValid() || e.local == p.local) {
		return p
	}
	return t.aliased[e]
}

// named adds the peer if need be. If the ends of a wildcard have no local address, it fails
// for want of a route.
func (t *Table) named(e ends) (*Peer, error) {
	p := t.known(e)
	switch {
	case p != nil:
		return p, nil
	case !t.config.Wildcard:
		return t.add(e, address.Node{}), nil
	}
	source, err := t.source(e.name)
	if !e.local.IsValid() {
		if err != nil {
			return nil, err
		}
		e.local = source
		p = t.aliased[e] // from before the routes changed
	}
	switch {
	case p != nil:
		return p, nil
	case e.local == source && t.peers[e.name] == nil && e.name.IP.Zone() == "":
		return t.add(e, address.Node{}), nil
	}
	return t.add(e, address.Node{IP: e.name.IP.WithZone(""), ID: address.Drawn(t.random.Uint64())}), nil
}

// add takes an alias that is the zero value for none. None has a zone, since attached
// sockets with no single address have no room for one.
func (t *Table) add(e ends, alias address.Node) *Peer {
	switch {
	case t.config.Wildcard:
	case t.env.Addr.IsUnspecified():
		e.local = netip.Addr{}
	default:
		e.local = t.env.Addr
	}
	p := newPeer(t, address.Peer{Node: e.name, Local: e.local, Alias: alias}, t.random.Uint64())
	t.peers[p.key()], p.position = p, len(t.list)
	t.list = append(t.list, p)
	if alias.ID != 0 {
		t.aliased[e] = p
	}
	return p
}

// key returns the peer's name in the table.
func (p *Peer) key() address.Node { return *p.presence.Addr.NameFor(netip.Addr{}) }

// isStranded reports whether the host has lost the address from which a wildcard talked
// to the peer, and now reaches it from another, as after DHCP has given it a new one.
func (p *Peer) isStranded() bool {
	if !p.table.config.Wildcard || p.key() != p.name || !p.absence.Down || !errors.Is(p.lossReason, syscall.EADDRNOTAVAIL) {
		return false
	}
	source, err := p.table.source(p.name)
	return err == nil && source != p.local
}

// vacateName ends the connection, so that the next flows begin one from the new address.
func (p *Peer) vacateName() {
	p.abandon(endpoint.Unreachable, p.lossReason)
	p.forget()
}

// needsToken reports whether the peer can tell who we are only by our introduction. Without
// one it takes us for the node at our IP address that has its own link port.
func (p *Peer) needsToken() bool {
	t := p.table
	return t.config.Client || !p.isClient() && p.name != t.nameAt(p.addr, 0)
}
