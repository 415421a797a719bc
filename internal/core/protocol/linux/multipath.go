package linux

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/wire"
)

// Linux's multipath.
//
// A kernel spreads its sockets over as many TCP streams as we announce in probes,
// and remembers the last count that it heard from our address. We send datagrams
// only on the first path, which keeps our order.
//
// Up to 6.12 nothing on a stream says which path it is, and after several have
// broken the two ends may pair them differently. So we announce one path, unless the
// operator asks for more, the kernel already uses all eight, or it is of a later kind
// that names a path by its source port.

// maxFilteredPorts bounds Multipath.lastSeq.
const maxFilteredPorts = 4096

// Multipath is what the paths to one kernel share. Only a shard's lock comes after its own.
type Multipath struct {
	// Single keeps the count at 1, and Eager makes it 8. They are set before the first use.
	Single, Eager bool
	// The peer's lock guards these two. A stream last waited for a path at contestedAt.
	pairing     pairing
	contestedAt time.Duration
	// count is what we announce, or 0 until that is decided.
	count      atomic.Uint32
	byPort     atomic.Bool
	replyPorts atomic.Uint32 // counts through the ports of confirmation pings

	mu sync.Mutex
	// lastSeq filters repeats by source port, each of which stays on one of the
	// kernel's paths whatever the pairing.
	lastSeq map[uint16]uint64
	// A map may come on any path, and the first needs it.
	bitmap  []byte
	version uint32
	first   protocol.Task
	// catchUp is that of the first path.
	catchUp func()
}

// Count returns what we announce, or 0.
func (m *Multipath) Count() int { return int(m.count.Load()) }

// Decide raises that to count, and has the first path tell the kernel.
func (m *Multipath) Decide(count int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if count > m.Count() {
		m.count.Store(uint32(count))
		m.scheduleFirst()
	}
}

func (m *Multipath) scheduleFirst() {
	if m.first != nil {
		m.first.Schedule()
	}
}

// ByPort reports whether the kernel has said that it names paths by source port.
func (m *Multipath) ByPort() bool { return m.byPort.Load() }

func (m *Multipath) extension() ext.Area {
	h := ext.Headers{Present: ext.Types(0).With(ext.TypePaths), Paths: uint16(max(m.Count(), 1))}
	if m.ByPort() {
		h.Present = h.Present.With(ext.TypePathIndex)
	}
	area, _ := h.Encode() // it fits
	return area
}

// probed takes the extensions of a probe or its answer.
func (m *Multipath) probed(x *ext.Headers, restarted bool) {
	m.byPort.Store(x.Present.Has(ext.TypePathIndex))
	if restarted {
		m.mu.Lock()
		m.lastSeq = nil
		m.mu.Unlock()
	}
	// A kernel that probes does not know our count, and so uses one path as yet.
	count := 1
	if m.ByPort() && x.Paths >= wire.MaxPaths && !m.Single {
		count = wire.MaxPaths
	}
	m.Decide(count)
}

// mayPairAnew reports whether a path of the kernel's may come back on another of ours.
func (m *Multipath) mayPairAnew() bool { return m.Count() > 1 && !m.ByPort() }

func (m *Multipath) record(port uint16, seq uint64) {
	if !m.mayPairAnew() || port == wire.PingPort {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.lastSeq == nil || len(m.lastSeq) == maxFilteredPorts {
		m.lastSeq = map[uint16]uint64{}
	}
	m.lastSeq[port] = seq
}

func (m *Multipath) lastFrom(port uint16) (seq uint64, known bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	seq, known = m.lastSeq[port]
	return seq, known
}

// setFirst names the link of the first path, and returns the version of the latest map.
func (m *Multipath) setFirst(first *protocol.Link) uint32 {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.first, m.catchUp = first.Task, first.CatchUp
	return m.version
}

// readFirst comes before the first datagram of a further path. A kernel of the later kind
// sends on the first path until it knows our count, and moves its sockets as soon as TCP
// has acknowledged those datagrams, which we may not have read by then.
func (m *Multipath) readFirst() {
	m.mu.Lock()
	catchUp := m.catchUp
	m.mu.Unlock()
	if catchUp != nil {
		catchUp()
	}
}

// shareMap takes one that came on the path with the given index, and returns its version.
func (m *Multipath) shareMap(index uint8, bitmap []byte) uint32 {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.version++
	m.bitmap = nil
	if index != 0 {
		m.bitmap = slices.Clone(bitmap)
		m.scheduleFirst()
	}
	return m.version
}

// latestMap returns it and its version. It is nil if it came on the first path.
func (m *Multipath) latestMap() ([]byte, uint32) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.bitmap, m.version
}

// nextReplyPort returns the next that is unbound, or 0. The rotation starts from a
// sequence number, and so seldom where that of our last process has left a pong behind.
func (m *Multipath) nextReplyPort(inboxes *inbox.Table, seq uint64) uint16 {
	m.replyPorts.CompareAndSwap(0, uint32(seq))
	for range 256 {
		if port := wire.FirstReplyPort + uint16(uint8(m.replyPorts.Add(1))); inboxes.At(port) == nil {
			return port
		}
	}
	return 0
}
