package sendq

import (
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/memory/lease"
)

// Piece is how much a flow sends in its turn, and the size into which large
// messages are cut while they share the path with small ones.
const Piece = 64<<10 + wire.HeaderLen

// Item is the next thing for a link to write. It is valid until the next call of the queue.
type Item struct {
	// Control goes first, unless its Op is 0. Its data is Data, which is lent
	// under Lease, or else Fragment, or else Operands.
	Control  wire.Control
	Data     [][]byte
	Lease    *lease.Lease
	Fragment buffer.Span
	Operands wire.Operands
	// Ranges is the list, in wire form, that goes ahead of a listed piece.
	Ranges []byte

	// Frames go next, unless they have no block. The first Skip bytes of payload
	// have gone in fragments. Borrowed, unless it is nil, is the end of the payload, under Lease too.
	Frames        buffer.Span
	Borrowed      []byte
	LastLen, Skip int
	// Repeat means that an earlier link was given them, and Plain that they are
	// not a control frame, and so take flags.
	Repeat, Plain bool

	// Post is an operation for the device, after which nothing is written until
	// the link has taken it or called PostFailed.
	Post *transport.Transfer
}

// activate puts f at the end of the round, unless it is in it.
func (q *Queue) activate(f *Flow) {
	if f.after != nil {
		return
	}
	f.deficit = min(f.deficit, 0) + Piece
	if q.turn == nil {
		q.turn, f.before = f, f
	}
	f.before, f.after = q.turn.before, q.turn
	f.before.after, f.after.before = f, f
}

func (q *Queue) deactivate(f *Flow) {
	switch {
	case f.after == nil:
		return
	case f.after == f:
		q.turn = nil
	case q.turn == f:
		q.turn = f.after
	}
	f.before.after, f.after.before = f.after, f.before
	f.before, f.after = nil, nil
}

func (q *Queue) block(f *Flow) {
	if !f.blocked {
		f.blocked, q.blocked = true, append(q.blocked, f)
	}
}

func (q *Queue) unblock() {
	for _, f := range q.blocked {
		f.blocked = false
		q.activate(f)
	}
	clear(q.blocked)
	q.blocked = q.blocked[:0]
}

func (q *Queue) windowFull() bool { return q.rules.Window > 0 && q.numbered >= q.rules.Window }

// Due reports whether Next may have something.
func (q *Queue) Due() bool {
	if q.sent < q.flight.Len() {
		return !q.flight.At(q.sent).awaitsReplay()
	}
	return q.withdrawn || q.turn != nil && !q.windowFull()
}

// Next fills in it, and reports whether there is anything to write. Flows take
// turns by deficit round robin.
func (q *Queue) Next(now time.Duration, it *Item) bool {
	*it = Item{Data: it.Data[:0], Ranges: it.Ranges[:0]}
	for ; q.Due(); q.advance() {
		switch f := q.turn; {
		case q.sent < q.flight.Len():
			if q.nextInFlight(it) {
				return true
			}
		case q.withdrawn:
			q.withdrawn, it.Control.Op = false, wire.OpFragment
			return true
		case f.deficit <= 0:
			f.deficit += Piece
			q.turn = f.after
		default:
			cost := q.nextOf(f, now, it)
			if cost == 0 || f.next == nil && !f.limited {
				q.deactivate(f)
			}
			f.deficit -= cost
			if cost > 0 {
				q.observe(f, cost, now)
				return true
			}
		}
	}
	return false
}

// nextOf is Next for one flow. It returns the bytes that it uses up, or 0 if the
// flow has nothing that may leave.
func (q *Queue) nextOf(f *Flow, now time.Duration, it *Item) int {
	for f.next != nil && !q.deferred.Congested(f.To) {
		e := f.next
		switch status := q.judge(e); {
		case e.decided || status != endpoint.Delivered:
			q.settle(e, status)
		case q.waitsForFragments(e):
			q.block(f)
			return 0
		case f.postponed && (e.Result != nil || e.Op != nil && !e.Op.finished()):
			return q.awaitOwner(f, it)
		case e.Result != nil && q.couldOvertake(e, false):
			return q.awaitEarlier(f)
		case e.Op != nil && !e.Op.finished():
			return q.nextPiece(e, now, it)
		case e != q.fragmenting && !q.spendGrant(e):
			return q.request(f, it)
		case q.nextFragment(e, now, it):
			return Piece
		default:
			q.number(e, 0, 0, it)
			return e.Len() - it.Skip
		}
	}
	return q.returnGrant(f, it)
}

// couldOvertake reports whether an operation that has no datagram could complete while
// an earlier datagram of its flow is deferred. An owner that postpones sees to that
// itself, but its device does not ask it.
func (q *Queue) couldOvertake(e *Entry, device bool) bool {
	return q.rules.Grants && (device || !q.rules.Postpones) && e.prev != nil && e.flow.lastQueued > q.acked
}

// awaitEarlier has f sit out until its datagrams in flight have their fate.
func (q *Queue) awaitEarlier(f *Flow) int {
	q.askFor = max(q.askFor, f.lastQueued)
	return 0
}

// number gives the next numbers to e, along with the bytes from offset to end of
// its RDMA write, and has its frames written, if it has any.
func (q *Queue) number(e *Entry, offset, end int, it *Item) {
	f := e.flow
	q.unwatchExpiry(e)
	q.take(slot{entry: e, frames: e.Frames, offset: offset, end: end})
	e.seq, f.next = q.lastSeq, e.next
	if e.queues() {
		f.lastQueued = e.seq
	}
	if it.Post == nil {
		f.lastSeq = e.seq
		if e.ask {
			q.askFor = e.seq
		}
	}
	if e.Op != nil && e.Op.Silent {
		return
	}
	if seq := e.seq - uint64(e.Frames) + 1; wire.Seq(e.Bytes()) != seq {
		for frames := e.Bytes(); len(frames) > 0; seq++ {
			wire.SetSeq(frames, seq)
			frames = frames[wire.HeaderLen+wire.PayloadLen(frames):]
		}
	}
	e.describe(it)
}

func (e *Entry) describe(it *Item) {
	it.Frames, it.LastLen, it.Plain = e.Span, e.lastLen, e.Result == nil && e.own != resume
	it.Borrowed, it.Lease = e.Borrowed, e.Lease
}
