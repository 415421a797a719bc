package engine

import (
	"math/bits"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/rds/internal/wire"
)

const (
	// maxPacked is the size of the largest datagram that shares its block.
	maxPacked = 16<<10 + wire.HeaderLen
	// packedBlock is the size of a shared block.
	packedBlock = 64 << 10
	// blockSlack lets a payload whose size is a power of two, with its header,
	// fit in the class of that size.
	blockSlack    = 512
	smallestShift = 9
)

// block is memory for queued datagrams. Node.mu guards refs.
type block struct {
	data   []byte
	refs   int32
	class  uint8
	mapped bool // it was made for a shelf, and must never enter a pool
}

var blockPools [12]sync.Pool // for 512 B to 1 MiB

// newBlock returns a block of at least size bytes, with one reference. It needs no lock.
func newBlock(size int) *block {
	class := max(0, bits.Len(uint(max(size-blockSlack, 1)-1))-smallestShift)
	b, _ := blockPools[class].Get().(*block)
	if b == nil {
		b = &block{data: make([]byte, 1<<(class+smallestShift)+blockSlack), class: uint8(class)}
	}
	b.refs = 1
	return b
}

func (b *block) release() {
	if b.refs--; b.refs == 0 {
		b.free()
	}
}

func (b *block) free() {
	if b.mapped {
		_ = unix.Munmap(b.data) // it is a whole mapping
	} else {
		blockPools[b.class].Put(b)
	}
}

// span is a part of a block, and holds a reference to it.
type span struct {
	block      *block
	start, end uint32
}

func newSpan(size int) span { return span{newBlock(size), 0, uint32(size)} }

func (s span) bytes() []byte { return s.block.data[s.start:s.end] }

func (s span) len() int { return int(s.end - s.start) }

// packer lays small datagrams end to end in shared blocks, so that a run of
// frames is one buffer to write. Its spans must be released roughly in order,
// or a few bytes would keep a whole block.
type packer struct {
	block *block
	used  int
}

func (p *packer) alloc(size int) span {
	if size > maxPacked {
		return newSpan(size)
	}
	p.room(size)
	return p.take(size)
}

// room returns the free end of a shared block, which is at least size bytes long.
func (p *packer) room(size int) []byte {
	if p.block != nil && p.block.refs == 1 {
		p.used = 0
	}
	if p.block == nil || p.used+size > len(p.block.data) {
		p.release()
		p.block, p.used = newBlock(packedBlock), 0
	}
	return p.block.data[p.used:]
}

// take claims the start of that room.
func (p *packer) take(size int) span {
	p.block.refs++
	p.used += size
	return span{p.block, uint32(p.used - size), uint32(p.used)}
}

// repack moves s behind the packer's latest span, unless it has its own block.
func (p *packer) repack(s span) span {
	if s.len() > maxPacked {
		return s
	}
	moved := p.alloc(s.len())
	copy(moved.bytes(), s.bytes())
	s.block.release()
	return moved
}

func (p *packer) release() {
	if p.block != nil {
		p.block.release()
		p.block = nil
	}
}
