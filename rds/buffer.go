package rds

import (
	"context"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/memory/buffer"
)

// Buffer is a received datagram in the memory where the node put it, which is up to twice
// its size. The zero value holds none.
type Buffer struct{ span buffer.Span }

// Bytes returns the datagram, or nil if b holds none. It is the program's until Release.
func (b *Buffer) Bytes() []byte {
	if b.span.Block == nil {
		return nil
	}
	return b.span.Bytes()[:b.span.Len():b.span.Len()]
}

// Release lets the node use the memory again, and empties b. Of the copies of a Buffer,
// release one at most. The garbage collector takes one that is never released.
func (b *Buffer) Release() {
	b.span.Block.Release()
	*b = Buffer{}
}

// RecvBuffer is [Socket.RecvMsg] for a program that would copy large datagrams once more.
// It may return a datagram of over 16 KiB in a Buffer, and then stores none of it in m.Data
// and sets m.N to 0. With [Peek], or on an attached socket, it never does.
func (s *Socket) RecvBuffer(ctx context.Context, m *Message) (b Buffer, err error) {
	if s.embedded == nil || m.Flags&Peek != 0 {
		return b, s.RecvMsg(ctx, m)
	}
	if m.receivesPlain() && ctx.Err() == nil {
		from, node, size := s.embedded.RecvPlain(m.Data)
		if size >= 0 {
			m.receivedPlain(from, node, min(size, len(m.Data)), size)
			return b, nil
		}
	}
	receipt, err := s.embedded.RecvOrLend(ctx, m.payload(), endpoint.Flags(m.Flags), &b.span)
	if err != nil {
		return b, s.fail("read", Addr{}, err)
	}
	m.received(&receipt)
	return b, nil
}
