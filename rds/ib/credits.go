//go:build linux && !gords_portable

package ib

import "sync/atomic"

// The immediate data of a chunk.
const (
	largeMask  = 1<<chunkSlots - 1 // a bit for each slot whose receive is large
	grantShift = 16                // 8 bits of credits
	drainFlag  = 1 << 24           // the peer is to use up each slot once
)

// credits is the flow control between gords nodes: each chunk uses up one of the
// receives that the peer has posted, and gives back those that we have posted again.
// It also says which of our slots are large. Both ends go through the slots in turn,
// so a sender knows the size of the receive that its next chunk will meet.
//
// When half of our ring is owed and no data is leaving, an empty chunk goes out.
// The last credit is kept for that, so whoever is left with none has just given
// the peer some, and the two can never both be unable to send. An update makes
// the peer owe one credit, which is less than half a ring, so updates die down.
//
// The reader calls take and owe, and writes ownLarge before the latter. Those methods
// that use next need the sender's lock.
type credits struct {
	enabled         bool
	threshold       int32
	peerSlots, next int32
	available, owed atomic.Int32

	ownLarge, peerLarge atomic.Uint32
	// A receive cannot be taken back. So a link that wants its large ones gone asks
	// the peer for a round of chunks, of which toDrain are still to be sent.
	wantsDrain atomic.Bool
	toDrain    atomic.Int32
}

func (c *credits) start(offered, ring int) {
	c.enabled, c.threshold, c.peerSlots = offered > 0, int32(ring/2), int32(offered)
	c.available.Store(int32(offered))
}

// take is given the immediate data of a chunk that has come.
func (c *credits) take(word uint32) {
	c.peerLarge.Store(word & largeMask)
	c.available.Add(int32(uint8(word >> grantShift)))
	if word&drainFlag != 0 {
		c.toDrain.Store(c.peerSlots)
	}
}

func (c *credits) owe(n int) {
	if c.enabled {
		c.owed.Add(int32(n))
	}
}

func (c *credits) allowData() bool   { return c.available.Load() > 1 }
func (c *credits) allowUpdate() bool { return c.available.Load() > 0 }

// updateDue reports whether a chunk is to go even with no data.
func (c *credits) updateDue() bool {
	return c.allowUpdate() && c.owed.Load() >= c.threshold || c.allowData() && (c.wantsDrain.Load() || c.toDrain.Load() > 0)
}

// nextSize is the most that the next chunk may have, once there is a credit for it.
func (c *credits) nextSize() int {
	if c.peerLarge.Load()&(1<<c.next) != 0 {
		return largeChunk
	}
	return smallChunk
}

// spend pays for a chunk, and returns its immediate data.
func (c *credits) spend() uint32 {
	c.available.Add(-1)
	c.next = (c.next + 1) % c.peerSlots
	if c.toDrain.Load() > 0 {
		c.toDrain.Add(-1)
	}
	word := uint32(c.owed.Swap(0)) << grantShift
	word |= c.ownLarge.Load()
	if c.wantsDrain.Load() {
		c.wantsDrain.Store(false)
		word |= drainFlag
	}
	return word
}
