package path

import (
	"context"
	"slices"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/protocol/gords"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// loopback stands in for the link of a socket's path to its own node. The sender
// takes what the queue has to the inboxes at once, and acknowledges it. Each socket
// has its own, so that pairs of sockets share no lock.
type loopback struct {
	grants    gords.Grants
	item      sendq.Item
	segments  [][]byte
	listening bool
	// paused means that the item is with the owner of a foreign region.
	paused bool
}

// NewLoopback returns a path to the node itself, at one of its addresses. It must be closed.
func NewLoopback(env *Env, own address.Node) *Path {
	p := &Path{env: env, source: inbox.Source{Addr: address.Peer{Node: own, Local: own.IP}}, loop: new(loopback)}
	p.remote.terms = gords.Loopback.Terms()
	p.task = env.NewTask(p)
	p.loop.grants.Task = p.task
	p.queue.Init(0, env.Counters)
	p.queue.Link(p.remote.terms.Sending, 0)
	return p
}

// CloseLoopback is for one that has no flows left.
func (p *Path) CloseLoopback() {
	p.loop.grants.Close()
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
	f.usedAt = p.env.Ticks.Load()
	p.admitted.frames++
	p.admitted.payload += len(payload)
	h, d := wire.Header{SrcPort: f.queue.From, DstPort: f.queue.To}, inbox.Datagram{Data: payload, Size: len(payload), Force: true}
	outcome := p.deliver(&h, &d, nil)
	if outcome != inbox.Queued {
		f.share.Account.FailSent(f.share.Account.Epoch.Load(), f.To, endpoint.Refused, 1)
	}
	return true
}

func (p *Path) runLoopback() {
	for it := &p.loop.item; !p.loop.paused && (p.queue.Next(0, it) || p.takeLocalGrants() && p.queue.Next(0, it)); {
		op, keeper, outcome := p.controlLocally(it)
		if keeper == nil {
			p.concludeLocally(it, &op, outcome)
		} else {
			p.forwardLocally(it, op, keeper)
		}
	}
}

// forwardLocally is [link.forward] for the item.
func (p *Path) forwardLocally(it *sendq.Item, op lease.Operation, keeper *lease.Keeper) {
	p.loop.paused = true
	block := it.Frames.Block
	if block != nil { // its entry may be withdrawn meanwhile
		block.Hold()
	}
	p.env.Go(func() {
		outcome := keeper.Carry(context.Background(), &op, true)
		p.lock()
		defer p.mu.Unlock()
		if op.Kind == mr.RemoteRead && outcome == lease.Done {
			p.replyLocally(it.Control.Seq, op.Data)
		}
		p.concludeLocally(it, &op, outcome)
		block.Release()
		p.loop.paused = false
		p.runLoopback()
		p.follow()
	})
}

// concludeLocally delivers and acknowledges an item whose operation, if it has one, has ended.
func (p *Path) concludeLocally(it *sendq.Item, op *lease.Operation, outcome lease.Outcome) {
	seq := p.queue.Handed()
	v := sequence.Verdict{First: seq, Last: seq, Reason: reasonFor(outcome)}
	if op.Kind == mr.RemoteAtomic {
		p.countAtomic(outcome)
	}
	switch {
	case op.Kind == mr.RemoteRead:
		ends := [...]sendq.Outcome{lease.Done: sendq.Moved, lease.Refused: sendq.Refused, lease.Postponed: sendq.Postponed}
		p.queue.Complete(it.Control.Seq, ends[outcome])
	case outcome != lease.Done:
		p.queue.Judge(v)
	case op.Kind == mr.RemoteAtomic:
		v.Reason, v.Value = sequence.Answered, op.Old
		p.queue.Judge(v)
	case it.Plain:
		p.deliverLocally(it)
	}
	clear(it.Data)
	p.queue.Acknowledge(seq)
}

func (p *Path) takeLocalGrants() bool {
	if p.queue.AwaitingGrants() > 0 {
		p.loop.grants.Drain(p.queue.Grant)
	}
	return p.queue.Due()
}

// controlLocally carries out the control frame of an item, if it has one. It leaves an
// operation on a foreign region to its keeper, which it then returns.
func (p *Path) controlLocally(it *sendq.Item) (op lease.Operation, _ *lease.Keeper, outcome lease.Outcome) {
	c := &it.Control
	if it.Frames.Block != nil && !it.Plain {
		var h wire.Header
		h.Parse(it.Frames.Bytes())
		*c = wire.ParseControl(&h)
	}
	switch c.Op {
	case wire.OpRequest:
		p.loop.grants.Request(p.env.Inboxes, p.env.Regions, c)
		p.lookAtPort(c.Port) // or a port that has cleared would be asked again without end
		return op, nil, lease.Done
	case wire.OpAtomic:
		return p.applyAtomic(c, wire.ParseOperands(it.Frames.Bytes()[overhead:]))
	case wire.OpWrite, wire.OpWritePiece:
		op.Kind = mr.RemoteWrite
	case wire.OpRead, wire.OpReadPiece:
		op.Kind = mr.RemoteRead
	default:
		return op, nil, lease.Done
	}

	t, outcome := p.resolve(c), lease.Refused
	op = transferOf(op.Kind, c, nil)
	switch {
	case t.Lease != nil:
		t.Lease.Use(func() {
			if op.Kind == mr.RemoteRead {
				p.replyLocally(c.Seq, t.Data)
			} else {
				(&endpoint.Payload{More: it.Data}).Gather(t.Data)
			}
			outcome = lease.Done
		})
		if t.Witness.Moved() {
			outcome = lease.Postponed
		}
	case t.Keeper == nil:
	case op.Kind == mr.RemoteRead:
		op.Data = make([]byte, c.Length)
	default:
		op.Data = slices.Concat(it.Data...)
	}
	return op, t.Keeper, outcome
}

func (p *Path) replyLocally(id uint64, data []byte) {
	p.loop.segments, _, _, _ = p.queue.ReplySink(id, p.loop.segments[:0])
	(&endpoint.Payload{More: p.loop.segments}).Scatter(data)
	clear(p.loop.segments)
}

func (p *Path) deliverLocally(it *sendq.Item) {
	var h wire.Header
	for frames := it.Frames.Bytes(); len(frames) > 0; {
		h.Parse(frames)
		d, v := inbox.Datagram{Data: frames[overhead:], Size: int(h.Len), Force: true}, sequence.Verdict{First: h.Seq, Last: h.Seq}
		if h.DstPort == wire.PingPort {
			p.count(stats.RecvPing)
			p.count(stats.SendPong)
			if !p.env.Inboxes.At(h.SrcPort).Congested() {
				p.deliver(&wire.Header{DstPort: h.SrcPort}, &inbox.Datagram{}, nil)
			}
		} else {
			if it.LastLen == it.Frames.Len() {
				d.Span = it.Frames
				d.Span.Start += overhead
			}
			outcome := p.deliver(&h, &d, nil)
			if outcome != inbox.Queued {
				v.Reason = sequence.Refused
			}
		}
		frames = d.Data[d.Size+d.MoreBytes:]
		if v.Reason != 0 {
			p.queue.Judge(v)
		}
	}
	p.lookAtPort(h.DstPort)
}
