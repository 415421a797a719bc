package path

import (
	"sync"

	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/memory/lease"
)

// input is where the payload of the frame that a link is in the middle of goes. It
// is the holder of that memory, if it is lent. Its methods take its lock.
type input struct {
	// mu guards all fields, and is held during the read. Only the goroutine that
	// reads changes remaining and assembly, and that one may look at them without it.
	mu        sync.Mutex
	closed    bool
	remaining int
	// sink is where the next sinkLen bytes go. Any more are skipped.
	sink    [][]byte
	sinkLen int

	assembly buffer.Span   // the link's own memory for the payload, if it needs any
	lease    *lease.Lease  // of the sink, if that is not the assembly
	posted   *inbox.Posted // the buffer that stands in for the assembly
	revoked  bool          // the sink was taken away

	sinkVector, readVector [][]byte
}

func (in *input) setSink(segments ...[]byte) {
	clear(in.sinkVector)
	in.sinkVector = append(in.sinkVector[:0], segments...)
	in.sink, in.sinkLen = in.sinkVector, 0
	for _, segment := range segments {
		in.sinkLen += len(segment)
	}
}

// begin starts a payload that goes to sink, under l unless that is nil. It takes
// over the reference of the assembly.
func (in *input) begin(size int, assembly buffer.Span, l *lease.Lease, sink ...[]byte) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.remaining, in.assembly = size, assembly
	in.revoked = l != nil && !l.Hold(in)
	if !in.revoked {
		in.lease = l
		in.setSink(sink...)
	}
}

// end lets go of the payload's memory, and reports whether that was taken away before.
func (in *input) end(forGood bool) (revoked bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.lease != nil {
		in.lease.Drop(in)
	}
	in.assembly.Block.Release()
	in.setSink()
	in.closed, in.assembly, in.lease, in.posted = in.closed || forGood, buffer.Span{}, nil, nil
	return in.revoked
}

// Return implements [lease.Holder]. A datagram moves back to the assembly, and the
// rest of other data is skipped.
func (in *input) Return(l *lease.Lease) {
	in.mu.Lock()
	defer in.mu.Unlock()
	switch {
	case in.lease != l:
		return
	case in.posted != nil:
		own := in.assembly.Bytes()
		in.setSink(own[copy(own[:len(own)-in.remaining], in.posted.Buf):])
	default:
		in.setSink()
		in.revoked = true
	}
	in.lease, in.posted = nil, nil
}

// divert has the rest of a datagram read into the buffer of a receiver that waits for it.
func (in *input) divert(to *inbox.Inbox, from *inbox.Source, port uint16) {
	in.mu.Lock()
	defer in.mu.Unlock()
	size := in.assembly.Len()
	if in.posted != nil || in.remaining < size/2 {
		return
	}
	in.posted = to.Claim(in, from, port, size)
	if in.posted != nil {
		in.lease = &in.posted.Lease
		in.setSink(in.posted.Buf[copy(in.posted.Buf, in.assembly.Bytes()[:size-in.remaining]):size])
	}
}

// deliver delivers the assembled datagram, from wherever it is by now.
func (in *input) deliver(to *inbox.Inbox, d *inbox.Datagram) inbox.Outcome {
	in.mu.Lock()
	defer in.mu.Unlock()
	d.Posted = in.posted
	outcome := to.Deliver(d)
	if outcome == inbox.Queued && in.posted != nil {
		in.lease.Drop(in)
		in.lease, in.posted = nil, nil
	}
	return outcome
}

func (in *input) filled(n int) {
	in.sink = advance(in.sink, n)
	in.sinkLen -= n
	in.remaining -= n
}

// fill takes payload from the front of data, and returns the rest.
func (in *input) fill(data []byte) []byte {
	in.mu.Lock()
	defer in.mu.Unlock()
	for in.sinkLen > 0 && len(data) > 0 {
		n := copy(in.sink[0], data)
		in.filled(n)
		data = data[n:]
	}
	skipped := min(in.remaining, len(data))
	in.remaining -= skipped
	return data[skipped:]
}

// reception is how a read went.
type reception struct {
	got   int
	spare []byte // the part that did not go to the sink
	more  bool   // there may be
	err   error
}

// read reads into the sink and then spare, of which it takes only peek if the sink
// has room for all the payload. It is called without the path's lock.
func (in *input) read(link transport.Link, spare []byte, peek int) reception {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.closed {
		return reception{}
	}
	if in.remaining == in.sinkLen {
		spare = spare[:min(peek, len(spare))]
	}
	in.readVector = in.readVector[:0]
	if in.sinkLen > 0 {
		in.readVector = append(in.readVector, in.sink...)
	}
	in.readVector = append(in.readVector, spare)
	got, err := link.Read(in.readVector)
	direct, more := min(got, in.sinkLen), got == in.sinkLen+len(spare)
	if in.sinkLen > 0 {
		clear(in.readVector)
		in.filled(direct)
	}
	return reception{got, spare[:got-direct], more, err}
}

func (in *input) missing() int {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.remaining
}
