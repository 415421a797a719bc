package path

import (
	"net/netip"
	"slices"
	"time"

	"github.com/gords/gords/internal/core/dialect"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// Status is what a peer decides by.
type Status struct {
	State State
	// Dialect, Transport and Incarnation are of the link, or of the last one.
	Dialect     dialect.Dialect
	Transport   int
	Incarnation uint64
	// Wanted says that something waits for a link.
	Wanted, InFlight, HasFlows bool
	// Paused means that the link is not read, and Answered that a kernel has
	// answered a ping on it.
	Paused, Answered bool
	// Useful and DropReason are of the last link.
	Useful     bool
	DropReason error
	// These only count: links that have closed, that have met their peer, and that
	// found it restarted, and signs that the link is alive.
	Drops, Meetings, Restarts, Proofs uint32
}

// Status also has the next send that finds no link reported.
func (p *Path) Status() Status {
	p.lock()
	defer p.mu.Unlock()
	s := Status{
		Dialect: p.dialect, Transport: p.transport, Incarnation: p.peerIncarnation,
		Wanted:   p.queue.Busy() || p.stalls > 0 || p.env.Ticks.Load() < p.wantedUntil,
		InFlight: p.queue.InFlight(), HasFlows: len(p.queue.Flows()) > 0, Useful: p.wasUseful, DropReason: p.dropReason,
		Drops: p.drops, Meetings: p.meetings, Restarts: p.restarts, Proofs: p.proofs,
	}
	if l := p.link; l != nil {
		s.State, s.Paused, s.Answered = l.state, l.paused, l.answered
	}
	p.waitingReported = false
	return s
}

// Snapshot describes a path to operators.
type Snapshot struct {
	NextSend, NextRecv     uint64
	Unacknowledged         int
	OldestAge              time.Duration
	RoundTrip              time.Duration
	CongestedPorts         []uint16
	AwaitingGrants         int
	ConnectedAt, DroppedAt time.Time
	PeerHasNoDevice        bool

	// The rest is of the link, if that is Up.
	Up, Sending              bool
	Link                     transport.LinkState
	HeaderRemain, DataRemain int
	Written                  uint64
}

// Lister is called for queued datagrams while it reports true. The number is 0 for one that has not left.
type Lister func(tos uint8, from uint16, to netip.AddrPort, seq uint64, size int) bool

// Snapshot also brings the node's counters up to date. The lister may be nil.
func (p *Path) Snapshot(list Lister) Snapshot {
	p.lock()
	defer p.mu.Unlock()
	p.publish()
	q := &p.queue
	s := Snapshot{
		NextSend: q.NextSeq(), NextRecv: p.rx.Last() + 1, RoundTrip: p.roundTrip, CongestedPorts: slices.Collect(q.Congestion.Ports()),
		AwaitingGrants: q.AwaitingGrants(), ConnectedAt: p.connectedAt, DroppedAt: p.droppedAt, PeerHasNoDevice: q.PeerHasNoDevice(),
	}
	for _, f := range q.Flows() {
		if oldest := f.Oldest(); oldest != nil {
			s.Unacknowledged += f.Frames()
			s.OldestAge = max(s.OldestAge, time.Duration(p.env.Ticks.Load()-oldest.Tick)*p.env.TickPeriod())
		}
		if list != nil {
			f.List(func(seq uint64, size int) bool { return list(p.TOS, f.From, flowOf(f).To, seq, size) })
		}
	}
	if l := p.link; l != nil && l.state != Closing && l.unproven == nil {
		s.Up = true
		s.Sending, s.Link, s.Written, s.DataRemain = l.writing || l.full, l.io.State(), l.written, l.in.missing()
		if !l.inFrame {
			s.HeaderRemain = wire.HeaderLen - l.rawLen
		}
	}
	return s
}
