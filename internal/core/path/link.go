package path

import (
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/dialect"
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

const (
	// heartbeatTicks of not writing cause a heartbeat, and one more of not
	// reading asks for one.
	heartbeatTicks = 3
	// DoubtPatience is how long a link may be silent while its peer asks for another.
	DoubtPatience = time.Second
)

// Reasons for dropping a link.
var (
	ErrReset       = errors.New("reset on request")
	ErrPeerStopped = errors.New("the peer stopped its node")
	ErrSilent      = errors.New("nothing was heard from the peer")

	errReplaced          = errors.New("replaced by a newer link")
	errPeerClosed        = errors.New("closed by the peer")
	errDisowned          = errors.New("the peer keeps asking for a new link, and is silent on this one")
	errTransferWithdrawn = errors.New("reset to stop an RDMA operation that was canceled or whose socket closed")
	errTransferCutOff    = errors.New("the device cut off an RDMA operation")
)

// Greeting is a new link and its peer's first frame. That is a congestion map,
// unless a kernel's sender got in ahead of it.
type Greeting struct {
	Link    transport.Link
	Frame   []byte // the header, and as much of the payload as a map has
	Header  wire.Header
	Dialect dialect.Dialect
	// Transport is the place of the link's transport in the node's list.
	Transport     int
	TransportName string
	// If we dialled, we have sent our own map, as it was at MapVersion.
	Dialed     bool
	MapVersion uint64
	RoundTrip  time.Duration
	// Closed is called when the path has closed the link.
	Closed func()
}

// Origin returns the digest of the peer's own address, if it sends an incarnation.
func (g *Greeting) Origin() uint16 { return uint16(g.Header.Seq >> originShift) }

// link is a path's state for the stream or queue pair that carries it.
type link struct {
	*Path
	state   State
	io      transport.Link
	verbs   transport.Verbs // io, if it is one
	dialect dialect.Dialect
	closed  func()
	// unproven is the greeting of a peer that has yet to be met.
	unproven *Greeting
	// endReason stands in for the end of the stream.
	endReason error
	// useful says that the link has carried something, so that its end is no
	// reason to back off.
	useful        bool
	dialed        bool          // by us
	silent, quiet int           // ticks since it last read, and wrote
	doubtedAt     time.Duration // the first doubt since it last read, or 0

	reader
	writer
	confirmation
	forwarding
	grants   grantQueue
	splicing splicePool
}

// Adopt gives a path that is down a link.
func (p *Path) Adopt(g *Greeting) {
	p.reading.Lock()
	defer p.reading.Unlock()
	p.lock()
	defer p.mu.Unlock()
	l := &link{Path: p, state: Up, dialed: g.Dialed, io: g.Link, dialect: g.Dialect, closed: g.Closed, endReason: errPeerClosed}
	l.verbs, _ = g.Link.(transport.Verbs)
	l.limiter, _ = g.Link.(transport.Limiter)
	if l.dialect.Controls {
		l.splicing.splicer, _ = g.Link.(transport.Splicer)
	}
	l.greeted, l.mapVersion, l.grants.task = g.Dialed, g.MapVersion, p.task
	p.link, p.transport, p.connectedAt, p.roundTrip = l, g.Transport, time.Now(), g.RoundTrip
	p.env.listen(p.task, true)
	if l.dialect.Controls && !g.Dialed && p.isNew(g) {
		l.state, l.unproven = Unproven, g
	} else {
		p.meet(g)
	}
	p.rx.Relink()
	p.count(stats.ConnUp)
	p.log("link up", zap.String("transport", g.TransportName), zap.Bool("gords", l.dialect.Controls))

	if !l.dialect.Acks {
		l.greetKernel()
	}
	if g.Header.IsMap() {
		l.takeMap(g.Frame[wire.HeaderLen:])
	} else {
		l.parse(g.Frame)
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
	if l.state != Closing && !l.paused {
		want |= transport.Readable
	}
	if l.full && l.writable() {
		want |= transport.Writable
	}
	if want == l.interest {
		return
	}
	l.interest = want
	if err := l.task.Watch(l.io, want); err != nil {
		l.drop(fmt.Errorf("cannot watch the link: %w (check fs.epoll.max_user_watches)", err))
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

// Drop closes the link, and reports whether there was one.
func (p *Path) Drop(reason error) bool { return p.withLink(func(l *link) { l.drop(reason) }) }

// Replace ends the link to make way for a newer one.
func (p *Path) Replace() {
	p.withLink(func(l *link) {
		if l.endReason = errReplaced; l.dialect.Acks {
			l.drop(errReplaced)
		} else {
			l.drain() // the peer has forgotten what the transport took, so that must be read
		}
	})
}

// Stop sends the last acknowledgements, and ends the link in order.
func (p *Path) Stop() {
	p.withLink(func(l *link) {
		if l.state == Unproven || l.paused {
			l.drop(net.ErrClosed)
		} else if l.state == Up {
			l.state, l.ackNow = Stopping, true
			p.schedule()
		}
	})
}

// Doubt tests a link whose peer asks for another, which it may have done before
// this one came up. A write shows that most dead links are. But a queue pair
// without credits cannot write, and a network may swallow all, so silence counts too.
func (p *Path) Doubt() {
	p.withLink(func(l *link) {
		if now := p.env.Now(); l.doubtedAt == 0 {
			l.doubtedAt = now
		} else if l.dialect.Controls && !l.paused && now-l.doubtedAt > DoubtPatience {
			p.count(stats.ConnTimedOut)
			l.drop(errDisowned)
			return
		}
		l.askNow = true
		p.schedule()
	})
}

func (l *link) drain() {
	if l.state != Draining {
		l.state = Draining
		l.watch()
		l.task.MarkReady()
	}
}

// violate drops the link of a peer that broke the protocol.
func (l *link) violate(format string, args ...any) {
	l.count(stats.ConnDropProtocol)
	l.drop(fmt.Errorf("the peer broke the protocol: "+format, args...))
}

// drop begins to close the link. When it returns, only a device can still touch
// lent memory on its behalf.
func (l *link) drop(reason error) {
	if l.state == Closing {
		return
	}
	l.state = Closing
	l.watch()
	l.env.listen(l.task, false)
	l.grants.close()
	l.closeInput()
	l.out.close()
	l.splicing.clear(l.env)
	if errors.Is(reason, io.EOF) {
		reason = l.endReason
	}
	l.dropReason, l.droppedAt = reason, time.Now()
	l.count(stats.ConnReset)
	l.log("link down", zap.Error(reason))
	l.env.Go(l.finishClosing)
}

// finishClosing is called with no lock, since a device may take long.
func (l *link) finishClosing() {
	_ = l.io.Close() // the link is gone either way
	l.awaitOwner()
	defer l.closed()
	p := l.Path
	p.lock()
	defer p.mu.Unlock()
	l.collect()
	p.link, p.scheduled, p.waitingReported, p.wasUseful = nil, false, false, l.useful
	p.drops++
	p.queue.Unlink()
	p.setStuck(true)
	p.follow()
	p.expire(p.env.Now())
	p.peer.Changed()
}

func (l *link) tick() {
	l.useful = l.useful || l.quiet > 0
	l.splicing.tick(l.env)
	if l.quiet > 0 && !l.writing {
		l.out.shrink()
	}
	l.silent++
	l.quiet++
	if l.paused || !l.dialect.Controls && !l.tickKernel() {
		l.silent = 0
	}
	switch {
	case l.hoards():
		l.count(stats.ConnDropSlowFrame)
		l.drop(errSlowFrame)
	case l.silent > TicksPerTimeout:
		l.count(stats.ConnTimedOut)
		l.drop(fmt.Errorf("%w for %v; check that it runs, and the network between", ErrSilent, l.env.PeerTimeout))
	case l.dialect.Controls && (l.silent > heartbeatTicks+1 || l.quiet >= heartbeatTicks):
		l.ackNow, l.askNow = true, l.askNow || l.silent > heartbeatTicks+1
		l.schedule()
	}
}
