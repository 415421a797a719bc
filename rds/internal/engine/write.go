package engine

import (
	"errors"
	"time"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/rds/internal/sequence"
	"github.com/gords/gords/rds/internal/transport"
	"github.com/gords/gords/rds/internal/wire"
)

const (
	// maxBatch is where a batch stops growing, so that maps and acknowledgements
	// do not wait long behind data.
	maxBatch = 512 << 10
	// maxInFlight keeps the verdicts that a peer must remember within its limit.
	// A kernel has none, and its confirmation ping would wait behind the window.
	maxInFlight = sequence.MaxVerdicts / 2
)

// writeState is what a link has written and has yet to.
type writeState struct {
	// writing is set by the one goroutine that writes. Others set rewrite.
	writing, rewrite bool
	// full means that the link took no more; mayRetry that it might by now.
	full, mayRetry bool
	backlog        bool // there was more than fitted in the last batch
	ending         bool // the node is closing
	mute           bool // writing has failed or ended; reading goes on to the end
	written        uint64

	greeted, synced bool
	mapVersion      uint64

	// heard is the number to acknowledge to a kernel: the last on this link.
	heard, ackSent uint64
	unackedBytes   int
	ackNow         bool
	// confirmNow means that the peer may forget verdicts and should hear so.
	confirmNow, gotVerdict bool

	askNow     bool
	asked      uint64
	askedAt    time.Duration
	windowFull bool
}

// flush makes one write of what is due, and schedules another if need be. It unlocks.
func (c *conn) flush() {
	l := c.link
	switch {
	case l == nil || l.mute || l.full && !l.mayRetry:
		return
	case l.writing:
		l.rewrite = true
		return
	}
	l.writing, l.rewrite = true, false
	// An RDMA operation splits a batch, and what follows it should not wait.
	const maxPosts = 16
	for posts := 0; ; posts++ {
		if l.out.idle() {
			l.compose()
		}
		posting := l.out.post != nil
		if !l.transmit() {
			return
		}
		if !posting || l.full || l.mute || posts == maxPosts {
			break
		}
	}
	l.writing = false
	switch {
	case l.mute || l.full && !l.mayRetry:
	case l.rewrite || l.backlog:
		c.schedule()
	case l.ending:
		l.mute = true
		l.io.Shutdown()
	}
}

// transmit hands the batch to the link, and reports whether that is still open.
// It unlocks.
func (l *link) transmit() bool {
	n, b := l.node, &l.out
	if b.idle() {
		return true
	}
	l.mayRetry = false
	post := b.post
	var written int
	var writeErr, postErr error

	l.writeMu.Lock()
	n.mu.Unlock()
	if len(b.bufs) > 0 || b.unfinished {
		written, writeErr = l.writeBatch()
	}
	if writeErr == nil && post != nil {
		postErr = l.verbs.Post(&post.transfer)
	}
	l.writeMu.Unlock()
	n.mu.Lock()
	if l.closed {
		return false
	}

	l.written += uint64(written)
	l.quiet = 0
	b.unfinished = errors.Is(writeErr, transport.ErrFull)
	l.full = b.unfinished || errors.Is(postErr, transport.ErrFull)
	switch {
	case l.full:
		l.backlog = true
		n.counters.add(tcpSndbufFull, pick(l.verbs == nil, 1, 0))
	case writeErr != nil && l.verbs != nil:
		l.drop(writeErr)
		return false
	case writeErr != nil:
		// A kernel does not send again what is unread here. And without reading
		// the acknowledgements, a run of short links would repeat the same frames.
		l.mute, l.draining = true, true
		n.markReady(l)
		n.attend()
	default:
		b.release()
		if postErr != nil {
			l.postFailed(post, postErr)
		}
	}
	if l.verbs != nil {
		l.collect()
	}
	l.watch()
	return !l.closed
}

// compose fills the empty batch. The order is what the promise rests on: the
// map before the deferrals that it explains, and verdicts before the
// acknowledgement that covers them.
func (l *link) compose() {
	n, c, b := l.node, l.conn, &l.out
	l.backlog, c.piled = false, 0
	if !l.greeted || l.mapVersion != n.mapVersion {
		b.addScratch(c.appendMap(b.scratch, !l.greeted))
		l.greeted, l.mapVersion = true, n.mapVersion
	}
	if l.unproven != nil {
		return
	}
	if !l.gords {
		l.composeForKernel()
		return
	}

	for _, v := range c.rx.Tell() {
		b.addControl(&wire.Control{Op: wire.OpVerdict, Seq: v.First, Value: v.Last, Code: uint8(v.Reason)})
	}
	if !l.synced {
		l.synced = true
		l.addAck(wire.OpSync, n.regions.Domain())
	} else if l.confirmNow {
		l.addAck(wire.OpAck, 0)
	}
	l.composeReplies()
	last := l.composeQueue(c.rx.Last())
	switch {
	case l.ending:
		l.addAck(wire.OpAck, wire.Farewell)
	case l.mustAsk() && !l.askOn(last) || l.askNow:
		l.noteAsked()
		l.addAck(wire.OpAck, wire.AckPlease)
	case l.ackNow:
		l.addAck(wire.OpAck, 0)
	}
}

// appendMap adds this node's congestion map to b. The first on a link is also
// our greeting.
func (c *conn) appendMap(b []byte, first bool) []byte {
	n := c.node
	h := wire.Header{Len: cong.Size, Flags: wire.FlagMap}
	if first && n.config.Offer.Version != 0 {
		h.Seq, h.Ext = c.incarnation, n.offer(c.tos).Encode()
	}
	n.count(congUpdateQueued)
	return n.congestion.Append(h.Append(b))
}

func (l *link) addAck(op wire.Op, code uint8) {
	c := l.conn
	l.out.addControl(&wire.Control{Op: op, Code: code, Ack: c.rx.Last(), Value: c.acked})
	l.noteAcked(c.rx.Last())
	l.confirmNow = false
}

func (l *link) noteAcked(ack uint64) { l.ackSent, l.ackNow, l.unackedBytes = ack, false, 0 }

// composeQueue adds the entries that are due, the first with ack. It returns the
// last frame, if that can take a flag.
func (l *link) composeQueue(ack uint64) (last []byte) {
	c, b := l.conn, &l.out
	defer c.trim()
	for l.windowFull = false; c.sent < c.queue.Len(); c.sent++ {
		if l.windowFull = l.gords && c.sent+c.sentExtra >= maxInFlight; l.windowFull {
			break
		}
		if l.backlog = b.size >= maxBatch; l.backlog {
			break
		}
		e := c.queue.At(c.sent)
		repeat := e.started
		step := sendFrame
		if e.note != nil {
			repeat = repeat && e.note.size == 0
			step = l.composeTransfer(e)
		}
		if step == hold {
			break
		}
		e.started, c.lastStarted = true, max(c.lastStarted, e.seq)
		if step == skipFrame || e.void() {
			last = nil
			continue
		}

		c.sentExtra += int(e.extra)
		last = e.lastFrame()
		if repeat {
			l.node.count(sendRetransmitted)
			wire.SetAck(last, 0)
		}
		if ack != l.ackSent {
			wire.SetAck(e.bytes(), ack)
			l.noteAcked(ack)
		}
		if e.kind == resume {
			last = nil
		} else if repeat {
			wire.AddFlags(last, wire.FlagRetransmitted)
		}
		if l.claimSplice(e) {
			b.addSpliced(e.span)
		} else {
			b.addFrame(e.span)
		}
	}
	return last
}

// mustAsk reports whether the batch should end in a request for an acknowledgement.
func (l *link) mustAsk() bool {
	c := l.conn
	if l.windowFull {
		return l.asked < c.queue.At(c.sent-1).seq
	}
	return c.askFor > l.asked && c.sent > 0 && (c.sent == c.queue.Len() || c.queue.At(c.sent).firstSeq() > c.askFor)
}

// askOn puts that request on a frame, if there is one.
func (l *link) askOn(frame []byte) bool {
	if frame != nil {
		wire.AddFlags(frame, wire.FlagAckRequired)
		l.noteAsked()
	}
	return frame != nil
}

func (l *link) noteAsked() {
	c := l.conn
	l.askNow, l.askedAt = false, l.node.now()
	if c.sent == c.queue.Len() {
		l.asked = c.lastSeq
	} else {
		l.asked = c.queue.At(c.sent).firstSeq() - 1
	}
}
