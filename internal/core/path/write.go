package path

import (
	"errors"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

const (
	// maxBatch is where a batch stops growing, so that maps and acknowledgements
	// do not wait long behind data.
	maxBatch = 512 << 10
	// maxUnsent is what may wait in the link while the path is shared or slow: enough
	// to last until the next write.
	maxUnsent = 16 << 10
	// A link that has no room for a batch in slowBatch counts as slow for slowHold times
	// as long as that took. Its buffer would hold seconds of datagrams, which can then
	// neither expire nor be kept from a congested port.
	slowBatch = 40 * time.Millisecond
	slowHold  = 4
	// maxPosts is how many batches that end in an RDMA operation one Write makes.
	maxPosts = 16
)

// writer is what a link has written and has yet to.
type writer struct {
	out      output
	item     sendq.Item
	limiter  transport.Limiter // the link, if it is one
	interest transport.Interest
	// writing is set by the one goroutine that writes. Others set rewrite.
	writing, rewrite bool
	// full means that the link took no more; mayRetry that it might by now.
	full, mayRetry bool
	behind         bool // there was more than fitted in the last batch
	written        uint64
	// limited means that little is let into the link. The batch found it full at fullAt, or that is 0.
	limited           bool
	fullAt, slowUntil time.Duration

	greeted, synced bool
	mapVersion      uint64
	acks
}

// acks is the acknowledgements that a link owes and is owed.
type acks struct {
	// heard is the number to acknowledge to a kernel: the last on this link.
	heard, ackSent uint64
	unackedBytes   int
	ackNow, askNow bool
	// confirmNow means that the peer may forget verdicts and should hear so.
	confirmNow, gotVerdict bool
	asked                  uint64
	askedAt                time.Duration
}

// Write implements [shard.Worker]. It makes one write of what is due, and
// schedules another if need be.
func (p *Path) Write() {
	for posts := 0; ; posts++ {
		p.lock()
		l := p.beginWrite()
		if p.mu.Unlock(); l == nil || !l.endWrite(l.out.transmit(l.io, l.verbs, l.splicing.splicer), posts < maxPosts) {
			return
		}
	}
}

// beginWrite returns the link if there is a batch for it.
func (p *Path) beginWrite() *link {
	p.scheduled = false
	now := p.env.Now()
	if p.queue.Expiring() {
		p.expire(now)
	}
	if p.absence.GiveUpAt > now {
		p.scheduleAt(p.absence.GiveUpAt, now)
	} else if p.absence.GiveUpAt > p.gaveUpAt {
		p.gaveUpAt = now
		for _, f := range p.queue.Flows() {
			flowOf(f).share.Waiters.WakeAll()
		}
	}
	p.watchInvalidations(now)
	l := p.link
	switch {
	case p.loop != nil:
		p.lookAtPorts()
		p.runLoopback()
		return nil
	case l == nil:
		return nil
	}
	if l.wakeUp(); !l.dialect.Acks {
		p.applySharedMap()
	}
	switch {
	case !l.writable() || l.full && !l.mayRetry:
		return nil
	case l.writing:
		l.rewrite = true
		return nil
	}
	l.writing, l.rewrite, l.mayRetry = true, false, false
	l.out.mu.Lock()
	if l.out.idle() {
		l.compose(now)
	}
	idle := l.out.idle()
	l.out.mu.Unlock()
	if p.follow(); idle {
		l.finishWrite()
		return nil
	}
	return l
}

// endWrite takes the lock, and reports whether to write again at once: an RDMA
// operation splits a batch, and what follows it should not wait.
func (l *link) endWrite(r transmission, mayGoOn bool) bool {
	l.lock()
	defer l.mu.Unlock()
	if l.state == Closing {
		return false
	}
	l.written += uint64(r.written)
	l.quiet = 0
	l.full = errors.Is(r.writeErr, transport.ErrFull) || errors.Is(r.postErr, transport.ErrFull)
	switch {
	case l.full:
		if l.fullAt == 0 {
			l.fullAt = l.env.Now()
		}
		if l.behind = true; l.verbs == nil {
			l.count(stats.TCPSndbufFull)
		}
	case r.writeErr != nil && l.verbs != nil:
		l.drop(r.writeErr)
		return false
	case r.writeErr != nil:
		// A kernel does not send again what is unread here. And without reading
		// the acknowledgements, a run of short links would repeat the same frames.
		l.drain()
	case r.postErr != nil:
		l.log("the device did not start an RDMA operation", zap.Error(r.postErr))
		l.queue.PostFailed(r.post.ID)
	}
	l.collect()
	if l.watch(); r.post != nil && mayGoOn && !l.full {
		l.writing = false
		return true
	}
	l.finishWrite()
	return false
}

func (l *link) finishWrite() {
	l.writing = false
	switch {
	case !l.writable() || l.full && !l.mayRetry:
	case l.rewrite || l.behind:
		l.schedule()
	case l.state == Stopping:
		l.state = HalfClosed
		l.io.Shutdown()
	}
}

// Backlog implements [shard.Worker].
func (p *Path) Backlog() (admitted uint64, behind bool) {
	p.lock()
	defer p.mu.Unlock()
	return p.admittedBytes, p.link == nil || p.link.behind
}

// Delayed implements [shard.Worker]. It sends the acknowledgement that found no
// datagram to ride on, or asks a kernel for one that it does not send by itself.
func (p *Path) Delayed() {
	due := false
	p.withLink(func(l *link) {
		if !l.dialect.Controls {
			l.awaitConfirmation()
		} else if due = l.ackSent != l.acknowledgeable(p.rx.Last()); due {
			l.ackNow = true
		}
	})
	if due {
		p.Write()
	}
}

// compose fills the empty batch, whose lock is held. The order is what the promise
// rests on: the map before the deferrals that it explains, and verdicts before the
// acknowledgement that covers them.
func (l *link) compose(now time.Duration) {
	out := &l.out
	l.behind, l.piled = false, 0
	if !l.greeted || l.mapVersion != l.env.Inboxes.Version() {
		var grown []byte
		grown, l.mapVersion = l.appendMap(out.scratch, !l.greeted)
		out.addScratch(grown)
		l.greeted = true
	}
	switch {
	case !l.dialect.Controls:
		l.composeForKernel(now)
		return
	case !l.takesFrames():
		return
	}

	for _, v := range l.rx.Tell() {
		out.addControl(verdictFrame(v))
	}
	if !l.synced {
		l.synced = true
		l.addAck(wire.OpSync, l.env.Regions.Table.Domain())
	} else if l.confirmNow {
		l.addAck(wire.OpAck, 0)
	}
	if l.grants.answered.Load() {
		l.grants.drain(func(c wire.Control) { out.addControl(c) })
	}
	limit := l.batchLimit(now)
	l.behind = len(out.replies) > 0 && out.addReplies(limit)
	last := l.composeQueue(l.acknowledgeable(l.rx.Last()), out.size+limit, now)
	switch {
	case l.state == Stopping:
		l.addAck(wire.OpAck, wire.Farewell)
	case l.queue.MustAsk(l.asked) && !l.askOn(last, now) || l.askNow:
		l.recordAsking(now)
		l.addAck(wire.OpAck, wire.AckPlease)
	case l.ackNow:
		l.addAck(wire.OpAck, 0)
	}
}

// takesFrames reports whether more than maps may be written. OpSync comes first, and must be exact.
func (l *link) takesFrames() bool {
	return l.unproven == nil && (l.synced || !l.dialect.Controls || !l.withholds())
}

// batchLimit keeps little in the link's own buffer too while the path is shared or slow.
func (l *link) batchLimit(now time.Duration) int {
	if waited := now - l.fullAt; l.fullAt != 0 && waited > slowBatch && l.limiter != nil {
		l.slowUntil = now + slowHold*min(waited, time.Second)
	}
	limit, unsent := maxBatch, 0
	limited := l.queue.Shared(now) || now < l.slowUntil
	if limited {
		limit, unsent = sendq.Piece, maxUnsent
	}
	if limited != l.limited && l.limiter != nil {
		l.limiter.LimitUnsent(unsent)
	}
	l.limited, l.fullAt = limited, 0
	return limit
}

func (l *link) addAck(op wire.Op, code uint8) {
	ack := l.acknowledgeable(l.rx.Last())
	l.out.addControl(wire.Control{Op: op, Code: code, Ack: ack, Value: l.queue.Acked()})
	l.recordAck(ack)
	l.confirmNow = false
}

func (l *link) recordAck(ack uint64) { l.ackSent, l.ackNow, l.unackedBytes = ack, false, 0 }

// composeQueue adds what the queue has, until the batch has the given size, with
// ack on the first frame. It returns the last frame, if that can take a flag.
func (l *link) composeQueue(ack uint64, limit int, now time.Duration) (last []byte) {
	out, it := &l.out, &l.item
	for out.size < limit && out.post == nil && l.queue.Next(now, it) {
		if last, out.post = nil, it.Post; it.Control.Op != 0 {
			out.addItem(it)
		}
		if it.Frames.Block == nil {
			continue
		}
		frames := it.Frames.Bytes()
		if it.Repeat {
			markRepeated(frames, it.Plain)
		}
		if ack != l.ackSent {
			wire.SetAck(frames, ack)
			l.recordAck(ack)
		}
		switch {
		case it.Skip > 0 || it.Borrowed != nil:
			out.addPayload(it)
			continue
		case l.splicing.claim(it.Frames.Block, l.queue.Handed()):
			out.addSpliced(it.Frames)
		default:
			out.addFrames(it.Frames)
		}
		if it.Plain {
			last = frames[len(frames)-it.LastLen:]
		}
	}
	l.behind = l.behind || l.queue.Due()
	it.Frames, it.Fragment, it.Borrowed = buffer.Span{}, buffer.Span{}, nil
	clear(it.Data)
	return last
}

func markRepeated(frames []byte, takeFlags bool) {
	for ; len(frames) > 0; frames = frames[overhead+wire.PayloadLen(frames):] {
		if wire.SetAck(frames, 0); takeFlags {
			wire.AddFlags(frames, wire.FlagRetransmitted)
		}
	}
}

// askOn asks for an acknowledgement on a frame, if there is one.
func (l *link) askOn(frame []byte, now time.Duration) bool {
	if frame != nil {
		wire.AddFlags(frame, wire.FlagAckRequired)
		l.count(stats.SendAckRequired)
		l.recordAsking(now)
	}
	return frame != nil
}

func (l *link) recordAsking(now time.Duration) {
	l.askNow, l.askedAt, l.asked = false, now, l.queue.Handed()
}

// collect takes the completions of a queue pair.
func (l *link) collect() {
	if l.verbs == nil {
		return
	}
	l.completions = l.verbs.Completions(l.completions[:0])
	cutOff := false
	for _, done := range l.completions {
		switch {
		case done.Err == nil:
			l.queue.Complete(done.ID, sendq.Moved)
		case errors.Is(done.Err, transport.ErrRemoteAccess):
			l.queue.Complete(done.ID, sendq.Refused)
		default:
			l.queue.Complete(done.ID, sendq.CutOff)
			cutOff = true
		}
	}
	if cutOff && l.state < Draining {
		l.endReason = errTransferCutOff
		l.drain()
	}
	if len(l.completions) > 0 {
		l.follow()
	}
}
