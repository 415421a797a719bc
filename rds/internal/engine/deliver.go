package engine

import (
	"github.com/gords/gords/ext"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/sequence"
	"github.com/gords/gords/rds/internal/wire"
)

// ackBytes is how much may be read before an acknowledgement stops waiting for
// a datagram to ride on.
const ackBytes = 1 << 20

// receive handles a numbered frame that is whole. If the link assembled it, the
// payload is in in.assembly, or in the loan that stands in for that.
func (l *link) receive(h *wire.Header, payload []byte) {
	n, c := l.node, l.conn
	if l.verbs != nil && h.IsBareAck() {
		return
	}
	l.heard, l.useful = h.Seq, true
	if h.Flags&wire.FlagAckRequired != 0 {
		n.count(recvAckRequired)
		l.ackNow = true
	}
	if !l.accept(h.Seq, l.gords || h.Flags&wire.FlagRetransmitted != 0) {
		return
	}
	if (h.DstPort <= wire.ProbePort || h.SrcPort == wire.PingPort) && h.Seq != l.failedOp && l.receiveForStack(h) {
		return
	}

	p := n.port(h.DstPort)
	switch {
	case l.gords && h.Seq == l.failedOp:
		c.rx.Reject(sequence.RemoteError)
	case l.gords && (c.defers(h) || p != nil && p.overflowing()):
		n.count(recvDeferred)
		c.deferPort(h.DstPort)
	case !n.takes(p, c.peer, h.SrcPort):
		if l.gords {
			c.rx.Reject(sequence.Refused)
		}
	default:
		l.deliver(p, h, payload)
	}
}

// accept applies the duplicate filter.
func (l *link) accept(seq uint64, mayRepeat bool) bool {
	rx := &l.conn.rx
	if rx.Saturated() && seq > rx.Last() {
		l.violate("it has not confirmed %d verdicts", sequence.MaxVerdicts)
		return false
	}
	fresh := rx.Accept(seq, mayRepeat)
	if !fresh {
		l.node.count(recvDropOldSeq)
	}
	return fresh
}

// defers reports whether h must not overtake what its port deferred. A pong may:
// it is not sent again, so no resume would ever come for it.
func (c *conn) defers(h *wire.Header) bool {
	return c.deferred.Congested(h.DstPort) && h.SrcPort != wire.PingPort
}

func (c *conn) deferPort(port uint16) {
	c.deferred.Set(port, true)
	c.rx.Reject(sequence.Deferred)
	c.link.ackNow = true // the sender should stop soon
}

func (l *link) deliver(p *Port, h *wire.Header, payload []byte) {
	n, in := l.node, &l.in
	a := arrival{conn: l.conn, seq: h.Seq, port: h.SrcPort}
	if h.Ext[0] != 0 {
		x := ext.Parse(&h.Ext)
		if x.Present.Has(ext.TypeRDMA) {
			n.spend(p.number, x.RDMAKey)
		}
		a.cookie = mr.Cookie(x.DestOffset)<<32 | mr.Cookie(x.DestKey)
	}
	switch {
	case in.borrower != nil:
		a.span = in.assembly
		p.completeLoan(a)
		return
	case in.assembly.len() > maxPacked:
		a.span, in.assembly = in.assembly, span{}
	default:
		a.span = p.packer.alloc(len(payload))
		copy(a.bytes(), payload)
	}
	p.queue(a)
}

// receiveForStack handles pings and probes and their answers, and reports
// whether h was one that no socket gets.
func (l *link) receiveForStack(h *wire.Header) bool {
	n, c := l.node, l.conn
	switch {
	case h.DstPort == wire.PingPort && h.SrcPort == wire.PingPort:
	case h.DstPort == wire.PingPort:
		n.count(recvPing)
		answer := wire.Header{DstPort: h.SrcPort}
		if h.SrcPort == wire.ProbePort {
			answer.Ext = probeExtension
			c.readProbe(h)
		}
		if c.own >= maxOwn || c.holdsBack(h.SrcPort) {
			n.count(sendDropPong)
			break
		}
		n.count(sendPong)
		c.appendOwn(pong, answer)
		c.schedule()
	case h.SrcPort != wire.PingPort:
		return false
	case h.DstPort == wire.ProbePort:
		c.readProbe(h)
	case !l.gords && h.DstPort == l.replyPort:
		l.confirmed()
	default:
		// A late answer to a confirmation ping must not reach a socket.
		p := n.port(h.DstPort)
		return p == nil || !p.hasPinged
	}
	return true
}

// planAck decides, after a read, when the peer hears of it.
func (l *link) planAck() {
	c := l.conn
	switch {
	case !l.gords && l.verbs == nil:
		l.ackNow = false
	case l.ackNow || l.confirmNow:
		c.schedule()
	case !l.gords || l.ackSent == c.rx.Last():
	case l.unackedBytes >= ackBytes:
		l.ackNow = true
		c.schedule()
	default:
		c.owe()
	}
}

func (l *link) receiveAck(ack uint64) {
	c := l.conn
	if ack > c.lastStarted {
		if l.gords {
			l.violate("it acknowledged %d, which was never sent", ack)
		}
		return
	}
	l.useful = true
	c.acknowledge(ack)
	l.measureRoundTrip()
	l.confirmNow, l.gotVerdict = l.confirmNow || l.gotVerdict, false
	if l.windowFull {
		c.schedule()
	}
}

func (l *link) measureRoundTrip() {
	if c := l.conn; l.askedAt != 0 && c.acked >= min(l.asked, c.lastStarted) {
		c.roundTrip, l.askedAt = l.node.now()-l.askedAt, 0
	}
}

// beginControl chooses the sink for a control frame's data.
func (l *link) beginControl(f *wire.Control) {
	switch {
	case f.Op != wire.OpWrite && f.Op != wire.OpReadReply:
	case l.in.remaining != f.Length+f.Padding():
		l.violate("a frame of %d bytes claims %d bytes of RDMA data", l.in.remaining, f.Length)
	case f.Op == wire.OpWrite:
		l.beginWrite(f)
	default:
		l.beginReply(f)
	}
}

func (l *link) endControl(f *wire.Control) {
	c := l.conn
	switch f.Op {
	case wire.OpSync:
		l.peerSynced, l.peerDomain = true, f.Code
		c.rx.Confirm(f.Value)
		if l.verbs != nil {
			c.schedule() // RDMA operations wait for the domain
		}
	case wire.OpAck:
		c.rx.Confirm(f.Value)
		l.ackNow = l.ackNow || f.Code == wire.AckPlease
		l.peerStopping = l.peerStopping || f.Code == wire.Farewell
		l.measureRoundTrip()
	case wire.OpVerdict:
		l.gotVerdict = true
		c.markVerdict(f.Seq, f.Value, sequence.Reason(f.Code))
	case wire.OpResume:
		if l.accept(f.Seq, true) {
			c.deferred.Set(f.Port, false)
		}
	case wire.OpWrite:
		l.endWrite(f)
	case wire.OpRead:
		l.receiveRead(f)
	case wire.OpReadReply:
		l.finish(l.in.reading, pick(f.Code == 0, moved, refused))
	default:
		l.node.count(recvUnknownControl)
	}
}
