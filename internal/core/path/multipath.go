package path

import (
	"sync"
	"sync/atomic"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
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

// Multipath is what the TCP paths to one kernel share. Its lock is a leaf.
type Multipath struct {
	// count is what we announce, or 0 until that is decided.
	count  atomic.Uint32
	byPort atomic.Bool

	mu sync.Mutex
	// lastSeq filters repeats by source port, each of which stays on one of the
	// kernel's paths whatever the pairing.
	lastSeq map[uint16]uint64
	// A map may come on any path, and the first needs it.
	bitmap  []byte
	version uint32
	first   Task
}

// Count returns what we announce, or 0.
func (m *Multipath) Count() int { return int(m.count.Load()) }

// Decide raises that to count, and reports whether this changed it.
func (m *Multipath) Decide(count int) bool {
	for {
		if before := m.count.Load(); before >= uint32(count) || m.count.CompareAndSwap(before, uint32(count)) {
			return before < uint32(count)
		}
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

func (m *Multipath) record(port uint16, seq uint64) {
	if m.Count() <= 1 || port == wire.PingPort {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.lastSeq == nil || len(m.lastSeq) == maxFilteredPorts {
		m.lastSeq = map[uint16]uint64{}
	}
	m.lastSeq[port] = seq
}

// mayRepeat reports whether a kernel's frame is to be filtered. Where its source
// port has the better record, it makes the path's filter agree with that.
func (l *link) mayRepeat(h *wire.Header) bool {
	if h.Flags&wire.FlagRetransmitted == 0 {
		return false
	}
	m := l.peer.Multipath()
	if l.dialect.Acks || m.Count() <= 1 {
		return true
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if last, known := m.lastSeq[h.SrcPort]; known || h.SrcPort != wire.PingPort && l.meetings > 1 {
		l.rx.Accept(last, false)
	}
	return true
}

// greetKernel tells it our count, which its blocking senders wait for. A ping shows
// when it has taken the stream for a path.
func (l *link) greetKernel() {
	m := l.peer.Multipath()
	if l.Index == 0 {
		m.mu.Lock()
		m.first, l.kernelMap = l.task, m.version
		m.mu.Unlock()
		l.probe()
	}
	l.askNow = m.Count() != 1 && l.dialed
}

func (l *link) probe() {
	if m := l.peer.Multipath(); m.Count() > 0 && !l.dialect.Acks {
		l.queue.PushOwn(sendq.Ping, wire.Header{SrcPort: wire.ProbePort, Ext: m.extension()})
	}
}

// Probe tells a kernel a count that has just been decided.
func (p *Path) Probe() {
	p.withLink(func(l *link) {
		l.probe()
		p.schedule()
	})
}

// readProbe handles a probe or its answer, and returns the extensions of our answer.
func (l *link) readProbe(h *wire.Header) ext.Area {
	m, x := l.peer.Multipath(), ext.Parse(&h.Ext)
	if l.dialect.Controls {
		return m.extension()
	}
	restarted := x.Generation != 0 && l.generation != 0 && l.generation != x.Generation
	if restarted {
		l.count(stats.ConnPeerRestarted)
		l.rx = sequence.Receiver{}
		l.restarts++
	}
	if x.Generation != 0 {
		l.generation = x.Generation
	}
	if m.byPort.Store(x.Present.Has(ext.TypePathIndex)); restarted {
		m.mu.Lock()
		m.lastSeq = nil
		m.mu.Unlock()
	}
	// A kernel that probes does not know our count, and so uses one path as yet.
	if m.Decide(1); m.ByPort() && x.Paths >= wire.MaxPaths && l.env.Offer.Version != 0 {
		m.Decide(wire.MaxPaths)
	}
	l.peer.Changed()
	return m.extension()
}

func (l *link) shareMap(bitmap []byte) {
	m := l.peer.Multipath()
	m.mu.Lock()
	m.version++
	if l.Index == 0 {
		m.bitmap, l.kernelMap = nil, m.version
	} else if m.bitmap = append(m.bitmap[:0], bitmap...); m.first != nil {
		defer m.first.Schedule()
	}
	m.mu.Unlock()
	l.receiveMap(bitmap)
}

func (p *Path) applySharedMap() {
	m := p.peer.Multipath()
	if p.Index != 0 || m.Count() <= 1 {
		return
	}
	m.mu.Lock()
	fresh := p.kernelMap != m.version && p.queue.Congestion.Replace(m.bitmap) == nil
	p.kernelMap = m.version
	m.mu.Unlock()
	if fresh {
		p.mapChanged()
	}
}
