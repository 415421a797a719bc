//go:build linux && !gords_portable

package ib

import "github.com/gords/gords/internal/memory/buffer"

// ring is the memory that a link's requests are copied into. Its places count all
// bytes ever used, so it can move to other memory while requests are in flight.
type ring struct {
	memory     []byte
	key        uint32
	head, tail uint64
	reported   uint64 // the head at the last request that is known to be signaled

	own      []byte
	ownKey   uint32
	borrowed *buffer.Block // from the pool, in place of own
	lastHead uint64        // at the last call of shrink
}

// use moves the ring to memory that no request points into.
func (r *ring) use(memory []byte, key uint32) {
	r.memory, r.key = memory, key
	r.tail, r.reported = r.head, r.head
}

// maxRequest is the most to copy for one request. That much fits, wherever the head is,
// while less than a quarter is in use.
func (r *ring) maxRequest() int { return len(r.memory) / 3 }

// fit returns the next n free bytes in a row, or nil, and the head after them.
func (r *ring) fit(n int) (buf []byte, end uint64) {
	size := uint64(len(r.memory))
	start := (r.head + cacheLine - 1) / cacheLine * cacheLine
	if left := size - start%size; left < uint64(n) {
		start += left
	}
	end = start + uint64(n)
	if end-r.tail > size {
		return nil, 0
	}
	return r.memory[start%size:][:n], end
}

// shrink goes back to the link's own memory if little was copied since the last call.
// The device must be done with both.
func (r *ring) shrink() {
	if r.borrowed != nil && r.head-r.lastHead <= minBulk {
		r.borrowed.Release()
		r.borrowed = nil
		r.use(r.own, r.ownKey)
	}
	r.lastHead = r.head
}
