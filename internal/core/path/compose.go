package path

import (
	"time"

	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

// Filling a batch. All here is called with the output's lock too.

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
)

// batchLimit keeps little in a batch, and in the link's own buffer, while the path
// is shared or slow.
type batchLimit struct {
	limiter transport.Limiter // the link, if it is one
	limited bool
	// The last batch found the link full at fullAt, or that is 0.
	fullAt, slowUntil time.Duration
}

func (b *batchLimit) foundFull(now time.Duration) {
	if b.fullAt == 0 {
		b.fullAt = now
	}
}

// next returns the size of a new batch.
func (b *batchLimit) next(shared bool, now time.Duration) int {
	if waited := now - b.fullAt; b.fullAt != 0 && waited > slowBatch && b.limiter != nil {
		b.slowUntil = now + slowHold*min(waited, time.Second)
	}
	size, unsent := maxBatch, 0
	limited := shared || now < b.slowUntil
	if limited {
		size, unsent = sendq.Piece, maxUnsent
	}
	if limited != b.limited && b.limiter != nil {
		b.limiter.LimitUnsent(unsent)
	}
	b.limited, b.fullAt = limited, 0
	return size
}

// compose fills the empty batch. The map goes before the deferrals that it explains.
func (l *link) compose(now time.Duration) {
	p, w := l.path, &l.writer
	w.behind, p.burst.piled = false, 0
	if !w.greeted || w.mapVersion != p.env.Inboxes.Version() {
		var grown []byte
		grown, w.mapVersion = p.appendMap(append(w.out.scratch, w.preface...), !w.greeted)
		w.out.addScratch(grown)
		w.greeted, w.preface = true, nil
	}
	w.final = l.state == Stopping
	if l.unproven == nil {
		l.session.Compose(now, w.final)
	}
}

func (l *link) AddFrame(h wire.Header) { l.writer.out.addScratch(h.Append(l.writer.out.scratch)) }

func (l *link) AddQueued(ack uint64, now time.Duration) protocol.Added {
	w := &l.writer
	size := w.limit.next(l.path.queue.Shared(now), now)
	if len(w.out.replies) > 0 {
		w.behind = w.out.addReplies(size)
	}
	return l.addItems(ack, size, now)
}

func (l *link) AddNext(ack uint64, now time.Duration) { l.addItems(ack, 1, now) }

// addItems adds what the queue has, until the batch has grown by the given size.
func (l *link) addItems(ack uint64, size int, now time.Duration) protocol.Added {
	w, queue, acks := &l.writer, &l.path.queue, &l.shared.Acks
	out, it := &w.out, &w.item
	var last []byte
	for limit := out.size + size; out.size < limit && out.post == nil && queue.Next(now, it); {
		last, out.post = nil, it.Post
		if it.Control.Op != 0 {
			out.addItem(it)
		}
		if it.Frames.Block == nil {
			continue
		}
		frames := it.Frames.Bytes()
		if it.Repeat {
			markRepeated(frames, it.Plain)
		}
		if ack != acks.Sent {
			wire.SetAck(frames, ack)
			acks.RecordSent(ack)
		}
		switch {
		case it.Skip > 0 || it.Borrowed != nil:
			out.addPayload(it)
			continue
		case w.splicing.claim(it.Frames.Block, queue.Handed()):
			out.addSpliced(it.Frames)
		default:
			out.addFrames(it.Frames)
		}
		if it.Plain {
			last = frames[len(frames)-it.LastLen:]
		}
	}
	w.behind = w.behind || queue.Due() || out.post != nil
	it.Frames, it.Fragment = buffer.Span{}, buffer.Span{}
	it.Borrowed = nil
	clear(it.Data)
	return protocol.Added{Last: last, Closed: out.post != nil}
}

func markRepeated(frames []byte, takeFlags bool) {
	for ; len(frames) > 0; frames = frames[overhead+wire.PayloadLen(frames):] {
		wire.SetAck(frames, 0)
		if takeFlags {
			wire.AddFlags(frames, wire.FlagRetransmitted)
		}
	}
}

func (l *link) KeyDomain() uint8 { return l.keys.domain }
