package peer

import (
	"sync"
	"time"

	"github.com/gords/gords/internal/core/path"
)

const (
	// A busy link that falls silent is a suspect within three pulsePeriods.
	pulsePeriod = 150 * time.Millisecond
	// An idle one is asked for a sign of life after idlePulses.
	idlePulses = 6
)

// pulses looks at the links of the peers that have another route, with one timer for all.
// A peer stays in the list for one period, and its review puts it back.
type pulses struct {
	table *Table

	mu    sync.Mutex // a leaf
	peers []*Peer
}

// add is called with the peer's lock.
func (l *pulses) add(p *Peer) {
	if p.pulseDue {
		return
	}
	p.pulseDue = true
	l.mu.Lock()
	defer l.mu.Unlock()
	l.peers = append(l.peers, p)
	if len(l.peers) == 1 {
		l.table.scheduler.After(pulsePeriod, l.take)
	}
}

func (l *pulses) take() {
	l.mu.Lock()
	peers := l.peers
	l.peers = make([]*Peer, 0, len(peers))
	l.mu.Unlock()
	for _, p := range peers {
		p.locked((*Peer).takePulse)
	}
}

func (p *Peer) takePulse() {
	p.pulseDue = false
	for m := range p.members() {
		idle := idlePulses
		// The peer has routes to a wildcard, and takes them when it has something to say.
		// So heartbeats do, until one is missed.
		if p.table.config.Wildcard && !p.asClient && !m.status.Wanted && !m.on.suspect {
			idle = max(idle, int(p.env.PeerTimeout/2/pulsePeriod))
		}
		switch m.Pulse(idle) {
		case path.Heard:
			p.hear(m)
		case path.Unanswered:
			m.on.suspect = true
		case path.Quiet:
		}
	}
	p.review()
}
