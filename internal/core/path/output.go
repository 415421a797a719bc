package path

import (
	"errors"
	"slices"
	"sync"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/memory/lease"
)

// output is the batch that a link is writing: buffers, and then perhaps an RDMA
// operation. It is the holder of the lent memory among those buffers.
type output struct {
	// mu guards all fields, and is held during the write.
	mu     sync.Mutex
	closed bool

	bufs       [][]byte // what is left
	unfinished bool     // the link wants another call, even with nothing left
	post       *transport.Transfer
	size       int

	vector  [][]byte        // the memory of bufs
	scratch []byte          // of frames that are not in the queue
	blocks  []*buffer.Block // that bufs point into, with a reference each
	leases  []*lease.Lease  // likewise
	tail    buffer.Span     // the frames at the end of bufs, if that is frames
	spliced []int           // the places in vector of payloads that are to be spliced

	replies    []reply  // not yet in a batch
	replyData  [][]byte // the segments of all those, in order
	replyBytes int
}

// reply is the answer to a read.
type reply struct {
	seq            uint64
	lease          *lease.Lease // nil once the data is a copy
	size, segments int
	// code is that of one which has no data, and refused the range at fault.
	code    uint8
	refused uint16
}

func (o *output) empty() bool { return len(o.bufs) == 0 && !o.unfinished && o.post == nil }

func (o *output) add(buf []byte) {
	o.vector = append(o.vector, buf)
	o.bufs, o.tail = o.vector, buffer.Span{}
	o.size += len(buf)
}

// addScratch adds what was appended to o.scratch to make grown.
func (o *output) addScratch(grown []byte) {
	o.add(grown[len(o.scratch):])
	o.scratch = grown
}

// addControl adds a control frame and its data, which is not copied.
func (o *output) addControl(c wire.Control, data ...[]byte) {
	o.addScratch(c.Append(o.scratch))
	for _, segment := range data {
		o.add(segment)
	}
	if c.Padding() > 0 {
		o.addScratch(append(o.scratch, 0))
	}
}

// addItem adds the control frame of an item.
func (o *output) addItem(it *sendq.Item) {
	if len(it.Ranges) > 0 {
		list := wire.Control{Op: wire.OpRanges, Length: len(it.Ranges)}
		o.addScratch(append(list.Append(o.scratch), it.Ranges...))
	}
	switch {
	case len(it.Data) > 0:
		o.holdLease(it.Lease)
		o.addControl(it.Control, it.Data...)
	case it.Fragment.Block != nil:
		o.hold(it.Fragment.Block)
		o.addControl(it.Control, it.Fragment.Bytes())
	default:
		o.addControl(it.Control)
		if it.Control.Op == wire.OpReadPiece {
			o.addScratch(it.Operands.Append(o.scratch))
		}
	}
}

func (o *output) addFrames(frames buffer.Span) {
	if frames.Block == o.tail.Block && frames.Start == o.tail.End {
		last := &o.bufs[len(o.bufs)-1]
		*last = (*last)[:len(*last)+frames.Len()]
		o.size += frames.Len()
	} else {
		o.add(frames.Bytes())
		o.hold(frames.Block)
	}
	o.tail = frames
}

func (o *output) holdLease(l *lease.Lease) {
	l.Hold(o) // only its entry's fate revokes it
	o.leases = append(o.leases, l)
}

// addPayload adds the frame of an item whose payload is borrowed, or has gone in part in fragments.
func (o *output) addPayload(it *sendq.Item) {
	var h wire.Header
	frame := it.Frames.Bytes()
	h.Parse(frame)
	if it.Skip > 0 {
		h.Len, h.Flags = h.Len-uint32(it.Skip), h.Flags|wire.FlagTail
	}
	o.addScratch(h.Append(o.scratch))
	own := frame[overhead : len(frame)-len(it.Borrowed)]
	if it.Skip < len(own) {
		o.add(own[it.Skip:])
		o.hold(it.Frames.Block)
	}
	if len(it.Borrowed) > 0 {
		o.add(it.Borrowed[it.Skip:]) // a payload that is borrowed in part goes whole
		o.holdLease(it.Lease)
	}
}

// addSpliced adds a frame whose payload is to be spliced. Its header is not,
// because a retransmission changes that.
func (o *output) addSpliced(frame buffer.Span) {
	o.add(frame.Bytes()[:overhead])
	o.spliced = append(o.spliced, len(o.vector))
	o.add(frame.Bytes()[overhead:])
	o.hold(frame.Block)
}

func (o *output) hold(b *buffer.Block) {
	b.Hold()
	o.blocks = append(o.blocks, b)
}

// addReplies adds them until the batch has the given size, and reports whether any are left.
func (o *output) addReplies(limit int) bool {
	added, segments := 0, 0
	for ; added < len(o.replies) && (added == 0 || o.size < limit); added++ {
		r := &o.replies[added]
		if r.lease != nil {
			o.leases = append(o.leases, r.lease)
		}
		c := wire.Control{Op: wire.OpReadReply, Seq: r.seq, Code: r.code, Value: uint64(r.refused), Length: r.size}
		o.addControl(c, o.replyData[segments:][:r.segments]...)
		segments += r.segments
		o.replyBytes -= r.size
	}
	o.replies = slices.Delete(o.replies, 0, added)
	o.replyData = slices.Delete(o.replyData, 0, segments)
	return len(o.replies) > 0
}

// queueReply takes the lock, and reports whether there was room for another.
func (o *output) queueReply(r reply, data [][]byte) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if max(len(o.replies)+1, len(o.replyData)+len(data)) > sendq.MaxReads || o.replyBytes+r.size > sendq.MaxReadBytes {
		return false
	}
	revoked := r.lease != nil && !r.lease.Hold(o)
	if revoked {
		r, data = reply{seq: r.seq, code: wire.ReadRefused}, nil
	}
	r.segments = len(data)
	o.replies = append(o.replies, r)
	o.replyData = append(o.replyData, data...)
	o.replyBytes += r.size
	return true
}

// Return implements [lease.Holder]. What is left to write gets a copy, since it was in time.
func (o *output) Return(l *lease.Lease) {
	o.mu.Lock()
	defer o.mu.Unlock()
	data := o.replyData
	for i := range o.replies {
		r := &o.replies[i]
		if r.lease == l {
			r.lease = nil
			for k, segment := range data[:r.segments] {
				data[k] = slices.Clone(segment)
			}
		}
		data = data[r.segments:]
	}
	if slices.Contains(o.leases, l) {
		if len(o.bufs) > 0 {
			o.bufs, o.spliced = [][]byte{slices.Concat(o.bufs...)}, nil
		}
		o.dropLeases()
	}
}

func (o *output) dropLeases() {
	for _, l := range o.leases {
		l.Drop(o)
	}
	clear(o.leases)
	o.leases = o.leases[:0]
}

// transmission is how handing over a batch went.
type transmission struct {
	written           int
	post              *transport.Transfer
	writeErr, postErr error
}

// transmit gives the link as much of the batch as it takes. It takes the lock, and
// is called without the path's.
func (o *output) transmit(link transport.Link, verbs transport.Verbs, splicer transport.Splicer) (r transmission) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		return r
	}
	if len(o.bufs) > 0 || o.unfinished {
		r.written, r.writeErr = o.write(link, splicer)
	}
	r.post = o.post
	if r.writeErr == nil && r.post != nil {
		r.postErr = verbs.Post(r.post)
	}
	o.unfinished = errors.Is(r.writeErr, transport.ErrFull)
	if !o.unfinished && !errors.Is(r.postErr, transport.ErrFull) {
		o.release()
	}
	return r
}

func (o *output) write(link transport.Link, splicer transport.Splicer) (written int, err error) {
	for _, place := range o.spliced {
		if left := place - (len(o.vector) - len(o.bufs)); left >= 0 {
			n, err := splicer.Splice(o.bufs[:left+1])
			o.bufs, written = advance(o.bufs, n), written+n
			if err != nil {
				return written, err
			}
		}
	}
	n, err := link.Write(o.bufs)
	o.bufs = advance(o.bufs, n)
	return written + n, err
}

// release empties the batch.
func (o *output) release() {
	for _, b := range o.blocks {
		b.Release()
	}
	o.dropLeases()
	clear(o.vector)
	clear(o.blocks)
	o.bufs, o.post, o.size, o.tail = nil, nil, 0, buffer.Span{}
	o.vector, o.scratch, o.blocks, o.spliced = o.vector[:0], o.scratch[:0], o.blocks[:0], o.spliced[:0]
}

// shrink takes the lock, and gives up memory that a congestion map or many reads have grown.
func (o *output) shrink() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if cap(o.scratch) >= cong.Size {
		o.scratch = nil
	}
	if len(o.replies) == 0 {
		o.replies, o.replyData = nil, nil
	}
}

// close takes the lock, and so waits for a write in progress.
func (o *output) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, r := range o.replies {
		if r.lease != nil {
			r.lease.Drop(o)
		}
	}
	o.closed, o.replies, o.replyData = true, nil, nil
	o.release()
}

// advance drops the first n bytes of bufs, which it modifies.
func advance(bufs [][]byte, n int) [][]byte {
	for len(bufs) > 0 && n >= len(bufs[0]) {
		n -= len(bufs[0])
		bufs = bufs[1:]
	}
	if n > 0 {
		bufs[0] = bufs[0][n:]
	}
	return bufs
}
