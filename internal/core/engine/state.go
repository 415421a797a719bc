package engine

import (
	"net/netip"
	"time"

	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/peer"
)

// maxListed bounds the datagrams in a snapshot, for each kind of queue.
const maxListed = 10000

// State is a snapshot of a node. The public package documents the fields.
type State struct {
	RDMAError   string
	Counters    map[string]uint64
	Sockets     []SocketState
	Connections []ConnectionState
	Datagrams   []DatagramState
	Refusals    []peer.Refusal
}

// SocketState describes a port.
type SocketState struct {
	Port                    uint16
	Remote                  netip.AddrPort
	TOS                     uint8
	PID                     int
	ReadBuffer, WriteBuffer int
	Unread, Unacknowledged  int
	Congested               bool
	CongestedFor            time.Duration
	WaitingSenders          int
}

// ConnectionState describes a path.
type ConnectionState = peer.State

// DatagramState describes a queued datagram.
type DatagramState struct {
	Queue  string
	Port   uint16
	Remote netip.AddrPort
	TOS    uint8
	Seq    uint64
	Size   int
}

// listing collects queued datagrams. Its methods report whether to go on with a queue.
type listing struct {
	datagrams []DatagramState
	counts    map[string]int
}

func (l *listing) add(d DatagramState) bool {
	if l.counts[d.Queue]++; l.counts[d.Queue] <= maxListed {
		l.datagrams = append(l.datagrams, d)
	}
	return l.counts[d.Queue] < maxListed
}

func (l *listing) addSent(tos uint8, from uint16, to netip.AddrPort, seq uint64, size int) bool {
	if seq == 0 {
		return l.add(DatagramState{"send", from, to, tos, seq, size})
	}
	return l.add(DatagramState{"retransmit", from, to, tos, seq, size}) || l.counts["send"] < maxListed
}

// State returns a snapshot, which lists queued datagrams if asked to.
func (n *Node) State(datagrams bool) State {
	var l *listing
	var listSent path.Lister
	if datagrams {
		l = &listing{counts: map[string]int{}}
		listSent = l.addSent
	}
	s := State{Refusals: n.peers.Refusals()}
	if err := n.peers.TransportError("rdma"); err != nil {
		s.RDMAError = err.Error()
	}
	for _, p := range n.allPorts() {
		s.Sockets = append(s.Sockets, p.state(l, listSent))
	}
	s.Connections = n.peers.States(listSent)
	if s.Counters = n.counters.Snapshot(); datagrams { // the parts have just added theirs
		s.Datagrams = l.datagrams
	}
	return s
}

func (p *Port) state(l *listing, listSent path.Lister) SocketState {
	var listReceived func(*inbox.Source, uint16, uint64, int) bool
	if l != nil {
		listReceived = func(from *inbox.Source, port uint16, seq uint64, size int) bool {
			return l.add(DatagramState{"receive", p.number, netip.AddrPortFrom(from.Addr, port), from.TOS, seq, size})
		}
	}
	in := p.inbox.State(listReceived)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.loopback != nil {
		p.loopback.Snapshot(listSent)
	}
	return SocketState{
		Port: p.number, Remote: *p.remote.Load(), TOS: p.tos, PID: int(p.pid.Load()),
		ReadBuffer: in.Limit, WriteBuffer: int(p.account.Limit.Load()), Unread: in.Unread, Unacknowledged: p.account.Unacknowledged(),
		Congested: in.Congested, CongestedFor: in.CongestedFor, WaitingSenders: in.WaitingSenders,
	}
}
