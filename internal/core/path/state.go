package path

import (
	"crypto/x509"
	"net/netip"
	"slices"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/wire"
)

// Status is what a peer decides by.
type Status struct {
	State State
	// Protocol and Transport are of the link, or of the last one. The first
	// is nil if no peer has been met.
	Protocol  protocol.Protocol
	Transport int
	// Wanted says that something waits for a link.
	Wanted, InFlight, HasFlows bool
	// Answered means that the peer has answered a ping of the protocol's on the link.
	Answered bool
	// Useful and DropReason are of the last link.
	Useful     bool
	DropReason error
	RoundTrip  time.Duration
	// These only count: links that have closed, that have met their peer, and that
	// found it restarted, and signs that the link is alive.
	Drops, Meetings, Restarts, Proofs uint32
	// Addresses is the peer's last list of its own. Each that comes has another pointer.
	Addresses *[]netip.Addr
}

// FarEnd is where a link leads, and what the peer has proved there.
type FarEnd struct {
	IP          netip.Addr
	Certificate *x509.Certificate
}

// FarEnd returns that of the link, or of the last one.
func (p *Path) FarEnd() FarEnd {
	p.lock()
	defer p.mu.Unlock()
	return p.history.far
}

// Rearm has the next send that finds no link reported to the peer, which calls it
// before it acts on the status.
func (p *Path) Rearm() {
	p.lock()
	defer p.mu.Unlock()
	p.waiting.reported = false
}

// Status returns the present one.
func (p *Path) Status() Status {
	p.lock()
	defer p.mu.Unlock()
	s := Status{
		Protocol: p.remote.protocol, Transport: p.remote.transport,
		Wanted:   p.queue.Busy() || p.hasAbandoned || p.waiting.stalls > 0 || p.env.Ticks.Load() < p.waiting.wantedUntil,
		InFlight: p.queue.InFlight(), HasFlows: len(p.queue.Flows()) > 0, Useful: p.history.wasUseful, DropReason: p.history.dropReason,
		Drops: p.history.drops, Meetings: p.history.Meetings, Restarts: p.history.Restarts, Proofs: p.history.Proofs,
		RoundTrip: p.history.RoundTrip,
		Addresses: p.history.Addresses,
	}
	if l := p.link; l != nil {
		s.State, s.Answered = l.state, l.shared.Answered
	}
	return s
}

// Snapshot fills in what the path knows of its connection, and brings the node's
// counters up to date. The lister may be nil.
func (p *Path) Snapshot(list snapshot.Lister) snapshot.ConnectionState {
	p.lock()
	defer p.mu.Unlock()
	p.publish()
	q := &p.queue
	s := snapshot.ConnectionState{
		Peer: p.source.Addr.IP, PeerID: p.source.Addr.ID, TOS: p.TOS, Path: p.Index, State: "down",
		NextSend: q.NextSeq(), NextRecv: p.rx.Last() + 1, RoundTrip: p.history.RoundTrip, CongestedPorts: slices.Collect(q.Congestion.Ports()),
		AwaitingGrants: q.AwaitingGrants(), ConnectedAt: p.history.connectedAt, DroppedAt: p.history.droppedAt,
	}
	if p.env.Addr.IsUnspecified() {
		s.LocalIP = p.source.Addr.Local
	}
	if q.PeerHasNoDevice() {
		s.TransportReason = "the peer has no RDMA device"
	}
	for _, f := range q.Flows() {
		if oldest := f.Oldest(); oldest != nil {
			s.Unacknowledged += f.Frames()
			s.OldestAge = max(s.OldestAge, time.Duration(p.env.Ticks.Load()-oldest.Tick)*p.env.TickPeriod())
		}
		if flow := flowOf(f); flow.monitored || flow.share.Waiters.Busy() {
			s.BlockedSenders++
		}
		if list != nil {
			f.List(func(seq uint64, size int) bool {
				to := flowOf(f).To
				d := snapshot.DatagramState{Queue: "retransmit", Port: f.From, Remote: to.AddrPort(), PeerID: to.ID, TOS: p.TOS, Seq: seq, Size: size}
				if seq == 0 {
					d.Queue = "send"
				}
				return list(d)
			})
		}
	}
	if l := p.link; l != nil && l.state != Closing && l.unproven == nil {
		link := l.io.State()
		if link.Version != 0 {
			s.Version = ext.Version(link.Version).String()
		}
		s.State, s.Sending, s.Link = "up", l.writer.state != idle, link.LinkState
		s.Link.Written, s.Link.DataRemain = l.shared.Written, l.reader.in.missing()
		if !l.reader.inFrame {
			s.Link.HeaderRemain = wire.HeaderLen - l.reader.rawLen
		}
	}
	return s
}
