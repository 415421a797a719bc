package path

import (
	"github.com/gords/gords/internal/core/dialect"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
)

// loopback stands in for the link of a socket's path to its own node. The sender
// takes what the queue has to the inboxes at once, and acknowledges it. Each socket
// has its own, so that pairs of sockets share no lock.
type loopback struct {
	grantQueue
	item      sendq.Item
	segments  [][]byte
	listening bool
}

// NewLoopback returns a path to the node itself, which must be closed.
func NewLoopback(env *Env) *Path {
	p := &Path{env: env, source: inbox.Source{Addr: env.Addr}, loop: new(loopback), dialect: dialect.Loopback}
	p.task = env.NewTask(p)
	p.loop.task = p.task
	p.queue.Init(0, env.Counters)
	p.queue.Link(p.dialect, 0)
	return p
}

// CloseLoopback is for one that has no flows left.
func (p *Path) CloseLoopback() {
	p.loop.close()
	p.env.listen(p.task, false)
}

// listenToMap is for a loopback that must hear of congestion without sending. The
// map may have changed since it looked.
func (p *Path) listenToMap() {
	if !p.loop.listening {
		p.loop.listening = true
		p.env.listen(p.task, true)
		p.schedule()
	}
}

// lookAtPort brings the queue's copy of a port's bit up to date.
func (p *Path) lookAtPort(port uint16) {
	p.queue.Congestion.Set(port, p.env.Inboxes.At(port).Congested())
}

func (p *Path) lookAtPorts() {
	for _, f := range p.queue.Flows() {
		p.lookAtPort(f.To)
	}
	p.mapChanged()
}

// passThrough delivers a small datagram that would leave the queue as soon as it
// entered it, and reports whether it did.
func (p *Path) passThrough(f *Flow, payload []byte) bool {
	if !f.queue.Idle() || f.queue.To == wire.PingPort || overhead+len(payload) > buffer.MaxPacked {
		return false
	}
	if room, err := p.admit(f, Mode{}); err != nil || room < overhead+len(payload) {
		return false
	}
	f.usedAt, p.admitted, p.admittedPayload = p.env.Ticks.Load(), p.admitted+1, p.admittedPayload+len(payload)
	h, d := wire.Header{SrcPort: f.queue.From, DstPort: f.queue.To}, inbox.Datagram{Data: payload, Size: len(payload), Force: true}
	if p.deliver(&h, &d, nil) != inbox.Queued {
		f.share.Account.Fail(f.To, endpoint.Refused, 1)
	}
	return true
}

func (p *Path) runLoopback() {
	for it := &p.loop.item; p.queue.Next(0, it) || p.takeLocalGrants() && p.queue.Next(0, it); {
		allowed := p.controlLocally(it)
		if seq := p.queue.Handed(); !allowed {
			p.queue.Judge(sequence.Verdict{First: seq, Last: seq, Reason: sequence.RemoteError})
		} else if it.Frames.Block != nil {
			p.deliverLocally(it)
		}
		clear(it.Data)
		p.queue.Acknowledge(p.queue.Handed())
	}
}

func (p *Path) takeLocalGrants() bool {
	if p.queue.AwaitingGrants() > 0 {
		p.loop.drain(p.takeGrant)
	}
	return p.queue.Due()
}

// controlLocally carries out the control frame of an item, and reports false for
// a write that is refused.
func (p *Path) controlLocally(it *sendq.Item) bool {
	switch c := &it.Control; c.Op {
	case wire.OpRequest:
		p.loop.request(p.env.Inboxes.At(c.Port), c)
		p.lookAtPort(c.Port) // or a port that has cleared would be asked again without end
	case wire.OpWrite, wire.OpWritePiece:
		data, l := p.resolve(c)
		return l != nil && l.Use(func() { (&endpoint.Payload{More: it.Data}).Gather(data) })
	case wire.OpRead, wire.OpReadPiece:
		data, l := p.resolve(c)
		p.loop.segments, _, _, _ = p.queue.Reading(c.Seq, p.loop.segments[:0])
		outcome := sendq.Refused
		if l != nil && l.Use(func() { (&endpoint.Payload{More: p.loop.segments}).Scatter(data) }) {
			outcome = sendq.Moved
		}
		clear(p.loop.segments)
		p.queue.Complete(c.Seq, outcome)
	}
	return true
}

func (p *Path) deliverLocally(it *sendq.Item) {
	var h wire.Header
	for frames := it.Frames.Bytes(); len(frames) > 0; {
		h.Parse(frames)
		d, v := inbox.Datagram{Data: frames[overhead:], Size: int(h.Len), Force: true}, sequence.Verdict{First: h.Seq, Last: h.Seq}
		switch {
		case !it.Plain:
			c := wire.ParseControl(&h)
			v.Reason = sequence.RemoteError
			if old, ok := p.applyAtomic(&c, wire.ParseOperands(d.Data)); ok {
				v.Reason, v.Value = sequence.Answered, old
			}
		case h.DstPort == wire.PingPort:
			p.count(stats.RecvPing)
			p.count(stats.SendPong)
			if !p.env.Inboxes.At(h.SrcPort).Congested() {
				p.deliver(&wire.Header{DstPort: h.SrcPort}, &inbox.Datagram{}, nil)
			}
		default:
			if it.LastLen == it.Frames.Len() {
				d.Span = it.Frames
				d.Span.Start += overhead
			}
			if p.deliver(&h, &d, nil) != inbox.Queued {
				v.Reason = sequence.Refused
			}
		}
		if frames = d.Data[d.Size+d.MoreBytes:]; v.Reason != 0 {
			p.queue.Judge(v)
		}
	}
	p.lookAtPort(h.DstPort)
}
