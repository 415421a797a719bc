//go:build linux && !gords_portable

package client

import (
	"cmp"
	"context"
	"net/netip"
	"time"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
)

// SendPlain queues a datagram for the same destination as the last one, if there
// is an allowance and room, and reports whether it did. If not, Send does, or says why not.
func (p *Port) SendPlain(to netip.AddrPort, id address.ID, payload []byte) bool {
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	a, size := p.current.Load(), len(payload)
	if p.closed.Load() || a.down.Load() || p.writeDeadline.Passed() || !p.target.addr.Is(to, id) {
		return false
	}
	r := a.destinations.to(&p.target.packed)
	if a.goesDirect(r, size) {
		return r.direct.Write(&endpoint.Payload{Data: payload}, size)
	}
	if !a.hasAllowance(r, size) {
		return false
	}
	written := a.write(r, &endpoint.Payload{Data: payload}, size)
	if written {
		a.out.Publish()
		a.rouse()
	}
	return written
}

// goesDirect reports whether a datagram has to take the destination's direct ring. It is called with sendMu.
func (a *attachment) goesDirect(r *destination, size int) bool {
	return r.direct.Takes(size) && r.revocations == a.shared.Revocations.Load()
}

// hasAllowance is called with sendMu.
func (a *attachment) hasAllowance(r *destination, size int) bool {
	return size <= wire.MaxPayload && min(r.allowance, a.destinations.allowance) >= shm.Cost(size) && r.revocations == a.shared.Revocations.Load()
}

// count records a datagram that only a flush reports on. It is called with sendMu.
func (a *attachment) count(r *destination) {
	if !a.port.options.Reattach {
		return
	}
	if r.sent == r.confirmed {
		wait.Kick(a.destinations.unconfirmed)
	}
	r.sent++
}

// Send implements [endpoint.Port].
func (p *Port) Send(ctx context.Context, m endpoint.Outgoing) error {
	batch := [1]endpoint.Outgoing{m}
	_, err := p.SendBatch(ctx, batch[:])
	return err
}

// SendBatch implements [endpoint.Port].
func (p *Port) SendBatch(ctx context.Context, batch []endpoint.Outgoing) (sent int, err error) {
	w := p.forWrites(ctx)
	err = p.attached(w, func() (endpoint.Flags, time.Time) { return batch[sent].Flags, batch[sent].Expiry }, func(a *attachment) (err error) {
		sent, err = a.send(w, batch, sent)
		return err
	})
	return sent, err
}

// send queues the messages from next on, and returns the first that it could not.
func (a *attachment) send(w patience, batch []endpoint.Outgoing, next int) (_ int, err error) {
	for next < len(batch) && err == nil {
		var lack shortage
		a.port.sendMu.Lock()
		err = a.stopped(w) // under the lock, so that nothing follows Close's call
		if err == nil {
			next, lack = a.sendOnAllowance(batch, next)
		}
		a.port.sendMu.Unlock()
		a.rouse()
		switch {
		case err != nil || next == len(batch):
		case lack == noDirectRoom:
			a.awaitDirect(w, &batch[next])
		case lack == noRoom:
			err = a.awaitRing(w, &batch[next])
		default:
			err = a.sendByCall(w, &batch[next])
			if err == nil {
				next++
			}
		}
	}
	return next, err
}

// shortage is why a message cannot be written to a ring.
type shortage uint8

const (
	noAllowance shortage = iota
	noRoom
	noDirectRoom
)

// sendOnAllowance writes the messages from next on to the rings, and returns the first
// that it could not. It is called with sendMu.
func (a *attachment) sendOnAllowance(batch []endpoint.Outgoing, next int) (int, shortage) {
	defer a.out.PublishAny()
	for next < len(batch) && shm.Plain(&batch[next]) {
		m := &batch[next]
		switch r, size := a.destinations.to(a.port.aim(m.To)), m.Len(); {
		case a.goesDirect(r, size):
			n := r.direct.WriteRun(batch[next:])
			if n == 0 {
				return next, noDirectRoom
			}
			next += n
		case !a.hasAllowance(r, size):
			return next, noAllowance
		default:
			written := a.write(r, &m.Payload, size)
			if !written {
				return next, noRoom
			}
			next++
		}
	}
	return next, noAllowance
}

// destination returns where a datagram for to goes.
func (p *Port) destination(to address.Socket) shm.Address {
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	return *p.aim(to)
}

// aim is destination for a caller that has sendMu.
func (p *Port) aim(to address.Socket) *shm.Address {
	p.target = bothForms{to, cmp.Or(p.pack(to), p.peer)}
	return &p.target.packed
}

// write is called with sendMu and with an allowance for r.
func (a *attachment) write(r *destination, payload *endpoint.Payload, size int) bool {
	body := a.out.Add(shm.KindDatagram, shm.AddressSize+size)
	if body == nil {
		return false
	}
	*shm.Overlay[shm.Address](body) = r.to
	payload.Gather(body[shm.AddressSize:])
	r.allowance -= shm.Cost(size)
	a.destinations.allowance -= shm.Cost(size)
	a.count(r)
	r.direct.Allow(shm.Permit{})
	return true
}

// awaitDirect gives a receiver that is reading a moment to make room. Otherwise
// the datagrams go through the node, which has the rest of the read buffer.
func (a *attachment) awaitDirect(w patience, m *endpoint.Outgoing) {
	p := a.port
	p.sendMu.Lock()
	r := a.destinations.to(p.aim(m.To))
	p.sendMu.Unlock()
	ready := func() bool {
		p.sendMu.Lock()
		defer p.sendMu.Unlock()
		return !a.goesDirect(r, m.Len()) || r.direct.Roomy()
	}
	if m.Flags&endpoint.DontWait != 0 || !a.spin(w, ready) {
		p.sendMu.Lock()
		defer p.sendMu.Unlock()
		r.direct.Allow(shm.Permit{})
	}
}

// awaitRing waits for the node to catch up, which takes no peer's help. So even a
// call that must not wait gives it a moment.
func (a *attachment) awaitRing(w patience, m *endpoint.Outgoing) error {
	if m.Flags&endpoint.DontWait == 0 {
		return a.awaitRoom(w, shm.AddressSize+m.Len())
	}
	return a.awaitRoom(w.until(time.Now().Add(grace), endpoint.ErrFull), shm.AddressSize+m.Len())
}

// sendByCall asks the node. A plain datagram only asks for an allowance, and then uses it.
func (a *attachment) sendByCall(w patience, m *endpoint.Outgoing) (err error) {
	p := a.port
	to, size := p.destination(m.To), m.Len()
	r := request{Call: shm.Call{Op: shm.OpAdmit, To: to, Flags: m.Flags & endpoint.DontWait, Value: uint64(size)}, payload: m.Payload}
	if shm.Plain(m) || size > wire.MaxPayload {
		return a.insist(w, m.Flags, &r)
	}

	r.Op, r.Flags, r.Value, r.Cookie = shm.OpSend, m.Flags, 0, m.Cookie
	if !m.Expiry.IsZero() {
		w = w.until(m.Expiry, endpoint.ErrExpired)
		r.Expiry = max(time.Now().UnixNano()+int64(min(time.Until(m.Expiry), 1<<62)), 1)
	}
	r.send = send{to: to, token: m.Token, notify: m.Flags&endpoint.Notify != 0}
	if r.send.notify {
		err = p.ledger.reports.CheckPromise()
	}
	if r.send.notify || m.Transfer != nil {
		r.id = p.ledger.lastID.Add(1)
		r.Flags, r.Value = r.Flags|endpoint.Notify, r.id
	}
	var few [4]arena.Place
	if m.Transfer != nil && err == nil {
		err = a.lend(w, &r, m.Transfer, few[:0])
	}
	if err == nil {
		err = a.insist(w, m.Flags, &r)
	}
	// An error would say that nothing was queued. If the node refuses it yet, that is reported.
	if r.abandoned {
		return nil
	}
	if err != nil && m.Transfer != nil {
		p.lender.End(r.id, true)
	}
	return err
}

// useAdmission sends the datagram that asked for an allowance. It is called with calling.
func (a *attachment) useAdmission(r *request, granted shm.Permit, err error) error {
	a.port.sendMu.Lock()
	defer a.port.sendMu.Unlock()
	destination, size := a.destinations.to(&r.To), int(r.Value)
	destination.allowance = 0
	if err != nil || r.abandoned {
		return err
	}
	destination.allowance, destination.revocations = int(uint32(r.result)), uint32(r.result>>32)
	a.destinations.allowance = destination.allowance
	destination.direct.Allow(granted)
	if a.goesDirect(destination, size) {
		written := destination.direct.Write(&r.payload, size)
		if written {
			return nil
		}
	}
	// The node has emptied the ring to get to the call.
	written := a.write(destination, &r.payload, size)
	if !written {
		return a.corrupt()
	}
	a.out.Publish()
	a.rouse()
	return nil
}

// recordSend enters an OpSend that the node has answered with err. It is called with calling.
func (a *attachment) recordSend(r *request, err error) {
	p := a.port
	switch {
	case err != nil && !r.abandoned:
	case r.id != 0:
		r.send.epoch = a.epoch
		p.ledger.addSend(r.id, r.send)
		if err != nil {
			p.ledger.record(endpoint.Notification{Token: r.id, Status: endpoint.Undelivered})
			p.wake(shm.TopicNotification)
		}
	case err != nil:
		p.ledger.reports.FailSent(a.epoch, r.To.Unpack(p.zone()), endpoint.Undelivered, 1)
	default:
		p.sendMu.Lock()
		defer p.sendMu.Unlock()
		a.count(a.destinations.to(&r.To))
	}
}

// awaitWeight waits until the operations under way to a destination leave room for another.
func (a *attachment) awaitWeight(w patience, flags endpoint.Flags, to shm.Address) error {
	for {
		if _, collect := a.port.ledger.room(to); !collect {
			return nil
		}
		events := a.shared.Events[shm.TopicNotification].Load()
		if err := a.collectAll(w); err != nil {
			return err
		}
		if room, _ := a.port.ledger.room(to); room {
			return nil
		}
		if flags&endpoint.DontWait != 0 {
			return endpoint.ErrFull
		}
		if err := a.awaitEvent(w, shm.TopicNotification, events); err != nil {
			return err
		}
	}
}

// lend adds an operation to r, with the places of its memory, for which places has room.
// It copies much only once the node has said that it would take the operation.
func (a *attachment) lend(w patience, r *request, t *endpoint.Transfer, places []arena.Place) error {
	if err := t.CheckSize(); err != nil {
		return err
	}
	if err := a.awaitWeight(w, r.Flags, r.To); err != nil {
		return err
	}
	r.Access, r.Remote, r.Offset, r.Traits = t.Op, t.Cookie, t.Offset, r.Traits|shm.HasTransfer
	if t.NoFence {
		r.Traits |= shm.NoFence
	}
	if t.Silent {
		r.Traits |= shm.Silent
	}
	r.send.weight = operationWeight
	for _, buf := range t.Local {
		place, err := a.port.lender.Lend(r.id, buf, t.Op != mr.RemoteWrite)
		if err != nil {
			return err
		}
		places = append(places, place)
		if place.Copied {
			r.send.weight += place.Size
		}
	}
	r.memory = places
	if r.send.weight > operationWeight+wire.MaxPayload {
		check := *r
		check.Op = shm.OpCheckSend
		if err := a.insist(w, r.Flags, &check); err != nil {
			return err
		}
	}
	if r.send.weight > operationWeight {
		a.port.lender.Fill(r.id)
	}
	return nil
}
