package engine

import (
	"time"

	"github.com/gords/gords/rds/internal/sequence"
)

// Who writes to the links.
//
// A send on a quiet connection writes its own frame. A send that follows close
// on another only marks the connection dirty, so that frames pile up and share
// a write. That write is made by the first of: the sender, once enough has piled
// up; any call that is about to block; the flusher goroutine.

const (
	// burstGap is how soon after a write a send counts as part of a burst.
	burstGap = 5 * time.Microsecond
	// burstBytes is enough for the cost of a write not to matter.
	burstBytes = 480 << 10
	// While a burst goes on, the flusher looks in after naps that grow from
	// minNap to maxNap, and lets no frame wait much longer than maxPileTime.
	minNap, maxNap = 100 * time.Microsecond, 400 * time.Microsecond
	maxPileTime    = 1500 * time.Microsecond
)

type flushing struct {
	dirty        sequence.Ring[*conn]
	flusherKick  chan struct{}
	flusherAwake bool
	// owing lists the connections that have something to do when the standby
	// timer next fires.
	owing sequence.Ring[*conn]
}

// schedule has c flushed soon.
func (c *conn) schedule() {
	if c.link == nil {
		c.redial()
	} else if !c.dirty {
		c.dirty = true
		*c.node.dirty.Push() = c
	}
}

// push gets a datagram that a sender has just queued on its way. It unlocks.
func (c *conn) push() {
	switch {
	case c.link == nil:
		c.redial()
	case c.piled >= burstBytes:
		c.flush()
		c.node.readInPassing()
		c.noteWrite()
	case c.dirty:
	case c.inBurst():
		c.schedule()
	default:
		c.flush()
		c.noteWrite()
	}
}

func (c *conn) inBurst() bool {
	return c.wroteAfter == c.node.waits && c.node.now()-c.wroteAt < burstGap
}

// noteWrite records that a sender has just written for itself.
func (c *conn) noteWrite() { c.wroteAt, c.wroteAfter = c.node.now(), c.node.waits }

// pushBatch is push for a batch that has scheduled its connections, of which c
// was the last. It unlocks.
func (n *Node) pushBatch(c *conn) {
	if c.piled < burstBytes && (n.flusherAwake || c.inBurst()) {
		return
	}
	n.flushDirty()
	c.noteWrite()
}

// flushDirty makes one write on each connection that is dirty now. It unlocks.
func (n *Node) flushDirty() {
	for range n.dirty.Len() {
		if n.dirty.Len() == 0 {
			break
		}
		c := *n.dirty.At(0)
		n.dirty.Pop()
		c.dirty = false
		c.flush()
	}
}

// runFlusher is the flusher goroutine.
func (n *Node) runFlusher() {
	for range n.flusherKick {
		n.mu.Lock()
		for n.dirty.Len() > 0 && !n.closed {
			n.flushDirty()
			if n.dirty.Len() > 0 && !(*n.dirty.At(0)).backlogged() {
				n.napThroughBurst()
			}
		}
		n.flusherAwake = false
		closed := n.closed
		n.mu.Unlock()
		if closed {
			return
		}
	}
}

// napThroughBurst lets frames pile up. As long as a lone connection fills writes
// fast enough for its sender to make them, the flusher stays out of the way. It unlocks.
func (n *Node) napThroughBurst() {
	for nap := minNap; ; nap = min(2*nap, maxNap) {
		before := n.counters[copyFromUser] + overhead*n.counters[sendQueued]
		n.mu.Unlock()
		n.poller.Nap(nap)
		n.mu.Lock()
		grown := n.counters[copyFromUser] + overhead*n.counters[sendQueued] - before
		if n.dirty.Len() != 1 || (*n.dirty.At(0)).backlogged() || grown < uint64(burstBytes*nap/maxPileTime) {
			return
		}
	}
}

// backlogged reports whether the last write stopped short of what was queued.
func (c *conn) backlogged() bool { return c.link != nil && c.link.backlog }

// owe has c looked at when the standby timer next fires.
func (c *conn) owe() {
	if !c.owing {
		c.owing = true
		*c.node.owing.Push() = c
		c.node.standBy()
	}
}

// payAcks sends the acknowledgements that found no datagram to ride on, and
// asks kernels for those that they do not send by themselves.
func (n *Node) payAcks() {
	for range n.owing.Len() {
		c := *n.owing.At(0)
		n.owing.Pop()
		c.owing = false
		switch l := c.link; {
		case l == nil:
		case !l.gords:
			l.awaitConfirmation()
		case l.ackSent != c.rx.Last():
			l.ackNow = true
			c.schedule()
		}
	}
}
