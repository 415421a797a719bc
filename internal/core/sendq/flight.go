package sendq

import (
	"slices"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
)

// Own is a kind of frame that belongs to no socket.
type Own uint8

// The kinds.
const (
	Pong Own = iota + 1
	// PongOnce is not sent again once it has left.
	PongOnce
	// Ping is a probe or a confirmation ping, which is of no use on another link.
	Ping
	resume
)

// slot is the numbers up to seq, which an entry or one piece of its RDMA write took.
type slot struct {
	entry      *Entry
	generation uint32
	piece      bool
	frames     int
	seq        uint64
	// offset and end are the bytes of the write that went under this number.
	offset, end int
}

// live returns the entry, unless the slot has nothing more to tell of it.
func (s *slot) live() *Entry {
	e := s.entry
	if e == nil || e.generation != s.generation || e.decided || s.piece && s.end <= e.Op.confirmed {
		return nil
	}
	return e
}

// awaitsReplay is for a slot that an earlier link was given. A write is repeated
// only once the peer has said that it did not arrive.
func (s *slot) awaitsReplay() bool { return s.end > s.offset && s.live() != nil }

func (q *Queue) push(s slot) {
	q.lastSeq += uint64(s.frames)
	q.numbered += s.frames
	s.seq, s.generation = q.lastSeq, s.entry.generation
	*q.flight.Push() = s
}

// take is push for what the link is given at once.
func (q *Queue) take(s slot) {
	q.push(s)
	q.sent, q.started, q.handed = q.flight.Len(), q.lastSeq, q.lastSeq
}

func (q *Queue) pop() {
	q.numbered -= q.flight.At(0).frames
	q.flight.Pop()
	q.sent = max(q.sent-1, 0)
}

// PushOwn queues an empty frame ahead of all that has not left, and returns its number.
func (q *Queue) PushOwn(kind Own, h wire.Header) uint64 {
	e := q.newEntry(q.packer.Alloc(wire.HeaderLen), 1)
	q.push(slot{entry: e, frames: 1})
	e.own, e.seq, h.Seq = kind, q.lastSeq, q.lastSeq
	h.Put(e.Bytes())
	q.ownFrames++
	return e.seq
}

func (q *Queue) dropOwn(e *Entry) {
	q.ownFrames--
	q.recycle(e)
}

func (q *Queue) nextInFlight(it *Item) bool {
	s := q.flight.At(q.sent)
	repeat := s.seq <= q.started
	q.sent, q.started, q.handed = q.sent+1, max(q.started, s.seq), s.seq
	e := s.live()
	if e == nil {
		return false
	}
	e.describe(it)
	it.Repeat = repeat
	if repeat {
		q.counters.Add(stats.SendRetransmitted, e.Frames)
	}
	return true
}

// InFlight reports whether a datagram has left and is not acknowledged.
func (q *Queue) InFlight() bool {
	for i := range q.flight.Len() {
		if e := q.flight.At(i).live(); e != nil && e.own == 0 {
			return true
		}
	}
	return q.moving.Len() > 0
}

// Judge keeps the peer's verdict until the acknowledgement that covers it.
func (q *Queue) Judge(v sequence.Verdict) {
	floor := q.acked
	if n := q.verdicts.Len(); n > 0 {
		floor = max(floor, q.verdicts.At(n-1).Last)
	}
	if q.verdicts.Len() < sequence.MaxVerdicts && v.Last > floor && v.First <= v.Last {
		*q.verdicts.Push() = v
	}
}

// verdictOn returns the one on a number, with Last set to where that changes.
func (q *Queue) verdictOn(seq uint64) sequence.Verdict {
	for ; q.verdicts.Len() > 0; q.verdicts.Pop() {
		if v := *q.verdicts.At(0); v.First > seq {
			return sequence.Verdict{Last: v.First - 1}
		} else if v.Last >= seq {
			return v
		}
	}
	return sequence.Verdict{Last: q.lastSeq}
}

// Sent reports whether any link was given a number as high.
func (q *Queue) Sent(seq uint64) bool { return seq <= q.started }

// Acknowledge settles all up to a number that was sent.
func (q *Queue) Acknowledge(ack uint64) {
	q.acked = max(q.acked, ack)
	for q.flight.Len() > 0 {
		s := q.flight.At(0)
		first := s.seq - uint64(s.frames) + 1
		if first > ack {
			break
		}
		v, e, whole := q.verdictOn(first), s.live(), *s
		if frames := int(min(v.Last, ack, s.seq) - first + 1); frames == s.frames {
			q.pop()
		} else {
			s.frames -= frames
			q.numbered -= frames
			if e != nil {
				e = q.split(e, frames)
			}
		}
		if e != nil {
			q.conclude(e, &whole, v)
		}
	}
	if q.handover.lastWrite != 0 && q.handover.lastWrite <= q.acked {
		q.handover.lastWrite = 0
		q.unblock()
	}
	q.verdictOn(q.acked + 1) // drops those that are used up
	q.advance()
}

func (q *Queue) conclude(e *Entry, s *slot, v sequence.Verdict) {
	if v.Reason == sequence.Postponed && (e.Op != nil || e.Result != nil) {
		q.postpone(e, s)
		return
	}
	if e.Op != nil {
		e.Op.confirmed = max(e.Op.confirmed, s.end)
	}
	switch {
	case e.own != 0:
		q.dropOwn(e)
	case v.Reason == sequence.RemoteError || e.Result != nil && v.Reason != sequence.Answered:
		q.refuse(e, s.offset, 0)
	case v.Reason == sequence.Answered && e.Batch != nil:
		q.refuse(e, s.offset, v.Value)
	case s.piece:
	case e.Result != nil:
		e.Result.Old = v.Value
		q.settle(e, endpoint.Delivered)
	case v.Reason == 0:
		q.settle(e, endpoint.Delivered)
	case v.Reason == sequence.Deferred && e.queues():
		q.takeBack(e)
	case v.Reason == sequence.Unanswerable:
		q.settle(e, endpoint.NoClients)
	default:
		q.settle(e, endpoint.Refused)
	}
}

// unnumber makes an entry that the peer has not queued one that has not left.
func (q *Queue) unnumber(e *Entry) {
	e.seq, e.sealed, e.ask = 0, true, true
	q.watchExpiry(e)
	if later := q.fragmenting; later != nil && later.flow.To == e.flow.To { // it would keep others waiting
		q.watchExpiry(later)
		q.stopFragments(later, true)
	}
	if !e.flow.deferred {
		e.flow.next = e
	}
	for frames := e.Bytes(); len(frames) > 0; frames = frames[wire.HeaderLen+wire.PayloadLen(frames):] {
		wire.SetAck(frames, 0)
		if e.Result == nil {
			wire.SetFlags(frames, 0)
		}
	}
}

// deferral is a port of the peer that takes nothing until it gets a resume. That
// is sent once nothing up to barrier is in flight any more.
type deferral struct {
	port    uint16
	barrier uint64
}

func (q *Queue) takeBack(e *Entry) {
	q.counters.Add(stats.SendDeferred, e.Frames)
	q.unnumber(e)
	e.flow.limited = true
	q.deferFlow(e.flow)
}

// postpone takes back what went under the number of a slot, and was not carried out.
func (q *Queue) postpone(e *Entry, s *slot) {
	if s.end > s.offset {
		e.Op.postpone(s.offset)
	}
	if !s.piece {
		q.unnumber(e)
	}
	e.flow.postponed = true
	q.deferFlow(e.flow)
}

func (q *Queue) deferFlow(f *Flow) {
	f.deferred = true
	isNew := q.deferred.Set(f.To, true)
	if isNew {
		q.deferrals = append(q.deferrals, deferral{f.To, q.lastSeq})
		q.AskAll()
	}
}

// HoldsBack reports whether senders to a port of the peer must wait.
func (q *Queue) HoldsBack(port uint16) bool {
	return q.Congestion.Congested(port) || q.deferred.Congested(port)
}

// Resumes counts the deferrals that have ended.
func (q *Queue) Resumes() uint32 { return q.resumes }

// advance drops the void slots at the head of the flight, which no acknowledgement
// may ever cover, and ends the deferrals that can be. With grants, a port need not
// have cleared for that.
func (q *Queue) advance() {
	for q.sent > 0 && q.flight.At(0).live() == nil {
		q.pop()
	}
	if len(q.deferrals) == 0 {
		return
	}
	q.deferrals = slices.DeleteFunc(q.deferrals, func(d deferral) bool {
		if q.flight.Len() > 0 && q.flight.At(0).seq <= d.barrier {
			return false
		}
		q.deferred.Set(d.port, false)
		q.resumes++
		q.askFor = q.PushOwn(resume, (&wire.Control{Op: wire.OpResume, Port: d.port}).Header())
		for _, f := range q.flows {
			if f.To == d.port {
				q.restartFlow(f)
			}
		}
		return true
	})
}

// restartFlow has f go on with its oldest entry that has not left.
func (q *Queue) restartFlow(f *Flow) {
	if f.deferred {
		for f.next = f.head; f.next != nil && f.next.seq != 0; {
			f.next = f.next.next
		}
	}
	f.deferred = false
	q.activate(f)
}

// Link readies the queue for a new link. Domain is that of this node's device.
func (q *Queue) Link(rules Rules, domain uint8) {
	q.rules, q.linked, q.ownDomain = rules, true, domain
	q.AskAll()
}

// Unlink is for when the link has closed, and its device has let go of all memory.
// Without replay, an operation that it cut off fails, because its key may be spent.
func (q *Queue) Unlink() {
	for q.moving.Len() > 0 {
		q.Complete((*q.moving.At(0)).ID, CutOff)
	}
	if e := q.fragmenting; e != nil {
		q.watchExpiry(e)
		q.stopFragments(e, false)
	}
	q.linked, q.synced, q.withdrawn, q.sent, q.handed = false, false, false, 0, 0
	q.verdicts = sequence.Ring[sequence.Verdict]{}
	q.filter(func(s *slot, e *Entry) bool {
		switch {
		case e.own == Ping || e.own == PongOnce && s.seq <= q.started:
			q.dropOwn(e)
		case e.Op != nil && !q.rules.OwnerRDMA:
			q.settle(e, endpoint.Dropped)
		default:
			return true
		}
		return false
	})
	for _, f := range q.flows {
		q.forgetGrant(f)
		q.activate(f)
	}
	q.unblock()
	q.advance()
}

// filter keeps the live slots that keep reports true for.
func (q *Queue) filter(keep func(*slot, *Entry) bool) {
	q.flight.Filter(func(s *slot) bool {
		e := s.live()
		kept := e != nil && keep(s, e)
		if !kept {
			q.numbered -= s.frames
		}
		return kept
	})
}

// Sync is for the peer's first acknowledgement on a link, which is exact: nothing
// above it has arrived. So from the first RDMA write in flight on, all is sent anew.
func (q *Queue) Sync(peerDomain uint8) {
	if q.synced { // the peer has opened its device to us
		q.peerDomain, q.handover = peerDomain, handover{lastRead: q.lastSeq, lastWrite: q.lastOwnerWrite}
		return
	}
	q.synced, q.peerDomain, q.handover, q.lastOwnerWrite = true, peerDomain, handover{}, 0
	q.ForgetAbandonedWrites()
	q.unblock()
	first := q.sent
	for first < q.flight.Len() && !q.flight.At(first).awaitsReplay() {
		first++
	}
	for i := q.flight.Len() - 1; i >= first; i-- {
		s := q.flight.At(i)
		e := s.live()
		if e == nil || e.own != 0 {
			continue
		}
		if s.end > s.offset {
			e.Op.rewind(s.offset)
			q.counters.Inc(stats.SendRDMAReplayed)
		}
		s.entry = nil
		if !s.piece {
			q.unnumber(e)
		}
		q.activate(e.flow)
	}
}

// Restart is for when there is no link, and the peer has lost its state. What may
// have reached its last process fails, and the rest goes to the next.
func (q *Queue) Restart() {
	q.filter(func(_ *slot, e *Entry) bool {
		if e.own != 0 {
			q.dropOwn(e)
		} else {
			q.settle(e, endpoint.PeerRestarted)
		}
		return false
	})
	q.sent, q.deferrals, q.deferred, q.resumes = 0, nil, cong.Map{}, q.resumes+1
	for _, f := range q.flows {
		// The datagram of an operation would speak of data that went to the last process.
		q.Withdraw(f, endpoint.PeerRestarted, func(e *Entry) bool { return e.Op != nil && e.Op.begun })
		f.lastSeq, f.lastQueued = 0, 0
		q.restartFlow(f)
	}
	q.ForgetAbandonedWrites()
}
