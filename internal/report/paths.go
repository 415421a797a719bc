package report

import (
	"net/netip"
	"slices"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
)

// Bundle is a connection as a whole, where a row of [Report.Connections] is one of
// its paths. Its state, link and reasons are those of the path that most needs
// attention, and its numbers are over all of them.
type Bundle struct {
	Connection
	Paths   []*Connection
	PathsUp int
}

// ConnectionID identifies a connection. A kernel has one on each transport.
type ConnectionID struct {
	Origin
	peer       netip.Addr
	peerID     rds.NodeID
	tos        uint8
	kernelRDMA bool
}

func (c *Connection) ID() ConnectionID {
	return ConnectionID{c.Origin, c.Peer, c.PeerID, c.TOS, c.Transport == "rdma" && (c.Node == Kernel || c.Stack == Kernel)}
}

// PeerName has the link port, or the number of a client, if the peer needs one.
func (c *Connection) PeerName() string { return address.Node{IP: c.Peer, ID: c.PeerID}.String() }

// Bundles returns the connections, each with its paths.
func (r *Report) Bundles() []Bundle {
	all, places := make([]Bundle, 0, len(r.Connections)), map[ConnectionID]int{}
	for i := range r.Connections {
		c := &r.Connections[i]
		place, known := places[c.ID()]
		if !known || c.Path == 0 && slices.ContainsFunc(all[place].Paths, func(p *Connection) bool { return p.Path == 0 }) {
			place, all = len(all), append(all, Bundle{})
			places[c.ID()] = place
		}
		all[place].Paths = append(all[place].Paths, c)
	}
	for i := range all {
		all[i].sum()
	}
	return all
}

func (c *Connection) isCutOff() bool {
	return c.State != "up" && (c.Unacknowledged > 0 || c.BlockedSenders > 0)
}

func (b *Bundle) sum() {
	lead := slices.IndexFunc(b.Paths, (*Connection).isCutOff)
	if lead < 0 {
		lead = max(slices.IndexFunc(b.Paths, func(p *Connection) bool { return p.State == "up" }), 0)
	}
	b.Connection = *b.Paths[lead]
	for i, p := range b.Paths {
		if p.State == "up" {
			b.PathsUp++
		}
		if i == lead {
			continue
		}
		b.NextSend, b.NextRecv, b.Sending = b.NextSend+p.NextSend, b.NextRecv+p.NextRecv, b.Sending || p.Sending
		b.Unacknowledged, b.AwaitingGrants = b.Unacknowledged+p.Unacknowledged, b.AwaitingGrants+p.AwaitingGrants
		b.BlockedSenders += p.BlockedSenders
		b.OldestAge, b.Link.ReducedMSS = max(b.OldestAge, p.OldestAge), max(b.Link.ReducedMSS, p.Link.ReducedMSS)
		if p.State == "up" { // any other may have an old map
			ports := slices.Concat(b.CongestedPorts, p.CongestedPorts)
			slices.Sort(ports)
			b.CongestedPorts = slices.Compact(ports)
		}
		if p.ConnectedAt.After(b.ConnectedAt) {
			b.ConnectedAt = p.ConnectedAt
		}
		if p.DroppedAt.After(b.DroppedAt) && !b.isCutOff() {
			b.DroppedAt, b.DropReason, b.PeerStopped = p.DroppedAt, p.DropReason, p.PeerStopped
		}
	}
}

// PeerCounts returns how many peers each node has, and how many of them are down.
func (r *Report) PeerCounts() (all, down map[string]int) {
	all, down = map[string]int{}, map[string]int{}
	seen := map[ConnectionID]bool{}
	for i := range r.Connections {
		c := &r.Connections[i]
		if id := (ConnectionID{Origin: c.Origin, peer: c.Peer, peerID: c.PeerID}); !seen[id] {
			seen[id] = true
			all[c.Node]++
			if c.PeerDown {
				down[c.Node]++
			}
		}
	}
	return all, down
}
