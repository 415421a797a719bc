package sim

import (
	"math/rand/v2"
	"slices"
	"time"
)

// checkBesideFaultyPeers is for when the network has healed, but the dead are still
// dead and sockets that did not read still do not. One host may also fall silent.
// None of that may hold up the others, who must hear of it if they asked.
func (w *world) checkBesideFaultyPeers(r *rand.Rand, limit time.Duration) {
	var silent *host
	if r.IntN(4) == 0 && !w.rogue.IsValid() {
		silent = oneOf(r, w.hosts...)
		w.logf("%v is cut off", silent.addr)
		w.network.isolate(silent.addr, 2*limit)
		defer w.network.heal()
	}
	live := slices.DeleteFunc(w.openSockets(), func(s *socket) bool { return s.process.host == silent })
	readers := slices.DeleteFunc(slices.Clone(live), func(s *socket) bool { return !s.receiving || s.connected })
	var flows []*flow
	for _, s := range live {
		readers := w.reachable(s, readers)
		if w.keepListening(s); len(readers) == 0 {
			continue
		}
		// A link of Linux's protocol stops as a whole at a socket that is full.
		if f := w.flowTo(s, oneOf(r, readers...).addr); !f.plain() {
			flows = append(flows, f)
		}
	}
	if !w.checkProgress(r, flows, limit) {
		return
	}
	for _, peer := range w.hosts {
		misled := func(s *socket) bool { return s.believesUp(peer) }
		if (peer.process == nil || peer == silent) && !w.runUntil(limit, func() bool { return !slices.ContainsFunc(live, misled) }) {
			w.failf("news: %v was not told that %v is down", live[slices.IndexFunc(live, misled)].addr, peer.addr)
		}
	}
}

// checkProgress sends a datagram on each flow, again while that fails because the peer
// is still taken for down, and reports whether all have got their fate in time.
func (w *world) checkProgress(r *rand.Rand, flows []*flow, limit time.Duration) bool {
	for end := time.Now().Add(limit); len(flows) > 0; {
		var probes []*message
		for _, f := range flows {
			if m := w.newMessage(r, f.from, f.to, 0, nil); m != nil {
				m.notify, probes = true, append(probes, m)
				w.send(f.from, []*message{m}, 0, sendSingly)
			}
		}
		w.runUntil(time.Until(end), func() bool { return count(probes, func(m *message) bool { return !m.notified && !m.rejected }) == 0 })
		flows = flows[:0]
		for _, m := range slices.DeleteFunc(probes, func(m *message) bool { return m.notified }) {
			if flows = append(flows, m.flow); !time.Now().Before(end) {
				w.failf("progress: %v is held up, though both its sockets live and read", m)
				return false
			}
		}
		if len(flows) > 0 {
			w.pass(time.Second)
		}
	}
	return true
}
