//go:build linux && !gords_portable

package shm

import (
	"encoding/binary"
	"errors"
	"iter"
	"sync/atomic"
)

// A ring carries records one way between two processes. A record is a length, a
// kind and a body, padded to 8 bytes. It never wraps: where it does not fit
// before the end, a record of kind wrap takes the rest.
//
// Positions count bytes since the start. Each end keeps its own position and
// offset in private and only publishes them, so whatever the other end writes
// can corrupt records but cannot move an access out of the ring.

const (
	frameSize = 8
	// RingSize holds the largest record wherever the ring stands.
	RingSize = 2<<20 + 128<<10
)

// Kind says what the body of a record is.
type Kind uint32

const (
	KindWrap Kind = iota + 1
	KindDatagram
	KindCall
	// KindSpending is spendings, one that is zero, and a datagram.
	KindSpending
)

// ErrCorrupt means that the other end has broken the layout.
var ErrCorrupt = errors.New("the shared memory is corrupt")

// RecordSize returns what a body of that size takes of a ring.
func RecordSize(body int) int { return (frameSize + body + 7) &^ 7 }

// cursor is one end's place in a ring.
type cursor struct {
	data                []byte
	own, peer           *atomic.Uint64
	Position, Published uint64
	offset              int
	// seen is the other end's position when last read. Reading it takes its
	// cache line away from that end, so it is done only when needed.
	seen uint64
}

func (c *cursor) Advance(size int) {
	c.Position += uint64(size)
	c.offset += size
	if c.offset == len(c.data) {
		c.offset = 0
	}
}

// upTo returns the ring from its start to so many bytes beyond the offset, or to its end.
func (c *cursor) upTo(bytes uint64) []byte {
	return c.data[:c.offset+int(min(bytes, uint64(len(c.data)-c.offset)))]
}

// Publish shows the other end what has been written, or gives it back what has been read.
func (c *cursor) Publish() {
	c.Published = c.Position
	c.own.Store(c.Position)
}

// NewProducer returns the writing end of an empty ring.
func NewProducer(data []byte, head, tail *atomic.Uint64) Producer {
	return Producer{cursor: cursor{data: data, own: head, peer: tail}}
}

// Producer is the end that writes records.
type Producer struct{ cursor }

// PublishAny publishes if there is something new, and reports whether there was.
func (p *Producer) PublishAny() bool {
	fresh := p.Position != p.Published
	if fresh {
		p.Publish()
	}
	return fresh
}

// Commit is publish for a direct ring. It fails once the head has been made final.
func (p *Producer) Commit() bool {
	open := p.own.CompareAndSwap(p.Published, p.Position)
	if open {
		p.Published = p.Position
	}
	return open
}

// Written returns all records of a ring that has never wrapped.
func (p *Producer) Written() []byte { return p.data[:p.Position] }

// Unconsumed returns a consumer of what the other end, which has finished, left in the ring.
func (p *Producer) Unconsumed() Consumer {
	tail := p.peer.Load()
	return Consumer{cursor{data: p.data, peer: p.own, Position: tail, seen: tail, offset: int(tail % uint64(len(p.data)) &^ 7)}}
}

// Fits reports whether there is room for a record with a body of that size.
func (p *Producer) Fits(body int) bool {
	need := RecordSize(body)
	if rest := len(p.data) - p.offset; need > rest {
		need += rest
	}
	if need > len(p.data) {
		return false
	}
	most := uint64(len(p.data) - need)
	if p.Position-p.seen > most {
		p.seen = p.peer.Load()
	}
	return p.Position-p.seen <= most
}

// Add returns the body of a new record to fill in, or nil if the ring is full.
func (p *Producer) Add(k Kind, body int) []byte {
	if !p.Fits(body) {
		return nil
	}
	size := RecordSize(body)
	if rest := len(p.data) - p.offset; size > rest {
		PutRecord(p.data[p.offset:], KindWrap, rest-frameSize)
		p.Advance(rest)
	}
	added := PutRecord(p.data[p.offset:], k, body)
	ClaimAhead(p.upTo(p.free()), p.offset, p.offset+size)
	p.Advance(size)
	return added
}

func (p *Producer) free() uint64 {
	size := uint64(len(p.data))
	return size - min(p.Position-p.seen, size)
}

// Room returns what is known to be free before the ring's end. The caller may fill
// its start with [PutRecord], and then calls Advance.
func (p *Producer) Room() []byte { return p.upTo(p.free())[p.offset:] }

// PutRecord starts a record at the front of room, and returns its body to fill in.
func PutRecord(room []byte, k Kind, body int) []byte {
	binary.NativeEndian.PutUint64(room, uint64(k)<<32|uint64(body))
	return room[frameSize : frameSize+body]
}

// Consumer is the end that reads them.
type Consumer struct{ cursor }

// NewConsumer returns the reading end of a ring that has not been read yet.
func NewConsumer(data []byte, head, tail *atomic.Uint64) Consumer {
	return Consumer{cursor{data: data, own: tail, peer: head}}
}

// EndAt has the consumer stop at a position, whatever the producer does.
func (c *Consumer) EndAt(position uint64) {
	c.peer = new(atomic.Uint64)
	c.peer.Store(position)
}

// GoOnWith makes records the sequel of a ring that has been read to its end.
func (c *Consumer) GoOnWith(records []byte) {
	c.data, c.offset, c.seen = records, 0, c.Position
	c.EndAt(c.Position + uint64(len(records)))
}

// CaughtUp reports whether all has been read that was there at the last look.
func (c *Consumer) CaughtUp() bool { return c.Position == c.seen }

// Look returns how far the producer has come.
func (c *Consumer) Look() uint64 {
	c.seen = c.peer.Load() &^ DirectClosed
	return c.seen
}

func (c *Consumer) Empty() bool { return c.CaughtUp() && c.Look() == c.Position }

// Peek returns the next record, or kind 0 if there is none. The body stays the
// consumer's until it is skipped and that is published.
func (c *Consumer) Peek() (Kind, []byte, error) {
	for !c.Empty() {
		available := c.seen - c.Position
		frame := binary.NativeEndian.Uint64(c.data[c.offset:])
		k, body := Kind(frame>>32), int(uint32(frame))
		size := RecordSize(body)
		if k == 0 || available > uint64(len(c.data)) || uint64(size) > available || size > len(c.data)-c.offset {
			return 0, nil, ErrCorrupt
		}
		if k != KindWrap {
			return k, c.data[c.offset+frameSize:][:body:body], nil
		}
		c.Advance(size)
		if c.offset != 0 {
			return 0, nil, ErrCorrupt
		}
	}
	return 0, nil, nil
}

// Records yields those that are there to read, and leaves them there.
func (c *Consumer) Records() iter.Seq2[Kind, []byte] {
	return func(yield func(Kind, []byte) bool) {
		ahead := *c
		for {
			k, body, _ := ahead.Peek()
			if k == 0 || !yield(k, body) {
				return
			}
			ahead.Skip(body)
		}
	}
}

func (c *Consumer) Skip(body []byte) {
	from := c.offset
	c.Advance(RecordSize(len(body)))
	if crossesStep(from, c.offset) {
		c.fetchAhead()
	}
}
