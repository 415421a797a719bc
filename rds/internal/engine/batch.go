package engine

import (
	"slices"

	"github.com/gords/gords/rds/internal/wire"
)

// batch is what a link is writing: buffers, and then perhaps an RDMA operation.
type batch struct {
	bufs       [][]byte // what is left
	unfinished bool     // the link wants another call, even with nothing left
	post       *note
	size       int

	vector  [][]byte // the memory of bufs
	scratch []byte   // of frames that are not in the queue
	blocks  []*block // that bufs point into, with a reference each
	tail    span     // the frame at the end of bufs, if that is one
	spliced []int    // the places in vector of payloads from the link's shelf

	// lenders and regions own memory in bufs that they may want back.
	lenders []*note
	regions []regionID
}

func (b *batch) idle() bool { return len(b.bufs) == 0 && !b.unfinished && b.post == nil }

func (b *batch) add(buf []byte) {
	b.vector = append(b.vector, buf)
	b.bufs, b.tail = b.vector, span{}
	b.size += len(buf)
}

// addScratch adds what was appended to b.scratch to make grown.
func (b *batch) addScratch(grown []byte) {
	b.add(grown[len(b.scratch):])
	b.scratch = grown
}

func (b *batch) addControl(c *wire.Control) { b.addScratch(c.Append(b.scratch)) }

// addData adds a control frame and its data, which is not copied.
func (b *batch) addData(c *wire.Control, data ...[]byte) {
	b.addControl(c)
	for _, segment := range data {
		b.add(segment)
	}
	if c.Padding() > 0 {
		b.addScratch(append(b.scratch, 0))
	}
}

func (b *batch) addFrame(frame span) {
	if frame.block == b.tail.block && frame.start == b.tail.end {
		last := &b.bufs[len(b.bufs)-1]
		*last = (*last)[:len(*last)+frame.len()]
		b.size += frame.len()
	} else {
		b.add(frame.bytes())
		b.hold(frame.block)
	}
	b.tail = frame
}

// addSpliced adds a frame whose payload is to be spliced. Its header is not,
// because a retransmission changes that.
func (b *batch) addSpliced(frame span) {
	b.add(frame.bytes()[:overhead])
	b.spliced = append(b.spliced, len(b.vector))
	b.add(frame.bytes()[overhead:])
	b.hold(frame.block)
}

func (b *batch) hold(block *block) {
	block.refs++
	b.blocks = append(b.blocks, block)
}

// writeBatch gives the link as much of the buffers as it takes. It needs writeMu,
// and not Node.mu.
func (l *link) writeBatch() (written int, err error) {
	b := &l.out
	for _, place := range b.spliced {
		if left := place - (len(b.vector) - len(b.bufs)); left >= 0 {
			n, err := l.shelf.splicer.Splice(b.bufs[:left+1])
			if b.bufs, written = advance(b.bufs, n), written+n; err != nil {
				return written, err
			}
		}
	}
	n, err := l.io.Write(b.bufs)
	b.bufs = advance(b.bufs, n)
	return written + n, err
}

// release empties the batch.
func (b *batch) release() {
	for _, block := range b.blocks {
		block.release()
	}
	clear(b.vector)
	clear(b.blocks)
	b.bufs, b.post, b.size, b.tail = nil, nil, 0, span{}
	b.vector, b.scratch, b.blocks, b.spliced = b.vector[:0], b.scratch[:0], b.blocks[:0], b.spliced[:0]
	b.lenders, b.regions = b.lenders[:0], b.regions[:0]
}

// detach copies what is left to write, so that the batch points into nobody
// else's memory.
func (l *link) detach() {
	b := &l.out
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	if len(b.bufs) > 0 {
		b.bufs, b.spliced = [][]byte{slices.Concat(b.bufs...)}, nil
	}
	b.lenders, b.regions = b.lenders[:0], b.regions[:0]
}

// advance drops the first n bytes of bufs, which it modifies. It needs no lock.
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
