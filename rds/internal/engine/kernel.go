package engine

import (
	"github.com/gords/gords/ext"
	"github.com/gords/gords/rds/internal/sequence"
	"github.com/gords/gords/rds/internal/wire"
)

// What it takes to have a kernel as the peer.
//
// Over TCP a kernel never acknowledges. But it handles frames in order, so its
// answer to a ping proves that it took all that came before. Each such ping has
// a source port of its own, which is all that tells their answers apart.

const (
	// confirmAfter is how many standby periods pass before a confirmation that
	// nobody waits for is asked.
	confirmAfter = 20
	// pongPatience is how many ticks a ping may stay unanswered before TCP's
	// acknowledgements have to do.
	pongPatience = 3
)

type confirmation struct {
	replyPort uint16 // of the ping that is outstanding, or 0
	pingSeq   uint64
	pingAge   int // in ticks
	delay     int // in standby periods
	// taken is how much TCP had seen acknowledged at the last tick.
	taken uint64
}

// probeExtension says that we use one path. Linux 6.12 strands datagrams if it
// is told of 2 to 7, and may pair up 8 wrongly after a break.
var probeExtension, _ = (&ext.Headers{Present: ext.Types(0).With(ext.TypePaths), Paths: 1}).Encode()

// appendProbe tells a kernel that, which its blocking senders wait for.
func (c *conn) appendProbe() {
	c.appendOwn(linkPing, wire.Header{SrcPort: wire.ProbePort, Ext: probeExtension})
}

func (c *conn) readProbe(h *wire.Header) {
	generation := ext.Parse(&h.Ext).Generation
	if generation == 0 || c.stack != kernel {
		return
	}
	if c.generation != 0 && c.generation != generation {
		c.node.count(connPeerRestarted)
		c.rx = sequence.Receiver{}
	}
	c.generation = generation
}

func (l *link) composeForKernel() {
	c := l.conn
	// On a queue pair, a flag on a datagram does what otherwise takes a ping.
	needsPing := l.verbs == nil || c.sent == c.queue.Len()
	if (c.askFor > l.asked && c.queue.Len() > 0 && needsPing || l.askNow) && l.replyPort == 0 {
		l.appendPing()
	}
	if l.verbs == nil {
		l.composeQueue(0)
	} else {
		last := l.composeQueue(l.heard)
		if l.mustAsk() && !l.askOn(last) && l.replyPort == 0 && c.sent == c.queue.Len() {
			l.backlog = true
		}
		if l.ackNow {
			l.out.addScratch((&wire.Header{Ack: l.heard}).Append(l.out.scratch))
			l.noteAcked(l.heard)
		}
	}
	if l.needsConfirmation() {
		c.owe()
	}
}

func (l *link) appendPing() {
	n, c := l.node, l.conn
	for range 256 {
		n.replyPorts++
		if port := firstReplyPort + uint16(n.replyPorts); n.ports[port] == nil {
			c.appendOwn(linkPing, wire.Header{SrcPort: port, Flags: wire.FlagAckRequired})
			l.replyPort = port
			break
		}
	}
	l.pingSeq, l.pingAge, l.delay = c.lastSeq, 0, 0
	l.askNow, l.asked, l.askedAt = false, c.lastSeq, n.now()
}

// confirmed handles the answer to the outstanding ping.
func (l *link) confirmed() {
	c := l.conn
	l.replyPort, l.pingAge = 0, 0
	l.receiveAck(l.pingSeq)
	if c.askFor > l.asked || l.askNow {
		c.schedule()
	} else if l.needsConfirmation() {
		c.owe()
	}
}

// needsConfirmation leaves a few pongs alone: two nodes that both played the
// kernel would otherwise confirm each other's for ever.
func (l *link) needsConfirmation() bool {
	const fewPongs = 64
	return l.conn.hasDatagrams() || l.conn.own > fewPongs
}

// awaitConfirmation is called for each standby period while a kernel has not
// confirmed all that we sent.
func (l *link) awaitConfirmation() {
	c := l.conn
	switch {
	case !l.needsConfirmation():
	case l.pingAge >= pongPatience && l.verbs == nil:
		if c.sent > 0 && !l.writing && l.out.idle() && l.io.State().Unconfirmed == 0 {
			l.receiveAck(c.queue.At(c.sent - 1).seq)
		}
		c.owe()
	case l.replyPort != 0:
	case l.delay < confirmAfter:
		l.delay++
		c.owe()
	default:
		l.delay = 0
		c.askAck()
	}
}

// tickKernel notices a kernel that does not answer pings (net.rds.ping_enable=0),
// and reports whether its silence is a bad sign.
func (l *link) tickKernel() bool {
	if l.verbs == nil && l.conn.sent > 0 && l.needsConfirmation() {
		if l.pingAge++; l.pingAge >= pongPatience {
			l.conn.owe()
		}
		if taken := l.written - uint64(l.io.State().Unconfirmed); taken != l.taken {
			l.taken, l.silent = taken, 0
		}
	}
	return l.in.open || l.conn.inFlight()
}

// lane returns the one of c and its twin that a kernel has on a transport, or nil.
func (c *conn) lane(v via) *conn {
	if c.via == v {
		return c
	}
	return c.twin
}

// laneFor returns the connection that takes a link, given the primary one.
func (c *conn) laneFor(g *greeting) *conn {
	if c.stack != kernel || g.stack != kernel || c.via == g.via {
		return c
	}
	if c.twin == nil {
		c.twin = c.node.newConn(c.peer, c.tos)
		c.twin.primary = c
	}
	return c.twin
}

// chooseLane moves the traffic to a kernel to the better of its two links. It
// can do so only while nothing is in flight.
func (c *conn) chooseLane() {
	if c.twin == nil || c.redirect != nil && c.redirect != c.twin {
		return
	}
	active, other := c, c.twin
	if c.redirect != nil {
		active, other = other, active
	}
	if other.link != nil && (other.via == viaRDMA || active.link == nil) && !active.inFlight() &&
		(active.link == nil || len(active.link.moving) == 0) {
		active.handOver(other)
		c.redirect = pick(other == c, nil, other)
	}
}

// awaitsBase reports whether c must not dial TCP. A kernel has one connection
// there for all types of service, so the one for TOS 0 has to find out first who
// the peer is, and takes over the traffic if it is a kernel.
func (c *conn) awaitsBase() bool {
	if c.tos == 0 || c.summoned {
		return false
	}
	base, err := c.node.connTo(c.peer, 0)
	switch {
	case err != nil:
		c.connectError = err
	case base.link == nil && (base.twin == nil || base.twin.link == nil) || base.stack == unheard:
		base.summon()
		c.connectError = base.connectError
	case base.stack == gords:
		return false
	case c.stack != kernel || !c.inFlight():
		if c.stack == gords {
			c.restart()
		}
		c.redirect = base
		c.handOver(pick(base.redirect != nil, base.redirect, base))
	}
	return true
}
