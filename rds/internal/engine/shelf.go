package engine

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/rds/internal/transport"
)

// Sending large datagrams without the kernel's copy.
//
// The copy that is kept for retransmission can be spliced into the socket. But the
// kernel may then read its pages at any time, and a peer that acknowledges what it
// has not read sees whatever they hold later. So such blocks are mapped for one
// link and kept on its shelf. They are used again only for that link and after an
// acknowledgement, and end by being unmapped, which leaves the kernel its pages.
//
// A frame is spliced once at most, since a retransmission is on another link.

const (
	// minSplice is the smallest payload for which splicing beats copying.
	minSplice = 256 << 10
	// New pages are slow at first, so a link has a shelf only while it carries
	// bulkBytes of such payloads in a tick.
	bulkBytes = 8 << 20
	// shelfBytes covers what the default send buffer has in flight.
	shelfBytes = 8 << 20
	maxShelves = 4
)

// shelf holds a reference to each of a link's mapped blocks.
type shelf struct {
	splicer transport.Splicer // the link, if it may have a shelf
	slots   []slot
	mapped  int
	bulk    int // bytes in this tick
}

type slot struct {
	block *block
	seq   uint64 // of the last frame that was spliced from it
}

// shelvedFrame returns room for a datagram of the given size whose payload can be
// spliced, or the zero span. The connection may be nil.
func (c *conn) shelvedFrame(size int) span {
	if size < minSplice || c == nil || c.link == nil || c.link.shelf.splicer == nil {
		return span{}
	}
	// The payload starts on the second page, so that it fills whole pages.
	page := os.Getpagesize()
	c.link.shelf.bulk += size
	b := c.link.shelvedBlock(page + size)
	if b == nil {
		return span{}
	}
	b.refs++
	return span{b, uint32(page - overhead), uint32(page + size)}
}

func (l *link) shelvedBlock(size int) *block {
	n, s := l.node, &l.shelf
	for _, slot := range s.slots {
		if b := slot.block; b.refs == 1 && slot.seq <= l.conn.acked && len(b.data) >= size {
			return b
		}
	}
	if s.bulk < bulkBytes || s.mapped+size > shelfBytes || s.mapped == 0 && n.shelves == maxShelves {
		return nil
	}
	data, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil
	}
	n.shelves += pick(s.mapped == 0, 1, 0)
	b := &block{data: data, refs: 1, mapped: true}
	s.slots, s.mapped = append(s.slots, slot{block: b}), s.mapped+size
	return b
}

// claimSplice reports whether the payload of e is to be spliced, and if so keeps
// its block from use until e is acknowledged, even if e is canceled.
func (l *link) claimSplice(e *entry) bool {
	if !e.block.mapped {
		return false
	}
	for i := range l.shelf.slots {
		if slot := &l.shelf.slots[i]; slot.block == e.block {
			slot.seq = e.seq
			return true
		}
	}
	return false
}

func (l *link) tickShelf() {
	if l.shelf.bulk < bulkBytes {
		l.clearShelf()
	}
	l.shelf.bulk = 0
}

func (l *link) clearShelf() {
	s := &l.shelf
	for _, slot := range s.slots {
		slot.block.release()
	}
	l.node.shelves -= pick(s.mapped > 0, 1, 0)
	s.slots, s.mapped = nil, 0
}
