package path

import (
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

// Putting together the one datagram that a link may carry in fragments. They take
// no numbers and end with the link; the tail is the datagram's frame.

func (l *link) beginFragment(c *wire.Control, size int) {
	if c.Value == 0 {
		l.dropFragments()
		l.skip(size)
		return
	}
	if l.fragments.Block == nil && c.Value <= wire.MaxPayload {
		l.fragments = buffer.New(int(c.Value))
	}
	if c.Value != uint64(l.fragments.Len()) || c.Offset != uint64(l.fragmented) || l.fragmented+c.Length > l.fragments.Len() {
		l.violate("a fragment of %d bytes at %d does not fit a datagram of %d, of which %d have come", c.Length, c.Offset, c.Value, l.fragmented)
		return
	}
	l.in.begin(size, buffer.Span{}, nil, l.fragments.Bytes()[l.fragmented:][:c.Length])
	l.fragmented += c.Length
}

func (l *link) beginTail(size int) {
	if l.fragments.Block == nil || l.fragmented+size != l.fragments.Len() {
		l.violate("%d bytes do not end a datagram of %d, of which %d have come", size, l.fragments.Len(), l.fragmented)
		return
	}
	l.in.begin(size, l.fragments, nil, l.fragments.Bytes()[l.fragmented:])
	l.fragments, l.fragmented = buffer.Span{}, 0
}

func (l *link) dropFragments() {
	l.fragments.Block.Release()
	l.fragments, l.fragmented = buffer.Span{}, 0
}
