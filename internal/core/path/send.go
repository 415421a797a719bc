package path

import (
	"cmp"
	"sync/atomic"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

// From a sender to the queue, and who then writes.

const (
	// burstGap is how soon after a write a send counts as part of a burst.
	burstGap = 5 * time.Microsecond
	// Holding a write costs a wake-up, which is more than a few writes do. So a burst
	// shares writes from its longBurst-th datagram on, and from its second if bursts
	// have lately had more than shortBurst on average.
	shortBurst, longBurst = 3, 8
	// slowCopy is the bytes that go to cold memory in a nanosecond.
	slowCopy = 4
	// minUnasked keeps a flow with a tiny send buffer from asking for an acknowledgement with
	// each request, when the reply would bring it. A sender that lacks room asks at once.
	minUnasked = 8 << 10
	// returnPatience is how long a batch waits for a peer that was down already. That covers
	// the longest pause between dials.
	returnPatience = 2 * time.Second
)

// burst is what senders have queued since the last write.
type burst struct {
	run sendq.Run
	// open is the flow whose run may go on growing until the lock is next taken for
	// anything else, which a scheduled Write will do.
	open      *Flow
	scheduled bool // a Write is to come
	piled     int  // bytes
	// length counts the datagrams since a send found the path quiet, and usual is its moving average.
	length int
	usual  float32
	// wroteAt is when a sender last wrote for itself, and wroteAfter the task's Waits then.
	wroteAt    atomic.Int64
	wroteAfter atomic.Uint32
}

func (b *burst) restart() {
	const memory = 8
	b.usual += (float32(min(b.length, longBurst)) - b.usual) / memory
	b.length = 0
}

// SendPlain queues a small datagram if there is room, and reports whether it did.
func (f *Flow) SendPlain(payload []byte) bool {
	p := f.path.Load()
	p.mu.Lock()
	if p.burst.open == f && p.burst.run.Add(payload) {
		p.mu.Unlock()
		return true
	}
	if p.burst.open != nil || f.path.Load() != p {
		p.mu.Unlock()
		p = f.lock()
	}
	delivered := p.loop != nil && p.passThrough(f, payload)
	queued := !delivered && p.openRun(f, len(payload), Mode{}) && p.burst.run.Add(payload)
	due := writeLater
	switch {
	case !queued:
	case p.burst.scheduled && p.link != nil && p.burst.piled < shard.BurstBytes:
		p.burst.open = f
	default:
		p.closeRun(f)
		due = p.plan()
	}
	p.mu.Unlock()
	p.carryOut(due)
	return delivered || queued
}

// SendRun is SendPlain for as many datagrams as fill can add, of which the first
// has the given size. It calls fill with the path locked, or not at all.
func (f *Flow) SendRun(size int, mode Mode, fill func(*sendq.Run)) {
	p, due := f.lock(), writeLater
	if p.openRun(f, size, mode) {
		fill(&p.burst.run)
		if frames, _ := p.burst.run.Size(); frames > 0 {
			p.closeRun(f)
			if !mode.Held {
				due = p.plan()
			}
		}
	}
	p.mu.Unlock()
	p.carryOut(due)
}

func (p *Path) openRun(f *Flow, size int, mode Mode) bool {
	if overhead+size > buffer.MaxPacked {
		return false
	}
	room, err := p.admit(f, mode)
	if err != nil || overhead+size > room {
		return false
	}
	p.queue.OpenRun(&f.queue, &p.burst.run, overhead+size, room)
	return true
}

func (p *Path) closeRun(f *Flow) {
	frames, bytes := p.burst.run.Size()
	p.burst.open = nil
	p.queue.CloseRun(&f.queue, &p.burst.run, f.share.Account.Epoch.Load(), p.env.Ticks.Load())
	p.charge(f, frames, bytes, false)
}

// charge accounts for datagrams that have been queued.
func (p *Path) charge(f *Flow, frames, bytes int, urgent bool) {
	f.usedAt = p.env.Ticks.Load()
	if f.share.Queued() == 0 {
		f.progressAt = f.usedAt
	}
	f.share.Charge(bytes)
	p.burst.piled += bytes
	p.burst.length += frames
	p.admitted.total += uint64(bytes)
	p.admitted.frames += frames
	p.admitted.payload += bytes - frames*overhead
	f.unasked += bytes
	if urgent || f.unasked >= max(int(f.share.Account.Limit.Load()/8), minUnasked) {
		f.unasked = 0
		p.queue.AskAck(&f.queue)
	}
}

// Send queues any datagram, or says why it cannot. The ticket has the expiry and,
// for an atomic operation, the result.
func (f *Flow) Send(m *endpoint.Outgoing, t sendq.Ticket, mode Mode) error {
	var frame buffer.Span
	switch size := m.Len(); {
	case overhead+size <= buffer.MaxPacked:
	case m.Flags&endpoint.Borrow != 0 && len(m.More) == 0 && f.path.Load().loop == nil:
		frame, t.Borrowed = buffer.New(overhead+size), m.Data
	default:
		var quiet bool
		var err error
		if frame, quiet, err = f.largeFrame(size, mode); err != nil {
			return err
		}
		if quiet && !mode.Held && m.Transfer == nil && len(m.More) <= 1 {
			return f.sendThenCopy(m, frame, t, mode)
		}
		m.Gather(frame.Bytes()[overhead:])
	}
	return f.sendFrame(m, frame, t, mode)
}

// sendThenCopy writes the last segment from the sender's memory, and makes the copy for
// retransmission while the peer is already reading.
func (f *Flow) sendThenCopy(m *endpoint.Outgoing, frame buffer.Span, t sendq.Ticket, mode Mode) error {
	frame.Block.Hold()
	defer frame.Block.Release()
	rest := frame.Bytes()[overhead:]
	t.Borrowed = m.Data
	if len(m.More) > 0 {
		t.Borrowed, rest = m.More[0], rest[copy(rest, m.Data):]
	}
	env := f.path.Load().env
	began := env.Now()
	if err := f.sendFrame(m, frame, t, mode); err != nil {
		return err
	}
	wrote := env.Now() - began
	copy(rest, t.Borrowed)

	p := f.lock()
	defer p.mu.Unlock()
	p.task.ExpectAnswer(wrote)
	if e := f.queue.Find(frame.Block); e != nil && e.Borrowed != nil {
		e.Borrowed = nil
		e.Lease.Revoke()
		e.Lease.Renew()
	}
	return nil
}

// sendFrame is Send for a datagram that has its frame, unless it is small.
func (f *Flow) sendFrame(m *endpoint.Outgoing, frame buffer.Span, t sendq.Ticket, mode Mode) error {
	p, due := f.lock(), writeLater
	err := p.enqueue(f, m, frame, t, mode)
	if err != nil {
		frame.Block.Release()
	} else if !mode.Held {
		due = p.plan()
	}
	p.mu.Unlock()
	p.carryOut(due)
	return err
}

// largeFrame returns room for a datagram that is copied with no lock held. Quiet means
// that the sender has waited since its last write, and that the link would copy this one at once.
func (f *Flow) largeFrame(size int, mode Mode) (frame buffer.Span, quiet bool, err error) {
	p := f.lock()
	_, err = p.admit(f, mode)
	if err == nil && p.link != nil {
		frame = p.link.newFrame(size)
		quiet = frame.Block == nil && p.link.verbs == nil && p.link.Flushed() &&
			!p.burst.scheduled && p.burst.wroteAfter.Load() != p.task.Waits()
	}
	p.mu.Unlock()
	if err == nil && frame.Block == nil {
		frame = buffer.New(overhead + size)
	}
	return frame, quiet, err
}

// blockSource is a link that sends memory of its own with no copy. It keeps a reference
// to the block for as long as it needs that.
type blockSource interface {
	// NewBlock returns a block of at least size bytes, or nil.
	NewBlock(size int) *buffer.Block
}

// newFrame returns room from which the link can send a datagram with no copy. It may have no block.
func (l *link) newFrame(size int) buffer.Span {
	source, ok := l.verbs.(blockSource)
	if !ok {
		return l.writer.splicing.frame(l.path, size)
	}
	return buffer.Span{Block: source.NewBlock(overhead + size), End: uint32(overhead + size)}
}

// Check says why Send would not queue an RDMA operation of the given size at the moment.
func (f *Flow) Check(size int, mode Mode) error {
	p := f.lock()
	defer p.mu.Unlock()
	return p.check(f, &sendq.Ticket{}, size, mode)
}

func (p *Path) check(f *Flow, t *sendq.Ticket, moved int, mode Mode) error {
	switch p.queue.Supports(t, moved) {
	case endpoint.Unsupported:
		return endpoint.ErrNoRDMA
	case endpoint.KernelLimit:
		return endpoint.ErrKernelLimit
	}
	_, err := p.admit(f, mode)
	return err
}

func (p *Path) enqueue(f *Flow, m *endpoint.Outgoing, frame buffer.Span, t sendq.Ticket, mode Mode) error {
	a, moved := f.share.Account, 0
	t.Notify, t.Token, t.Cookie = m.Flags&endpoint.Notify != 0, m.Token, m.Cookie
	if m.Transfer != nil {
		moved = m.Transfer.Size()
	}
	if err := p.check(f, &t, moved, mode); err != nil {
		return err
	}

	if t.Result != nil {
		frame = f.atomicFrame(&t.Result.Atomic)
		p.count(stats.SendAtomic)
	} else {
		if frame.Block == nil {
			frame = f.queue.Alloc(overhead + m.Len())
			m.Gather(frame.Bytes()[overhead:])
		}
		h := wire.Header{Len: uint32(frame.Len() - overhead), SrcPort: f.queue.From, DstPort: f.queue.To, Ext: rdmaExtension(m)}
		h.Put(frame.Bytes())
	}
	if t.Cookie != 0 && p.link != nil && p.link.verbs != nil && p.link.keys.domain == 0 {
		p.link.reviewKeyAccess()
	}
	if t.Notify {
		a.Promise()
	}
	if moved > 0 {
		p.count(stats.SendRDMA)
		p.env.Counters.Add(stats.SendRDMABytes, moved)
	}
	if t.Batch != nil && p.waiting.absence.Down {
		t.Expiry = p.env.Now() + returnPatience
	}
	t.Epoch, t.Tick = a.Epoch.Load(), p.env.Ticks.Load()
	p.queue.Push(&f.queue, frame, t, m.Transfer)
	p.charge(f, 1, frame.Len(), t.Notify || moved > 0 || t.Result != nil)
	if t.Expiry != 0 {
		p.waiting.wantedUntil = t.Tick + TicksPerTimeout // or short-lived datagrams might never get a link
		p.expire(p.env.Now())
	}
	return nil
}

func (f *Flow) atomicFrame(a *endpoint.Atomic) buffer.Span {
	c := wire.Control{Op: wire.OpAtomic, Port: f.queue.To, Value: uint64(a.Cookie)}
	if a.Swap {
		c.Code = wire.Swap
	}
	frame := f.queue.Alloc(overhead + wire.OperandsLen)
	wire.Operands{Offset: a.Offset, Operand: a.Operand, Compare: a.Compare}.Append(c.Append(frame.Bytes()[:0]))
	return frame
}

func rdmaExtension(m *endpoint.Outgoing) (area ext.Area) {
	var h ext.Headers
	if m.Transfer != nil {
		h.Present = h.Present.With(ext.TypeRDMA)
		h.RDMAKey, h.RDMAOffset = m.Transfer.Cookie.Key(), m.Transfer.Cookie.Offset()
	}
	if m.Cookie != 0 {
		h.Present, h.DestKey, h.DestOffset = h.Present.With(ext.TypeRDMADest), m.Cookie.Key(), m.Cookie.Offset()
	}
	if h.Present != 0 {
		area, _ = h.Encode() // a message has only one of the two
	}
	return area
}

func (p *Path) expire(now time.Duration) { p.scheduleAt(p.queue.Expire(now), now) }

// due is what a sender does once it has unlocked the path.
type due uint8

const (
	writeLater due = iota
	writeNow
	writeBurst // and fetch the acknowledgements
)

// plan decides who writes what a sender has just queued.
func (p *Path) plan() due {
	switch {
	case p.loop != nil:
		p.runLoopback()
	case p.waiting.abandoned != 0:
		p.failAll(p.waiting.abandoned)
	case p.link == nil:
		p.schedule()
	case p.burst.piled >= shard.BurstBytes:
		return writeBurst
	case p.burst.scheduled || p.burst.piled == 0:
	case p.burst.wroteAfter.Load() != p.task.Waits() || !p.followsWrite():
		p.burst.restart()
		return writeNow
	case p.burst.length >= longBurst || p.burst.usual > shortBurst:
		p.schedule()
	default:
		return writeNow
	}
	return writeLater
}

// followsWrite reports whether the send began soon after the last write.
func (p *Path) followsWrite() bool {
	copying := time.Duration(p.burst.piled / slowCopy)
	return p.env.Now()-time.Duration(p.burst.wroteAt.Load())-copying < cmp.Or(p.env.BurstGap, burstGap)
}

// carryOut is called with no lock.
func (p *Path) carryOut(d due) {
	if d == writeLater {
		return
	}
	p.Write()
	if d == writeBurst {
		p.task.ReadInPassing()
	}
	p.burst.wroteAt.Store(int64(p.env.Now()))
	p.burst.wroteAfter.Store(p.task.Waits())
}

// Push gets what was held on its way.
func (f *Flow) Push() {
	p := f.lock()
	due := p.plan()
	p.mu.Unlock()
	p.carryOut(due)
}
