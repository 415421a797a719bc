//go:build linux && !gords_portable

package direct

import (
	"os"
	"slices"
	"sync/atomic"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/pace"
)

// Receiver is the receiver's end of a direct ring.
type Receiver struct {
	mapping
	From   address.Socket
	packed shm.Address
	bell   *os.File
	slot   *atomic.Uint32
	in     shm.Consumer
	read   uint64
	stream pace.Stream
	sealed bool
	// Up to the position owed, it comes before the datagram that ends at owedBefore in the socket's own ring.
	owed, owedBefore uint64
}

// Receivers are the direct rings to one attachment. Their user serialises the calls.
type Receivers struct {
	rings []*Receiver
	// Some means that there are rings, and may be read without the lock.
	Some atomic.Bool
	// turn is 0 for the socket's own ring, or else counts into rings.
	turn   int
	sealed bool
	// Retired is called when a ring has gone, and rung, from any goroutine, when a sender has rung.
	Retired, Rung func()
}

// Accept takes over the descriptors of an offer, and answers it in slot.
func (c *Receivers) Accept(id uint32, from address.Socket, slot *atomic.Uint32, fds []int) {
	m, ok := mapOffer(id, fds)
	if !ok {
		slot.Store(shm.SlotRetired(id))
		return
	}
	r := &Receiver{mapping: m, From: from, packed: shm.Pack(from), slot: slot, bell: os.NewFile(uintptr(fds[1]), "bell")}
	r.in = shm.NewConsumer(m.Shared.Ring[:], &m.Shared.Head, &m.Shared.Tail)
	c.rings = append(c.rings, r)
	c.Some.Store(true)
	if c.sealed {
		c.Seal(id)
		return
	}
	slot.Store(shm.SlotAccepted(id))
	go func() {
		strokes := make([]byte, 64)
		for {
			if _, err := r.bell.Read(strokes); err != nil {
				return
			}
			c.Rung()
		}
	}()
}

// Seal makes what is in a ring the last, whatever its sender does.
func (c *Receivers) Seal(id uint32) {
	i := slices.IndexFunc(c.rings, func(r *Receiver) bool { return r.ID == id && !r.sealed })
	if i < 0 {
		return
	}
	r := c.rings[i]
	r.sealed = true
	r.in.EndAt(r.Shared.Head.Or(shm.DirectClosed))
	if r.in.Empty() {
		c.remove(r)
	}
}

// SealAll is for a socket that takes no more, and holds for later rings too.
func (c *Receivers) SealAll() {
	if !c.sealed {
		c.sealed = true
		for _, r := range slices.Clone(c.rings) {
			c.Seal(r.ID)
		}
	}
}

func (c *Receivers) remove(r *Receiver) {
	i := slices.Index(c.rings, r)
	c.rings = slices.Delete(c.rings, i, i+1)
	if c.turn > i {
		c.turn--
	}
	c.Some.Store(len(c.rings) > 0)
	r.Shared.Head.Or(shm.DirectClosed)
	r.slot.Store(shm.SlotRetired(r.ID))
	c.Retired()
	_ = r.bell.Close()
	r.unmap()
}

// KeepOnly drops the rings from all other senders, with what is in them.
func (c *Receivers) KeepOnly(sender shm.Address) {
	for _, r := range slices.Clone(c.rings) {
		if r.packed != sender {
			c.remove(r)
		}
	}
}

// KeepDistance comes before a receive, which may have caught up with a lone sender.
func (c *Receivers) KeepDistance() {
	if len(c.rings) == 1 && c.rings[0].in.CaughtUp() {
		c.rings[0].stream.CaughtUp(c.rings[0].read)
	}
}

func (c *Receivers) HasArrival() bool {
	return slices.ContainsFunc(c.rings, func(r *Receiver) bool { return !r.in.Empty() })
}

// RequestStrokes asks the senders to ring. Their rings have to be looked at afterwards.
func (c *Receivers) RequestStrokes() {
	for _, r := range c.rings {
		r.Shared.Asleep.Store(1)
	}
}

// Choose goes round the rings, and stays with one until its datagram is taken. It
// returns a direct ring and its next datagram, or reports whether the socket's own
// ring, which in reads, may be read.
func (c *Receivers) Choose(in *shm.Consumer) (r *Receiver, data []byte, own bool) {
	for left := len(c.rings); len(c.rings) > 0; left-- {
		if c.turn > 0 {
			r = c.rings[c.turn-1]
		} else if r, own = c.owing(in); own && r == nil {
			return nil, nil, true
		}
		if r != nil {
			if record := c.peek(r, in); record != nil {
				return r, record[shm.DirectHeaderSize:], false
			}
		}
		if own || left == 0 {
			return nil, nil, own
		}
		c.Pass()
	}
	return nil, nil, true
}

// Pass gives the next ring its turn.
func (c *Receivers) Pass() {
	c.turn++
	if c.turn > len(c.rings) {
		c.turn = 0
	}
}

// owing reports whether the socket's own ring has a record, and returns the direct
// ring that may have to be read before it.
func (c *Receivers) owing(in *shm.Consumer) (_ *Receiver, own bool) {
	if in.Empty() {
		return nil, false
	}
	k, record, err := in.Peek()
	_, header, _ := shm.SplitArrival(k, record)
	if header == nil {
		return nil, k != 0 || err != nil
	}
	end := in.Position + uint64(shm.RecordSize(len(record)))
	for _, r := range c.rings {
		if r.packed != header.From {
			continue
		}
		// Only what is there now can be older, so no sender can hold up the others for ever.
		if r.owedBefore != end {
			r.owedBefore, r.owed = end, r.in.Position+min(r.in.Look()-r.in.Position, shm.DirectRingSize)
		}
		if r.in.Position < r.owed {
			return r, true
		}
	}
	return nil, true
}

// peek returns a ring's next record if that is due. It drops a ring that holds nonsense.
func (c *Receivers) peek(r *Receiver, in *shm.Consumer) []byte {
	k, record, err := r.in.Peek()
	if k == 0 && err == nil && !r.sealed {
		return nil
	}
	if k == shm.KindDatagram && len(record) >= shm.DirectHeaderSize {
		if shm.Overlay[shm.DirectHeader](record).After <= in.Position {
			return record
		}
		if !in.Empty() {
			return nil
		}
	}
	c.remove(r)
	return nil
}

// Skip passes a datagram of that size, which has been received.
func (c *Receivers) Skip(r *Receiver, size int) {
	r.in.Advance(shm.RecordSize(shm.DirectHeaderSize + size))
	r.read++
	r.Shared.Read = r.read
	r.in.Publish()
	c.Pass()
	if r.sealed && r.in.Empty() {
		c.remove(r)
	}
}
