package path

import (
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

// fragments is the one datagram that a link may be carrying in parts. They take no
// numbers and end with the link; the tail is the datagram's frame.
type fragments struct {
	whole buffer.Span
	got   int
}

func (f *fragments) open() bool { return f.whole.Block != nil }

func (f *fragments) rest() []byte { return f.whole.Bytes()[f.got:] }

func (f *fragments) drop() {
	f.whole.Block.Release()
	*f = fragments{}
}

func (l *link) beginFragment(c *wire.Control, size int) {
	f := &l.reader.fragments
	if c.Value == 0 {
		f.drop()
		l.skip(size)
		return
	}
	if !f.open() && c.Value <= wire.MaxPayload {
		f.whole = buffer.New(int(c.Value))
	}
	if c.Value != uint64(f.whole.Len()) || c.Offset != uint64(f.got) || f.got+c.Length > f.whole.Len() {
		l.Violate("a fragment of %d bytes at %d does not fit a datagram of %d, of which %d have come", c.Length, c.Offset, c.Value, f.got)
		return
	}
	l.reader.in.begin(size, buffer.Span{}, nil, f.rest()[:c.Length])
	f.got += c.Length
}

func (l *link) beginTail(size int) {
	f := &l.reader.fragments
	if !f.open() || f.got+size != f.whole.Len() {
		l.Violate("%d bytes do not end a datagram of %d, of which %d have come", size, f.whole.Len(), f.got)
		return
	}
	l.reader.in.begin(size, f.whole, nil, f.rest())
	*f = fragments{}
}
