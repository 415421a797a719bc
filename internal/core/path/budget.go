package path

import (
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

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

// budget is a node's account of that memory. Its lock is a leaf.
type budget struct {
	setAside atomic.Int64

	mu       sync.Mutex
	reserved int
	starved  []*link // that wait for a reservation, oldest first
}

// claim is a link's part of it.
type claim struct {
	needed, reserved int // guarded by the budget's lock
	claimed          bool
	// missing is how much of the reserved datagram was still to come at the last
	// tick, or 0 if no tick has seen it.
	missing int
}

func (b *budget) reserve(l *link, size int) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	if l.reserved == 0 && l.needed == 0 {
		l.needed, b.starved = size, append(b.starved, l)
		b.serve(l)
	}
	return l.reserved > 0
}

func (b *budget) release(l *link) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if l.needed > 0 {
		b.starved = slices.DeleteFunc(b.starved, func(other *link) bool { return other == l })
	}
	b.reserved -= l.reserved
	l.needed, l.reserved = 0, 0
	b.serve(nil)
}

func (b *budget) serve(asking *link) {
	for len(b.starved) > 0 && b.reserved+b.starved[0].needed <= maxReserved {
		next := b.starved[0]
		b.starved = slices.Delete(b.starved, 0, 1)
		b.reserved += next.needed
		if next.needed, next.reserved = 0, next.needed; next != asking {
			next.Wake()
		}
	}
}

func (b *budget) isShort() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return len(b.starved) > 0
}

// stopsAt reports whether the link must wait before the frame of h, and if so sets
// that header and the data behind it aside.
func (l *link) stopsAt(h *wire.Header, data []byte) bool {
	size := l.memoryFor(h, data)
	switch in := l.env.Inboxes.At(h.DstPort); {
	case l.state == Closing:
		return true
	case h.Flags != wire.FlagMap && !l.dialect.Controls && in != nil && in.PauseIfFull(l):
		l.count(stats.RecvLinkPaused) // a kernel cannot be told to keep a datagram
		l.unreserve()
	case size == 0:
		return false
	default:
		if l.claimed, l.missing = true, 0; l.env.budget.reserve(l, size) {
			return false
		}
		l.count(stats.RecvLinkStarved)
	}
	l.putAside(h.Append(nil), data)
	l.paused = true
	l.watch()
	return true
}

// putAside keeps what has been read beyond the place where the link pauses.
func (l *link) putAside(header, data []byte) {
	l.setAside = slices.Concat(header, data)
	l.env.budget.setAside.Add(int64(len(l.setAside)))
}

// memoryFor returns how much must be reserved for a frame. A datagram in fragments
// takes enough for the frames that may come between those too.
func (l *link) memoryFor(h *wire.Header, data []byte) int {
	size, open := int(h.Len), l.fragments.Block != nil
	switch {
	case h.Flags == wire.FlagMap:
		if c := wire.ParseControl(h); c.Op == wire.OpFragment && l.dialect.Controls && !h.IsMap() && !open && c.Value != 0 {
			return int(min(c.Value, wire.MaxPayload)) + sendq.Piece
		}
	case open && !l.isTail(h) && size > sendq.Piece:
		l.violate("a frame of %d bytes came between fragments", size)
	case !open && size > buffer.MaxPacked && size > len(data):
		return size
	}
	return 0
}

// Wake implements [inbox.Waker]. It needs no lock.
func (l *link) Wake() {
	l.woken.Store(true)
	l.task.Schedule()
}

// wakeUp has a paused link that was woken read again.
func (l *link) wakeUp() {
	if l.paused && l.state != Closing && l.woken.Swap(false) {
		l.paused = false
		l.watch()
		l.task.MarkReady()
	}
}

func (l *link) takeSetAside() (data []byte) {
	if data, l.setAside = l.setAside, nil; data != nil {
		l.env.budget.setAside.Add(-int64(len(data)))
	}
	return data
}

func (l *link) unreserve() {
	if l.claimed {
		l.claimed = false
		l.env.budget.release(l)
	}
}

// hoards is called for each tick, and reports whether the link keeps others
// waiting for memory that it hardly uses.
func (l *link) hoards() bool {
	if !l.claimed || l.paused {
		return false
	}
	before := l.missing
	if l.missing = l.in.missing(); l.fragments.Block != nil {
		l.missing = l.fragments.Len() - l.fragmented + 1
	}
	return before > 0 && before-l.missing < minProgress && l.env.budget.isShort()
}
