package path

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

// What peers can make a node keep, beyond the queues of its sockets.
//
// A link that comes to a frame for which there is no room stops in front of it.
// It sets aside what it has read from there on, and is not read again until there
// is room, so its peer is held back and nothing is lost.

const (
	// maxReserved bounds the large datagrams that are half received.
	maxReserved = 128 << 20
	// minProgress is how much of one must come in each tick while links wait for room.
	minProgress = 64 << 10
	// Once paused links have set maxSetAside aside, a read takes only tightRead.
	maxSetAside = 32 << 20
	tightRead   = 16 << 10
)

var errSlowFrame = fmt.Errorf("the peer stalled within a datagram while others waited for its memory (%d MiB are half received)", maxReserved>>20)

// readMemory is a node's account of that memory. Only a shard's lock comes after its own.
type readMemory struct {
	setAside atomic.Int64

	mu       sync.Mutex
	reserved int
	starved  []*link // that wait for a reservation, oldest first
}

// claim is a link's part of it.
type claim struct {
	needed, reserved int // guarded by the lock of readMemory
	made             bool
	// missing is how much of the reserved datagram was still to come at the last
	// tick, or 0 if no tick has seen it.
	missing int
}

func (m *readMemory) reserve(l *link, size int) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := &l.reader.claim
	if c.reserved == 0 && c.needed == 0 {
		c.needed, m.starved = size, append(m.starved, l)
		m.serve(l)
	}
	return c.reserved > 0
}

func (m *readMemory) release(l *link) {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := &l.reader.claim
	if c.needed > 0 {
		m.starved = slices.DeleteFunc(m.starved, func(other *link) bool { return other == l })
	}
	m.reserved -= c.reserved
	c.needed, c.reserved = 0, 0
	m.serve(nil)
}

func (m *readMemory) serve(asking *link) {
	for len(m.starved) > 0 {
		next := m.starved[0]
		c := &next.reader.claim
		if m.reserved+c.needed > maxReserved {
			return
		}
		m.starved = slices.Delete(m.starved, 0, 1)
		m.reserved += c.needed
		c.needed, c.reserved = 0, c.needed
		if next != asking {
			next.Wake()
		}
	}
}

func (m *readMemory) isShort() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return len(m.starved) > 0
}

// makeRoom reports whether there is room for the frame of h. If not, it pauses the
// link, and sets that header and the data behind it aside.
func (l *link) makeRoom(h *wire.Header, data []byte) bool {
	p, r := l.path, &l.reader
	size, full := l.memoryFor(h, data), false
	if l.state == Closing || l.ending.overdraft {
		return l.state != Closing
	}
	if in := p.env.Inboxes.At(h.DstPort); r.kind == protocol.Forced && in != nil {
		full = in.PauseIfFull(l)
	}
	switch {
	case full:
		p.count(stats.RecvLinkPaused)
		l.unreserve()
	case size == 0:
		return true
	default:
		r.claim.made, r.claim.missing = true, 0
		reserved := p.env.memory.reserve(l, size)
		if reserved {
			return true
		}
		p.count(stats.RecvLinkStarved)
	}
	l.putAside(h.Append(nil), data)
	l.pause()
	return false
}

// memoryFor returns how much must be reserved for a frame. A datagram in fragments
// takes enough for the frames that may come between those too.
func (l *link) memoryFor(h *wire.Header, data []byte) int {
	size, kind, open := int(h.Len), l.reader.kind, l.reader.fragments.open()
	switch {
	case kind == protocol.Fragment && !open && l.shared.Control.Value != 0:
		return int(min(l.shared.Control.Value, wire.MaxPayload)) + sendq.Piece
	case !isWholeDatagram(kind):
	case open && size > sendq.Piece:
		l.Violate("a frame of %d bytes came between fragments", size)
	case !open && size > buffer.MaxPacked && size > len(data):
		return size
	}
	return 0
}

func (l *link) pause() {
	l.reader.paused = true
	l.watch()
}

func (l *link) resume() {
	l.reader.paused = false
	if l.state != Closing {
		l.watch()
		l.path.task.MarkReady()
	}
}

// Wake implements [wait.Waker]. It needs no lock.
func (l *link) Wake() {
	l.reader.woken.Store(true)
	l.path.task.Schedule()
}

func (l *link) resumeIfWoken() {
	if r := &l.reader; r.paused && r.woken.Load() {
		r.woken.Store(false)
		l.resume()
	}
}

// putAside keeps what has been read beyond the place where the link pauses.
func (l *link) putAside(header, data []byte) {
	l.reader.setAside = slices.Concat(header, data)
	l.path.env.memory.setAside.Add(int64(len(l.reader.setAside)))
}

func (l *link) takeSetAside() []byte {
	data := l.reader.setAside
	l.reader.setAside = nil
	l.path.env.memory.setAside.Add(-int64(len(data)))
	return data
}

func (l *link) unreserve() {
	if l.reader.claim.made {
		l.reader.claim.made = false
		l.path.env.memory.release(l)
	}
}

// hoards is called for each tick, and reports whether the link keeps others
// waiting for memory that it hardly uses.
func (l *link) hoards() bool {
	r := &l.reader
	if !r.claim.made || r.paused {
		return false
	}
	before := r.claim.missing
	r.claim.missing = r.in.missing()
	if r.fragments.open() {
		r.claim.missing = len(r.fragments.rest()) + 1
	}
	return before > 0 && before-r.claim.missing < minProgress && l.path.env.memory.isShort()
}
