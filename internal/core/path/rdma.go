package path

import (
	"sync/atomic"
	"unsafe"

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

// resolve returns the memory that a read or write names. The lease is nil if the
// sender may not have it.
func (p *Path) resolve(c *wire.Control) (data []byte, l *lease.Lease) {
	access, end := mr.RemoteRead, c.Offset+uint64(c.Length)
	if c.Op == wire.OpWrite || c.Op == wire.OpWritePiece || c.Op == wire.OpReadPiece && c.Code == wire.CheckWrite {
		access = mr.RemoteWrite
	}
	sound := c.Length > 0 && c.Offset <= wire.MaxOffset
	if c.Op == wire.OpWritePiece || c.Op == wire.OpReadPiece {
		sound, end = end <= c.End && (c.Length == 0 || c.Op == wire.OpWritePiece || access == mr.RemoteRead), c.End
	}
	if sound && c.Length <= wire.MaxPayload && p.dialect.OwnerRDMA && c.Seq > p.rx.Last() {
		data, l = p.env.Regions.Resolve(c.Port, mr.Cookie(c.Value), c.Offset, end, access)
	}
	if l == nil {
		p.count(stats.RecvRDMARefused)
		return nil, nil
	}
	p.env.Counters.Add(stats.RecvRDMABytes, c.Length)
	return data[:c.Length], l
}

func (l *link) beginWritten(c *wire.Control, size int) {
	data, held := l.resolve(c)
	if l.in.begin(size, buffer.Span{}, held, data); held == nil {
		l.failedOp = c.Seq
	}
}

func (l *link) endWritten(c *wire.Control) {
	if l.in.end(false) {
		l.failedOp = c.Seq
	}
	if c.Code == wire.Silent && l.accept(c.Seq, true) {
		if l.ackNow = true; l.failedOp == c.Seq {
			l.rx.Reject(sequence.RemoteError)
		}
	}
}

func (l *link) receiveRead(c *wire.Control) {
	data, held := l.resolve(c)
	if held == nil {
		l.failedOp = c.Seq
	}
	if !l.out.queueReply(c.Seq, data, held) {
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
	if c.Code == 0 {
		l.queue.Complete(c.Seq, sendq.Moved)
	} else {
		l.queue.Complete(c.Seq, sendq.Refused)
	}
}

// receiveAtomic relies on the duplicate filter to apply each operation once, and
// on the keeping of verdicts to get its result to the sender.
func (l *link) receiveAtomic(c *wire.Control, o wire.Operands) {
	if !l.accept(c.Seq, true) {
		return
	}
	l.ackNow, l.useful = true, true
	if old, ok := l.applyAtomic(c, o); ok {
		l.rx.Answer(old)
	} else {
		l.rx.Reject(sequence.RemoteError)
	}
}

func (p *Path) applyAtomic(c *wire.Control, o wire.Operands) (old uint64, ok bool) {
	const wordSize = 8
	data, l := p.env.Regions.Resolve(c.Port, mr.Cookie(c.Value), o.Offset, o.Offset+wordSize, mr.RemoteAtomic)
	ok = l != nil && o.Offset%wordSize == 0 && l.Use(func() {
		word := (*atomic.Uint64)(unsafe.Pointer(&data[0])) // the region is aligned
		if c.Code != wire.Swap {
			old = word.Add(o.Operand) - o.Operand
			return
		}
		for old = word.Load(); old == o.Compare && !word.CompareAndSwap(old, o.Operand); {
			old = word.Load()
		}
	})
	if ok {
		p.count(stats.RecvAtomic)
	} else {
		p.count(stats.RecvRDMARefused)
	}
	return old, ok
}
