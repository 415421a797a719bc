package attach

import (
	"net/netip"
	"os"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/pace"
)

// directIn is the receiver's end of a direct ring. It is guarded by the port's recvMu.
type directIn struct {
	id     uint32
	from   bothForms
	memory []byte
	shared *directShared
	bell   *os.File
	slot   *atomic.Uint32
	in     consumer
	read   uint64
	stream pace.Stream
	// end takes the place of the shared head once the ring is sealed.
	end atomic.Uint64
	// Up to the position owed, it comes before the datagram that ends at owedBefore in the socket's own ring.
	owed, owedBefore uint64
}

// incoming are the direct rings to one attachment. They are guarded by the port's recvMu.
type incoming struct {
	rings []*directIn
	// some means that there are rings, and may be read without the lock.
	some atomic.Bool
	// turn is 0 for the socket's own ring, or else counts into rings.
	turn   int
	sealed bool
	// retired is called when a ring has gone.
	retired func()
}

// add takes over the memory and the bell, whose strokes it passes to wake.
func (c *incoming) add(from netip.AddrPort, id uint32, slot *atomic.Uint32, memory []byte, bell int, wake func()) {
	s := overlay[directShared](memory)
	r := &directIn{id: id, from: bothForms{from, packAddress(from)}, memory: memory, shared: s, slot: slot, bell: os.NewFile(uintptr(bell), "bell")}
	r.in.cursor = cursor{data: s.ring[:], own: &s.tail, peer: &s.head}
	c.rings = append(c.rings, r)
	c.some.Store(true)
	if c.sealed {
		c.seal(id)
		return
	}
	slot.Store(slotAccepted(id))
	go func() {
		for strokes := make([]byte, 64); ; wake() {
			if _, err := r.bell.Read(strokes); err != nil {
				return
			}
		}
	}()
}

// seal makes what is in a ring the last, whatever its sender does.
func (c *incoming) seal(id uint32) {
	if i := slices.IndexFunc(c.rings, func(r *directIn) bool { return r.id == id }); i >= 0 && !c.rings[i].isSealed() {
		r := c.rings[i]
		r.end.Store(r.shared.head.Or(directClosed))
		if r.in.peer = &r.end; r.in.empty() {
			c.remove(r)
		}
	}
}

func (r *directIn) isSealed() bool { return r.in.peer == &r.end }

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
	if c.rings = slices.Delete(c.rings, i, i+1); c.turn > i {
		c.turn--
	}
	c.some.Store(len(c.rings) > 0)
	r.shared.head.Or(directClosed)
	r.slot.Store(slotRetired(r.id))
	c.retired()
	_ = r.bell.Close()
	_ = unix.Munmap(r.memory) // it is a whole mapping
}

// keepOnly drops the rings from all other senders, with what is in them.
func (c *incoming) keepOnly(sender address) {
	for _, r := range slices.Clone(c.rings) {
		if r.from.packed != sender {
			c.remove(r)
		}
	}
}

// keepDistance comes before a receive, which may have caught up with a lone sender.
func (c *incoming) keepDistance() {
	if len(c.rings) == 1 && c.rings[0].in.position == c.rings[0].in.seen {
		c.rings[0].stream.CaughtUp(c.rings[0].read)
	}
}

func (c *incoming) hasArrival() bool {
	return slices.ContainsFunc(c.rings, func(r *directIn) bool { return !r.in.empty() })
}

// requestStrokes asks the senders to ring. Their rings have to be looked at afterwards.
func (a *attachment) requestStrokes() {
	if a.incoming.some.Load() {
		a.port.recvMu.Lock()
		defer a.port.recvMu.Unlock()
		for _, r := range a.incoming.rings {
			r.shared.asleep.Store(1)
		}
	}
}

// chooseRing goes round the rings, and stays with one until its datagram is taken.
// It returns a direct ring and its next record, or reports whether the socket's own
// ring may be read. It is called with recvMu.
func (a *attachment) chooseRing() (r *directIn, record []byte, own bool) {
	c := &a.incoming
	for left := len(c.rings); len(c.rings) > 0; left-- {
		if c.turn > 0 {
			r = c.rings[c.turn-1]
		} else if r, own = a.owingRing(); own && r == nil {
			return nil, nil, true
		}
		if r != nil {
			if record = a.peekDirect(r); record != nil {
				return r, record, false
			}
		}
		if own || left == 0 {
			return nil, nil, own
		}
		c.pass()
	}
	return nil, nil, true
}

func (c *incoming) pass() {
	if c.turn++; c.turn > len(c.rings) {
		c.turn = 0
	}
}

// owingRing reports whether the socket's own ring has a record, and returns the
// direct ring that may have to be read before it.
func (a *attachment) owingRing() (_ *directIn, own bool) {
	if a.in.empty() {
		return nil, false
	}
	k, record, err := a.in.peek()
	body := a.port.spend(k, record)
	if len(body) < arrivalSize {
		return nil, k != 0 || err != nil
	}
	from, end := overlay[arrival](body).from, a.in.position+uint64(recordSize(len(record)))
	for _, r := range a.incoming.rings {
		if r.from.packed != from {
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

// peekDirect returns a ring's next record if that is due. It drops a ring that holds nonsense.
func (a *attachment) peekDirect(r *directIn) []byte {
	k, record, err := r.in.peek()
	if k == 0 && err == nil && !r.isSealed() {
		return nil
	}
	if k == kindDatagram && len(record) >= directHeaderSize {
		if overlay[directHeader](record).after <= a.in.position {
			return record
		}
		if !a.in.empty() {
			return nil
		}
	}
	a.incoming.remove(r)
	return nil
}

// skip passes a record that has been received.
func (c *incoming) skip(r *directIn, record []byte) {
	r.in.skip(record)
	r.read++
	r.shared.read = r.read
	r.in.publish()
	if c.pass(); r.isSealed() && r.in.empty() {
		c.remove(r)
	}
}
