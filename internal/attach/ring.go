package attach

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
	claimSize = 4 << 10
	// ringSize holds the largest record wherever the ring stands.
	ringSize = 2<<20 + 128<<10
)

// kind says what the body of a record is.
type kind uint32

const (
	kindWrap kind = iota + 1
	kindDatagram
	kindCall
	// kindSpending is spendings, one that is zero, and a datagram.
	kindSpending
)

// errCorrupt means that the other end has broken the layout.
var errCorrupt = errors.New("the shared memory is corrupt")

// recordSize returns what a body of that size takes of a ring.
func recordSize(body int) int { return (frameSize + body + 7) &^ 7 }

// cursor is one end's place in a ring.
type cursor struct {
	data                []byte
	own, peer           *atomic.Uint64
	position, published uint64
	offset              int
	// seen is the other end's position when last read. Reading it takes its
	// cache line away from that end, so it is done only when needed.
	seen uint64
}

func (c *cursor) advance(size int) {
	c.position += uint64(size)
	c.offset += size
	if c.offset == len(c.data) {
		c.offset = 0
	}
}

// publish shows the other end what has been written, or gives it back what has been read.
func (c *cursor) publish() {
	c.published = c.position
	c.own.Store(c.position)
}

// newProducer returns the writing end of an empty ring.
func newProducer(data []byte, head, tail *atomic.Uint64) producer {
	return producer{cursor: cursor{data: data, own: head, peer: tail}}
}

// producer is the end that writes records.
type producer struct {
	cursor
	claimed uint64 // the position up to which claimAhead has been
}

// publishAny publishes if there is something new, and reports whether there was.
func (p *producer) publishAny() bool {
	fresh := p.position != p.published
	if fresh {
		p.publish()
	}
	return fresh
}

// commit is publish for a direct ring. It fails once the head has been made final.
func (p *producer) commit() bool {
	open := p.own.CompareAndSwap(p.published, p.position)
	if open {
		p.published = p.position
	}
	return open
}

// written returns all records of a ring that has never wrapped.
func (p *producer) written() []byte { return p.data[:p.position] }

// unconsumed returns a consumer of what the other end, which has finished, left in the ring.
func (p *producer) unconsumed() consumer {
	tail := p.peer.Load()
	return consumer{cursor{data: p.data, peer: p.own, position: tail, seen: tail, offset: int(tail % uint64(len(p.data)) &^ 7)}}
}

// fits reports whether there is room for a record with a body of that size.
func (p *producer) fits(body int) bool {
	need := recordSize(body)
	if rest := len(p.data) - p.offset; need > rest {
		need += rest
	}
	if need > len(p.data) {
		return false
	}
	most := uint64(len(p.data) - need)
	if p.position-p.seen > most {
		p.seen = p.peer.Load()
	}
	return p.position-p.seen <= most
}

// add returns the body of a new record to fill in, or nil if the ring is full.
func (p *producer) add(k kind, body int) []byte {
	if !p.fits(body) {
		return nil
	}
	size := recordSize(body)
	if rest := len(p.data) - p.offset; size > rest {
		binary.NativeEndian.PutUint64(p.data[p.offset:], uint64(kindWrap)<<32|uint64(rest-frameSize))
		p.advance(rest)
	}
	record := p.data[p.offset:][:frameSize+body]
	binary.NativeEndian.PutUint64(record, uint64(k)<<32|uint64(body))
	p.advance(size)
	if size < claimSize/4 && p.position+claimSize/4 > p.claimed {
		p.claimAhead()
	}
	return record[frameSize:]
}

// claimAhead writes to free room, whose cache lines the consumer's core holds. Many
// then come over at once, where publishing each small record would wait for its own.
func (p *producer) claimAhead() {
	if p.position-p.seen+claimSize <= uint64(len(p.data)) {
		p.claimed = p.position + claimSize
		clear(p.data[p.offset:min(p.offset+claimSize, len(p.data))])
	}
}

// consumer is the end that reads them.
type consumer struct{ cursor }

// newConsumer returns the reading end of a ring that has not been read yet.
func newConsumer(data []byte, head, tail *atomic.Uint64) consumer {
	return consumer{cursor{data: data, own: tail, peer: head}}
}

// endAt has the consumer stop at a position, whatever the producer does.
func (c *consumer) endAt(position uint64) {
	c.peer = new(atomic.Uint64)
	c.peer.Store(position)
}

// goOnWith makes records the sequel of a ring that has been read to its end.
func (c *consumer) goOnWith(records []byte) {
	c.data, c.offset, c.seen = records, 0, c.position
	c.endAt(c.position + uint64(len(records)))
}

// caughtUp reports whether all has been read that was there at the last look.
func (c *consumer) caughtUp() bool { return c.position == c.seen }

// look returns how far the producer has come.
func (c *consumer) look() uint64 {
	c.seen = c.peer.Load() &^ directClosed
	return c.seen
}

func (c *consumer) empty() bool { return c.caughtUp() && c.look() == c.position }

// peek returns the next record, or kind 0 if there is none. The body stays the
// consumer's until it is skipped and that is published.
func (c *consumer) peek() (kind, []byte, error) {
	for !c.empty() {
		available := c.seen - c.position
		frame := binary.NativeEndian.Uint64(c.data[c.offset:])
		k, body := kind(frame>>32), int(uint32(frame))
		size := recordSize(body)
		if k == 0 || available > uint64(len(c.data)) || uint64(size) > available || size > len(c.data)-c.offset {
			return 0, nil, errCorrupt
		}
		if k != kindWrap {
			return k, c.data[c.offset+frameSize:][:body:body], nil
		}
		c.advance(size)
		if c.offset != 0 {
			return 0, nil, errCorrupt
		}
	}
	return 0, nil, nil
}

// records yields those that are there to read, and leaves them there.
func (c *consumer) records() iter.Seq2[kind, []byte] {
	return func(yield func(kind, []byte) bool) {
		ahead := *c
		for {
			k, body, _ := ahead.peek()
			if k == 0 || !yield(k, body) {
				return
			}
			ahead.skip(body)
		}
	}
}

func (c *consumer) skip(body []byte) { c.advance(recordSize(len(body))) }
