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
	permit permit
}

// newDirectOut takes over the memory and the bell.
func newDirectOut(id uint32, memory []byte, bell int) *directOut {
	s := overlay[directShared](memory)
	r := &directOut{id: id, memory: memory, shared: s, bell: bell}
	r.out.cursor = cursor{data: s.ring[:], own: &s.head, peer: &s.tail}
	return r
}

func (r *directOut) close() {
	_ = unix.Munmap(r.memory) // it is a whole mapping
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

// roomy reports whether a sender that found the ring full should go on. Doing so at
// the first gap would make the two ends take turns at each record.
func (r *directOut) roomy() bool { return r.out.fits(directHeaderSize + maxDirectPayload) }
