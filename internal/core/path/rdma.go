package path

import (
	"context"
	"math"

	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// The RDMA operations that no device carries out. Links read into and write from
// regions and local buffers directly, under their leases.

// resolve returns the way to the memory that a read or write names or, if that is listed, to
// all up to its end. It rewrites c in terms of the region's own cookie.
func (p *Path) resolve(c *wire.Control) (t lease.Target) {
	end := c.Offset + uint64(c.Length)
	sound := c.Length > 0 && c.Offset <= wire.MaxOffset
	if c.Op == wire.OpWritePiece || c.Op == wire.OpReadPiece {
		checksOnly := c.Op == wire.OpReadPiece && c.Code&wire.CheckWrite != 0
		sound, end = (end <= c.End || c.IsListed()) && (c.Length == 0 || !checksOnly), c.End
	}
	if sound && c.Length <= wire.MaxPayload {
		t = p.reach(c, end)
	}
	if !t.Allowed() {
		p.count(stats.RecvRDMARefused)
		return t
	}
	if p.link != nil {
		p.link.offerDevice(mr.Cookie(c.Value))
	}
	p.env.Counters.Add(stats.RecvRDMABytes, c.Length)
	if t.Keeper == nil && !c.IsListed() {
		t.Data = t.Data[:c.Length]
	}
	return t
}

// reach is resolve for the bytes from the offset of c to end, which is not before that. It counts nothing.
func (p *Path) reach(c *wire.Control, end uint64) lease.Target {
	if !p.remote.terms.Sending.OwnerRDMA || c.Seq <= p.rx.Last() {
		return lease.Target{}
	}
	access := mr.RemoteRead
	if c.Op == wire.OpWrite || c.Op == wire.OpWritePiece || c.Op == wire.OpReadPiece && c.Code == wire.CheckWrite {
		access = mr.RemoteWrite
	}
	cookie, skip := p.env.Regions.Table.Locate(p.source.Addr.IP, mr.Cookie(c.Value))
	c.Value, c.Offset = uint64(cookie), c.Offset+skip
	return p.env.Regions.Resolve(c.Port, cookie, c.Offset, end+skip, access)
}

func transferOf(kind mr.Access, c *wire.Control, data []byte) lease.Operation {
	return lease.Operation{Kind: kind, Cookie: mr.Cookie(c.Value), Offset: c.Offset, Data: data}
}

// beginOperation chooses where the data of its control frame goes.
func (l *link) beginOperation(c *wire.Control, size int) {
	switch c.Op {
	case wire.OpWrite, wire.OpWritePiece:
		l.beginWritten(c, size)
	case wire.OpReadReply:
		l.beginReply(c, size)
	case wire.OpRanges:
		l.beginRanges(size)
	case wire.OpRead:
		l.skip(size)
	default:
		l.assemble(size)
	}
}

func (l *link) endOperation(c *wire.Control, data buffer.Span) {
	switch c.Op {
	case wire.OpWrite, wire.OpWritePiece:
		l.endWritten(c, data)
	case wire.OpReadReply:
		l.endReply(c)
	case wire.OpRanges:
		l.listed = rangeList{ranges: wire.ParseRanges(l.listed.ranges[:0], data.Bytes())}
	case wire.OpReadPiece:
		c.Length = int(min(wire.ParseOperands(data.Bytes()).Operand, wire.MaxPayload+1))
		l.receiveRead(c)
	case wire.OpRead:
		l.receiveRead(c)
	default:
		l.receiveAtomic(c, wire.ParseOperands(data.Bytes()))
	}
}

func (l *link) beginWritten(c *wire.Control, size int) {
	if l.postpones(c.Port) {
		l.shared.FailedOp, l.shared.Failure = c.Seq, sequence.Postponed
		l.skip(size)
		return
	}
	t, sink := l.resolve(c, l.reader.segments[:0])
	if l.state == Closing {
		return
	}
	if !t.Allowed() {
		l.shared.FailedOp, l.shared.Failure = c.Seq, sequence.RemoteError
	}
	if t.Keeper == nil {
		l.reader.forwarding.witness = t.Witness
		l.reader.in.begin(size, buffer.Span{}, t.Lease, sink...)
		l.keepSegments(sink)
		return
	}
	l.reader.forwarding.keeper = t.Keeper
	l.assemble(size)
}

func (l *link) endWritten(c *wire.Control, data buffer.Span) {
	keeper := l.reader.forwarding.keeper
	if keeper == nil {
		outcome := lease.Done
		revoked := l.reader.in.end(false)
		if revoked {
			outcome = lease.Refused
		} else if l.reader.forwarding.witness.Moved() {
			outcome = l.repeatOrRefuse()
		}
		l.reader.forwarding.witness = nil
		l.concludeWrite(c, outcome)
		return
	}
	l.reader.forwarding.keeper = nil
	data.Block.Hold()
	l.forwardTransfer(keeper, mr.RemoteWrite, c, data.Bytes()[:c.Length], func(outcome lease.Outcome) {
		if outcome != lease.Postponed { // or the owner may be reading it, and the collector frees it
			data.Block.Release()
		}
		l.concludeWrite(c, outcome)
	})
}

func (l *link) concludeWrite(c *wire.Control, outcome lease.Outcome) {
	if outcome != lease.Done {
		l.shared.FailedOp, l.shared.Failure = c.Seq, reasonFor(outcome)
	}
	if c.Code&wire.Silent == 0 {
		return
	}
	fresh := l.shared.Filter(c.Seq, true)
	if !fresh {
		return
	}
	l.shared.Acks.Due = true
	switch {
	case l.shared.FailedOp != c.Seq:
	case c.IsListed() && l.shared.Failure == sequence.RemoteError:
		l.path.rx.Answer(uint64(l.listed.refused))
	default:
		l.shared.Reject(c.Port, l.shared.Failure)
	}
}

func (l *link) receiveRead(c *wire.Control) {
	if l.postpones(c.Port) {
		l.answerRead(c, lease.Postponed, nil)
		return
	}
	t, data := l.resolve(c, l.reader.segments[:0])
	switch {
	case l.state == Closing:
	case !t.Allowed():
		l.answerRead(c, lease.Refused, nil)
	case t.Keeper == nil || c.Length == 0:
		l.answerRead(c, lease.Done, t.Lease, data...)
	default:
		room := make([]byte, c.Length)
		l.forwardTransfer(t.Keeper, mr.RemoteRead, c, room, func(outcome lease.Outcome) { l.answerRead(c, outcome, nil, room) })
	}
	l.keepSegments(data)
}

// answerRead sends data, which is lent under held unless that is nil, if the read is done.
func (l *link) answerRead(c *wire.Control, outcome lease.Outcome, held *lease.Lease, data ...[]byte) {
	r := reply{seq: c.Seq, lease: held}
	switch outcome {
	case lease.Done:
		r.size = c.Length
	case lease.Refused:
		r.code, data = wire.ReadRefused, nil
		if c.IsListed() {
			r.refused = uint16(l.listed.refused)
		}
	case lease.Postponed:
		r.code, data = wire.ReadPostponed, nil
	}
	queued := l.writer.out.queueReply(r, data)
	if !queued {
		l.Violate("it asked for more than %d reads or %d bytes at once", sendq.MaxReads, sendq.MaxReadBytes)
		return
	}
	l.path.schedule()
}

func (l *link) beginReply(c *wire.Control, size int) {
	sink, held, want, asked := l.path.queue.ReplySink(c.Seq, l.reader.segments[:0])
	if c.Code != 0 {
		clear(sink)
		sink, want = sink[:0], 0
	}
	if !asked || c.Length != want {
		l.Violate("%d bytes came for a read that did not ask for them", c.Length)
		return
	}
	l.reader.in.begin(size, buffer.Span{}, held, sink...)
	l.keepSegments(sink)
}

// keepSegments takes back a list that has been used, for the next frame.
func (l *link) keepSegments(list [][]byte) {
	clear(list)
	l.reader.segments = list
}

func (l *link) endReply(c *wire.Control) {
	l.reader.in.end(false)
	l.useful = true
	switch c.Code {
	case 0:
		l.path.queue.Complete(c.Seq, sendq.Moved)
	case wire.ReadPostponed:
		l.path.queue.Complete(c.Seq, sendq.Postponed)
	default:
		l.path.queue.RefuseRead(c.Seq, c.Value)
	}
}

// receiveAtomic relies on the duplicate filter to apply each operation once, and
// on the keeping of verdicts to get its result to the sender.
func (l *link) receiveAtomic(c *wire.Control, o wire.Operands) {
	if c.Seq <= l.path.rx.Last() || l.path.rx.Saturated() {
		l.shared.Filter(c.Seq, true) // which refuses it, and says why
		return
	}
	if l.postpones(c.Port) {
		l.answerAtomic(c, 0, lease.Postponed)
		return
	}
	op, keeper, outcome := l.path.applyAtomic(c, o)
	if keeper == nil {
		l.answerAtomic(c, op.Old, outcome)
		return
	}
	l.forwardAtomic(keeper, c, op)
}

func (l *link) forwardAtomic(k *lease.Keeper, c *wire.Control, op lease.Operation) {
	l.forward(func(ctx context.Context, mayPostpone bool) lease.Outcome { return k.Carry(ctx, &op, mayPostpone) },
		func(outcome lease.Outcome) { l.answerAtomic(c, op.Old, outcome) })
}

func (l *link) answerAtomic(c *wire.Control, old uint64, outcome lease.Outcome) {
	l.shared.Filter(c.Seq, true)
	l.shared.Acks.Due, l.useful = true, true
	l.path.countAtomic(outcome)
	if outcome == lease.Done {
		l.path.rx.Answer(old)
	} else {
		l.shared.Reject(c.Port, reasonFor(outcome))
	}
}

// applyAtomic leaves an operation on a foreign region to its keeper, which it then returns.
func (p *Path) applyAtomic(c *wire.Control, o wire.Operands) (lease.Operation, *lease.Keeper, lease.Outcome) {
	cookie, skip := p.env.Regions.Table.Locate(p.source.Addr.IP, mr.Cookie(c.Value))
	o.Offset = min(o.Offset, math.MaxUint32) + skip
	op := lease.Operation{
		Kind: mr.RemoteAtomic, Cookie: cookie, Offset: o.Offset, Operand: o.Operand, Compare: o.Compare, Swap: c.Code == wire.Swap,
	}
	if o.Offset%lease.WordSize != 0 { // the region is aligned
		return op, nil, lease.Refused
	}
	t, outcome := p.env.Regions.Resolve(c.Port, op.Cookie, o.Offset, o.Offset+lease.WordSize, mr.RemoteAtomic), lease.Refused
	if t.Lease != nil {
		t.Lease.Use(func() {
			op.Apply(t.Data)
			outcome = lease.Done
		})
	}
	return op, t.Keeper, outcome
}

func (p *Path) countAtomic(outcome lease.Outcome) {
	switch outcome {
	case lease.Done:
		p.count(stats.RecvAtomic)
	case lease.Refused:
		p.count(stats.RecvRDMARefused)
	case lease.Postponed: // it comes again
	}
}
