package attach

import (
	"net/netip"
	"os"
	"slices"
	"sync/atomic"

	"github.com/gords/gords/internal/core/pace"
)

// directIn is the receiver's end of a direct ring.
type directIn struct {
	mapping
	from   netip.AddrPort
	packed address
	bell   *os.File
	slot   *atomic.Uint32
	in     consumer
	read   uint64
	stream pace.Stream
	sealed bool
	// Up to the position owed, it comes before the datagram that ends at owedBefore in the socket's own ring.
	owed, owedBefore uint64
}

// incoming are the direct rings to one attachment. Their user serialises the calls.
type incoming struct {
	rings []*directIn
	// some means that there are rings, and may be read without the lock.
	some atomic.Bool
	// turn is 0 for the socket's own ring, or else counts into rings.
	turn   int
	sealed bool
	// retired is called when a ring has gone, and rung, from any goroutine, when a sender has rung.
	retired, rung func()
}

// accept takes over the descriptors of an offer, and answers it in slot.
func (c *incoming) accept(id uint32, from netip.AddrPort, slot *atomic.Uint32, fds []int) {
	m, ok := mapOffer(id, fds)
	if !ok {
		slot.Store(slotRetired(id))
		return
	}
	r := &directIn{mapping: m, from: from, packed: packAddress(from), slot: slot, bell: os.NewFile(uintptr(fds[1]), "bell")}
	r.in = newConsumer(m.shared.ring[:], &m.shared.head, &m.shared.tail)
	c.rings = append(c.rings, r)
	c.some.Store(true)
	if c.sealed {
		c.seal(id)
		return
	}
	slot.Store(slotAccepted(id))
	go func() {
		strokes := make([]byte, 64)
		for {
			if _, err := r.bell.Read(strokes); err != nil {
				return
			}
			c.rung()
		}
	}()
}

// seal makes what is in a ring the last, whatever its sender does.
func (c *incoming) seal(id uint32) {
	i := slices.IndexFunc(c.rings, func(r *directIn) bool { return r.id == id && !r.sealed })
	if i < 0 {
		return
	}
	r := c.rings[i]
	r.sealed = true
	r.in.endAt(r.shared.head.Or(directClosed))
	if r.in.empty() {
		c.remove(r)
	}
}

// sealAll is for a socket that takes no more, and holds for later rings too.
func (c *incoming) sealAll() {
	if !c.sealed {
		c.sealed = true
		for _, r := range slices.Clone(c.rings) {
			c.seal(r.id)
		}
	}
}

func (c *incoming) remove(r *directIn) {
	i := slices.Index(c.rings, r)
	c.rings = slices.Delete(c.rings, i, i+1)
	if c.turn > i {
		c.turn--
	}
	c.some.Store(len(c.rings) > 0)
	r.shared.head.Or(directClosed)
	r.slot.Store(slotRetired(r.id))
	c.retired()
	_ = r.bell.Close()
	r.unmap()
}

// keepOnly drops the rings from all other senders, with what is in them.
func (c *incoming) keepOnly(sender address) {
	for _, r := range slices.Clone(c.rings) {
		if r.packed != sender {
			c.remove(r)
		}
	}
}

// keepDistance comes before a receive, which may have caught up with a lone sender.
func (c *incoming) keepDistance() {
	if len(c.rings) == 1 && c.rings[0].in.caughtUp() {
		c.rings[0].stream.CaughtUp(c.rings[0].read)
	}
}

func (c *incoming) hasArrival() bool {
	return slices.ContainsFunc(c.rings, func(r *directIn) bool { return !r.in.empty() })
}

// requestStrokes asks the senders to ring. Their rings have to be looked at afterwards.
func (c *incoming) requestStrokes() {
	for _, r := range c.rings {
		r.shared.asleep.Store(1)
	}
}

// choose goes round the rings, and stays with one until its datagram is taken. It
// returns a direct ring and its next datagram, or reports whether the socket's own
// ring, which in reads, may be read.
func (c *incoming) choose(in *consumer) (r *directIn, data []byte, own bool) {
	for left := len(c.rings); len(c.rings) > 0; left-- {
		if c.turn > 0 {
			r = c.rings[c.turn-1]
		} else if r, own = c.owing(in); own && r == nil {
			return nil, nil, true
		}
		if r != nil {
			if record := c.peek(r, in); record != nil {
				return r, record[directHeaderSize:], false
			}
		}
		if own || left == 0 {
			return nil, nil, own
		}
		c.pass()
	}
	return nil, nil, true
}

// pass gives the next ring its turn.
func (c *incoming) pass() {
	c.turn++
	if c.turn > len(c.rings) {
		c.turn = 0
	}
}

// owing reports whether the socket's own ring has a record, and returns the direct
// ring that may have to be read before it.
func (c *incoming) owing(in *consumer) (_ *directIn, own bool) {
	if in.empty() {
		return nil, false
	}
	k, record, err := in.peek()
	_, header, _ := splitArrival(k, record)
	if header == nil {
		return nil, k != 0 || err != nil
	}
	end := in.position + uint64(recordSize(len(record)))
	for _, r := range c.rings {
		if r.packed != header.from {
			continue
		}
		// Only what is there now can be older, so no sender can hold up the others for ever.
		if r.owedBefore != end {
			r.owedBefore, r.owed = end, r.in.position+min(r.in.look()-r.in.position, directSize)
		}
		if r.in.position < r.owed {
			return r, true
		}
	}
	return nil, true
}

// peek returns a ring's next record if that is due. It drops a ring that holds nonsense.
func (c *incoming) peek(r *directIn, in *consumer) []byte {
	k, record, err := r.in.peek()
	if k == 0 && err == nil && !r.sealed {
		return nil
	}
	if k == kindDatagram && len(record) >= directHeaderSize {
		if overlay[directHeader](record).after <= in.position {
			return record
		}
		if !in.empty() {
			return nil
		}
	}
	c.remove(r)
	return nil
}

// skip passes a datagram of that size, which has been received.
func (c *incoming) skip(r *directIn, size int) {
	r.in.advance(recordSize(directHeaderSize + size))
	r.read++
	r.shared.read = r.read
	r.in.publish()
	c.pass()
	if r.sealed && r.in.empty() {
		c.remove(r)
	}
}
