package protocol

import (
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/lease"
)

// Link is what a session shares with its path.
type Link struct {
	Carrier
	IO     transport.Link
	Index  uint8 // of the path
	Dialed bool  // by us

	// These outlive the link.
	Queue    *sendq.Queue
	Received *sequence.Receiver
	History  *History
	Task     Task
	Inboxes  *inbox.Table
	Regions  *lease.Regions
	Counters *stats.Counters
	Now      func() time.Duration
	// OwnAddresses holds those that this node tells its peers, or nil.
	OwnAddresses *atomic.Pointer[[]netip.Addr]
	// CatchUp handles all that has arrived on the path. It is for another path's AfterRead.
	CatchUp func()

	// AfterRead, if the session sets it, is called without the path's lock between a read
	// and the handling of what that brought.
	AfterRead func()

	Acks    Acks
	Written uint64 // bytes
	// Control is the last control frame, and FailedOp the number of the last datagram
	// whose RDMA operation was not carried out, for the reason in Failure.
	Control  wire.Control
	FailedOp uint64
	Failure  sequence.Reason
	// Answered means that the peer has answered a ping of the session's.
	Answered bool
}

// Carrier is what a path does for a session.
type Carrier interface {
	// AddFrame adds one without payload to the batch that is being composed.
	AddFrame(wire.Header)
	// AddQueued adds as much of the queue as the batch takes, and AddNext only the next
	// item. The first datagram carries ack, unless the peer has had that.
	AddQueued(ack uint64, now time.Duration) Added
	AddNext(ack uint64, now time.Duration)
	// Schedule has a batch composed soon. Flushed reports whether the last is written.
	Schedule()
	Flushed() bool

	// Acknowledgeable returns how much of what was received up to seq may be acknowledged.
	Acknowledgeable(seq uint64) uint64
	// Acknowledged settles what the peer has taken, up to a number that was sent.
	Acknowledged(ack uint64)
	// TakeMap replaces the peer's congestion map.
	TakeMap(bitmap []byte)
	// KeyDomain returns that of this node's device, as the peer is to know it.
	KeyDomain() uint8

	// Changed has the path's owner look at it.
	Changed()
	// Farewell says that the peer is stopping.
	Farewell()
	// Violate drops the link of a peer that broke the protocol.
	Violate(format string, args ...any)
}

// Added describes the end of a batch.
type Added struct {
	// Last is its last frame, if that can take a flag.
	Last []byte
	// Closed means that it ends in an operation of the device. Another batch follows.
	Closed bool
}

// Task gets a path its turns. Its methods need no lock.
type Task interface {
	Schedule()
	// Delay has [Session.Delayed] called in about a millisecond.
	Delay()
}

// History counts the links of a path that have met their peer, those that found it
// restarted, and the signs that a link is alive.
type History struct {
	Meetings, Restarts, Proofs uint32
	RoundTrip                  time.Duration
	// Addresses is the last list of its own that the peer has sent, or nil.
	Addresses *[]netip.Addr
}

// Acks is the acknowledgements that a link owes and is owed.
type Acks struct {
	// Sent is the last that was written, and Unacked the bytes read since.
	Sent    uint64
	Unacked int
	// Due means that the next batch must have one, and Wanted that it must ask for one.
	Due, Wanted bool
	// Asked is the number up to which one was last asked for, at AskedAt until it came.
	Asked   uint64
	AskedAt time.Duration
}

// RecordSent notes that ack is in the batch.
func (a *Acks) RecordSent(ack uint64) { a.Sent, a.Due, a.Unacked = ack, false, 0 }

// RecordAsked notes that the batch asks for the acknowledgement of seq.
func (a *Acks) RecordAsked(seq uint64, now time.Duration) {
	a.Wanted, a.Asked, a.AskedAt = false, seq, now
}

// MustAsk reports whether somebody waits for an acknowledgement that was not asked for.
func (l *Link) MustAsk() bool { return l.Queue.MustAsk(l.Acks.Asked) }

// AskOn has a datagram in the batch ask for it, if there is one and somebody waits.
func (l *Link) AskOn(frame []byte, now time.Duration) {
	if frame != nil && l.MustAsk() {
		wire.AddFlags(frame, wire.FlagAckRequired)
		l.Counters.Inc(stats.SendAckRequired)
		l.Acks.RecordAsked(l.Queue.Handed(), now)
	}
}

// Filter passes a number through the duplicate filter, and reports whether it is new.
func (l *Link) Filter(seq uint64, mayRepeat bool) bool {
	if l.Received.Saturated() && seq > l.Received.Last() {
		l.Violate("it has not confirmed %d verdicts", sequence.MaxVerdicts)
		return false
	}
	fresh := l.Received.Accept(seq, mayRepeat)
	if !fresh {
		l.Counters.Inc(stats.RecvDropOldSeq)
	}
	return fresh
}

// Reject passes a verdict on the frame that was accepted last. If its sender is to keep
// it, the port takes no more from this path until that has resumed.
func (l *Link) Reject(port uint16, reason sequence.Reason) {
	l.Received.Reject(reason)
	if reason == sequence.Deferred || reason == sequence.Postponed {
		l.Received.Deferred.Set(port, true)
		l.Acks.Due = true // the sender should stop soon
	}
}

// MeasureRoundTrip is for when an acknowledgement has come.
func (l *Link) MeasureRoundTrip() {
	if a := &l.Acks; a.AskedAt != 0 && l.Queue.Acked() >= a.Asked {
		l.History.RoundTrip, a.AskedAt = l.Now()-a.AskedAt, 0
	}
}
