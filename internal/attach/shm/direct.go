//go:build linux && !gords_portable

package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/gords/gords/internal/core/wire"
)

const (
	// MaxSocketRings is how many a socket may have in each direction.
	MaxSocketRings   = 16
	DirectRingSize   = 128 << 10
	MaxDirectPayload = DirectRingSize / 4
	// DirectClosed is set in a ring's head to make it final.
	DirectClosed = 1
)

// Direct is the memory of a direct ring.
type Direct struct {
	Head atomic.Uint64
	// Sent and Read count datagrams for the node's counters, and order nothing.
	Sent uint64
	_    Gap
	Tail atomic.Uint64
	Read uint64
	_    Gap
	// Asleep is 1 while the receiver wants to be rung. The sender clears it as it rings.
	Asleep atomic.Uint32
	_      Gap
	Ring   [DirectRingSize]byte
}

// DirectHeader starts a direct record, and pads it to what it costs in a read buffer.
type DirectHeader struct {
	// After is the position in the receiver's own ring up to which that comes first.
	After uint64
	_     [wire.HeaderLen - frameSize - 8]byte
}

// DirectNotice follows DirectMark on the connection. An offer comes with two
// descriptors: the ring's memory, and one end of its bell.
type DirectNotice struct {
	ID uint32
	// Port is that of the socket at the other end.
	Port  uint16
	Event DirectEvent
	// Slot is where in Socket.Slots the receiver answers an offer.
	Slot uint8
}

// SlotAccepted is what a slot holds while the receiver has that ring.
func SlotAccepted(id uint32) uint32 { return id << 1 }

// SlotRetired is what it holds afterwards.
func SlotRetired(id uint32) uint32 { return id<<1 | 1 }

// DirectEvent is what a notice says.
type DirectEvent uint8

const (
	OfferToReceiver DirectEvent = iota
	OfferToSender
	DirectEnded
)

const (
	DirectSize       = int(unsafe.Sizeof(Direct{}))
	DirectHeaderSize = int(unsafe.Sizeof(DirectHeader{}))
)

// Permit lets a sender use a ring. The zero value permits nothing.
type Permit struct {
	ID uint32
	// Largest is the size of the largest datagram.
	Largest uint32
	After   uint64
}
