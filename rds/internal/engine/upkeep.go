package engine

import (
	"fmt"
	"slices"
	"time"
)

// ticks counts the periods of a node's slow clock. Counting them, rather than
// reading the time, means that a process that was stopped does not blame its
// peers when it goes on.
type ticks uint32

const (
	ticksPerTimeout = 10
	// heartbeatTicks of not writing cause a heartbeat, and one more of not
	// reading asks for one.
	heartbeatTicks = 3
	// idleTicks end a flow that has nothing queued.
	idleTicks = 30
	// forgetTicks without a link end a connection that nobody needs, and
	// crowdedTicks do while room for new ones is running out.
	forgetTicks  = 600
	crowdedTicks = 60
)

type upkeep struct {
	clock     ticks
	tickTimer *time.Timer
	ticking   bool
}

func (n *Node) tickPeriod() time.Duration {
	return max(n.config.PeerTimeout/ticksPerTimeout, time.Millisecond)
}

// keepUp has the slow clock run, which it does while there are flows or connections.
func (n *Node) keepUp() {
	if n.ticking || n.closed {
		return
	}
	n.ticking = true
	if n.tickTimer == nil {
		n.tickTimer = n.after(n.tickPeriod(), n.tick)
	} else {
		n.tickTimer.Reset(n.tickPeriod())
	}
}

func (n *Node) tick() {
	n.clock++
	n.ticking = false
	busy := false
	for _, p := range n.ports {
		p.tick()
		busy = busy || len(p.flows) > 0
	}
	for _, conns := range n.conns {
		for _, c := range conns {
			c.tick()
		}
		// All or none, because they point to each other.
		if !slices.ContainsFunc(conns, (*conn).worthKeeping) {
			for _, c := range conns {
				c.forget()
			}
		}
	}
	n.revoke(func(regionID) bool { return false }) // lets go of links that lend nothing
	if busy || n.connCount > 0 {
		n.keepUp()
	}
	n.flushDirty()
}

func (p *Port) tick() {
	for _, f := range p.flows {
		if f.queued == 0 && f.stalledIn == nil && !f.noticed && p.node.clock-f.usedAt > idleTicks {
			f.forget()
		}
	}
	if p.arrivals.Len() == 0 && p.arrived == p.arrivedAtTick {
		p.arrivals.Shrink()
		p.packer.release()
	}
	p.arrivedAtTick = p.arrived
}

func (c *conn) tick() {
	if c.queue.Len() == 0 && c.lastSeq == c.seqAtTick {
		c.queue.Shrink()
		c.packer.release()
	}
	c.seqAtTick = c.lastSeq
	c.chooseLane()
	if c.link != nil {
		c.link.tick()
	}
}

func (l *link) tick() {
	n := l.node
	l.useful = l.useful || l.quiet > 0
	l.tickShelf()
	l.silent++
	l.quiet++
	if l.paused || !l.gords && !l.tickKernel() {
		l.silent = 0
	}
	switch {
	case l.hoards():
		n.count(connDropSlowFrame)
		l.drop(errSlowFrame)
	case l.silent > ticksPerTimeout:
		n.count(connTimedOut)
		l.drop(fmt.Errorf("nothing was heard from the peer for %v; check that it runs, and the network between", n.config.PeerTimeout))
	case l.gords && (l.silent > heartbeatTicks+1 || l.quiet >= heartbeatTicks):
		l.ackNow, l.askNow = true, l.askNow || l.silent > heartbeatTicks+1
		l.conn.schedule()
	}
}

func (c *conn) worthKeeping() bool {
	// Until a link comes up, the peer cannot know our incarnation.
	patience := pick[ticks](c.connectedAt.IsZero(), ticksPerTimeout, pick[ticks](c.node.crowded(), crowdedTicks, forgetTicks))
	return c.link != nil || c.flows > 0 || c.hasDatagrams() || c.node.clock-c.downSince <= patience
}

func (c *conn) forget() {
	c.node.count(connForgotten)
	c.node.removeConn(c)
	for v := range c.dialers {
		d := &c.dialers[v]
		if d.stop(); d.cancel != nil {
			d.cancel()
		}
	}
}

func (n *Node) stopTimers() {
	stopTimer(n.tickTimer)
	n.poller.SetAlarm(0) // ends runStandby
	for _, conns := range n.conns {
		for _, c := range conns {
			c.dialers[viaTCP].stop()
			c.dialers[viaRDMA].stop()
		}
	}
}
