package attach

import (
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/endpoint"
)

// directOut is the sender's end of a direct ring. It is guarded by the port's sendMu.
type directOut struct {
	id     uint32
	memory []byte
	shared *directShared
	bell   int
	out    producer
	sent   uint64
	// closed means that a write has found the head final.
	closed bool

	// The permit holds while the node's count of revocations is this one.
	permit      permit
	revocations uint32
}

// outgoing are the direct rings from one attachment. They are guarded by the port's sendMu.
type outgoing struct {
	each   map[address]*directOut
	lastTo address
	last   *directOut
}

func (o *outgoing) to(to *address) *directOut {
	if len(o.each) > 0 && o.lastTo != *to {
		o.lastTo, o.last = *to, o.each[*to]
	}
	return o.last
}

// add takes over the memory and the bell.
func (o *outgoing) add(to address, id uint32, memory []byte, bell int) {
	o.remove(to)
	s := overlay[directShared](memory)
	r := &directOut{id: id, memory: memory, shared: s, bell: bell}
	r.out.cursor = cursor{data: s.ring[:], own: &s.head, peer: &s.tail}
	if o.each == nil {
		o.each = map[address]*directOut{}
	}
	o.each[to], o.lastTo, o.last = r, to, r
}

func (o *outgoing) remove(to address) {
	if r := o.to(&to); r != nil {
		_ = unix.Munmap(r.memory) // it is a whole mapping
		_ = unix.Close(r.bell)
		delete(o.each, to)
		o.last = nil
	}
}

// allow puts a permit in force. The zero one comes before each datagram that goes through the node.
func (o *outgoing) allow(to *address, p permit, revocations uint32) {
	if r := o.to(to); r != nil {
		r.permit, r.revocations = p, revocations
	}
}

// directFor returns the ring that a datagram has to take, or nil. It is called with sendMu.
func (a *attachment) directFor(to *address, size int) *directOut {
	r := a.outgoing.to(to)
	if r == nil || r.permit.id != r.id || r.closed || size > int(r.permit.largest) || r.revocations != a.shared.revocations.Load() {
		return nil
	}
	return r
}

// add writes a record, and reports whether there was room.
func (r *directOut) add(payload *endpoint.Payload, size int) bool {
	body := r.out.add(kindDatagram, directHeaderSize+size)
	if body == nil {
		return false
	}
	overlay[directHeader](body).after = r.permit.after
	payload.Gather(body[directHeaderSize:])
	return true
}

// commit hands over the last count records, unless the ring has been closed.
func (r *directOut) commit(count int) bool {
	if r.closed = !r.shared.head.CompareAndSwap(r.out.published, r.out.position); r.closed {
		return false
	}
	r.out.published, r.sent = r.out.position, r.sent+uint64(count)
	r.shared.sent = r.sent
	if r.shared.asleep.Load() != 0 && r.shared.asleep.Swap(0) != 0 {
		stroke(r.bell)
	}
	return true
}

// write sends one datagram, and reports whether it could.
func (r *directOut) write(payload *endpoint.Payload, size int) bool {
	return r.add(payload, size) && r.commit(1)
}

// writeRun sends messages from the front of batch that have one destination, and returns how many.
func (r *directOut) writeRun(batch []endpoint.Outgoing) (n int) {
	for ; n < len(batch) && batch[n].To == batch[0].To && plain(&batch[n]); n++ {
		if size := batch[n].Len(); size > int(r.permit.largest) || !r.add(&batch[n].Payload, size) {
			break
		}
	}
	if n == 0 || !r.commit(n) {
		return 0
	}
	return n
}

// awaitDirect gives a receiver that is reading a moment to make room. Otherwise
// the datagrams go through the node, which has the rest of the read buffer.
func (a *attachment) awaitDirect(w patience, m *endpoint.Outgoing) {
	p := a.port
	p.sendMu.Lock()
	to, _ := p.destination(m) // it has just been checked
	p.sendMu.Unlock()
	ready := func() bool {
		p.sendMu.Lock()
		defer p.sendMu.Unlock()
		r := a.directFor(&to, m.Len())
		// Going on at the first gap would make the two ends take turns at each record.
		return r == nil || r.out.fits(directHeaderSize+maxDirectPayload)
	}
	if m.Flags&endpoint.DontWait != 0 || !a.spin(w, ready) {
		p.sendMu.Lock()
		defer p.sendMu.Unlock()
		a.outgoing.allow(&to, permit{}, 0)
	}
}
