package path

import (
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

// resolve returns the way to the memory that a read or write names.
func (p *Path) resolve(c *wire.Control) (t lease.Target) {
	access, end := mr.RemoteRead, c.Offset+uint64(c.Length)
	if c.Op == wire.OpWrite || c.Op == wire.OpWritePiece || c.Op == wire.OpReadPiece && c.Code == wire.CheckWrite {
		access = mr.RemoteWrite
	}
	sound := c.Length > 0 && c.Offset <= wire.MaxOffset
	if c.Op == wire.OpWritePiece || c.Op == wire.OpReadPiece {
		sound, end = end <= c.End && (c.Length == 0 || c.Op == wire.OpWritePiece || access == mr.RemoteRead), c.End
	}
	if sound && c.Length <= wire.MaxPayload && p.dialect.OwnerRDMA && c.Seq > p.rx.Last() {
		t = p.env.Regions.Resolve(c.Port, mr.Cookie(c.Value), c.Offset, end, access)
	}
	if !t.Allowed() {
		p.count(stats.RecvRDMARefused)
		return t
	}
	p.env.Counters.Add(stats.RecvRDMABytes, c.Length)
	if t.Keeper == nil {
		t.Data = t.Data[:c.Length]
	}
	return t
}

func transferOf(kind mr.Access, c *wire.Control, data []byte) lease.Operation {
	return lease.Operation{Kind: kind, Cookie: mr.Cookie(c.Value), Offset: c.Offset, Data: data}
}

func (l *link) beginWritten(c *wire.Control, size int) {
	if l.postpones(c.Port) {
		l.failedOp, l.failure = c.Seq, sequence.Postponed
		l.skip(size)
		return
	}
	t := l.resolve(c)
	if !t.Allowed() {
		l.failedOp, l.failure = c.Seq, sequence.RemoteError
	}
	if t.Keeper == nil {
		l.in.begin(size, buffer.Span{}, t.Lease, t.Data)
		return
	}
	l.keeper = t.Keeper
	l.assemble(size)
}

func (l *link) endWritten(c *wire.Control, data buffer.Span) {
	keeper := l.keeper
	if keeper == nil {
		outcome := lease.Done
		if revoked := l.in.end(false); revoked {
			outcome = lease.Refused
		}
		l.concludeWrite(c, outcome)
		return
	}
	l.keeper = nil
	data.Block.Hold()
	l.forward(keeper, transferOf(mr.RemoteWrite, c, data.Bytes()[:c.Length]), func(_ *lease.Operation, outcome lease.Outcome) {
		if outcome != lease.Postponed { // or the owner may be reading it, and the collector frees it
			data.Block.Release()
		}
		l.concludeWrite(c, outcome)
	})
}

func (l *link) concludeWrite(c *wire.Control, outcome lease.Outcome) {
	if outcome != lease.Done {
		l.failedOp, l.failure = c.Seq, reasonFor(outcome)
	}
	if c.Code != wire.Silent || !l.accept(c.Seq, true) {
		return
	}
	l.ackNow = true
	if l.failedOp == c.Seq {
		l.reject(c.Port, l.failure)
	}
}

func (l *link) receiveRead(c *wire.Control) {
	if l.postpones(c.Port) {
		l.answerRead(c, lease.Target{}, lease.Postponed)
		return
	}
	switch t := l.resolve(c); {
	case !t.Allowed():
		l.answerRead(c, t, lease.Refused)
	case t.Keeper == nil || c.Length == 0:
		l.answerRead(c, t, lease.Done)
	default:
		l.forward(t.Keeper, transferOf(mr.RemoteRead, c, make([]byte, c.Length)), func(op *lease.Operation, outcome lease.Outcome) {
			l.answerRead(c, lease.Target{Data: op.Data}, outcome)
		})
	}
}

func (l *link) answerRead(c *wire.Control, t lease.Target, outcome lease.Outcome) {
	r := reply{seq: c.Seq}
	switch outcome {
	case lease.Done:
		r.data, r.lease = t.Data, t.Lease
	case lease.Refused:
		r.code = wire.ReadRefused
	case lease.Postponed:
		r.code = wire.ReadPostponed
	}
	if !l.out.queueReply(r) {
		l.violate("it asked for more than %d reads at once", sendq.MaxReads)
		return
	}
	l.schedule()
}

func (l *link) beginReply(c *wire.Control, size int) {
	sink, held, want, asked := l.queue.Reading(c.Seq, l.segments[:0])
	if c.Code != 0 {
		sink, want = sink[:0], 0
	}
	if !asked || c.Length != want {
		l.violate("%d bytes came for a read that did not ask for them", c.Length)
		return
	}
	l.in.begin(size, buffer.Span{}, held, sink...)
	l.segments = sink[:cap(sink)]
	clear(l.segments)
}

func (l *link) endReply(c *wire.Control) {
	l.in.end(false)
	l.useful = true
	switch c.Code {
	case 0:
		l.queue.Complete(c.Seq, sendq.Moved)
	case wire.ReadPostponed:
		l.queue.Complete(c.Seq, sendq.Postponed)
	default:
		l.queue.Complete(c.Seq, sendq.Refused)
	}
}

// receiveAtomic relies on the duplicate filter to apply each operation once, and
// on the keeping of verdicts to get its result to the sender.
func (l *link) receiveAtomic(c *wire.Control, o wire.Operands) {
	if c.Seq <= l.rx.Last() || l.rx.Saturated() {
		l.accept(c.Seq, true) // which refuses it, and says why
		return
	}
	if l.postpones(c.Port) {
		l.answerAtomic(c, 0, lease.Postponed)
		return
	}
	op, keeper, outcome := l.applyAtomic(c, o)
	if keeper == nil {
		l.answerAtomic(c, op.Old, outcome)
		return
	}
	l.forward(keeper, op, func(op *lease.Operation, outcome lease.Outcome) { l.answerAtomic(c, op.Old, outcome) })
}

func (l *link) answerAtomic(c *wire.Control, old uint64, outcome lease.Outcome) {
	l.accept(c.Seq, true)
	l.ackNow, l.useful = true, true
	l.countAtomic(outcome)
	if outcome == lease.Done {
		l.rx.Answer(old)
	} else {
		l.reject(c.Port, reasonFor(outcome))
	}
}

// applyAtomic leaves an operation on a foreign region to its keeper, which it then returns.
func (p *Path) applyAtomic(c *wire.Control, o wire.Operands) (lease.Operation, *lease.Keeper, lease.Outcome) {
	op := lease.Operation{
		Kind: mr.RemoteAtomic, Cookie: mr.Cookie(c.Value), Offset: o.Offset, Operand: o.Operand, Compare: o.Compare, Swap: c.Code == wire.Swap,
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
	if outcome == lease.Done {
		p.count(stats.RecvAtomic)
	} else if outcome == lease.Refused {
		p.count(stats.RecvRDMARefused)
	}
}
