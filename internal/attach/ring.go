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

type kind uint32

const (
	kindWrap kind = iota + 1
	kindDatagram
	kindCall
	// kindSpending is spendings, one that is zero, and a datagram.
	kindSpending
)

var errCorrupt = errors.New("the shared memory is corrupt")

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
	if c.offset += size; c.offset == len(c.data) {
		c.offset = 0
	}
}

// publish shows the other end what has been written, or gives it back what has been read.
func (c *cursor) publish() {
	c.published = c.position
	c.own.Store(c.position)
}

type producer struct {
	cursor
	claimed uint64 // the position up to which claimAhead has been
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
	if p.advance(size); size < claimSize/4 && p.position+claimSize/4 > p.claimed {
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

type consumer struct{ cursor }

// look returns how far the producer has come.
func (c *consumer) look() uint64 {
	c.seen = c.peer.Load() &^ directClosed
	return c.seen
}

func (c *consumer) empty() bool { return c.seen == c.position && c.look() == c.position }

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
		if c.advance(size); c.offset != 0 {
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
