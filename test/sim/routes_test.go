package sim

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/peer"
	"github.com/gords/gords/internal/hostaddr"
)

// Each host has a card on each of two networks. Its name is its address on the first,
// and only the nodes of a wildcard or a client use the second.

// cardAddr returns the address on a network of the host that has addr on either.
func cardAddr(addr netip.Addr, network int) netip.Addr {
	return netip.AddrFrom4([4]byte{192, 0, byte(2 + 2*network), addr.As4()[3]})
}

func networkOf(addr netip.Addr) int { return int(addr.As4()[2]-2) / 2 }

// outage is that of a card. The host knows of it if it is the carrier's.
type outage struct {
	until   time.Time
	carrier bool
}

// parted reports whether nothing crosses between two cards.
func (n *network) parted(a, b netip.Addr) bool {
	cutOff := func(card netip.Addr) bool {
		return time.Now().Before(n.isolated[cardAddr(card, 0)]) || time.Now().Before(n.outages[card].until)
	}
	return len(n.isolated)+len(n.outages) > 0 && (cutOff(a) || cutOff(b))
}

// cardFor returns the one from which a station dials an address.
func (n *network) cardFor(s *station, to netip.Addr) netip.Addr {
	if !n.bothCards[s.addr] {
		return s.addr
	}
	return cardAddr(s.addr, networkOf(to))
}

func (n *network) useBothCards(host netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.bothCards[host] = true
}

func (n *network) localsOf(host netip.Addr) (locals []hostaddr.Local) {
	for network := range 2 {
		ip := cardAddr(host, network)
		o := n.outages[ip]
		locals = append(locals, hostaddr.Local{IP: ip, Interface: 1 + network, Up: !o.carrier || !time.Now().Before(o.until)})
	}
	return locals
}

type hostWatch struct {
	host    netip.Addr
	changed func([]hostaddr.Local)
}

func (n *network) watcher(host netip.Addr) peer.HostWatcher {
	return func(changed func([]hostaddr.Local)) ([]hostaddr.Local, func(), error) {
		n.mu.Lock()
		defer n.mu.Unlock()
		own := &hostWatch{host, changed}
		n.watches = append(n.watches, own)
		return n.localsOf(host), func() {
			n.mu.Lock()
			defer n.mu.Unlock()
			n.watches = slices.DeleteFunc(n.watches, func(other *hostWatch) bool { return other == own })
		}, nil
	}
}

// tellHosts gives each node that watches its host's cards their state.
func (n *network) tellHosts() {
	n.mu.Lock()
	var calls []func()
	for _, watch := range n.watches {
		locals := n.localsOf(watch.host)
		calls = append(calls, func() { watch.changed(locals) })
	}
	n.mu.Unlock()
	for _, call := range calls {
		call()
	}
}

func (n *network) failCard(card netip.Addr, d time.Duration, carrier bool) {
	n.mu.Lock()
	n.outages[card] = outage{n.until(d), carrier}
	n.mu.Unlock()
	n.tellHosts()
	n.scheduler.after(d, n.tellHosts)
}

func failCard(w *world, r *rand.Rand) {
	card, d, carrier := cardAddr(oneOf(r, w.hosts...).addr, oneOf(r, 0, 0, 1)), someOutage(r), r.IntN(2) == 0
	if !slices.ContainsFunc(w.hosts, func(h *host) bool { return h.wildcard }) {
		return
	}
	w.logf("the card with %v fails for %v; its host knows: %v", card, d, carrier)
	w.network.failCard(card, d, carrier)
	w.pass(oneOf(r, 0, time.Millisecond, time.Second))
}

// The stalls are in virtual time. Either side sends first, to a peer that is idle.
func TestFailoverIsPrompt(t *testing.T) {
	for name, shape := range map[string]func(low, high *host){
		"two wildcards":   func(low, high *host) { low.wildcard, high.wildcard = true, true },
		"lower wildcard":  func(low, _ *host) { low.wildcard = true },
		"higher wildcard": func(_, high *host) { high.wildcard = true },
		"with two devices": func(low, high *host) {
			low.wildcard, high.wildcard, low.hasDevice, high.hasDevice = true, true, true, true
		},
		"a client": func(low, high *host) { low.wildcard, high.client = true, newClient(true) },
	} {
		t.Run(name, func(t *testing.T) {
			play(t, []*ext.Offer{nil, nil}, func(w *world, r *rand.Rand) {
				shape(w.hosts[0], w.hosts[1])
				w.failOverInTurn(r)
			})
		})
	}
}

func (w *world) failOverInTurn(r *rand.Rand) {
	const outage = 3 * peerTimeout
	w.aliases = map[address.Node]alias{}
	var sockets []*socket
	for i, h := range w.hosts {
		w.respawn(r, h, 1)
		s := w.plainSocket(i, 0)
		w.keepReceiving(r, s)
		w.keepListening(s)
		sockets = append(sockets, s)
	}
	w.sendOne(r, sockets[1], sockets[0], 1)
	w.pass(peerTimeout)
	onFirst := func() bool {
		return !slices.ContainsFunc(w.network.ends, func(e *end) bool { return !e.closed && networkOf(e.card) != 0 })
	}
	for round := range 8 {
		sender, failing, carrier := round%2, w.hosts[round/2%2], round/4 == 0
		if !failing.wildcard && failing.client == nil {
			continue
		}
		// Only the host whose card it is hears of a carrier, and only a wildcard can be dialled elsewhere.
		limit := 2 * time.Second
		if carrier && failing.client != nil {
			limit = 100 * time.Millisecond
		} else if w.hosts[1-sender].wildcard {
			limit = time.Second
		}
		w.logf("round %d: the first card of %v fails", round, failing.addr)
		w.network.failCard(failing.addr, outage, carrier)
		if !w.checkProgress(r, []*flow{w.flowTo(sockets[sender], sockets[1-sender].addr)}, limit) {
			return
		}
		w.pass(outage + 15*time.Second + time.Duration(r.Int64N(int64(time.Second))))
		if !w.runUntil(time.Millisecond, onFirst) {
			w.failf("progress: a link is on the second network, though the first is back")
			return
		}
	}
	for _, h := range w.hosts {
		state := h.process.node.State(false)
		if c := state.Connections[0]; state.Counters["peer_down"] > 0 || (c.Transport == "rdma") != h.hasDevice {
			w.failf("news: %v is on %s, and has taken its peer for down %d times", h.addr, c.Transport, state.Counters["peer_down"])
		}
	}
}
