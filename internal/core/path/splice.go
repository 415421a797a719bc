package path

import (
	"os"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/memory/buffer"
)

// Sending large datagrams without the kernel's copy.
//
// The copy that is kept for retransmission can be spliced into the socket. But the
// kernel may then read its pages at any time, and a peer that acknowledges what it
// has not read sees whatever they hold later. So such blocks are mapped for one
// link and kept in its pool. They are used again only for that link and after an
// acknowledgement, and end by being unmapped, which leaves the kernel its pages.

const (
	// minSplice is the smallest payload for which splicing beats copying.
	minSplice = 256 << 10
	// New pages are slow at first, so a link has a pool only while it carries
	// bulkBytes of such payloads in a tick.
	bulkBytes = 8 << 20
	// poolBytes covers what the default send buffer has in flight.
	poolBytes = 8 << 20
	maxPools  = 4
)

// splicePool holds a reference to each of a link's mapped blocks.
type splicePool struct {
	splicer transport.Splicer // the link, if it may have a pool
	blocks  []splicedBlock
	mapped  int
	bulk    int // bytes in this tick
}

type splicedBlock struct {
	*buffer.Block
	seq uint64 // of the last frame that was spliced from it
}

// frame returns room for a datagram of the given size whose payload can be spliced,
// or the zero span.
func (s *splicePool) frame(p *Path, size int) buffer.Span {
	if size < minSplice || s.splicer == nil || p.link.state != Up {
		return buffer.Span{}
	}
	// The payload starts on the second page, so that it fills whole pages.
	page := os.Getpagesize()
	s.bulk += size
	b := s.block(p, page+size)
	if b == nil {
		return buffer.Span{}
	}
	b.Hold()
	return buffer.Span{Block: b, Start: uint32(page - overhead), End: uint32(page + size)}
}

func (s *splicePool) block(p *Path, size int) *buffer.Block {
	for _, b := range s.blocks {
		if !b.Shared() && b.seq <= p.queue.Acked() && len(b.Data) >= size {
			return b.Block
		}
	}
	if s.bulk < bulkBytes || s.mapped+size > poolBytes || s.mapped == 0 && p.env.SplicePools() >= maxPools {
		return nil
	}
	b := buffer.Map(size)
	if b != nil {
		if s.mapped == 0 {
			p.env.splicePools.Add(1)
		}
		s.blocks, s.mapped = append(s.blocks, splicedBlock{Block: b}), s.mapped+size
	}
	return b
}

// claim reports whether the frame in b, which has the given number, is to be spliced.
// If so, b is not used again until that is acknowledged, even if it is canceled.
func (s *splicePool) claim(b *buffer.Block, seq uint64) bool {
	for i := range s.blocks {
		if s.blocks[i].Block == b {
			s.blocks[i].seq = seq
			return true
		}
	}
	return false
}

func (s *splicePool) tick(env *Env) {
	if s.bulk < bulkBytes {
		s.clear(env)
	}
	s.bulk = 0
}

func (s *splicePool) clear(env *Env) {
	for _, b := range s.blocks {
		b.Release()
	}
	if s.mapped > 0 {
		env.splicePools.Add(-1)
	}
	s.blocks, s.mapped = nil, 0
}
