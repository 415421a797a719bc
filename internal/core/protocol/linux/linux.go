// Package linux is the protocol of Linux's net/rds, for peers that know no more.
//
// It has no verdicts, heartbeats or sign of a restart, and on TCP no acknowledgements.
// The package makes up for what it can, and deals with the kernel's multipath.
package linux

import (
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// MaxPayload is the most that a kernel sends: Oracle's admits a little over 1 MiB.
const MaxPayload = wire.MaxPayload + 64<<10

// Protocol implements [protocol.Protocol].
type Protocol struct {
	Agreement ext.Agreement
	QueuePair bool
	// Multipath is the same for all links of one peer.
	Multipath *Multipath
}

// Terms implements [protocol.Protocol]. There is no window, behind which a
// confirmation ping would wait.
func (p Protocol) Terms() protocol.Terms {
	return protocol.Terms{Stack: "kernel", Agreement: p.Agreement, MaxPayload: MaxPayload, Sending: sendq.Rules{Device: p.QueuePair}}
}

// Open implements [protocol.Protocol].
func (p Protocol) Open(l *protocol.Link) protocol.Session {
	s := session{Link: l, multipath: p.Multipath}
	if p.QueuePair {
		return &queuePair{session: s}
	}
	return openStream(s)
}

// session is what is the same on both transports.
type session struct {
	*protocol.Link
	multipath *Multipath
	ping      confirmation
}

func (*session) Ready() bool { return true }

func (*session) Close() {}

// Spliced pages are free again when they are acknowledged, which a kernel is slow to do.
func (*session) Splicer() transport.Splicer { return nil }

// A kernel need not answer pings, so its silence proves nothing.
func (*session) Disowned(time.Duration) bool { return false }

func (s *session) Tick(a protocol.Activity) bool { return !a.InFrame && !s.Queue.InFlight() }

func classify(h *wire.Header) protocol.Kind {
	switch {
	case h.Flags != wire.FlagMap:
		return protocol.Forced
	case h.IsMap():
		return protocol.Map
	}
	return protocol.Handled
}

// A kernel's numbers restart without notice, so only what it flags is filtered.
func isFlaggedRepeat(h *wire.Header) bool { return h.Flags&wire.FlagRetransmitted != 0 }

// A pong that is sent again could be taken for the answer to a later ping.
func (s *session) Ping(h *wire.Header) (sendq.Own, ext.Area) {
	if h.SrcPort != wire.ProbePort {
		return sendq.PongOnce, ext.Area{}
	}
	s.takeProbe(h)
	return sendq.PongOnce, s.multipath.extension()
}

func (s *session) Pong(h *wire.Header) bool {
	switch h.DstPort {
	case wire.ProbePort:
		s.takeProbe(h)
	case s.ping.port:
		s.confirmed()
	default:
		return false
	}
	return true
}

// takeProbe handles a probe or its answer.
func (s *session) takeProbe(h *wire.Header) {
	x, last := ext.Parse(&h.Ext), s.Received.Generation
	restarted := x.Generation != 0 && last != 0 && last != x.Generation
	if restarted {
		s.Counters.Inc(stats.ConnPeerRestarted)
		*s.Received = sequence.Receiver{}
		s.History.Restarts++
	}
	if x.Generation != 0 {
		s.Received.Generation = x.Generation
	}
	s.multipath.probed(&x, restarted)
	s.Changed()
}
