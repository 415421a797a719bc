package stream

import (
	"slices"
	"sync"

	"github.com/gords/gords/internal/session"
	"github.com/gords/gords/rds"
)

const smallChunk = 4 << 10

// queue holds the bytes that have arrived and are unread. An empty one holds no memory.
type queue struct{ head, tail *chunk }

// chunk has unread bytes in the buffer of a large datagram, or else in memory of its own.
type chunk struct {
	unread []byte // its capacity is for more
	buffer rds.Buffer
	own    *[smallChunk]byte
	next   *chunk
}

var chunks = sync.Pool{New: func() any { return &chunk{own: new([smallChunk]byte)} }}

func (q *queue) empty() bool { return q.head == nil }

// push adds the payload of d.
func (q *queue) push(d *session.Datagram) {
	if d.Buffer.Bytes() != nil {
		q.grow()
		q.tail.unread, q.tail.buffer = slices.Clip(d.Payload), d.Buffer
		d.Buffer = rds.Buffer{}
		return
	}
	for rest := d.Payload; len(rest) > 0; {
		if q.tail == nil || len(q.tail.unread) == cap(q.tail.unread) {
			q.grow()
		}
		n := min(len(rest), cap(q.tail.unread)-len(q.tail.unread))
		q.tail.unread, rest = append(q.tail.unread, rest[:n]...), rest[n:]
	}
}

func (q *queue) grow() {
	c := chunks.Get().(*chunk)
	c.unread = c.own[:0]
	if q.head == nil {
		q.head = c
	} else {
		q.tail.next = c
	}
	q.tail = c
}

func (q *queue) read(p []byte) (n int) {
	for n < len(p) && q.head != nil {
		c := q.head
		copied := copy(p[n:], c.unread)
		n += copied
		c.unread = c.unread[copied:]
		if len(c.unread) == 0 {
			q.pop()
		}
	}
	return n
}

func (q *queue) pop() {
	c := q.head
	q.head = c.next
	if q.head == nil {
		q.tail = nil
	}
	c.buffer.Release()
	*c = chunk{own: c.own}
	chunks.Put(c)
}
