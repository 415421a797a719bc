package path

import (
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/mr"
)

const (
	// ackBytes is how much may be read before an acknowledgement stops waiting for
	// a datagram to ride on.
	ackBytes = 1 << 20
	// maxOwnFrames bounds the pongs that a peer can make us keep.
	maxOwnFrames = 4096
)

// receive handles a numbered frame that is whole, and perhaps a run behind it.
func (l *link) receive(h *wire.Header, d *inbox.Datagram) {
	if l.verbs != nil && h.IsBareAck() {
		return
	}
	l.heard, l.useful = h.Seq, true
	if h.Flags&wire.FlagAckRequired != 0 {
		l.count(stats.RecvAckRequired)
		l.ackNow = true
	}
	verdicts := l.dialect.Controls
	switch {
	case !l.accept(h.Seq, verdicts || l.mayRepeat(h)):
		return
	case verdicts && h.Seq == l.failedOp:
		l.reject(h.DstPort, l.failure)
		return
	case (h.DstPort <= wire.ProbePort || h.SrcPort == wire.PingPort) && l.receiveForNode(h):
		return
	case l.failedOp > h.Seq:
		d.Data = d.Data[:d.Size] // no run
	}

	// A pong may overtake what its port deferred: it is not sent again, so no
	// resume would ever come for it.
	outcome := inbox.Full
	if d.Force = !verdicts; !l.deferred.Congested(h.DstPort) || h.SrcPort == wire.PingPort {
		outcome = l.deliver(h, d, &l.in)
	}
	switch {
	case outcome == inbox.Full:
		l.deferPort(h.DstPort)
	case outcome == inbox.Refused && verdicts:
		l.rx.Reject(sequence.Refused)
	case d.More > 0:
		l.heard += uint64(d.More)
		l.rx.Accept(l.heard, false)
	}
	if !l.dialect.Acks {
		l.peer.Multipath().record(h.SrcPort, l.heard)
	}
}

// accept applies the duplicate filter.
func (l *link) accept(seq uint64, mayRepeat bool) bool {
	if l.rx.Saturated() && seq > l.rx.Last() {
		l.violate("it has not confirmed %d verdicts", sequence.MaxVerdicts)
		return false
	}
	fresh := l.rx.Accept(seq, mayRepeat)
	if !fresh {
		l.count(stats.RecvDropOldSeq)
	}
	return fresh
}

func (l *link) deferPort(port uint16) {
	l.count(stats.RecvDeferred)
	l.deferred.Set(port, true)
	l.rx.Reject(sequence.Deferred)
	l.ackNow = true // the sender should stop soon
}

// deliver is the one way from a path to an inbox. The input is that of the link, or nil.
func (p *Path) deliver(h *wire.Header, d *inbox.Datagram, from *input) inbox.Outcome {
	in := p.env.Inboxes.At(h.DstPort)
	switch {
	case in == nil && h.SrcPort == wire.PingPort:
		return inbox.Ignored
	case in == nil:
		p.count(stats.RecvDropNoSock)
		return inbox.Refused
	}
	d.From, d.Port, d.Seq = &p.source, h.SrcPort, h.Seq
	if h.Ext[0] == 0 {
		if from != nil && d.Span.Block != nil {
			return from.deliver(in, d)
		}
		return in.Deliver(d)
	}
	x := ext.Parse(&h.Ext)
	d.Cookie = mr.Cookie(x.DestOffset)<<32 | mr.Cookie(x.DestKey)
	if x.Present.Has(ext.TypeRDMA) {
		if outcome := in.Judge(d); outcome != inbox.Queued {
			return outcome
		}
		d.Force = true
		if invalidate := p.env.Regions.Spend(h.DstPort, x.RDMAKey); invalidate != nil {
			d.Gate = p.withhold(in, h.Seq, invalidate)
		}
	}
	return in.Deliver(d)
}

// receiveForNode handles pings and probes and their answers, and reports whether h
// was one that no socket gets.
func (l *link) receiveForNode(h *wire.Header) bool {
	switch {
	case h.DstPort == wire.PingPort && h.SrcPort == wire.PingPort:
	case h.DstPort == wire.PingPort:
		l.count(stats.RecvPing)
		answer := wire.Header{DstPort: h.SrcPort}
		if h.SrcPort == wire.ProbePort {
			answer.Ext = l.readProbe(h)
		}
		if l.queue.OwnFrames() >= maxOwnFrames || l.queue.HoldsBack(h.SrcPort) {
			l.count(stats.SendDropPong)
			break
		}
		l.count(stats.SendPong)
		l.queue.PushOwn(sendq.Pong, answer)
		l.schedule()
	case h.SrcPort != wire.PingPort:
		return false
	case h.DstPort == wire.ProbePort:
		l.readProbe(h)
	case h.DstPort == l.replyPort:
		l.confirmed()
	default:
		return false
	}
	return true
}

// planAck decides, after a read, when the peer hears of it.
func (l *link) planAck() {
	switch {
	case !l.dialect.Acks:
		l.ackNow = false
	case l.ackNow || l.confirmNow:
		l.schedule()
	case !l.dialect.Controls || l.ackSent == l.rx.Last():
	case l.unackedBytes >= ackBytes:
		l.ackNow = true
		l.schedule()
	default:
		l.task.Delay()
	}
}

func (l *link) receiveAck(ack uint64) {
	if !l.queue.Sent(ack) {
		if l.dialect.Controls {
			l.violate("it acknowledged %d, which was never sent", ack)
		}
		return
	}
	l.useful = true
	l.queue.Acknowledge(ack)
	l.measureRoundTrip()
	l.confirmNow, l.gotVerdict = l.confirmNow || l.gotVerdict, false
	l.follow()
}

func (l *link) measureRoundTrip() {
	if l.askedAt != 0 && l.queue.Acked() >= l.asked {
		l.roundTrip, l.askedAt = l.env.Now()-l.askedAt, 0
	}
}

func verdictFrame(v sequence.Verdict) wire.Control {
	if v.Reason == sequence.Answered {
		return wire.Control{Op: wire.OpResult, Seq: v.First, Value: v.Value}
	}
	return wire.Control{Op: wire.OpVerdict, Seq: v.First, Value: v.Last, Code: uint8(v.Reason)}
}

// beginControl chooses where a control frame's data goes.
func (l *link) beginControl(c *wire.Control, size int) {
	switch c.Op {
	case wire.OpWrite, wire.OpWritePiece, wire.OpReadReply, wire.OpFragment, wire.OpReadPiece, wire.OpAtomic:
	default:
		l.skip(size)
		return
	}
	switch {
	case size != c.DataLen()+c.Padding():
		l.violate("a frame of %d bytes claims %d bytes of RDMA data", size, c.DataLen())
	case c.Op == wire.OpReadReply:
		l.beginReply(c, size)
	case c.Op == wire.OpFragment:
		l.beginFragment(c, size)
	case c.Op == wire.OpReadPiece || c.Op == wire.OpAtomic:
		l.assemble(size)
	default:
		l.beginWritten(c, size)
	}
}

func (l *link) endControl(c *wire.Control, data buffer.Span) {
	switch c.Op {
	case wire.OpSync:
		l.rx.Confirm(c.Value)
		l.queue.Sync(c.Code)
		l.expire(l.env.Now())
	case wire.OpAck:
		l.rx.Confirm(c.Value)
		if l.ackNow = l.ackNow || c.Code == wire.AckPlease; c.Code == wire.Farewell {
			l.endReason = ErrPeerStopped
		}
		l.measureRoundTrip()
	case wire.OpVerdict:
		l.gotVerdict = true
		l.queue.Judge(sequence.Verdict{First: c.Seq, Last: c.Value, Reason: sequence.Reason(c.Code)})
	case wire.OpResult:
		l.gotVerdict = true
		l.queue.Judge(sequence.Verdict{First: c.Seq, Last: c.Seq, Reason: sequence.Answered, Value: c.Value})
	case wire.OpResume:
		if l.accept(c.Seq, true) {
			l.deferred.Set(c.Port, false)
		}
	case wire.OpWrite, wire.OpWritePiece:
		l.endWritten(c, data)
	case wire.OpReadPiece:
		c.Length = int(min(wire.ParseOperands(data.Bytes()).Operand, wire.MaxPayload+1))
		fallthrough
	case wire.OpRead:
		l.receiveRead(c)
	case wire.OpReadReply:
		l.endReply(c)
	case wire.OpAtomic:
		l.receiveAtomic(c, wire.ParseOperands(data.Bytes()))
	case wire.OpRequest:
		l.receiveRequest(c)
	case wire.OpGrant:
		l.takeGrant(*c)
	case wire.OpFragment:
	default:
		l.count(stats.RecvUnknownControl)
	}
	l.follow()
}
