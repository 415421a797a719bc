package engine

import (
	"errors"
	"fmt"
	"io"
	"math"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/rds/internal/transport"
)

// Reasons for dropping a link.
var (
	errReset             = errors.New("reset on request")
	errReplaced          = errors.New("replaced by a newer link")
	errPeerClosed        = errors.New("closed by the peer")
	errPeerStopped       = errors.New("the peer stopped its node")
	errTransferWithdrawn = errors.New("reset to stop an RDMA operation that was canceled or whose socket closed")
)

// link is a connection's state for the stream or queue pair that carries it.
type link struct {
	node  *Node
	conn  *conn
	id    int32
	io    transport.Link
	verbs transport.Verbs // io, if it is one

	// gords says that both ends use more than Linux's protocol.
	gords     bool
	agreement ext.Agreement
	// unproven is the greeting of a peer that seems new, until a second frame
	// shows that the link is not left over from a process that is gone.
	unproven *greeting
	closed   bool
	// useful says that the link has carried something, so that its end is no
	// reason to back off.
	useful bool
	// peerStopping says that the end of the link will be no crash and no reset.
	peerStopping bool

	interest          transport.Interest
	listed, signalled bool
	paused            bool          // not read, because there is no room for its next frame
	draining          bool          // dropped as soon as it has nothing to read
	silent, quiet     int           // ticks since it last read, and wrote
	doubtedAt         time.Duration // the first knock since it last read, or 0

	// readMu and writeMu are held around the calls on io, without Node.mu. While
	// they are, the caller alone may use in.sink and out.bufs.
	readMu, writeMu sync.Mutex
	in              inbound
	out             batch
	shelf           shelf
	claim           claim
	writeState
	transfers
	confirmation
}

// adopt makes the link of g that of c, or its successor.
func (c *conn) adopt(g *greeting) {
	n := c.node
	c.dropSuccessor()
	if old := c.link; old != nil {
		// A kernel has forgotten what TCP acknowledged, so that must be read.
		if !old.gords && old.verbs == nil {
			c.successor, old.draining = g, true
			n.markReady(old)
			n.attend()
			return
		}
		old.drop(errReplaced)
	}

	l := &link{node: n, conn: c, id: n.newLinkID(), io: g.io, gords: g.stack == gords, agreement: g.agreement}
	l.verbs, _ = g.io.(transport.Verbs)
	if l.gords {
		l.shelf.splicer, _ = g.io.(transport.Splicer)
	}
	l.greeted, l.mapVersion = g.dialed, g.mapVersion
	if l.gords && !g.dialed && c.isNew(g) {
		l.unproven = g
	} else {
		c.meet(g)
	}
	c.link, c.via, n.links[l.id] = l, g.via, l
	c.attempts, c.connectError, c.connectedAt = 0, nil, time.Now()
	c.roundTrip = g.roundTrip
	c.rx.Relink()
	n.count(connUp)
	c.logEvent("link up", zap.Stringer("transport", g.via), zap.Bool("gords", l.gords))

	if !l.gords && l.verbs == nil {
		c.appendProbe()
	}
	c.schedule()
	if g.header.IsMap() {
		c.receiveMap(g.payload())
	} else {
		l.parse(g.frame)
	}
	g.frame = nil
	if l.watch(); !l.closed {
		n.markReady(l)
		n.attend()
		c.primary.linkCameUp(g.via)
	}
}

func (n *Node) newLinkID() int32 {
	for {
		if n.lastID = n.lastID%math.MaxInt32 + 1; n.links[n.lastID] == nil {
			return n.lastID
		}
	}
}

// watch brings the poller in line with the link's state.
func (l *link) watch() {
	var want transport.Interest
	if !l.closed && !l.paused {
		want |= transport.Readable
	}
	if !l.closed && l.full {
		want |= transport.Writable
	}
	if want == l.interest {
		return
	}
	if err := l.node.poller.Watch(l.io, l.id, l.interest, want); err != nil {
		l.drop(fmt.Errorf("cannot watch the link: %w (check fs.epoll.max_user_watches)", err))
		return
	}
	l.interest = want
}

func (l *link) setPaused(paused bool) {
	if l.closed || l.paused == paused {
		return
	}
	l.paused = paused
	if l.watch(); !paused {
		l.node.markReady(l)
		l.node.attend()
	}
}

// serve reads once and lets a blocked write go on. It reports whether it read
// anything. It unlocks.
func (l *link) serve() bool {
	signalled := l.signalled
	l.signalled = false
	progress := !l.paused && l.read()
	if !l.closed && l.verbs != nil {
		l.collect()
	}
	if !l.closed && (signalled || l.verbs != nil) {
		// A write that is in progress may be about to find the link full.
		if l.mayRetry = true; l.full {
			l.conn.schedule()
		}
	}
	return progress
}

// violate drops the link of a peer that broke the protocol.
func (l *link) violate(format string, args ...any) {
	l.node.count(connDropProtocol)
	l.drop(fmt.Errorf("the peer broke the protocol: "+format, args...))
}

// drop closes the link. When it returns, the link touches no memory any more.
func (l *link) drop(reason error) {
	if l.closed {
		return
	}
	n, c := l.node, l.conn
	l.closed = true
	l.watch()
	delete(n.links, l.id)
	if n.latest == l {
		n.latest = nil
	}
	l.readMu.Lock()
	l.writeMu.Lock()
	_ = l.io.Close() // the link is gone either way
	l.writeMu.Unlock()
	l.readMu.Unlock()

	l.dropClaim()
	l.abandonFrame()
	l.out.release()
	l.clearShelf()
	l.endTransfers()
	c.link = nil
	c.rewind()

	if errors.Is(reason, io.EOF) {
		reason = pick(l.peerStopping, errPeerStopped, errPeerClosed)
	}
	c.dropReason, c.droppedAt, c.downSince = reason, time.Now(), n.clock
	n.count(connReset)
	c.logEvent("link down", zap.Error(reason))
	n.wakeAll(&n.unlinked)

	if n.closing {
		c.dropSuccessor()
	} else if g := c.successor; g != nil {
		c.successor = nil
		c.adopt(g)
	} else {
		c.primary.linkWentDown(c.via, l.useful)
	}
}
