package path

import (
	"errors"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
)

// maxPosts is how many batches that end in an RDMA operation one Write makes.
const maxPosts = 16

// writeState says who may write to a link.
//
//	       Write             another Write
//	idle ───────▶ writing ──────────────▶ overtaken
//	 ▲ ◀───────────┘   │                    │   └──▶ idle, with a Write scheduled
//	 │     all taken   ▼ the link is full   │
//	 └───────────── blocked ◀───────────────┘
//	  it may have room
type writeState uint8

const (
	idle writeState = iota
	// writing means that one goroutine does so, without the path's lock.
	writing
	// overtaken is writing, after another has come with more and left.
	overtaken
	// blocked means that the link did not take all of the batch.
	blocked
)

// writer is what a link has written and has yet to.
type writer struct {
	state writeState
	// roomSeen means that the link may have got room since the write began.
	roomSeen bool
	behind   bool // there was more than has been written

	out         output
	item        sendq.Item
	limit       batchLimit
	splicing    splicePool
	completions []transport.Completion

	// greeted means that a map has been written, the last at mapVersion.
	greeted    bool
	mapVersion uint64
	preface    []byte // goes ahead of the first
	// final means that the batch is that of a node which is stopping.
	final bool
}

// Write implements [shard.Worker]. It makes one write of what is due, and
// schedules another if need be.
func (p *Path) Write() {
	for posts, again := 0, true; again; posts++ {
		p.lock()
		l := p.beginWrite()
		p.mu.Unlock()
		if l == nil {
			return
		}
		result := l.writer.out.transmit(l.io, l.verbs, l.writer.splicing.splicer)
		p.lock()
		again = l.endWrite(result, posts < maxPosts)
		p.mu.Unlock()
	}
}

// beginWrite returns the link if there is a batch for it.
func (p *Path) beginWrite() *link {
	p.burst.scheduled = false
	now := p.env.Now()
	if p.queue.Expiring() {
		p.expire(now)
	}
	p.watchAbsence(now)
	p.watchInvalidations(now)
	if p.loop != nil {
		p.lookAtPorts()
		p.runLoopback()
	}
	l := p.link
	if l == nil {
		return nil
	}
	p.queue.HoldWrites(p.peer.Abandoned().holdsBack(p))
	l.resumeIfWoken()
	l.session.Refresh()
	w := &l.writer
	if w.state == writing {
		w.state = overtaken
	}
	if w.state != idle || !l.writable() {
		return nil
	}
	w.state, w.roomSeen = writing, false
	w.out.mu.Lock()
	if w.out.empty() {
		l.compose(now)
	}
	empty := w.out.empty()
	w.out.mu.Unlock()
	p.follow()
	if empty {
		l.finishWrite()
		return nil
	}
	return l
}

// endWrite reports whether to write again at once: an RDMA operation splits a batch,
// and what follows it should not wait.
func (l *link) endWrite(r transmission, mayGoOn bool) bool {
	if l.state == Closing {
		return false
	}
	p, w := l.path, &l.writer
	l.shared.Written += uint64(r.written)
	l.activity.Quiet = 0
	switch {
	case errors.Is(r.writeErr, transport.ErrFull) || errors.Is(r.postErr, transport.ErrFull):
		w.state, w.behind = blocked, true
		w.limit.foundFull(p.env.Now())
		if l.verbs == nil {
			p.count(stats.TCPSndbufFull)
		}
	case r.writeErr != nil && l.verbs != nil:
		l.drop(r.writeErr)
		return false
	case r.writeErr != nil:
		// What has arrived may not come again. And without reading the
		// acknowledgements, a run of short links would repeat the same frames.
		l.drain()
	case r.postErr != nil:
		p.log("the device did not start an RDMA operation", zap.Error(r.postErr))
		p.queue.PostFailed(r.post.ID)
	}
	l.collect()
	l.watch()
	switch {
	case w.state == blocked:
		l.retryWrite(w.roomSeen)
	case r.post != nil && mayGoOn:
		w.state = idle
		return true
	default:
		l.finishWrite()
	}
	return false
}

func (l *link) finishWrite() {
	w := &l.writer
	more := w.state == overtaken || w.behind
	w.state = idle
	switch {
	case !l.writable():
	case more || l.state == Stopping && !w.final: // it may have been stopped during this write
		l.path.schedule()
	case l.state == Stopping:
		l.state = HalfClosed
		l.io.Shutdown()
	}
}

// retryWrite lets a blocked write go on, if the link may have room by now. A write
// that is in progress may be about to find it full.
func (l *link) retryWrite(mayHaveRoom bool) {
	if !mayHaveRoom {
		return
	}
	l.writer.roomSeen = true
	if l.writer.state == blocked {
		l.writer.state = idle
		l.path.schedule()
	}
}

func (l *link) Schedule() { l.path.schedule() }

func (l *link) Flushed() bool { return l.writer.state == idle && !l.writer.behind }

// Backlog implements [shard.Worker].
func (p *Path) Backlog() (admitted uint64, behind bool) {
	p.lock()
	defer p.mu.Unlock()
	return p.admitted.total, p.link == nil || p.link.writer.behind
}

// Delayed implements [shard.Worker].
func (p *Path) Delayed() {
	due := false
	p.withLink(func(l *link) { due = l.session.Delayed() })
	if due {
		p.Write()
	}
}

// collect takes the completions of a queue pair.
func (l *link) collect() {
	if l.verbs == nil {
		return
	}
	w := &l.writer
	w.completions = l.verbs.Completions(w.completions[:0])
	cutOff := false
	for _, done := range w.completions {
		outcome := sendq.Moved
		if errors.Is(done.Err, transport.ErrRemoteAccess) {
			outcome = sendq.Refused
		} else if done.Err != nil {
			outcome, cutOff = sendq.CutOff, true
		}
		l.path.queue.Complete(done.ID, outcome)
	}
	if cutOff && l.state < Draining {
		l.ending.atEOF = errTransferCutOff
		l.drain()
	}
	if len(w.completions) > 0 {
		l.path.follow()
	}
}
