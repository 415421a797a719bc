package engine

import "github.com/gords/gords/internal/core/snapshot"

// maxListed bounds the datagrams in a snapshot, for each kind of queue.
const maxListed = 10000

// State is the engine's parts of a snapshot. The public package documents the fields.
type State struct {
	RDMAError    string
	Counters     map[string]uint64
	Sockets      []snapshot.SocketState
	Connections  []snapshot.ConnectionState
	Datagrams    []snapshot.DatagramState
	Refusals     []snapshot.Refusal
	RefusedPorts []snapshot.RefusedPort
}

// State returns a snapshot, which lists queued datagrams if asked to.
func (n *Node) State(datagrams bool) State {
	s := State{Refusals: n.peers.Refusals(), RefusedPorts: n.counters.Refused.Snapshot()}
	var list snapshot.Lister
	if datagrams {
		counts := map[string]int{}
		list = func(d snapshot.DatagramState) bool {
			counts[d.Queue]++
			if counts[d.Queue] <= maxListed {
				s.Datagrams = append(s.Datagrams, d)
			}
			// In a flow, those that have not left follow those that have.
			return counts[d.Queue] < maxListed || d.Queue == "retransmit" && counts["send"] < maxListed
		}
	}
	if err := n.peers.TransportError("rdma"); err != nil {
		s.RDMAError = err.Error()
	}
	for _, p := range n.allPorts() {
		s.Sockets = append(s.Sockets, p.state(list))
	}
	s.Connections = n.peers.States(list)
	s.Counters = n.counters.Snapshot() // last, since the parts have just added theirs
	return s
}

func (p *Port) state(list snapshot.Lister) snapshot.SocketState {
	s := p.inbox.State(list)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.loopbacks {
		l.Snapshot(list)
	}
	s.LocalIP = p.narrowed()
	remote := p.remote.Load()
	s.Remote, s.PeerID = remote.AddrPort(), remote.ID
	s.TOS, s.PID = p.tos, int(p.pid.Load())
	s.WriteBuffer, s.Unacknowledged = int(p.account.Limit.Load()), p.account.Unacknowledged()
	return s
}
