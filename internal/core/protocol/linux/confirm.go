package linux

import (
	"time"

	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/wire"
)

// Confirmation pings.
//
// A kernel handles frames in order, so its answer to a ping proves that it took all
// that came before. Each such ping has a source port of its own, which is all that
// tells their answers apart.

// confirmAfter is how many milliseconds pass before a confirmation that nobody waits
// for is asked.
const confirmAfter = 20

type confirmation struct {
	port  uint16 // of the ping that is outstanding, or 0
	seq   uint64
	age   int // in ticks
	delay int // in calls of Delayed
}

// askByPing ends the batch with one, if a confirmation is wanted and none is on its way.
func (s *session) askByPing(added protocol.Added, ack uint64, now time.Duration) {
	if s.ping.port == 0 && !added.Closed && (s.Acks.Wanted || s.MustAsk()) {
		port := s.multipath.nextReplyPort(s.Inboxes, s.Queue.NextSeq())
		if port != 0 {
			s.Queue.PushOwn(sendq.Ping, wire.Header{SrcPort: port, Flags: wire.FlagAckRequired})
		}
		s.ping = confirmation{port: port, seq: s.Queue.NextSeq() - 1}
		s.Acks.RecordAsked(s.ping.seq, now)
		s.AddNext(ack, now)
	}
	if s.needsConfirmation() {
		s.Task.Delay()
	}
}

// confirmed handles the answer to the outstanding ping.
func (s *session) confirmed() {
	s.ping.port, s.ping.age = 0, 0
	s.History.Proofs++
	if !s.Answered {
		s.Answered = true
		s.Changed()
	}
	if s.Queue.Sent(s.ping.seq) {
		s.Acknowledged(s.ping.seq)
	}
	if s.Acks.Wanted || s.MustAsk() {
		s.Schedule()
	} else if s.needsConfirmation() {
		s.Task.Delay()
	}
}

// needsConfirmation leaves a few pongs alone: two nodes that both played the
// kernel would otherwise confirm each other's for ever.
func (s *session) needsConfirmation() bool {
	const fewPongs = 64
	return s.Queue.InFlight() || s.Queue.OwnFrames() > fewPongs
}

// Delayed is called each millisecond while the kernel has not confirmed all that we sent.
func (s *session) Delayed() bool {
	switch {
	case s.ping.port != 0 || !s.needsConfirmation():
	case s.ping.delay < confirmAfter:
		s.ping.delay++
		s.Task.Delay()
	default:
		s.ping.delay = 0
		s.Queue.AskAll()
		s.Schedule()
	}
	return false
}
