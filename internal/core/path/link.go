package path

import (
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// State is that of a path's link.
//
//	Down ─▶ Unproven ─▶ Up ─▶ Stopping ─▶ HalfClosed
//	 ▲ └────────────────▲ │                   │
//	 │                    ▼                   ▼
//	 │                 Draining ─────────▶ Closing    (any state, on an error)
//	 └────────────────────────────────────────┘
type State uint8

// The states.
const (
	// Down means that there is no link.
	Down State = iota
	// Unproven is an accepted link from a process that seems new. Only maps are
	// written until a second frame shows that it is not left over from one that is gone.
	Unproven
	Up
	// Stopping writes the last acknowledgements of a node that closes, and
	// HalfClosed waits for the peer to close too.
	Stopping
	HalfClosed
	// Draining is not written to, and is dropped when it has nothing to read.
	Draining
	// Closing is neither read nor written, but its device may still hold memory.
	Closing
)

// Reasons for dropping a link.
var (
	ErrReset       = errors.New("reset on request")
	ErrPeerStopped = errors.New("the peer stopped its node")
	ErrPeerClosed  = errors.New("closed by the peer")
	ErrSilent      = errors.New("nothing was heard from the peer")

	errReplaced          = errors.New("replaced by a newer link")
	errDisowned          = errors.New("the peer keeps asking for a new link, and is silent on this one")
	errTransferWithdrawn = errors.New("reset to stop an RDMA operation that was canceled or whose socket closed")
	errTransferCutOff    = errors.New("the device cut off an RDMA operation")
)

// Greeting is a new link and its peer's first frame. That is a congestion map,
// unless a kernel's sender got in ahead of it.
type Greeting struct {
	Link     transport.Link
	Frame    []byte // the header, and as much of the payload as a map has
	Header   wire.Header
	Protocol protocol.Protocol
	// Transport is the place of the link's transport in the node's list.
	Transport     int
	TransportName string
	// If we dialled, we have sent our own map, as it was at MapVersion.
	Dialed     bool
	MapVersion uint64
	RoundTrip  time.Duration
	// Preface, if we accepted, is written ahead of our map.
	Preface []byte
	// Closed is called when the path has closed the link.
	Closed func()
}

// Origin returns the digest of the peer's own address, if it sends an incarnation.
func (g *Greeting) Origin() uint16 { return uint16(g.Header.Seq >> originShift) }

// link is a path's state for the stream or queue pair that carries it. It implements
// [protocol.Carrier] for its session.
type link struct {
	path    *Path
	state   State
	io      transport.Link
	verbs   transport.Verbs // io, if it is one
	session protocol.Session
	shared  protocol.Link

	reader  reader
	writer  writer
	watched transport.Interest
	keys    keyAccess
	listed  rangeList

	// unproven is the greeting of a peer that has yet to be met.
	unproven  *Greeting
	activity  protocol.Activity
	pulse     pulse
	doubtedAt time.Duration // the first doubt since it last read, or 0
	// useful says that the link has carried something, so that its end is no
	// reason to back off.
	useful bool
	ending ending
}

// ending is how a link ends.
type ending struct {
	// cause, if this node has one, stands in for any error of the link, and atEOF for its end.
	cause, atEOF error
	// overdraft lets what has arrived pass the limits of memory, and drained counts that.
	overdraft bool
	drained   int
	closed    func()
	// stopWaking is set if the link is a [transport.Waker].
	stopWaking func() bool
}

// Adopt gives a path that is down a link.
func (p *Path) Adopt(g *Greeting) {
	p.readMu.Lock()
	defer p.readMu.Unlock()
	p.lock()
	defer p.mu.Unlock()
	terms := g.Protocol.Terms()
	l := &link{path: p, state: Up, io: g.Link, ending: ending{atEOF: ErrPeerClosed, closed: g.Closed}}
	l.verbs, _ = g.Link.(transport.Verbs)
	if waker, ok := g.Link.(transport.Waker); ok {
		l.ending.stopWaking = waker.OnStop(p.task.MarkReady)
	}
	l.reviewKeyAccess()
	l.reader.maxPayload = terms.MaxPayload
	l.writer.greeted, l.writer.mapVersion = g.Dialed, g.MapVersion
	l.writer.preface = g.Preface
	l.writer.limit.limiter, _ = g.Link.(transport.Limiter)
	l.shared = protocol.Link{
		Carrier: l, IO: g.Link, Index: p.Index, Dialed: g.Dialed,
		Queue: &p.queue, Received: &p.rx, History: &p.history.History, Task: p.task,
		Inboxes: p.env.Inboxes, Regions: p.env.Regions, Counters: p.env.Counters, Now: p.env.Now,
		OwnAddresses: &p.env.addresses, CatchUp: p.catchUp,
	}
	p.remote.transport = g.Transport
	p.history.far = FarEnd{g.Link.Peer(), g.Link.State().Certificate}
	p.history.connectedAt, p.history.RoundTrip = time.Now(), g.RoundTrip
	p.env.listen(p.task, true)
	if terms.Incarnation != 0 && !g.Dialed && p.isNew(terms) {
		l.state, l.unproven = Unproven, g
	} else {
		p.meet(g)
	}
	p.rx.Relink()
	p.count(stats.ConnUp)
	p.log("link up", zap.String("transport", g.TransportName), zap.String("stack", terms.Stack))

	l.session = g.Protocol.Open(&l.shared)
	l.writer.splicing.splicer = l.session.Splicer()
	p.link = l
	if g.Header.IsMap() {
		l.receiveMap(g.Frame[wire.HeaderLen:])
	} else {
		l.parse(g.Frame, 0)
	}
	g.Frame = nil
	l.watch()
}

// Start sets the link that was adopted to work. In between, flows can be moved
// before any of their datagrams has left.
func (p *Path) Start() {
	p.lock()
	defer p.mu.Unlock()
	p.schedule()
	p.task.MarkReady()
}

// watch brings the poller in line with the link's state.
func (l *link) watch() {
	var want transport.Interest
	if l.state != Closing && !l.reader.paused {
		want |= transport.Readable
	}
	if l.writer.state == blocked && l.writable() {
		want |= transport.Writable
	}
	if want == l.watched {
		return
	}
	l.watched = want
	if err := l.path.task.Watch(l.io, want); err != nil {
		l.end(fmt.Errorf("cannot watch the link: %w (check fs.epoll.max_user_watches)", err))
	}
}

func (l *link) writable() bool { return l.state < HalfClosed }

// withLink calls f if there is a link that is not closing.
func (p *Path) withLink(f func(*link)) bool {
	p.lock()
	defer p.mu.Unlock()
	open := p.link != nil && p.link.state != Closing
	if open {
		f(p.link)
	}
	return open
}

// Drop ends the link without waiting for any socket, and reports whether there was one.
func (p *Path) Drop(reason error) bool {
	return p.withLink(func(l *link) {
		l.ending.overdraft = true
		l.end(reason)
		if l.state == Draining && l.reader.paused {
			l.resume()
		}
	})
}

// Replace ends the link to make way for a newer one.
func (p *Path) Replace() { p.withLink(func(l *link) { l.end(errReplaced) }) }

// Stop sends the last acknowledgements, and ends the link in order.
func (p *Path) Stop() {
	p.withLink(func(l *link) {
		if l.state == Unproven || l.reader.paused {
			l.drop(net.ErrClosed)
		} else if l.state == Up {
			l.state, l.shared.Acks.Due = Stopping, true
			p.schedule()
		}
	})
}

// Doubt tests a link whose peer asks for another, which it may have done before
// this one came up. A write shows that most dead links are.
func (p *Path) Doubt() {
	p.withLink(func(l *link) {
		now := p.env.Now()
		if l.doubtedAt == 0 {
			l.doubtedAt = now
		}
		if !l.reader.paused && l.session.Disowned(now-l.doubtedAt) {
			p.count(stats.ConnTimedOut)
			l.end(errDisowned)
			return
		}
		l.shared.Acks.Wanted = true
		p.schedule()
	})
}

// end is for a link that works, and that this node gives up. It first reads what the
// peer would not send again.
func (l *link) end(reason error) {
	if l.state == Closing || l.ending.cause != nil {
		return
	}
	l.ending.cause = reason
	mustRead := l.session.Seal()
	if mustRead {
		l.drain()
	} else {
		l.drop(reason)
	}
}

func (l *link) drain() {
	if l.state != Draining {
		l.state = Draining
		l.watch()
		l.path.task.MarkReady()
	}
}

func (l *link) Changed() { l.path.peer.Changed() }

func (l *link) Farewell() { l.ending.atEOF = ErrPeerStopped }

func (l *link) Violate(format string, args ...any) {
	l.path.count(stats.ConnDropProtocol)
	l.drop(fmt.Errorf("the peer broke the protocol: "+format, args...))
}

// drop begins to close the link. When it returns, only a device can still touch
// lent memory on its behalf.
func (l *link) drop(reason error) {
	if l.state == Closing {
		return
	}
	p := l.path
	l.state = Closing
	l.watch()
	p.env.listen(p.task, false)
	if l.ending.stopWaking != nil {
		l.ending.stopWaking()
	}
	l.session.Close()
	l.closeInput()
	l.writer.out.close()
	l.writer.splicing.clear(p.env)
	if l.ending.cause != nil {
		reason = l.ending.cause
	} else if errors.Is(reason, io.EOF) {
		reason = l.ending.atEOF
	}
	p.history.dropReason, p.history.droppedAt = reason, time.Now()
	p.count(stats.ConnReset)
	p.log("link down", zap.Error(reason))
	p.env.Go(l.finishClosing)
}

// finishClosing is called with no lock, since a device may take long.
func (l *link) finishClosing() {
	_ = l.io.Close() // the link is gone either way
	l.awaitOwner()
	defer l.ending.closed()
	p := l.path
	p.lock()
	defer p.mu.Unlock()
	l.collect()
	p.link = nil
	p.burst.scheduled, p.waiting.reported = false, false
	p.history.wasUseful = l.useful
	p.history.drops++
	p.queue.Unlink()
	p.setStuck(true)
	p.follow()
	p.expire(p.env.Now())
	p.peer.Changed()
}

func (l *link) tick() {
	p, a := l.path, &l.activity
	l.useful = l.useful || a.Quiet > 0
	l.writer.splicing.tick(p.env)
	if a.Quiet > 0 && l.writer.state == idle {
		l.writer.out.shrink()
	}
	a.Silent++
	a.Quiet++
	a.InFrame, a.Paused = l.reader.inFrame, l.reader.paused
	if a.Paused {
		a.Silent = 0
	}
	excused := l.session.Tick(*a)
	if excused {
		a.Silent = 0
	}
	if l.hoards() {
		p.count(stats.ConnDropSlowFrame)
		l.end(errSlowFrame)
	} else if a.Silent > TicksPerTimeout {
		p.count(stats.ConnTimedOut)
		l.end(fmt.Errorf("%w for %v; check that it runs, and the network between", ErrSilent, p.env.PeerTimeout))
	}
}
