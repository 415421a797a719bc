package linux

import (
	"time"

	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/wire"
)

// queuePair is a session on RDMA, where headers carry acknowledgements, if only on request.
type queuePair struct {
	session
	heard uint64 // the last number on this link, which is the one to acknowledge
}

// There is one path, and the kernel sends again what we have not acknowledged.

func (*queuePair) Refresh()   {}
func (*queuePair) Map([]byte) {}
func (*queuePair) Seal() bool { return false }

func (s *queuePair) Compose(now time.Duration, _ bool) {
	ack := s.Acknowledgeable(s.heard)
	added := s.AddQueued(ack, now)
	s.AskOn(added.Last, now)
	s.askByPing(added, ack, now)
	if s.Acks.Due {
		s.AddFrame(wire.Header{Ack: ack})
		s.Acks.RecordSent(ack)
	}
}

func (s *queuePair) Classify(h *wire.Header) protocol.Kind {
	if h.Ack > s.Queue.Acked() && s.Queue.Sent(h.Ack) {
		s.Acknowledged(h.Ack)
	}
	if h.IsBareAck() {
		return protocol.Handled
	}
	return classify(h)
}

func (s *queuePair) Accept(h *wire.Header) bool {
	s.heard = h.Seq
	return s.Filter(h.Seq, isFlaggedRepeat(h))
}

func (s *queuePair) Delivered(_ *wire.Header, last uint64, _ inbox.Outcome) { s.heard = last }

func (s *queuePair) EndRead(int) {
	if s.Acks.Due {
		s.Schedule()
	}
}
