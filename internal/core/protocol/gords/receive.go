package gords

import (
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
)

func (s *session) Classify(h *wire.Header) protocol.Kind {
	if h.Ack > s.Queue.Acked() {
		if !s.Queue.Sent(h.Ack) {
			s.Violate("it acknowledged %d, which was never sent", h.Ack)
			return protocol.Handled
		}
		s.Acknowledged(h.Ack)
		s.confirmDue = s.confirmDue || s.gotVerdict
		s.gotVerdict = false
	}
	switch {
	case h.Flags&wire.FlagTail != 0:
		return protocol.Tail
	case h.IsMap():
		return protocol.Map
	case h.Flags == wire.FlagMap:
		s.Control = wire.ParseControl(h)
		return s.takeControl(&s.Control, int(h.Len))
	case s.queuePair && h.IsBareAck():
		return protocol.Handled
	}
	return protocol.Datagram
}

// takeControl handles the control frames that move no data.
func (s *session) takeControl(c *wire.Control, size int) protocol.Kind {
	switch c.Op {
	case wire.OpSync:
		s.Received.Confirm(c.Value)
		s.Queue.Sync(c.Code)
	case wire.OpAck:
		s.Received.Confirm(c.Value)
		s.Acks.Due = s.Acks.Due || c.Code == wire.AckPlease
		if c.Code == wire.Farewell {
			s.Farewell()
		}
		s.MeasureRoundTrip()
	case wire.OpVerdict:
		s.gotVerdict = true
		s.Queue.Judge(sequence.Verdict{First: c.Seq, Last: c.Value, Reason: sequence.Reason(c.Code)})
	case wire.OpResult:
		s.gotVerdict = true
		s.Queue.Judge(sequence.Verdict{First: c.Seq, Last: c.Seq, Reason: sequence.Answered, Value: c.Value})
	case wire.OpResume:
		fresh := s.Filter(c.Seq, true)
		if fresh {
			s.Received.Deferred.Set(c.Port, false)
		}
	case wire.OpRequest:
		heeds := s.grants.Request(s.Inboxes, s.Regions, c)
		if !heeds {
			s.Violate("it asks for buffer space and does not read the answers")
		}
	case wire.OpGrant:
		s.Queue.Grant(*c)
	case wire.OpAddress:
		s.takeAddress(c)
	case wire.OpFragment:
		return s.withData(protocol.Fragment, size)
	case wire.OpWrite, wire.OpWritePiece, wire.OpRead, wire.OpReadPiece, wire.OpReadReply, wire.OpRanges, wire.OpAtomic:
		return s.withData(protocol.Operation, size)
	default:
		s.Counters.Inc(stats.RecvUnknownControl)
	}
	return protocol.Handled
}

func (s *session) withData(kind protocol.Kind, size int) protocol.Kind {
	if c := &s.Control; size != c.DataLen()+c.Padding() {
		s.Violate("a frame of %d bytes claims %d bytes of RDMA data", size, c.DataLen())
	}
	return kind
}

func (s *session) Accept(h *wire.Header) bool {
	fresh := s.Filter(h.Seq, true)
	switch {
	case !fresh:
	case h.Seq == s.FailedOp:
		s.Reject(h.DstPort, s.Failure)
	case s.Received.Deferred.Congested(h.DstPort) && h.SrcPort != wire.PingPort:
		// A pong may overtake: it is not sent again, so no resume would come for it.
		s.deferPort(h.DstPort)
	default:
		return true
	}
	return false
}

func (s *session) Delivered(h *wire.Header, _ uint64, outcome inbox.Outcome) {
	switch outcome {
	case inbox.Full:
		s.deferPort(h.DstPort)
	case inbox.Refused:
		s.Reject(h.DstPort, sequence.Refused)
	case inbox.Unanswerable:
		s.Reject(h.DstPort, sequence.Unanswerable)
	}
}

func (s *session) deferPort(port uint16) {
	s.Counters.Inc(stats.RecvDeferred)
	s.Reject(port, sequence.Deferred)
}

func (*session) Ping(*wire.Header) (sendq.Own, ext.Area) { return sendq.Pong, ext.Area{} }

func (*session) Pong(*wire.Header) bool { return false }
