package sendq

import (
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// The initiator's side of RDMA operations.
//
// An operation goes in pieces, before its datagram. The device carries them out if
// the link is a queue pair and the owner's device holds the key; otherwise control
// frames ask the owner to. Each piece of a write takes a number, so that an
// acknowledgement says how far the write has got. A read has no effect, so it takes
// none, and its datagram waits until the data is here.

const (
	// MaxReads is how many ranges one link may have asked the owner for, and MaxReadBytes how
	// much in all. An owner without [Rules.Ranges] takes only fewReads.
	MaxReads, fewReads = 4096, 16
	MaxReadBytes       = fewReads * wire.MaxPayload
	// maxOnDevice and maxOnSharedDevice bound what a small message may find ahead
	// of it in a queue pair.
	maxOnDevice, maxOnSharedDevice = 4 << 20, 512 << 10
	// maxOverlap is how many unfenced reads a later one may pass.
	maxOverlap = 64
)

// Operation is the state of an RDMA operation.
type Operation struct {
	endpoint.Transfer
	Size    int
	targets []target
	progress
}

type progress struct {
	// issued is how much the links have been given, and confirmed how much of a
	// write is known to be in place.
	issued, confirmed int
	// moving counts the pieces whose reply or completion is awaited, and onDevice
	// those of them for which the device has the memory.
	moving, onDevice int
	located          int // the target that was last looked up
	checked          int // the stop of a target that the owner has allowed in whole, or 0
	begun            bool
	byOwner          bool // the device has failed it once
	unlisted         bool // its ranges go one by one
}

// Outcome is how a piece ended.
type Outcome uint8

// The outcomes.
const (
	Moved Outcome = iota
	Refused
	CutOff
	// Postponed is for a read that the owner will take later.
	Postponed
)

// piece is one whose reply or completion is awaited.
type piece struct {
	transport.Transfer
	entry        *Entry
	generation   uint32
	offset, size int
	ranges       int // of a read by the owner
	device       bool
}

type transfers struct {
	synced                bool
	ownDomain, peerDomain uint8
	moving                sequence.Ring[*piece]
	reads, readBytes      int
	readsFull             bool // from when a list might not fit until a good part have ended, so that many go in one write
	deviceBytes           int
	spareOperations       spares[Operation]
	sparePieces           spares[piece]
	lastOwnerWrite        uint64 // the number of the latest piece that the owner is to write
	handover              handover
}

// handover names the last pieces that the owner was asked for before it opened its
// device on this link. The device must not overtake them.
type handover struct{ lastRead, lastWrite uint64 }

func (q *Queue) awaitsHandover() bool {
	return q.handover.lastWrite > q.acked || q.moving.Len() > 0 && (*q.moving.At(0)).ID <= q.handover.lastRead
}

// PeerHasNoDevice reports whether the peer has said so on the present link.
func (q *Queue) PeerHasNoDevice() bool { return q.synced && q.peerDomain == 0 }

func (q *Queue) newOperation(t *endpoint.Transfer, b *Batch) *Operation {
	op := q.spareOperations.get()
	local := op.Local
	op.Transfer, op.Size = *t, t.Size()
	local = append(local, t.Local...)
	op.Local = local
	op.aim(b)
	return op
}

func (q *Queue) recycleOperation(op *Operation) {
	clear(op.Local)
	op.Local, op.targets, op.progress = op.Local[:0], op.targets[:0], progress{}
	q.spareOperations.put(op)
}

func (op *Operation) writes() bool { return op.Op == mr.RemoteWrite }

// rewind has all from offset on issued again, but for what is known to be in place.
func (op *Operation) rewind(offset int) { op.issued = min(op.issued, max(offset, op.confirmed)) }

// postpone is rewind for an owner that has stalled. That is asked for one range at a time from
// now on, since one that stalls often might never get through a list.
func (op *Operation) postpone(offset int) {
	op.rewind(offset)
	op.unlisted = true
}

// finished reports whether only its datagram is left to send.
func (op *Operation) finished() bool {
	return !op.Silent && op.issued == op.Size && (op.writes() || op.moving == 0)
}

// appendLocal adds size bytes of Local, from offset on, to segments.
func (op *Operation) appendLocal(segments [][]byte, offset, size int) [][]byte {
	first := op.locate(offset)
	offset -= op.targets[first].start
	for i := first; size > 0; i++ {
		skipped := min(offset, len(op.Local[i]))
		segment := op.Local[i][skipped:]
		offset -= skipped
		if len(segment) > 0 {
			segments = append(segments, segment[:min(size, len(segment))])
			size -= len(segment)
		}
	}
	return segments
}

// Supports returns the fate of a send that the present link cannot carry, and
// otherwise Delivered. Size is that of its RDMA operation, or 0.
func (q *Queue) Supports(t *Ticket, size int) endpoint.Status {
	if t.Batch != nil {
		size = t.Batch.longest
	}
	switch d := &q.rules; {
	case !q.linked || t.Cookie == 0 && size == 0 && t.Result == nil:
	case !d.OwnerRDMA && (!d.Device || t.Cookie != 0 && (q.ownDomain == 0 || t.Cookie.Domain() != q.ownDomain)):
		return endpoint.Unsupported
	case !d.OwnerRDMA && (t.Result != nil || size > wire.MaxPayload):
		return endpoint.KernelLimit
	}
	return endpoint.Delivered
}

func (q *Queue) judge(e *Entry) endpoint.Status {
	if e.Op == nil {
		return q.Supports(&e.Ticket, 0)
	}
	return q.Supports(&e.Ticket, e.Op.Size)
}

// nextPiece is nextOf for a flow whose next entry has an operation to finish. While
// the data of unfenced reads is awaited, the reads behind them may start.
func (q *Queue) nextPiece(e *Entry, now time.Duration, it *Item) int {
	for range maxOverlap {
		op := e.Op
		if op.issued < op.Size {
			return q.issue(e, now, it)
		}
		e = e.next
		if op.writes() || !op.NoFence && !op.Silent || e == nil || e.Op == nil || e.Op.writes() ||
			e.decided || q.judge(e) != endpoint.Delivered {
			break
		}
	}
	return 0
}

// issue starts the next piece of an operation, if it can.
func (q *Queue) issue(e *Entry, now time.Duration, it *Item) int {
	d, f, op := &q.rules, e.flow, e.Op
	t := &op.targets[op.locate(op.issued)]
	device := d.Device && (!d.OwnerRDMA || !op.byOwner && q.peerDomain != 0 && t.Cookie.Domain() == q.peerDomain)
	// A device would also pass an earlier write to a region whose key it does not hold.
	if device && e.prev != nil && f.lastOwnerWrite > q.acked || op.Silent && !op.begun && q.couldOvertake(e, device) {
		return q.awaitEarlier(f)
	}
	offset, size, whole := op.issued, min(t.stop-op.issued, wire.MaxPayload), int(t.End-t.Offset)
	limit := wire.MaxPayload
	if q.Shared(now) {
		limit = Piece - wire.HeaderLen
	}
	var list []target
	if !device && d.Ranges && len(op.targets) > 1 {
		list = op.list(limit)
	}
	switch {
	case list != nil:
		size = list[len(list)-1].stop - offset
	case device && size < whole && op.checked != t.stop:
		// A device would carry out the first pieces of an operation that ends out
		// of range, so an empty read asks the owner first.
		device, size = false, 0
	case !device:
		size = min(size, limit)
	}
	reads, last, inPieces := size == 0 || !op.writes(), offset+size == op.Size, size < whole || t.Offset > wire.MaxOffset || list != nil

	switch {
	case d.Device && d.OwnerRDMA && !q.synced, size == 0 && op.moving > 0, !device && reads && !q.mayRead(size, now),
		q.writesHeld && op.writes() && !op.begun,
		device && (q.awaitsHandover() || q.deviceBytes >= maxOnDevice || q.deviceBytes >= maxOnSharedDevice && q.Shared(now)):
		q.block(f)
		return 0
	case !device && inPieces && (!d.OwnerRDMA || t.End > endpoint.MaxEnd):
		q.refuse(e, offset, 0)
		return q.nextOf(f, now, it)
	case !device && !reads && last && !q.spendGrant(e),
		device && !reads && last && !q.hasGrant(e): // its datagram spends that
		return q.request(f, it)
	}
	q.unwatchExpiry(e)
	op.begun, op.issued = true, offset+size
	if device {
		q.post(q.await(e, offset, size), t, it)
	} else {
		q.askOwner(e, t, offset, size, max(len(list), 1), inPieces, it)
	}
	if list != nil {
		describeList(list, it)
	}
	switch {
	case reads:
		q.lastSeq++ // it names the piece, and stays a gap
	case last && (op.Silent || !device):
		q.number(e, offset, op.issued, it)
	default:
		q.take(slot{entry: e, piece: true, frames: 1, offset: offset, end: op.issued})
	}
	return wire.HeaderLen + size
}

// mayRead reports whether the owner may be asked for that much more. On a shared path,
// another flow's read finds little ahead of it.
func (q *Queue) mayRead(size int, now time.Duration) bool {
	if q.reads < fewReads {
		return q.readBytes+size <= MaxReadBytes
	}
	limit := MaxReadBytes
	if q.Shared(now) {
		limit = fewReads * Piece
	}
	return q.rules.Ranges && !q.readsFull && q.readBytes+size <= limit
}

func (q *Queue) post(p *piece, t *target, it *Item) {
	op := p.entry.Op
	p.device, p.Write, p.Key = true, op.writes(), t.Cookie.Key()
	p.Offset = uint64(t.Cookie.Offset()) + t.Offset + uint64(p.offset-t.start)
	p.Local, it.Post = op.appendLocal(p.Local, p.offset, p.size), &p.Transfer
	op.onDevice++
	q.deviceBytes += p.size
}

func (q *Queue) askOwner(e *Entry, t *target, offset, size, ranges int, inPieces bool, it *Item) {
	op, c := e.Op, &it.Control
	*c = wire.Control{Seq: q.lastSeq + 1, Port: e.flow.To, Value: uint64(t.Cookie), Offset: t.Offset + uint64(offset-t.start), Length: size}
	read, write := wire.OpRead, wire.OpWrite
	if inPieces {
		read, write, c.End = wire.OpReadPiece, wire.OpWritePiece, t.End
	}
	if op.writes() && size > 0 {
		c.Op = write
		if op.Silent || op.issued < op.Size {
			c.Code = wire.Silent
		}
		it.Data, it.Lease = op.appendLocal(it.Data, offset, size), e.Lease
		q.lastOwnerWrite, e.flow.lastOwnerWrite = c.Seq, c.Seq
		return
	}
	c.Op, it.Operands.Operand = read, uint64(size)
	if op.writes() {
		c.Code = wire.CheckWrite
	}
	q.await(e, offset, size).ranges = ranges
	q.reads += ranges
	q.readBytes += size
	q.readsFull = q.reads > MaxReads-wire.MaxRanges
}

func (q *Queue) await(e *Entry, offset, size int) *piece {
	p := q.sparePieces.get()
	p.ID, p.entry, p.generation, p.offset, p.size = q.lastSeq+1, e, e.generation, offset, size
	e.Op.moving++
	*q.moving.Push() = p
	return p
}

// findMoving returns the place of a piece, which most often is the first, or -1.
func (q *Queue) findMoving(id uint64) int {
	for i := range q.moving.Len() {
		if (*q.moving.At(i)).ID == id {
			return i
		}
	}
	return -1
}

// ReplySink looks up the read that a reply names. It adds the memory for its data to sink,
// and returns the lease of that, which is nil if the data is not wanted.
func (q *Queue) ReplySink(id uint64, sink [][]byte) (_ [][]byte, l *lease.Lease, size int, asked bool) {
	i := q.findMoving(id)
	if i < 0 || (*q.moving.At(i)).device {
		return sink, nil, 0, false
	}
	p := *q.moving.At(i)
	if e := p.entry; e.generation == p.generation && !e.decided {
		sink, l = e.Op.appendLocal(sink, p.offset, p.size), e.Lease
	}
	return sink, l, p.size, true
}

// endPiece returns a copy of a piece that is awaited no more, whose entry is nil
// if that is gone.
func (q *Queue) endPiece(id uint64) (ended piece) {
	i := q.findMoving(id)
	if i < 0 {
		return ended
	}
	p := *q.moving.At(i)
	if i == 0 {
		q.moving.Pop()
	} else {
		q.moving.Filter(func(other **piece) bool { return *other != p })
	}
	ended = *p
	clear(p.Local)
	*p = piece{Transfer: transport.Transfer{Local: p.Local[:0]}}
	q.sparePieces.put(p)
	q.unblock()

	if ended.device {
		q.deviceBytes -= ended.size
		ended.entry.Op.onDevice--
	} else {
		q.reads -= ended.ranges
		q.readBytes -= ended.size
		q.readsFull = q.readsFull && q.reads > MaxReads*3/4
	}
	if e := ended.entry; e.generation != ended.generation {
		ended.entry = nil
	} else {
		e.Op.moving--
		q.activate(e.flow)
	}
	return ended
}

// Complete takes the end of a piece.
func (q *Queue) Complete(id uint64, outcome Outcome) {
	p := q.endPiece(id)
	if p.entry == nil {
		return
	}
	switch e, op := p.entry, p.entry.Op; {
	case e.decided || outcome == Refused:
		q.refuse(e, p.offset, 0)
	case outcome == CutOff && !q.rules.OwnerRDMA:
		q.settle(e, endpoint.Dropped)
	case outcome == CutOff:
		// If this was what broke the link, it must not break the next.
		op.byOwner = op.byOwner || p.device
		if !op.writes() {
			op.issued = min(op.issued, p.offset)
			q.counters.Inc(stats.SendRDMAReplayed)
		}
	case outcome == Postponed:
		// The owner may have deferred the port, and then waits for a resume.
		op.postpone(p.offset)
		e.flow.postponed = true
		q.deferFlow(e.flow)
	case p.size == 0:
		op.checked = op.targets[op.locate(p.offset)].stop
	default:
		if op.writes() {
			op.confirmed = max(op.confirmed, p.offset+p.size)
		}
		if op.Silent && op.moving == 0 && op.issued == op.Size && (!op.writes() || op.confirmed == op.Size) {
			q.settle(e, endpoint.Delivered)
		}
	}
	q.advance()
}

// RefuseRead is Complete for a read of whose ranges the owner would not have the given one.
func (q *Queue) RefuseRead(id, listed uint64) {
	p := q.endPiece(id)
	if p.entry != nil {
		q.refuse(p.entry, p.offset, listed)
		q.advance()
	}
}

// PostFailed takes back a piece that the device would not start, for the owner to
// carry out if it can.
func (q *Queue) PostFailed(id uint64) {
	if !q.rules.OwnerRDMA {
		q.Complete(id, CutOff)
		return
	}
	p := q.endPiece(id)
	for i := q.flight.Len() - 1; i >= 0 && q.flight.At(i).seq >= id; i-- {
		if s := q.flight.At(i); s.seq == id {
			s.entry = nil
		}
	}
	switch e := p.entry; {
	case e == nil:
	case e.decided:
		q.settle(e, e.fate)
	default:
		e.Op.byOwner, e.Op.issued = true, p.offset
		if e.seq != 0 {
			q.unnumber(e)
		}
	}
}
