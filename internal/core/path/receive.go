package path

import (
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/mr"
)

// maxOwnFrames bounds the pongs that a peer can make us keep.
const maxOwnFrames = 4096

// receive handles a numbered frame that is whole, and perhaps a run behind it.
func (l *link) receive(h *wire.Header, d *inbox.Datagram) {
	p := l.path
	l.useful = true
	if h.Flags&wire.FlagAckRequired != 0 {
		p.count(stats.RecvAckRequired)
		l.shared.Acks.Due = true
	}
	accepted := l.session.Accept(h)
	switch {
	case !accepted:
		return
	case h.DstPort == wire.PingPort:
		l.answerPing(h)
		return
	case h.SrcPort == wire.PingPort:
		taken := l.session.Pong(h)
		if taken {
			return
		}
	}
	if l.shared.FailedOp > h.Seq {
		d.Data = d.Data[:d.Size] // no run
	}
	d.Force = l.reader.kind == protocol.Forced
	outcome := p.deliver(h, d, &l.reader.in)
	last := h.Seq + uint64(d.More)
	p.rx.Accept(last, false)
	l.session.Delivered(h, last, outcome)
}

func (l *link) answerPing(h *wire.Header) {
	if h.SrcPort == wire.PingPort {
		return
	}
	p := l.path
	p.count(stats.RecvPing)
	kind, extension := l.session.Ping(h)
	if p.queue.OwnFrames() >= maxOwnFrames || p.queue.HoldsBack(h.SrcPort) {
		p.count(stats.SendDropPong)
		return
	}
	p.count(stats.SendPong)
	p.queue.PushOwn(kind, wire.Header{DstPort: h.SrcPort, Ext: extension})
	p.schedule()
}

func (l *link) Acknowledged(ack uint64) {
	l.useful = true
	l.path.queue.Acknowledge(ack)
	l.shared.MeasureRoundTrip()
	l.path.follow()
}

func (l *link) receiveMap(bitmap []byte) {
	l.path.count(stats.CongUpdateReceived)
	l.session.Map(bitmap)
	l.TakeMap(bitmap)
}

func (l *link) TakeMap(bitmap []byte) { l.path.takeMap(bitmap) }

// deliver is the one way from a path to an inbox. The input is that of the link, or nil.
func (p *Path) deliver(h *wire.Header, d *inbox.Datagram, from *input) inbox.Outcome {
	in := p.env.Inboxes.At(h.DstPort)
	switch {
	case in == nil && h.SrcPort == wire.PingPort:
		return inbox.Ignored
	case in == nil:
		p.count(stats.RecvDropNoSock)
		p.env.Counters.Refused.NoteOwn(h.DstPort, p.source.Addr.Node)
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
		if p.env.Regions.Table.MaySpend(p.source.Addr.IP, mr.Cookie(x.RDMAOffset)<<32|mr.Cookie(x.RDMAKey)) {
			invalidate := p.env.Regions.Spend(h.DstPort, x.RDMAKey)
			if invalidate != nil {
				d.Gate = p.withhold(in, h.Seq, invalidate)
			}
		}
	}
	return in.Deliver(d)
}
