package engine

import (
	"io"

	"github.com/gords/gords/rds/internal/wire"
)

const (
	// A payload above largeFrame is worth reading straight into its place. After
	// one, a read takes only peekSize more, in case the next is large too.
	largeFrame = 48 << 10
	peekSize   = 1 << 10
)

// inbound is the frame that a link is in the middle of.
type inbound struct {
	raw     [wire.HeaderLen]byte
	rawLen  int
	header  wire.Header
	control wire.Control // the header, decoded, if it is of that kind

	open      bool // the header is whole, and the frame not yet handled
	remaining int  // of the payload
	// sink is where the next sinkLen bytes of payload go. Any more are skipped.
	sink    [][]byte
	sinkLen int
	large   bool

	sinkVector, readVector [][]byte

	// The sink is one of these.
	assembly span
	borrower *Port // whose loan stands in for assembly
	reading  *note
	region   regionID

	refused bool // the frame is an RDMA write that does not count
}

func (in *inbound) setSink(segments ...[]byte) {
	clear(in.sinkVector)
	in.sinkVector = append(in.sinkVector[:0], segments...)
	in.sink, in.sinkLen = in.sinkVector, 0
	for _, segment := range segments {
		in.sinkLen += len(segment)
	}
}

// filled records that n bytes went into the sink.
func (in *inbound) filled(n int) {
	in.sink = advance(in.sink, n)
	in.sinkLen -= n
	in.remaining -= n
}

// fill takes payload from the front of data, and returns the rest.
func (in *inbound) fill(data []byte) []byte {
	for in.sinkLen > 0 && len(data) > 0 {
		n := copy(in.sink[0], data)
		in.filled(n)
		data = data[n:]
	}
	skipped := min(in.remaining, len(data))
	in.remaining -= skipped
	return data[skipped:]
}

// read reads once and handles what came. It reports whether anything did. It unlocks.
func (l *link) read() bool {
	n, in := l.node, &l.in
	if l.claim.aside != nil {
		n.markReady(l)
		l.parse(l.takeAside())
		return true
	}
	if n.buffer == nil {
		n.buffer = make([]byte, readSize)
	}
	spare := n.buffer
	if in.large && in.remaining == in.sinkLen {
		spare = spare[:peekSize]
	} else if n.budget.aside > maxAside {
		spare = spare[:tightRead]
	}
	l.takeLoan()
	in.readVector = append(append(in.readVector[:0], in.sink...), spare)
	room := in.sinkLen

	l.readMu.Lock()
	n.mu.Unlock()
	got, err := l.io.Read(in.readVector)
	direct := min(got, room)
	in.filled(direct)
	clear(in.readVector)
	l.readMu.Unlock()
	n.mu.Lock()
	if l.closed {
		return true
	}

	if got > 0 {
		l.silent, l.doubtedAt, n.latest = 0, 0, l
		l.unackedBytes += got
		if got == room+len(spare) || l.draining {
			n.markReady(l)
		}
		l.parse(spare[:got-direct])
	}
	if err != nil {
		l.drop(err)
	} else if got == 0 && l.draining {
		l.drop(pick(l.conn.successor != nil, errReplaced, io.EOF))
	}
	return got > 0 || l.closed
}

// parse handles the next bytes of the stream.
func (l *link) parse(data []byte) {
	in := &l.in
	h := &in.header
	for !l.closed {
		if in.open {
			if data = in.fill(data); in.remaining > 0 {
				break
			}
			l.endFrame()
			continue
		}
		if in.rawLen == 0 && len(data) >= wire.HeaderLen {
			h.Parse(data)
			data = data[wire.HeaderLen:]
		} else {
			n := copy(in.raw[in.rawLen:], data)
			if data, in.rawLen = data[n:], in.rawLen+n; in.rawLen < wire.HeaderLen {
				break
			}
			h.Parse(in.raw[:])
			in.rawLen = 0
		}
		if !l.checkHeader(h) || (h.Len > maxPacked || !l.gords) && l.stopsAt(h, data) {
			break
		}
		if h.Flags != wire.FlagMap && int(h.Len) <= len(data) {
			in.large = h.Len > largeFrame
			l.receive(h, data[:h.Len])
			for data = data[h.Len:]; !l.closed; {
				size := l.receiveRun(h, data)
				if data = data[size:]; size == 0 {
					break
				}
			}
		} else {
			l.beginFrame()
		}
	}
	if !l.closed {
		l.planAck()
	}
}

// checkHeader does what is due for any header, and reports whether to go on.
func (l *link) checkHeader(h *wire.Header) bool {
	if h.Len > wire.MaxPayload {
		l.violate("a frame of %d bytes is over the limit of %d", h.Len, wire.MaxPayload)
		return false
	}
	if g := l.unproven; g != nil {
		l.unproven = nil
		l.conn.meet(g)
		l.conn.schedule()
	}
	if h.Ack > l.conn.acked && (l.gords || l.verbs != nil) {
		l.receiveAck(h.Ack)
	}
	return !l.closed
}

func (l *link) beginFrame() {
	in := &l.in
	h := &in.header
	in.open, in.remaining = true, int(h.Len)
	switch {
	case h.Flags != wire.FlagMap || h.IsMap():
		in.large = h.Len > largeFrame
		in.assembly = newSpan(in.remaining)
		in.setSink(in.assembly.bytes())
	case l.gords:
		in.large = in.large && h.Len == 0 || h.Len > largeFrame
		in.control = wire.ParseControl(h)
		l.beginControl(&in.control)
	}
}

func (l *link) endFrame() {
	in := &l.in
	h := &in.header
	in.open = false
	switch {
	case h.IsMap():
		l.conn.receiveMap(in.assembly.bytes())
	case h.Flags != wire.FlagMap:
		l.receive(h, in.assembly.bytes())
	case l.gords:
		l.endControl(&in.control)
	}
	l.abandonFrame()
}

// abandonFrame lets go of the memory of the present frame. No read is in progress.
func (l *link) abandonFrame() {
	in := &l.in
	if in.assembly.block != nil {
		in.assembly.block.release()
	}
	if in.borrower != nil {
		in.borrower.loan.link = nil
	}
	in.assembly, in.borrower, in.reading, in.region, in.refused = span{}, nil, nil, regionID{}, false
	in.setSink()
	l.unreserve()
}

// takeLoan has the rest of a large datagram read into the buffer of a receiver
// that is waiting for it.
func (l *link) takeLoan() {
	in := &l.in
	size := in.assembly.len()
	if !in.large || size == 0 || in.borrower != nil || in.remaining < size/2 || in.header.Flags == wire.FlagMap {
		return
	}
	p := l.node.port(in.header.DstPort)
	if p == nil || p.loan == nil || p.loan.link != nil || p.loan.done || len(p.loan.buf) < size ||
		p.arrivals.Len() > 0 || !p.accepts(l.conn.peer, in.header.SrcPort) {
		return
	}
	p.loan.link, in.borrower = l, p
	got := copy(p.loan.buf, in.assembly.bytes()[:size-in.remaining])
	in.setSink(p.loan.buf[got:size])
}

// returnLoan moves what was read of the datagram back to the link's own memory.
func (l *link) returnLoan() {
	in := &l.in
	l.readMu.Lock()
	defer l.readMu.Unlock()
	own := in.assembly.bytes()
	got := copy(own[:len(own)-in.remaining], in.borrower.loan.buf)
	in.setSink(own[got:])
	in.borrower.loan.link, in.borrower = nil, nil
}

// skipPayload makes the link stop using the sink.
func (l *link) skipPayload() {
	l.readMu.Lock()
	defer l.readMu.Unlock()
	l.in.setSink()
}
