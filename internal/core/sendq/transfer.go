package sendq

import (
	"math"
	"slices"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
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
	// MaxReads is how many reads one link may have asked the owner for.
	MaxReads = 16
	// maxOnDevice and maxOnSharedDevice bound what a small message may find ahead
	// of it in a queue pair.
	maxOnDevice, maxOnSharedDevice = 4 << 20, 512 << 10
	// maxOverlap is how many unfenced reads a later one may pass.
	maxOverlap = 64
)

// Operation is the state of an RDMA operation.
type Operation struct {
	endpoint.Transfer
	Size int
	progress
}

type progress struct {
	// issued is how much the links have been given, and confirmed how much of a
	// write is known to be in place.
	issued, confirmed int
	// moving counts the pieces whose reply or completion is awaited, and onDevice
	// those of them for which the device has the memory.
	moving, onDevice int
	begun            bool
	checked          bool // the owner has said that all of it is allowed
	byOwner          bool // the device has failed it once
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
	device       bool
}

type transfers struct {
	synced                bool
	ownDomain, peerDomain uint8
	moving                []*piece
	reads, deviceBytes    int
	spareOperations       spares[Operation]
	sparePieces           spares[piece]
	lastOwnerWrite        uint64 // the number of the latest piece that the owner is to write
	handover              handover
}

// handover names the last pieces that the owner was asked for before it opened its
// device on this link. The device must not overtake them.
type handover struct{ lastRead, lastWrite uint64 }

func (q *Queue) awaitsHandover() bool {
	return q.handover.lastWrite > q.acked || len(q.moving) > 0 && q.moving[0].ID <= q.handover.lastRead
}

// PeerHasNoDevice reports whether the peer has said so on the present link.
func (q *Queue) PeerHasNoDevice() bool { return q.synced && q.peerDomain == 0 }

func (q *Queue) newOperation(t *endpoint.Transfer) *Operation {
	op := q.spareOperations.get()
	local := op.Local
	op.Transfer, op.Size = *t, (&endpoint.Payload{More: t.Local}).Len()
	local = append(local, t.Local...)
	op.Local = local
	return op
}

func (q *Queue) recycleOperation(op *Operation) {
	clear(op.Local)
	op.Local, op.progress = op.Local[:0], progress{}
	q.spareOperations.put(op)
}

func (op *Operation) writes() bool { return op.Op == mr.RemoteWrite }

// rewind has all from offset on issued again, but for what is known to be in place.
func (op *Operation) rewind(offset int) { op.issued = min(op.issued, max(offset, op.confirmed)) }

// finished reports whether only its datagram is left to send.
func (op *Operation) finished() bool {
	return !op.Silent && op.issued == op.Size && (op.writes() || op.moving == 0)
}

// appendLocal adds size bytes of Local, from offset on, to segments.
func (op *Operation) appendLocal(segments [][]byte, offset, size int) [][]byte {
	for _, segment := range op.Local {
		skipped := min(offset, len(segment))
		segment, offset = segment[skipped:], offset-skipped
		if size > 0 && len(segment) > 0 {
			segments = append(segments, segment[:min(size, len(segment))])
			size -= len(segment)
		}
	}
	return segments
}

// Supports returns the fate of a send that the present link cannot carry, and
// otherwise Delivered. Size is that of its RDMA operation, or 0.
func (q *Queue) Supports(t *Ticket, size int) endpoint.Status {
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
	device := d.Device && (!d.OwnerRDMA || !op.byOwner && q.peerDomain != 0 && op.Cookie.Domain() == q.peerDomain)
	// A device would also pass an earlier write to a region whose key it does not hold.
	if device && e.prev != nil && f.lastOwnerWrite > q.acked || op.Silent && !op.begun && q.couldOvertake(e, device) {
		return q.awaitEarlier(f)
	}
	offset, size := op.issued, min(op.Size-op.issued, wire.MaxPayload)
	switch {
	case device && size < op.Size && !op.checked:
		// A device would carry out the first pieces of an operation that ends out
		// of range, so an empty read asks the owner first.
		device, size = false, 0
	case !device && q.Shared(now):
		size = min(size, Piece-wire.HeaderLen)
	}
	reads, last, inPieces := size == 0 || !op.writes(), offset+size == op.Size, size < op.Size || op.Offset > wire.MaxOffset

	switch {
	case d.Device && d.OwnerRDMA && !q.synced, size == 0 && op.moving > 0, !device && reads && q.reads == MaxReads,
		device && (q.awaitsHandover() || q.deviceBytes >= maxOnDevice || q.deviceBytes >= maxOnSharedDevice && q.Shared(now)):
		q.block(f)
		return 0
	case !device && inPieces && (!d.OwnerRDMA || op.Offset > math.MaxUint32-uint64(op.Size)): // no region reaches there
		q.settle(e, endpoint.RemoteError)
		return q.nextOf(f, now, it)
	case !device && !reads && last && !q.spendGrant(e):
		return q.request(f, it)
	}
	q.unwatchExpiry(e)
	op.begun, op.issued = true, offset+size
	if device {
		q.post(q.await(e, offset, size), it)
	} else {
		q.askOwner(e, offset, size, inPieces, it)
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

func (q *Queue) post(p *piece, it *Item) {
	op := p.entry.Op
	p.device, p.Write, p.Key = true, op.writes(), op.Cookie.Key()
	p.Offset = uint64(op.Cookie.Offset()) + min(op.Offset, 1<<62) + uint64(p.offset)
	p.Local, it.Post = op.appendLocal(p.Local, p.offset, p.size), &p.Transfer
	op.onDevice++
	q.deviceBytes += p.size
}

func (q *Queue) askOwner(e *Entry, offset, size int, inPieces bool, it *Item) {
	op, c := e.Op, &it.Control
	*c = wire.Control{Seq: q.lastSeq + 1, Port: e.flow.To, Value: uint64(op.Cookie), Offset: op.Offset + uint64(offset), Length: size}
	read, write := wire.OpRead, wire.OpWrite
	if inPieces {
		read, write, c.End = wire.OpReadPiece, wire.OpWritePiece, op.Offset+uint64(op.Size)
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
	q.await(e, offset, size)
	q.reads++
}

func (q *Queue) await(e *Entry, offset, size int) *piece {
	p := q.sparePieces.get()
	p.ID, p.entry, p.generation, p.offset, p.size = q.lastSeq+1, e, e.generation, offset, size
	e.Op.moving++
	q.moving = append(q.moving, p)
	return p
}

func (q *Queue) findMoving(id uint64) int {
	return slices.IndexFunc(q.moving, func(p *piece) bool { return p.ID == id })
}

// ReplySink looks up the read that a reply names. It adds the memory for its data to
// sink, and returns the lease of that, which is nil if the data is not wanted.
func (q *Queue) ReplySink(id uint64, sink [][]byte) (_ [][]byte, l *lease.Lease, size int, asked bool) {
	i := q.findMoving(id)
	if i < 0 || q.moving[i].device {
		return sink, nil, 0, false
	}
	p := q.moving[i]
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
	p := q.moving[i]
	q.moving, ended = slices.Delete(q.moving, i, i+1), *p
	clear(p.Local)
	*p = piece{Transfer: transport.Transfer{Local: p.Local[:0]}}
	q.sparePieces.put(p)
	q.unblock()

	if ended.device {
		q.deviceBytes -= ended.size
		ended.entry.Op.onDevice--
	} else {
		q.reads--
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
		q.settle(e, endpoint.RemoteError)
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
		op.rewind(p.offset)
		e.flow.postponed = true
		q.deferFlow(e.flow)
	case p.size == 0:
		op.checked = true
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
