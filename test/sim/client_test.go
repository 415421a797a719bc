package sim

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/gords/gords/internal/core/address"
)

// clientPatience is the least time for which a node waits for a client that has no link.
const clientPatience = 2*peerTimeout - time.Second

// gateways are the addresses that clients may be seen to have, several at a time.
var gateways = []netip.Addr{netip.MustParseAddr("192.0.1.1"), netip.MustParseAddr("192.0.3.1")}

// client is a host that nobody can dial. Its peers know its processes only by the
// names under which datagrams came.
type client struct {
	// dialOnly means that its nodes take no links. Otherwise only translation makes them clients.
	dialOnly bool
	// mayLapseAt is when a peer may first have given it up, though it lived.
	mayLapseAt time.Time
	// latest is the last name that each host has had for it.
	latest map[*host]address.Node
}

func newClient(dialOnly bool) *client {
	return &client{dialOnly: dialOnly, mayLapseAt: time.Now().Add(clientPatience), latest: map[*host]address.Node{}}
}

// alias is what a drawn name stands for.
type alias struct{ client, server *process }

func (c *client) mayHaveLapsed() bool { return c != nil && !time.Now().Before(c.mayLapseAt) }

// addClients makes some hosts clients, but never the first.
func (w *world) addClients(r *rand.Rand) {
	w.aliases = map[address.Node]alias{}
	for _, h := range w.hosts[1:] {
		if r.IntN(4) > 0 {
			h.client = newClient(r.IntN(2) == 0)
			move(w, r, h)
		}
	}
}

// move changes the address from which a client's new links come, and may cut its old ones.
func move(w *world, r *rand.Rand, h *host) {
	if h.client == nil {
		return
	}
	seenAs := oneOf(r, gateways[0], gateways[0], gateways[1])
	if h.client.dialOnly && r.IntN(4) == 0 {
		seenAs = h.addr
	}
	w.logf("%v is now seen as %v", h.addr, seenAs)
	w.network.translate(h.addr, seenAs)
	for _, server := range w.hosts {
		if r.IntN(4) > 0 {
			w.network.cutAll(h.addr, server.addr)
		}
	}
}

// nameOf returns the address by which s knows another socket, which is invalid if it has
// none. That of a client may be out of date, as in a program that has kept it.
func (w *world) nameOf(s *socket, to address.Socket) address.Socket {
	if to.ID.IsDrawn() || w.hostAt(to.IP).client == nil {
		return to
	}
	return w.hostAt(to.IP).client.latest[s.process.host].Socket(to.Port)
}

func (w *world) reaches(s *socket, to address.Socket) bool { return w.nameOf(s, to).IsValid() }

func (w *world) reachable(s *socket, others []*socket) []*socket {
	return slices.DeleteFunc(slices.Clone(others), func(t *socket) bool { return !w.reaches(s, t.addr) })
}

// labelOf leaves out which client a socket is on, so that a datagram is known wherever it turns up.
func (w *world) labelOf(from, to address.Socket, size int) label {
	blur := func(a address.Socket) address.Socket {
		if a.ID.IsDrawn() || a.IP != w.rogue && w.hostAt(a.IP).client != nil {
			return address.Socket{Port: a.Port}
		}
		return a
	}
	return label{blur(from), blur(to), size}
}

// checkNames is for a datagram that s has got from the given address.
func (w *world) checkNames(m *message, s *socket, from address.Socket) {
	sender := m.flow.from.process
	if meant := m.flow.client; meant != nil && meant != s.process {
		w.failf("reply: %v was for a process of %v, and another client, %v, got it", m, meant.host.addr, s.addr)
	}
	if sender.host.client == nil {
		return
	}
	known, taken := w.aliases[from.Node()]
	switch found := (alias{sender, s.process}); {
	case !from.ID.IsDrawn():
		w.failf("takeover: %v came from %v, which any client there could have", m, from)
	case taken && known != found:
		w.failf("takeover: %v came from %v, which was the name of a process of %v", m, from, known.client.host.addr)
	case !taken:
		w.aliases[from.Node()], sender.host.client.latest[s.process.host] = found, from.Node()
	}
}

// mayFindClientGone reports whether the name that f goes to may have lost its meaning.
func (f *flow) mayFindClientGone() bool {
	return f.client != nil && (f.client != f.peer.process || f.server != f.from.process || f.peer.client.mayHaveLapsed())
}

// goesTo reports whether f is for the address of s, under any name.
func (f *flow) goesTo(s *socket) bool { return f.peer == s.process.host && f.to.Port == s.addr.Port }
