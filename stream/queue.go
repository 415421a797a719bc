package stream

import (
	"sync"

	"github.com/gords/gords/internal/session"
)

const (
	smallChunk = 4 << 10
	// largeChunk is the length of a receive buffer.
	largeChunk = session.HeaderLen + maxPayload
	// minKept is the shortest payload that is worth keeping its whole buffer for.
	minKept = 16 << 10
)

// queue holds the bytes that have arrived and are unread. An empty one holds no memory.
type queue struct {
	head, tail *chunk
	large      int
}

type chunk struct {
	buf        []byte
	start, end int
	next       *chunk
}

var (
	smallChunks = sync.Pool{New: func() any { return &chunk{buf: make([]byte, smallChunk)} }}
	largeChunks = sync.Pool{New: func() any { return &chunk{buf: make([]byte, largeChunk)} }}
)

func (q *queue) empty() bool { return q.head == nil }

// push adds the payload of d, and keeps the memory in proportion to window.
func (q *queue) push(d *session.Datagram, window uint64) {
	if len(d.Payload) >= minKept && q.large < int(window/maxPayload) {
		c := largeChunks.Get().(*chunk)
		c.buf, d.Buffer = d.Buffer, c.buf
		c.start, c.end = session.HeaderLen, session.HeaderLen+len(d.Payload)
		q.large++
		q.link(c)
		return
	}
	for rest := d.Payload; len(rest) > 0; {
		if q.tail == nil || q.tail.end == len(q.tail.buf) {
			q.link(smallChunks.Get().(*chunk))
		}
		n := copy(q.tail.buf[q.tail.end:], rest)
		q.tail.end += n
		rest = rest[n:]
	}
}

func (q *queue) link(c *chunk) {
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
		copied := copy(p[n:], c.buf[c.start:c.end])
		n += copied
		c.start += copied
		if c.start == c.end {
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
	*c = chunk{buf: c.buf}
	if len(c.buf) == smallChunk {
		smallChunks.Put(c)
	} else {
		q.large--
		largeChunks.Put(c)
	}
}
