package attach

import (
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/endpoint"
)

// directOut is the sender's end of a direct ring. Its user serialises the calls.
type directOut struct {
	mapping
	bell int
	out  producer
	sent uint64
	// closed means that a write has found the head final.
	closed bool
	permit permit
}

// newDirectOut takes over the descriptors of an offer, and returns nil if they are of no use.
func newDirectOut(id uint32, fds []int) *directOut {
	m, ok := mapOffer(id, fds)
	if !ok {
		return nil
	}
	return &directOut{mapping: m, bell: fds[1], out: newProducer(m.shared.ring[:], &m.shared.head, &m.shared.tail)}
}

func (r *directOut) close() {
	r.unmap()
	_ = unix.Close(r.bell)
}

// allow puts a permit in force. The zero one comes before each datagram that goes
// through the node. Like takes, it may be called on nil.
func (r *directOut) allow(p permit) {
	if r != nil {
		r.permit = p
	}
}

// takes reports whether a datagram has to go this way, unless its allowance has been revoked.
func (r *directOut) takes(size int) bool {
	return r != nil && r.permit.id == r.id && !r.closed && size <= int(r.permit.largest)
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
	r.closed = !r.out.commit()
	if r.closed {
		return false
	}
	r.sent += uint64(count)
	r.shared.sent = r.sent
	if claimWakeUp(&r.shared.asleep) {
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

// roomy reports whether a sender that found the ring full should go on. Doing so at
// the first gap would make the two ends take turns at each record.
func (r *directOut) roomy() bool { return r.out.fits(directHeaderSize + maxDirectPayload) }
