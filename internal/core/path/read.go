package path

import (
	"io"
	"sync/atomic"

	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

const (
	// A payload above largeFrame is worth reading straight into its place. After
	// one, a read takes only peekSize more, in case the next is large too.
	largeFrame = 48 << 10
	peekSize   = 1 << 10
)

// reader is where a link is in its stream.
type reader struct {
	in      input
	raw     [wire.HeaderLen]byte
	rawLen  int
	header  wire.Header
	control wire.Control // the header, decoded, if it is of that kind
	inFrame bool         // the header is whole, and the frame not yet handled
	large   bool

	// fragments is the datagram whose first fragmented bytes have come.
	fragments  buffer.Span
	fragmented int
	// failedOp is the number of a datagram whose operation was not carried out, and failure why.
	failedOp    uint64
	failure     sequence.Reason
	segments    [][]byte
	completions []transport.Completion

	// paused means that there is no room for the next frame. Then setAside is the
	// stream from its header on, and woken says that there may be room by now.
	paused   bool
	setAside []byte
	woken    atomic.Bool
	claim
}

// Read implements [shard.Worker].
func (p *Path) Read(buf []byte, signalled bool) (got int) {
	p.reading.Lock()
	p.lock()
	l, peek, idle := p.beginRead(signalled)
	if p.mu.Unlock(); l != nil {
		if p.env.budget.setAside.Load() > maxSetAside {
			buf = buf[:tightRead]
		}
		// A spinner's wrong guess needs no lock.
		if r := l.in.read(l.io, buf, min(peek, len(buf))); r.got > 0 || r.err != nil || !idle {
			p.lock()
			got = l.endRead(r)
			p.mu.Unlock()
		}
	}
	p.reading.Unlock()
	return got
}

func (l *link) endRead(r reception) int {
	if l.state == Closing {
		return 0
	}
	if r.got > 0 {
		l.silent, l.doubtedAt = 0, 0
		l.unackedBytes += r.got
		if l.dialect.Controls {
			l.proofs++
		}
		if r.more || l.state == Draining {
			l.task.MarkReady()
		}
		l.parse(r.spare)
	}
	if l.state != Closing {
		l.collect()
		l.retryWrite(l.verbs != nil)
	}
	if r.err != nil {
		l.drop(r.err)
	} else if r.got == 0 && l.state == Draining {
		l.drop(io.EOF)
	}
	return r.got
}

// beginRead returns the link, if that is to be read, how far
// beyond a frame whose memory is ready, and whether nothing is to do if nothing comes.
func (p *Path) beginRead(signalled bool) (l *link, peek int, idle bool) {
	if l = p.link; l == nil || l.state == Closing {
		return nil, 0, false
	}
	if l.retryWrite(signalled); l.paused {
		return nil, 0, false
	}
	if data := l.takeSetAside(); data != nil {
		p.task.MarkReady()
		l.parse(data)
		return nil, 0, false
	}
	if idle = l.verbs == nil && l.state != Draining; !l.large {
		return l, 1 << 30, idle
	}
	if h := &l.header; l.inFrame && h.Flags&(wire.FlagMap|wire.FlagTail) == 0 && h.Ext[0] == 0 {
		if in := p.env.Inboxes.At(h.DstPort); in != nil {
			l.in.divert(in, &p.source, h.SrcPort)
		}
	}
	return l, peekSize, idle
}

// retryWrite lets a blocked write go on, if the link may have room by now. A write
// that is in progress may be about to find it full.
func (l *link) retryWrite(mayHaveRoom bool) {
	if l.mayRetry = l.mayRetry || mayHaveRoom; mayHaveRoom && l.full {
		l.schedule()
	}
}

// parse handles the next bytes of the stream.
func (l *link) parse(data []byte) {
	h := &l.header
	for l.state != Closing {
		if l.inFrame {
			if data = l.in.fill(data); l.in.remaining > 0 {
				break
			}
			l.endFrame()
			if l.paused && l.state != Closing {
				l.putAside(nil, data)
				break
			}
			continue
		}
		if l.rawLen == 0 && len(data) >= wire.HeaderLen {
			h.Parse(data)
			data = data[wire.HeaderLen:]
		} else {
			n := copy(l.raw[l.rawLen:], data)
			if data, l.rawLen = data[n:], l.rawLen+n; l.rawLen < wire.HeaderLen {
				break
			}
			h.Parse(l.raw[:])
			l.rawLen = 0
		}
		if !l.checkHeader(h) || (h.Len > buffer.MaxPacked || h.Flags == wire.FlagMap || !l.dialect.Controls) && l.stopsAt(h, data) {
			break
		}
		if h.Flags == wire.FlagMap || l.isTail(h) || int(h.Len) > len(data) {
			l.beginFrame()
			continue
		}
		l.large = h.Len > largeFrame
		d := inbox.Datagram{Data: data, Size: int(h.Len)}
		l.receive(h, &d)
		data = data[d.Size+d.MoreBytes:]
	}
	if l.state != Closing {
		l.planAck()
	}
}

func (l *link) isTail(h *wire.Header) bool { return h.Flags&wire.FlagTail != 0 && l.dialect.Controls }

// checkHeader does what is due for any header, and reports whether to go on.
func (l *link) checkHeader(h *wire.Header) bool {
	if h.Len > l.dialect.MaxPayload {
		l.violate("a frame of %d bytes is over the limit of %d", h.Len, l.dialect.MaxPayload)
		return false
	}
	if g := l.unproven; g != nil {
		if l.unproven = nil; l.state == Unproven {
			l.state = Up
		}
		l.meet(g)
		l.schedule()
	}
	if h.Ack > l.queue.Acked() && l.dialect.Acks {
		l.receiveAck(h.Ack)
	}
	return l.state != Closing
}

// beginFrame chooses where the payload goes.
func (l *link) beginFrame() {
	h := &l.header
	size := int(h.Len)
	l.inFrame, l.large = true, size > largeFrame || l.large && size == 0
	switch {
	case l.isTail(h):
		l.beginTail(size)
	case h.Flags != wire.FlagMap || h.IsMap():
		l.assemble(size)
	case l.dialect.Controls:
		l.control = wire.ParseControl(h)
		l.beginControl(&l.control, size)
	default:
		l.skip(size)
	}
}

func (l *link) assemble(size int) {
	assembly := buffer.New(size)
	l.in.begin(size, assembly, nil, assembly.Bytes())
}

func (l *link) skip(size int) { l.in.begin(size, buffer.Span{}, nil) }

func (l *link) endFrame() {
	h, payload := &l.header, l.in.assembly
	l.inFrame = false
	switch {
	case h.IsMap():
		l.takeMap(payload.Bytes())
	case h.Flags != wire.FlagMap:
		l.receive(h, &inbox.Datagram{Data: payload.Bytes(), Size: payload.Len(), Span: payload})
	case l.dialect.Controls:
		l.endControl(&l.control, payload)
	}
	if l.in.end(false); l.fragments.Block == nil {
		l.unreserve()
	}
}

func (l *link) takeMap(bitmap []byte) {
	l.count(stats.CongUpdateReceived)
	if l.dialect.Acks {
		l.receiveMap(bitmap)
	} else {
		l.shareMap(bitmap)
	}
}

func (l *link) closeInput() {
	l.in.end(true)
	l.dropFragments()
	l.takeSetAside()
	l.env.budget.release(l)
}
