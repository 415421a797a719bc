package engine

import (
	"context"
	"syscall"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/wire"
)

// overhead is what a datagram costs in a buffer besides its payload.
const overhead = wire.HeaderLen

// Send implements [endpoint.Port].
func (p *Port) Send(ctx context.Context, m endpoint.Outgoing) error {
	n := p.node
	n.mu.Lock()
	c, err := p.send(ctx, &m)
	if c != nil {
		c.push()
	}
	n.unlock()
	return err
}

// SendBatch implements [endpoint.Port].
func (p *Port) SendBatch(ctx context.Context, batch []endpoint.Outgoing) (sent int, err error) {
	n := p.node
	n.mu.Lock()
	defer n.unlock()
	var previous *conn
	for ; sent < len(batch); sent++ {
		var c *conn
		if c, err = p.send(ctx, &batch[sent]); err != nil {
			break
		}
		// Scheduled, the datagram leaves even if the next one has to wait.
		if c != nil && (c != previous || !c.dirty) {
			c.schedule()
			previous = c
		}
	}
	if previous != nil {
		n.pushBatch(previous)
	}
	return sent, err
}

// send queues one datagram, and returns the connection that has to write it, if
// any. It unlocks.
func (p *Port) send(ctx context.Context, m *endpoint.Outgoing) (*conn, error) {
	n := p.node
	size := m.Len()
	var frame span // of a large datagram, once it is copied
	for {
		f, c, err := p.admit(ctx, m, size)
		switch {
		case err != nil:
			if frame.block != nil {
				frame.block.release()
			}
			return nil, err
		case frame.block == nil && overhead+size > maxPacked:
			frame = c.shelvedFrame(size)
			n.unlock()
			if frame.block == nil {
				frame = newSpan(overhead + size)
			}
			m.Gather(frame.bytes()[overhead:])
			n.mu.Lock()
			continue
		}
		f.usedAt = n.clock
		n.count(sendQueued)
		n.counters.add(copyFromUser, size)
		if c == nil {
			p.sendLocally(f, m, frame)
			return nil, nil
		}
		if frame.block == nil {
			frame = c.packer.alloc(overhead + size)
			m.Gather(frame.bytes()[overhead:])
		}
		p.enqueue(f, c, m, frame)
		return c, nil
	}
}

// admit waits until m may be queued. It unlocks.
func (p *Port) admit(ctx context.Context, m *endpoint.Outgoing, size int) (*flow, *conn, error) {
	n := p.node
	polled := false
	for {
		if err := p.interrupted(ctx, &p.writeDeadline); err != nil {
			return nil, nil, err
		}
		f, err := p.flowTo(m.To)
		if err != nil {
			n.count(sendRejected)
			return nil, nil, err
		}
		c := f.route()
		if size > min(wire.MaxPayload, p.writeBuffer) || m.Flags&^endpoint.DontWait != 0 || m.Cookie != 0 || m.Transfer != nil {
			if err := p.check(m, size, c); err != nil {
				n.count(sendRejected)
				return nil, nil, err
			}
		}
		congested := f.congested(c)
		if !congested && f.hasRoom() || p.proxy != nil && p.proxy.covered {
			return f, c, nil
		}

		if congested {
			f.stall(c)
		} else {
			p.askAcks()
		}
		switch {
		case m.Flags&endpoint.DontWait == 0:
			n.count(pick(congested, congSendBlocked, sendQueueFull))
			if p.proxy != nil {
				enlist(&p.writers, &p.proxy.writer)
				return nil, nil, endpoint.ErrFull
			}
			n.wait(ctx, &p.writers, nil)
		case !polled:
			polled = true
			n.pollOnce(func() bool { return !f.congested(f.route()) && f.hasRoom() })
		case congested:
			n.count(congSendError)
			f.monitored = f.monitored || p.monitor
			return nil, nil, endpoint.ErrCongested
		default:
			n.count(sendQueueFull)
			return nil, nil, endpoint.ErrFull
		}
	}
}

func pick[T any](first bool, a, b T) T {
	if first {
		return a
	}
	return b
}

// check judges what is unusual about m.
func (p *Port) check(m *endpoint.Outgoing, size int, c *conn) error {
	switch {
	case size > wire.MaxPayload:
		return endpoint.Errorf(syscall.EMSGSIZE, "a datagram of %d bytes is over the limit of %d; split it", size, wire.MaxPayload)
	case size > p.writeBuffer:
		return endpoint.Errorf(syscall.EMSGSIZE,
			"a datagram of %d bytes is larger than the send buffer of %d; raise that with SetWriteBuffer", size, p.writeBuffer)
	case m.Flags&^(endpoint.DontWait|endpoint.Notify) != 0:
		return endpoint.Errorf(syscall.EOPNOTSUPP, "a send takes no flags but DontWait and Notify")
	case m.Flags&endpoint.Notify != 0 && p.promised+p.notifications.Len() >= maxNotifications:
		return endpoint.Errorf(syscall.ENOSPC,
			"%d notifications are unread or still to come; read them with RecvNotification", maxNotifications)
	}
	return p.checkRDMA(m, size, c)
}

// askEvery is how many bytes a flow sends between requests for an acknowledgement.
func (p *Port) askEvery() int { return p.writeBuffer / 8 }

// enqueue writes the header in front of the payload in frame, and queues it.
func (p *Port) enqueue(f *flow, c *conn, m *endpoint.Outgoing, frame span) {
	e := c.append(frame, f.to.Port())
	h := wire.Header{Seq: e.seq, Len: uint32(frame.len() - overhead), SrcPort: p.number, DstPort: e.port}
	e.ticket = p.issue(f, frame.len())
	urgent := m.Flags&endpoint.Notify != 0 || m.Transfer != nil
	if urgent || m.Cookie != 0 {
		e.note, e.ticket, h.Ext = p.node.newNote(e.ticket, m), ticket{}, rdmaExtension(m)
	}
	if f.unasked += frame.len(); urgent || f.unasked >= p.askEvery() {
		f.unasked, h.Flags, c.askFor = 0, wire.FlagAckRequired, e.seq
		p.node.count(sendAckRequired)
	}
	p.hasPinged = p.hasPinged || e.port == wire.PingPort
	h.Put(frame.bytes())
}

// sendLocally delivers a datagram to a port of the same node. A large one is
// already in frame.
func (p *Port) sendLocally(f *flow, m *endpoint.Outgoing, frame span) {
	n := p.node
	status := endpoint.Delivered
	if m.Transfer != nil {
		status = n.transferLocally(f.to.Port(), m.Transfer)
	}
	a := arrival{port: p.number, cookie: m.Cookie}
	target := n.port(f.to.Port())
	switch {
	case status != endpoint.Delivered || m.Transfer != nil && m.Transfer.Silent:
	case f.to.Port() == wire.PingPort:
		n.count(recvPing)
		n.count(sendPong)
		if p.accepts(n.config.Addr, wire.PingPort) && !n.congestion.Congested(p.number) {
			p.queue(arrival{span: p.packer.alloc(0)})
		}
	case !n.takes(target, n.config.Addr, p.number):
		status = endpoint.Refused
	default:
		if m.Transfer != nil {
			n.spend(target.number, m.Transfer.Cookie.Key())
		}
		if frame.block != nil {
			a.span, frame = span{frame.block, frame.start + overhead, frame.end}, span{}
		} else {
			a.span = target.packer.alloc(m.Len())
			m.Gather(a.bytes())
		}
		target.queue(a)
	}
	if frame.block != nil {
		frame.block.release()
	}
	p.report(f, status, m.Flags&endpoint.Notify != 0, m.Token)
}

func rdmaExtension(m *endpoint.Outgoing) ext.Area {
	var h ext.Headers
	if m.Transfer != nil {
		h.Present, h.RDMAKey = h.Present.With(ext.TypeRDMA), m.Transfer.Cookie.Key()
	}
	if m.Cookie != 0 {
		h.Present, h.DestKey, h.DestOffset = h.Present.With(ext.TypeRDMADest), m.Cookie.Key(), m.Cookie.Offset()
	}
	area, _ := h.Encode() // both together fit
	return area
}
