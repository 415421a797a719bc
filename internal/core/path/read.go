package path

import (
	"io"
	"sync/atomic"

	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

const (
	// A payload above largeFrame is worth reading straight into its place. After
	// one, a read takes only peekSize more, in case the next is large too.
	largeFrame = 48 << 10
	peekSize   = 1 << 10
	// maxDrained is more than any link holds, and ends the draining of one that its
	// transport could not seal.
	maxDrained = 128 << 20
)

// reader is where a link is in its stream.
type reader struct {
	in         input
	maxPayload uint32
	raw        [wire.HeaderLen]byte
	rawLen     int
	header     wire.Header
	kind       protocol.Kind
	inFrame    bool // the header is whole, and the frame not yet handled
	large      bool

	fragments  fragments
	forwarding forwarding
	segments   [][]byte

	// paused means that the link is not read. Then setAside is what it had read beyond
	// that place, and woken says that it may go on by now.
	paused   bool
	setAside []byte
	woken    atomic.Bool
	claim    claim
}

// Read implements [shard.Worker].
func (p *Path) Read(buf []byte, signalled bool) (got int) {
	p.readMu.Lock()
	p.lock()
	l, peek, onlyData := p.beginRead(signalled)
	var afterRead func()
	if l != nil {
		afterRead = l.shared.AfterRead
	}
	p.mu.Unlock()
	if l != nil {
		if p.env.memory.setAside.Load() > maxSetAside {
			buf = buf[:tightRead]
		}
		r := l.reader.in.read(l.io, buf, min(peek, len(buf)))
		if r.got > 0 && afterRead != nil {
			afterRead()
		}
		if r.got > 0 || r.err != nil || !onlyData { // a spinner's wrong guess needs no lock
			p.lock()
			got = l.endRead(r)
			p.mu.Unlock()
		}
	}
	p.readMu.Unlock()
	return got
}

// catchUp reads until the link is empty, or has given all that it can have held.
func (p *Path) catchUp() {
	buf := make([]byte, largeFrame)
	for total := 0; total < maxDrained; {
		got := p.Read(buf, true)
		if got == 0 {
			return
		}
		total += got
	}
}

// beginRead returns the link, if that is to be read, how far beyond a frame whose
// memory is ready, and whether nothing is to do if nothing comes.
func (p *Path) beginRead(signalled bool) (l *link, peek int, onlyData bool) {
	l = p.link
	if l == nil || l.state == Closing {
		return nil, 0, false
	}
	r := &l.reader
	l.retryWrite(signalled)
	if r.paused {
		return nil, 0, false
	}
	if r.setAside != nil {
		p.task.MarkReady()
		l.parse(l.takeSetAside(), 0)
		return nil, 0, false
	}
	if l.verbs != nil {
		l.verbs.SetSpinning(!signalled) // the poller will name the link before anybody sleeps
	}
	onlyData = l.verbs == nil && l.state != Draining
	if !r.large {
		return l, 1 << 30, onlyData
	}
	if h := &r.header; r.inFrame && isWholeDatagram(r.kind) && h.Ext[0] == 0 {
		if in := p.env.Inboxes.At(h.DstPort); in != nil {
			r.in.divert(in, &p.source, h.SrcPort)
		}
	}
	return l, peekSize, onlyData
}

func isWholeDatagram(k protocol.Kind) bool { return k == protocol.Datagram || k == protocol.Forced }

func (l *link) endRead(r reception) int {
	if l.state == Closing {
		return 0
	}
	wasDraining := l.state == Draining
	if r.got > 0 {
		l.activity.Silent, l.doubtedAt = 0, 0
		if r.more || wasDraining {
			l.path.task.MarkReady()
		}
		l.parse(r.spare, r.got)
	}
	if l.state != Closing {
		l.collect()
		l.retryWrite(l.verbs != nil)
	}
	if wasDraining {
		l.ending.drained += r.got
	}
	if r.err != nil {
		l.drop(r.err)
	} else if l.state == Draining && r.got == 0 || l.ending.drained > maxDrained {
		l.drop(io.EOF)
	}
	return r.got
}

// parse handles the next bytes of the stream, which are the end of a read of got bytes.
func (l *link) parse(data []byte, got int) {
	r := &l.reader
	h := &r.header
	for l.state != Closing {
		if r.inFrame {
			data = r.in.fill(data)
			if r.in.remaining > 0 {
				break
			}
			l.endFrame()
			if r.paused && l.state != Closing {
				l.putAside(nil, data)
				break
			}
			continue
		}
		if r.rawLen == 0 && len(data) >= wire.HeaderLen {
			h.Parse(data)
			data = data[wire.HeaderLen:]
		} else {
			n := copy(r.raw[r.rawLen:], data)
			data, r.rawLen = data[n:], r.rawLen+n
			if r.rawLen < wire.HeaderLen {
				break
			}
			h.Parse(r.raw[:])
			r.rawLen = 0
		}
		l.classify(h)
		if l.state == Closing {
			break
		}
		if r.kind != protocol.Datagram || h.Len > buffer.MaxPacked {
			ready := l.makeRoom(h, data)
			if !ready {
				break
			}
		}
		if !isWholeDatagram(r.kind) || int(h.Len) > len(data) {
			l.beginFrame(int(h.Len))
			continue
		}
		r.large = h.Len > largeFrame
		d := inbox.Datagram{Data: data, Size: int(h.Len)}
		l.receive(h, &d)
		data = data[d.Size+d.MoreBytes:]
	}
	if l.state != Closing {
		l.session.EndRead(got)
	}
}

// classify does what is due for any header, and sets the kind of its frame.
func (l *link) classify(h *wire.Header) {
	if h.Len > l.reader.maxPayload {
		l.Violate("a frame of %d bytes is over the limit of %d", h.Len, l.reader.maxPayload)
		return
	}
	if g := l.unproven; g != nil {
		l.unproven = nil
		if l.state == Unproven {
			l.state = Up
		}
		l.path.meet(g)
		l.path.schedule()
	}
	l.reader.kind = l.session.Classify(h)
}

// beginFrame chooses where the payload goes.
func (l *link) beginFrame(size int) {
	r := &l.reader
	r.inFrame, r.large = true, size > largeFrame || r.large && size == 0
	switch r.kind {
	case protocol.Handled:
		l.skip(size)
	case protocol.Fragment:
		l.beginFragment(&l.shared.Control, size)
	case protocol.Tail:
		l.beginTail(size)
	case protocol.Operation:
		l.beginOperation(&l.shared.Control, size)
	default:
		l.assemble(size)
	}
}

func (l *link) assemble(size int) {
	assembly := buffer.New(size)
	l.reader.in.begin(size, assembly, nil, assembly.Bytes())
}

func (l *link) skip(size int) { l.reader.in.begin(size, buffer.Span{}, nil) }

func (l *link) endFrame() {
	p, r := l.path, &l.reader
	payload := r.in.assembly
	r.inFrame = false
	switch r.kind {
	case protocol.Fragment:
	case protocol.Map:
		l.receiveMap(payload.Bytes())
	case protocol.Handled:
		if p.queue.Expiring() { // what the peer has handed back can expire again
			p.expire(p.env.Now())
		}
		p.follow()
	case protocol.Operation:
		l.endOperation(&l.shared.Control, payload)
		p.follow()
	default:
		l.receive(&r.header, &inbox.Datagram{Data: payload.Bytes(), Size: payload.Len(), Span: payload})
	}
	r.in.end(false)
	if !r.fragments.open() {
		l.unreserve()
	}
}

func (l *link) closeInput() {
	l.reader.in.end(true)
	l.reader.fragments.drop()
	l.takeSetAside()
	l.path.env.memory.release(l)
}
