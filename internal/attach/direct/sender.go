//go:build linux && !gords_portable

package direct

import (
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/endpoint"
)

// Sender is the sender's end of a direct ring. Its user serialises the calls.
type Sender struct {
	mapping
	bell int
	out  shm.Producer
	sent uint64
	// closed means that a write has found the head final.
	closed bool
	permit shm.Permit
}

// NewSender takes over the descriptors of an offer, and returns nil if they are of no use.
func NewSender(id uint32, fds []int) *Sender {
	m, ok := mapOffer(id, fds)
	if !ok {
		return nil
	}
	return &Sender{mapping: m, bell: fds[1], out: shm.NewProducer(m.Shared.Ring[:], &m.Shared.Head, &m.Shared.Tail)}
}

func (r *Sender) Close() {
	r.unmap()
	_ = unix.Close(r.bell)
}

// Allow puts a permit in force. The zero one comes before each datagram that goes
// through the node. Like takes, it may be called on nil.
func (r *Sender) Allow(p shm.Permit) {
	if r != nil {
		r.permit = p
	}
}

// Takes reports whether a datagram has to go this way, unless its allowance has been revoked.
func (r *Sender) Takes(size int) bool {
	return r != nil && r.permit.ID == r.ID && !r.closed && size <= int(r.permit.Largest)
}

// add writes a record, and reports whether there was room.
func (r *Sender) add(payload *endpoint.Payload, size int) bool {
	body := r.out.Add(shm.KindDatagram, shm.DirectHeaderSize+size)
	if body == nil {
		return false
	}
	shm.Overlay[shm.DirectHeader](body).After = r.permit.After
	payload.Gather(body[shm.DirectHeaderSize:])
	return true
}

// commit hands over the last count records, unless the ring has been closed.
func (r *Sender) commit(count int) bool {
	r.closed = !r.out.Commit()
	if r.closed {
		return false
	}
	r.sent += uint64(count)
	r.Shared.Sent = r.sent
	if shm.ClaimWakeUp(&r.Shared.Asleep) {
		shm.Stroke(r.bell)
	}
	return true
}

// Write sends one datagram, and reports whether it could.
func (r *Sender) Write(payload *endpoint.Payload, size int) bool {
	return r.add(payload, size) && r.commit(1)
}

// WriteRun sends messages from the front of batch that have one destination, and returns how many.
func (r *Sender) WriteRun(batch []endpoint.Outgoing) (n int) {
	for ; n < len(batch) && batch[n].To == batch[0].To && shm.Plain(&batch[n]); n++ {
		size := batch[n].Len()
		added := size <= int(r.permit.Largest) && r.add(&batch[n].Payload, size)
		if !added {
			break
		}
	}
	if n == 0 || !r.commit(n) {
		return 0
	}
	return n
}

// Roomy reports whether a sender that found the ring full should go on. Doing so at
// the first gap would make the two ends take turns at each record.
func (r *Sender) Roomy() bool { return r.out.Fits(shm.DirectHeaderSize + shm.MaxDirectPayload) }
