package engine

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/rds/internal/transport"
	"github.com/gords/gords/rds/internal/wire"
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
	Refusals    []Refusal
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
}

// ConnectionState describes a connection.
type ConnectionState struct {
	Peer                                netip.Addr
	TOS                                 uint8
	State, Transport, TransportReason   string
	Stack, Version                      string
	Features                            []string
	NextSend, NextRecv                  uint64
	Sending                             bool
	Unacknowledged                      int
	OldestAge, RoundTrip                time.Duration
	CongestedPorts                      []uint16
	Attempts                            int
	AttemptedAt, ConnectedAt, DroppedAt time.Time
	DropReason, ConnectError            string
	PeerStopped                         bool

	Link                     transport.LinkState
	HeaderRemain, DataRemain int
	Written                  uint64
}

// DatagramState describes a queued datagram.
type DatagramState struct {
	Queue  string
	Port   uint16
	Remote netip.AddrPort
	TOS    uint8
	Seq    uint64
	Size   int
}

// State returns a snapshot, which lists queued datagrams if asked to.
func (n *Node) State(datagrams bool) State {
	s := n.snapshot(datagrams)
	slices.SortFunc(s.Sockets, func(a, b SocketState) int { return cmp.Compare(a.Port, b.Port) })
	slices.SortFunc(s.Connections, func(a, b ConnectionState) int {
		return cmp.Or(a.Peer.Compare(b.Peer), cmp.Compare(a.TOS, b.TOS), cmp.Compare(a.Transport, b.Transport))
	})
	return s
}

func (n *Node) snapshot(datagrams bool) State {
	n.mu.Lock()
	defer n.unlock()
	for _, x := range n.proxies {
		x.settle()
	}
	s := State{RDMAError: errorText(n.networks[viaRDMA].err), Counters: n.counterSnapshot(), Refusals: slices.Clone(n.refusals)}
	room := map[string]int{}
	list := func(d DatagramState) bool {
		if room[d.Queue]++; room[d.Queue] <= maxListed {
			s.Datagrams = append(s.Datagrams, d)
		}
		return room[d.Queue] < maxListed
	}
	for _, p := range n.ports {
		s.Sockets = append(s.Sockets, p.state())
		if datagrams {
			p.listDatagrams(list)
		}
	}
	for _, conns := range n.conns {
		for _, c := range conns {
			s.Connections = append(s.Connections, c.state())
			if datagrams {
				c.listDatagrams(list)
			}
		}
	}
	return s
}

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func (p *Port) state() SocketState {
	s := SocketState{
		Port: p.number, Remote: p.peer, TOS: p.tos, PID: p.pid, ReadBuffer: p.readBuffer, WriteBuffer: p.writeBuffer,
		Unread: p.unread, Unacknowledged: p.unacknowledged, Congested: p.node.congestion.Congested(p.number),
	}
	if s.Congested {
		s.CongestedFor = p.node.now() - p.congestedAt
	}
	return s
}

func (p *Port) listDatagrams(list func(DatagramState) bool) {
	for i := range p.arrivals.Len() {
		a := *p.arrivals.At(i)
		d := DatagramState{Queue: "receive", Port: p.number, Remote: netip.AddrPortFrom(p.node.source(&a), a.port)}
		if a.conn != nil {
			d.TOS = a.conn.tos
		}
		for more := true; more; more = a.advance() {
			if d.Seq, d.Size = a.seq, a.len(); !list(d) {
				return
			}
		}
	}
}

func (c *conn) listDatagrams(list func(DatagramState) bool) {
	c.split()
	add := func(e *entry, queue string) bool {
		f := e.owner()
		return f == nil || list(DatagramState{queue, f.port.number, f.to, c.tos, e.seq, e.len() - overhead})
	}
	for _, p := range c.parked {
		for i := 0; i < len(p.entries) && add(&p.entries[i], "send"); i++ {
		}
	}
	for i := range c.queue.Len() {
		if e := c.queue.At(i); !add(e, pick(e.started, "retransmit", "send")) && !e.started {
			return
		}
	}
}

func (c *conn) state() ConnectionState {
	s := ConnectionState{
		Peer: c.peer, TOS: c.tos, State: "down", NextSend: c.lastSeq + 1, NextRecv: c.rx.Last() + 1,
		RoundTrip: c.roundTrip, CongestedPorts: slices.Collect(c.congestion.Ports()),
		Attempts: c.attempts, AttemptedAt: c.attemptedAt, ConnectedAt: c.connectedAt, DroppedAt: c.droppedAt,
		DropReason: errorText(c.dropReason), ConnectError: errorText(c.connectError),
		PeerStopped: errors.Is(c.dropReason, errPeerStopped),
	}
	s.Unacknowledged, s.OldestAge = c.waiting()
	if c.stack != unheard {
		s.Stack, s.Transport, s.TransportReason = pick(c.stack == gords, "gords", "kernel"), c.via.String(), c.transportReason()
	}
	if c.link != nil && c.link.unproven == nil {
		c.link.describe(&s)
	} else if c.link != nil || c.primary.needs(viaTCP) || c.primary.needs(viaRDMA) {
		s.State = "connecting"
	}
	return s
}

// waiting returns how many datagrams wait, and for how long the oldest has.
func (c *conn) waiting() (int, time.Duration) {
	count, oldest := c.queue.Len()+c.extra-c.own, c.node.clock
	for i := range c.queue.Len() {
		if e := c.queue.At(i); e.owner() != nil {
			oldest = e.at
			break
		}
	}
	for _, p := range c.parked {
		if count += len(p.entries); len(p.entries) > 0 {
			oldest = min(oldest, p.entries[0].at)
		}
	}
	return count, time.Duration(c.node.clock-oldest) * c.node.tickPeriod()
}

func (c *conn) transportReason() string {
	local, dial := c.node.networks[viaRDMA].err, c.primary.dialers[viaRDMA].err
	switch {
	case c.via == viaRDMA:
		return "both ends have an RDMA device"
	case c.node.config.demandsTLS(c.peer):
		return errOnlyTLS.Error()
	case local != nil:
		return local.Error()
	case dial != nil:
		return "RDMA to the peer failed: " + dial.Error()
	case c.link != nil && c.link.peerSynced && c.link.peerDomain == 0:
		return "the peer has no RDMA device"
	}
	return "RDMA has not come up yet"
}

func (l *link) describe(s *ConnectionState) {
	s.State, s.Sending, s.Link, s.Written = "up", l.writing || l.full, l.io.State(), l.written
	if l.agreement.Version != 0 {
		s.Version = l.agreement.Version.String()
	} else if s.Link.Version != 0 {
		s.Version = ext.Version(s.Link.Version).String()
	}
	if l.gords {
		s.Features = []string{"reliable"}
	}
	if l.emulates() {
		s.Features = append(s.Features, "rdma")
	}
	l.readMu.Lock()
	defer l.readMu.Unlock()
	s.HeaderRemain, s.DataRemain = pick(l.in.open, 0, wire.HeaderLen-l.in.rawLen), l.in.remaining
}
