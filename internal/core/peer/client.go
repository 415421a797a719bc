package peer

import (
	"errors"
	"fmt"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/presence"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// A client is a peer that is known by its token alone, and is never dialled. Its name is
// drawn at random, so that it is never that of another, even after a restart of this node.

// A client that has lost its links without a farewell has clientTicks to come back, and
// hurriedTicks while its host is running out of room.
const clientTicks, hurriedTicks = 2 * path.TicksPerTimeout, 2

var errNoClients = fmt.Errorf("%w: %w", transport.ErrRefused, endpoint.ErrNoClients)

// client is what a node knows of such a peer in particular. It does not change.
type client struct {
	// cameFrom is the node that it had last met before its first link, if any.
	cameFrom wire.Name
}

func (p *Peer) isClient() bool { return p.client != nil }

// addClient is called with the table's lock.
func (t *Table) addClient(n *newcomer) *Peer {
	ip := n.Link.Peer()
	name, alias := address.Node{IP: ip, ID: address.Drawn(t.random.Uint64())}, address.Node{}
	if t.config.Wildcard && ip.Zone() != "" {
		alias = address.Node{IP: ip.WithZone(""), ID: name.ID}
	}
	p := t.add(ends{n.local, name}, alias)
	p.client = &client{cameFrom: n.introduction.Knows}
	t.setCredential(p, n.credential)
	return p
}

// hasLeftFor reports whether the client has met another node since it met this one, whose
// name is own. It has then forgotten what it received, and would take repeats for new.
func (c *client) hasLeftFor(knows, own wire.Name) bool {
	return knows != own && knows != c.cameFrom && knows != wire.Name{}
}

// reviewClient dismisses one that has left.
func (p *Peer) reviewClient() {
	if p.linked() {
		return
	}
	p.reviewHangUp()
	patience := uint32(clientTicks)
	if free, held := p.room(); 2*held > free {
		patience = hurriedTicks
	}
	if errors.Is(p.lossReason, path.ErrPeerStopped) || p.env.Ticks.Load()-p.linkedAt > patience {
		p.dismiss()
	}
}

// abandon ends the connection for good. What its paths hold, or are sent later, gets the fate.
func (p *Peer) abandon(fate endpoint.Status, reason error) {
	p.dropLinks(anyTransport, reason)
	for m := range p.members() {
		m.Abandon(fate)
	}
}

func anyTransport(int) bool { return true }

// dismiss ends a client for good. Flows that are on its paths stay there until they are idle.
func (p *Peer) dismiss() {
	p.abandon(endpoint.ClientGone, errOtherNode)
	p.presence.Tell(endpoint.Gone)
	p.forget()
}

// addFlowToDeparted is for a drawn name that is no longer a peer's, or never was.
func (t *Table) addFlowToDeparted(f *path.Flow) *presence.Presence {
	p := newPeer(t, address.Peer{Node: f.To.Node()}, 0)
	p.forgotten = true
	p.presence.Tell(endpoint.Gone)
	p.presence.Forget()
	nowhere := path.New(p.env, p, p.presence.Addr, path.Key{}, 0)
	nowhere.Abandon(endpoint.ClientGone)
	nowhere.Add(f)
	t.needTicks()
	return &p.presence
}

// pathToClient chooses among the links that the client has made, and prefers the flow's own.
func (p *Peer) pathToClient(f *path.Flow, present *member) *path.Path {
	for _, key := range []path.Key{f.Assigned, {TOS: f.Assigned.TOS}, present.Key} {
		if m := p.find(key).best(); m != nil {
			return m.Path
		}
	}
	for _, s := range p.slots {
		if m := s.best(); m != nil {
			return m.Path
		}
	}
	return present.Path
}

// meansNoClients takes note of a failed dial, and reports whether it has shown that this node,
// which needs a token, is not understood. An older gords only ever hangs up before its first
// frame, and so does a kernel that has the lower address.
func (d *dialer) meansNoClients(err error) bool {
	const enoughHangUps = 8
	p := d.slot.peer
	if errors.Is(err, errHungUp) || !errors.Is(err, errNoGreeting) && !isAbort(err) {
		d.hangUps = 0
	} else {
		d.hangUps++
	}
	return !p.linked() && (errors.Is(err, errNoClients) || p.needsToken() && !p.greeted && d.hangUps >= enoughHangUps)
}
