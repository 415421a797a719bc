package attach

import (
	"context"
	"net/netip"

	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/wire"
)

// maxCreditors bounds the destinations that a port remembers credit for.
const maxCreditors = 4096

// credit is how many bytes the node has promised to take, for each destination
// and, by its latest promise, for all together.
type credit struct {
	total int
	// revocations is the node's count of them when the promises were asked for.
	revocations uint32
	each        map[address]*int
	lastTo      address
	last        *int
}

func (c *credit) of(to address) *int {
	if c.last == nil || c.lastTo != to {
		c.lastTo, c.last = to, c.each[to]
	}
	return c.last
}

func (c *credit) grant(to address, bytes int, revocations uint32) {
	if c.each == nil || len(c.each) >= maxCreditors {
		c.each = map[address]*int{}
	}
	if c.revocations != revocations {
		for _, left := range c.each {
			*left = 0
		}
	}
	if c.each[to] == nil {
		c.each[to] = new(int)
	}
	c.total, c.revocations, c.last = bytes, revocations, nil
	*c.each[to] = bytes
}

// plain reports whether nothing but its destination and size could make the node refuse m.
func plain(m *endpoint.Outgoing) bool {
	return m.Flags&^endpoint.DontWait == 0 && m.Cookie == 0 && m.Transfer == nil
}

// SendPlain queues a datagram for the same destination as the last one, if there
// is credit and room, and reports whether it did. If not, Send does, or says why not.
func (p *Port) SendPlain(to netip.AddrPort, payload []byte) bool {
	p.sendMu.Lock()
	c, price := &p.credit, cost(len(payload))
	var body []byte
	if !p.closed.Load() && !p.hungUp.Load() && !p.writeDeadline.passed.Load() && len(payload) <= wire.MaxPayload &&
		to == p.target.addr && c.revocations == p.shared.revocations.Load() {
		if left := c.of(p.target.packed); left != nil && min(*left, c.total) >= price {
			if body = p.out.add(kindDatagram, departureSize+len(payload)); body != nil {
				overlay[departure](body).to = p.target.packed
				copy(body[departureSize:], payload)
				*left, c.total = *left-price, c.total-price
				p.out.publish()
				p.rouse()
			}
		}
	}
	p.sendMu.Unlock()
	return body != nil
}

// Send implements [endpoint.Port].
func (p *Port) Send(ctx context.Context, m endpoint.Outgoing) error {
	batch := [1]endpoint.Outgoing{m}
	_, err := p.SendBatch(ctx, batch[:])
	return err
}

// SendBatch implements [endpoint.Port].
func (p *Port) SendBatch(ctx context.Context, batch []endpoint.Outgoing) (sent int, err error) {
	if err := p.enter(); err != nil {
		return 0, err
	}
	defer p.leave()
	w := p.writing(ctx)
	for sent < len(batch) {
		var full bool
		p.sendMu.Lock()
		if err = p.stopped(w); err == nil { // under the lock, so that nothing follows Close's call
			sent, full = p.sendOnCredit(batch, sent)
		}
		p.sendMu.Unlock()
		if err != nil {
			break
		}
		p.rouse()
		switch {
		case sent == len(batch):
		case full:
			err = p.awaitRing(w, &batch[sent])
		default:
			if err = p.sendByCall(w, &batch[sent]); err == nil {
				sent++
			}
		}
		if err != nil {
			break
		}
	}
	return sent, err
}

// sendOnCredit writes the messages from next on to the ring, and returns the first
// for which there is no credit or, if full is set, no room. It is called with sendMu.
func (p *Port) sendOnCredit(batch []endpoint.Outgoing, next int) (_ int, full bool) {
	if p.credit.revocations != p.shared.revocations.Load() {
		return next, false
	}
	first := next
	for ; next < len(batch) && plain(&batch[next]); next++ {
		m := &batch[next]
		to, err := p.destination(m)
		size, left := m.Len(), p.credit.of(to)
		if err != nil || size > wire.MaxPayload || left == nil || min(*left, p.credit.total) < cost(size) {
			break
		}
		if full = !p.write(to, m, size); full {
			break
		}
	}
	if next > first {
		p.out.publish()
	}
	return next, full
}

// destination is called with sendMu.
func (p *Port) destination(m *endpoint.Outgoing) (address, error) {
	to, err := p.pack(m.To)
	if to == (address{}) {
		to = p.peer
	}
	if err == nil {
		p.target = bothForms{m.To, to}
	}
	return to, err
}

// write is called with sendMu and with credit for to.
func (p *Port) write(to address, m *endpoint.Outgoing, size int) bool {
	body := p.out.add(kindDatagram, departureSize+size)
	if body == nil {
		return false
	}
	overlay[departure](body).to = to
	m.Gather(body[departureSize:])
	*p.credit.of(to) -= cost(size)
	p.credit.total -= cost(size)
	return true
}

// awaitRing waits for the node to catch up, which takes no peer's help. So even a
// call that must not wait gives it a moment.
func (p *Port) awaitRing(w patience, m *endpoint.Outgoing) error {
	if m.Flags&endpoint.DontWait == 0 {
		return p.awaitRoom(w, departureSize+m.Len())
	}
	ctx, cancel := context.WithTimeout(w.ctx, grace)
	defer cancel()
	if p.awaitRoom(patience{ctx: ctx, deadline: w.deadline}, departureSize+m.Len()) != nil && p.stopped(w) == nil {
		return endpoint.ErrFull
	}
	return nil
}

// sendByCall asks the node. A plain datagram only asks for credit, and then uses it.
func (p *Port) sendByCall(w patience, m *endpoint.Outgoing) error {
	p.sendMu.Lock()
	to, err := p.destination(m)
	p.sendMu.Unlock()
	if err != nil {
		return err
	}
	size := m.Len()
	r := request{call: call{op: opAdmit, to: to, flags: m.Flags & endpoint.DontWait, value: uint64(size)}}
	if !plain(m) && size <= wire.MaxPayload {
		r.op, r.flags, r.value, r.cookie, r.payload = opSend, m.Flags, m.Token, m.Cookie, m.Payload
		r.addTransfer(m.Transfer)
		return p.insist(w, m.Flags, &r, nil)
	}

	var corrupt bool
	err = p.insist(w, m.Flags, &r, func(answer *reply, err error) {
		p.sendMu.Lock()
		defer p.sendMu.Unlock()
		if left := p.credit.of(to); left != nil {
			*left = 0
		}
		if err == nil {
			p.credit.grant(to, int(uint32(answer.value)), uint32(answer.value>>32))
			// The node has emptied the ring to get to the call.
			corrupt = !p.write(to, m, size)
			p.out.publish()
		}
	})
	if corrupt {
		return p.corrupt()
	}
	p.rouse()
	return err
}

func (r *request) addTransfer(t *endpoint.Transfer) {
	if t == nil {
		return
	}
	r.access, r.remote, r.offset, r.traits = t.Op, t.Cookie, t.Offset, hasTransfer
	r.buffers = t.Local[:min(len(t.Local), maxPlaces)]
	if t.NoFence {
		r.traits |= noFence
	}
	if t.Silent {
		r.traits |= silent
	}
}
