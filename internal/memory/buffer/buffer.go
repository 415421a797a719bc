// Package buffer is the memory of queued datagrams: pooled blocks that are shared
// by reference counts, so that a datagram costs no allocation.
package buffer

import (
	"math/bits"
	"sync"
	"sync/atomic"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/sys"
)

const (
	// MaxPacked is the size of the largest frame that shares its block.
	MaxPacked = 16<<10 + wire.HeaderLen
	// SharedBlock is the size to which shared blocks grow.
	SharedBlock = 64 << 10
	// slack lets a payload whose size is a power of two, with its header, fit in
	// the class of that size.
	slack         = 64
	smallestShift = 7
)

// Block is freed with its last reference.
type Block struct {
	Data   []byte
	refs   atomic.Int32
	class  uint8
	mapped bool
}

var pools [15]sync.Pool // for 128 B to 2 MiB

func newBlock(size int) *Block {
	class := max(0, bits.Len(uint(max(size-slack, 1)-1))-smallestShift)
	b, _ := pools[class].Get().(*Block)
	if b == nil {
		b = &Block{Data: make([]byte, 1<<(class+smallestShift)+slack), class: uint8(class)}
	}
	b.refs.Store(1)
	return b
}

// Map returns a block of fresh pages that never enter a pool, or nil.
func Map(size int) *Block {
	data, err := sys.MapPages(size)
	if err != nil {
		return nil
	}
	b := &Block{Data: data, mapped: true}
	b.refs.Store(1)
	return b
}

// Hold adds a reference.
func (b *Block) Hold() { b.refs.Add(1) }

// Shared reports whether there is another reference than the caller's.
func (b *Block) Shared() bool { return b.refs.Load() > 1 }

// Release gives up a reference. A nil block has none.
func (b *Block) Release() {
	switch {
	case b == nil || b.refs.Add(-1) > 0:
	case b.mapped:
		sys.UnmapPages(b.Data)
	default:
		pools[b.class].Put(b)
	}
}

// Span is a part of a block, and holds a reference to it.
type Span struct {
	Block      *Block
	Start, End uint32
}

// New returns a span that has a block to itself.
func New(size int) Span { return Span{newBlock(size), 0, uint32(size)} }

func (s Span) Bytes() []byte { return s.Block.Data[s.Start:s.End] }

func (s Span) Len() int { return int(s.End - s.Start) }

// Packer lays small frames end to end in shared blocks, so that a run of them is
// one buffer. Its blocks start small and grow with the backlog. Its spans must be
// released roughly in order, or a few bytes would keep a whole block.
type Packer struct {
	block *Block
	used  int
}

// Alloc returns a span of any size.
func (p *Packer) Alloc(size int) Span {
	if size > MaxPacked {
		return New(size)
	}
	p.Room(size)
	return p.Take(size)
}

// Room returns the free end of a shared block, which is at least size bytes long.
func (p *Packer) Room(size int) []byte {
	switch {
	case p.block == nil:
		p.block, p.used = newBlock(size), 0
	case !p.block.Shared() && size <= len(p.block.Data):
		p.used = 0
	case p.used+size > len(p.block.Data):
		grown := min(max(size, 4*len(p.block.Data)), SharedBlock)
		p.block.Release()
		p.block, p.used = newBlock(grown), 0
	}
	return p.block.Data[p.used:]
}

// Take claims the start of that room.
func (p *Packer) Take(size int) Span {
	p.block.Hold()
	p.used += size
	return Span{p.block, uint32(p.used - size), uint32(p.used)}
}

// Extend adds the start of that room to s, if s ends there.
func (p *Packer) Extend(s *Span, size int) bool {
	if s.Block != p.block || int(s.End) != p.used {
		return false
	}
	p.used += size
	s.End += uint32(size)
	return true
}

// Release gives up the current block.
func (p *Packer) Release() {
	p.block.Release()
	p.block = nil
}
