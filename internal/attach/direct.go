package attach

import (
	"sync/atomic"
	"unsafe"

	"github.com/gords/gords/internal/core/wire"
)

const (
	// maxSocketRings is how many a socket may have in each direction.
	maxSocketRings   = 16
	directSize       = 128 << 10
	maxDirectPayload = directSize / 4
	// directClosed is set in a ring's head to make it final.
	directClosed = 1
)

// directShared is the memory of a direct ring.
type directShared struct {
	head atomic.Uint64
	// sent and read count datagrams for the node's counters, and order nothing.
	sent uint64
	_    gap
	tail atomic.Uint64
	read uint64
	_    gap
	// asleep is 1 while the receiver wants to be rung. The sender clears it as it rings.
	asleep atomic.Uint32
	_      gap
	ring   [directSize]byte
}

// directHeader starts a direct record, and pads it to what it costs in a read buffer.
type directHeader struct {
	// after is the position in the receiver's own ring up to which that comes first.
	after uint64
	_     [wire.HeaderLen - frameSize - 8]byte
}

// directNotice follows directMark on the connection. An offer comes with two
// descriptors: the ring's memory, and one end of its bell.
type directNotice struct {
	id uint32
	// port is that of the socket at the other end.
	port  uint16
	event directEvent
	// slot is where in shared.slots the receiver answers an offer.
	slot uint8
}

// A slot holds slotAccepted(id) while the receiver has that ring, and then slotRetired(id).
func slotAccepted(id uint32) uint32 { return id << 1 }
func slotRetired(id uint32) uint32  { return id<<1 | 1 }

type directEvent uint8

const (
	offerToReceiver directEvent = iota
	offerToSender
	directEnded
)

const (
	directSharedSize = int(unsafe.Sizeof(directShared{}))
	directHeaderSize = int(unsafe.Sizeof(directHeader{}))
)

// permit lets a sender use a ring. The zero value permits nothing.
type permit struct {
	id uint32
	// largest is the size of the largest datagram.
	largest uint32
	after   uint64
}
