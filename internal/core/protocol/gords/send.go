package gords

import (
	"time"

	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/wire"
)

// ackBytes is how much may be read before an acknowledgement stops waiting for a
// datagram to ride on.
const ackBytes = 1 << 20

func (s *session) ack() uint64 { return s.Acknowledgeable(s.Received.Last()) }

// OpSync comes first, and its acknowledgement must be exact.
func (s *session) Ready() bool { return s.synced || s.ack() == s.Received.Last() }

// The promise rests on the order: verdicts before the acknowledgement that covers them.
func (s *session) Compose(now time.Duration, last bool) {
	if !s.Ready() {
		return
	}
	for _, v := range s.Received.Tell() {
		s.addControl(verdictFrame(v))
	}
	ack := s.ack()
	if domain := s.KeyDomain(); !s.synced || domain != s.domain {
		s.synced, s.domain = true, domain
		s.addAck(ack, wire.OpSync, domain)
	} else if s.confirmDue {
		s.addAck(ack, wire.OpAck, 0)
	}
	s.tellAddresses()
	if s.grants.answered.Load() {
		s.grants.Drain(s.addControl)
	}
	added := s.AddQueued(ack, now)
	if last {
		s.addAck(ack, wire.OpAck, wire.Farewell)
		return
	}
	s.AskOn(added.Last, now)
	if s.Acks.Wanted || added.Last == nil && s.MustAsk() {
		s.Acks.RecordAsked(s.Queue.Handed(), now)
		s.addAck(ack, wire.OpAck, wire.AckPlease)
	} else if s.Acks.Due {
		s.addAck(ack, wire.OpAck, 0)
	}
}

func (s *session) addControl(c wire.Control) { s.AddFrame(c.Header()) }

func (s *session) addAck(ack uint64, op wire.Op, code uint8) {
	s.addControl(wire.Control{Op: op, Code: code, Ack: ack, Value: s.Queue.Acked()})
	s.Acks.RecordSent(ack)
	s.confirmDue = false
}

func verdictFrame(v sequence.Verdict) wire.Control {
	if v.Reason == sequence.Answered {
		return wire.Control{Op: wire.OpResult, Seq: v.First, Value: v.Value}
	}
	return wire.Control{Op: wire.OpVerdict, Seq: v.First, Value: v.Last, Code: uint8(v.Reason)}
}

// EndRead decides when the peer hears of what was read.
func (s *session) EndRead(bytes int) {
	if bytes > 0 {
		s.History.Proofs++
		s.Acks.Unacked += bytes
	}
	switch {
	case s.Acks.Due || s.confirmDue:
		s.Schedule()
	case s.Acks.Sent == s.Received.Last():
	case s.Acks.Unacked >= ackBytes:
		s.Acks.Due = true
		s.Schedule()
	default:
		s.delay()
	}
}

func (s *session) delay() {
	if !s.delaying {
		s.delaying, s.sentThen = true, s.Acks.Sent
	}
	s.Task.Delay()
}

// Delayed sends the acknowledgement that found no datagram to ride on. Where an
// earlier one has found its ride meanwhile, it waits for the next: a frame of its own
// would wake the peer.
func (s *session) Delayed() bool {
	owed := s.Acks.Sent != s.ack()
	riding := s.delaying && s.Acks.Sent != s.sentThen
	s.delaying = false
	if owed && riding {
		s.delay()
		return false
	}
	s.Acks.Due = s.Acks.Due || owed
	return owed
}
