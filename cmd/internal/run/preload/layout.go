//go:build linux && !gords_portable

package preload

import (
	"math/bits"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

const (
	// Version changes with anything in this file, or in how it is used.
	Version = 0x52445302

	// The library's requests are ioctls on the socket, with Version as their
	// argument. RequestQueues returns a descriptor for the socket's memory.
	// RequestRepair has the supervisor make the descriptor's readiness anew.
	// RequestMisread follows a read on a copy that has returned 0. It returns 1 if that
	// read has taken a token which is no input, and so has to be made again as a receive.
	RequestQueues  = unix.SIOCPROTOPRIVATE + 15
	RequestRepair  = unix.SIOCPROTOPRIVATE + 14
	RequestMisread = unix.SIOCPROTOPRIVATE + 13

	// Overhead is what a datagram costs of the credit besides its payload.
	Overhead = 48
	// SlotSize is the largest payload that the library takes.
	SlotSize = 16 << 10

	slots     = 256
	approvals = 1024
)

// field is some adjacent bits of a word.
type field uint64

func (f field) of(word uint64) int { return int(word & uint64(f) >> bits.TrailingZeros64(uint64(f))) }

func (f field) set(word uint64, value int) uint64 {
	return word&^uint64(f) | uint64(value)<<bits.TrailingZeros64(uint64(f))&uint64(f)
}

// The fields of memory.Outbox. A sender fills a slot, and then takes credit and makes
// the slot the newest in one step.
const (
	// outCredit is how many bytes the library may still accept.
	outCredit field = 0xffffffff
	// outNewest is 1 more than the index of a slot, or 0 if nothing is queued.
	outNewest field = 0x1ff << 32
	// outEpoch changes to end all approvals.
	outEpoch field = 0xffff << 48
)

// The fields of memory.Inbox. A receiver takes a slot in one step, and then copies from it.
// Whoever takes the last input also takes over the tokens, which make the descriptor
// readable, and removes them.
const (
	// inOpen says that the queue is the start of the socket's input, and inMore that it is not all.
	inOpen field = 1 << 0
	inMore field = 1 << 1
	// inCount entries of memory.Order are queued, from inPosition on.
	inCount    field = 0x1ff << 2
	inPosition field = 0xffffffff << 32
	inTokens   field = 0xff << 11
	// inRemovers counts the receivers that are removing tokens. They may have died, so
	// the supervisor can dismiss them by changing inEpoch.
	inRemovers field = 0x3f << 19
	inEpoch    field = 0x7f << 25
)

// memory is what the library and the supervisor share for one socket.
type memory struct {
	Outbox atomic.Uint64
	// Asleep is not 0 while the supervisor wants to be woken. The library does that with
	// shutdown, and only then swaps in 0, so that its death loses no wake-up.
	Asleep atomic.Uint32
	_      [52]byte

	Inbox atomic.Uint64
	// With inMore, a receiver that leaves LowWater datagrams or fewer wakes the supervisor.
	LowWater atomic.Uint32
	// Removing counts the receivers that may yet take a token, dismissed or not. One counts
	// itself before it looks at Inbox, and takes no more than one once that has closed.
	Removing atomic.Uint32
	// Receipt is their buffer for control messages. With SO_PASSCRED the kernel writes to it
	// before anybody can see that the token has gone, even if the receiver never runs again.
	Receipt [2]atomic.Uint64
	_       [32]byte
	Order   [slots]atomic.Uint32

	// Approved is the library's record of the destinations that have taken a trapped
	// send in this epoch. It accepts datagrams only for those.
	Approved [approvals]atomic.Uint64

	Sends, Arrivals pool
}

// pool holds the slots of one direction. The writer sets a slot's bit and the reader clears
// it. A process that dies with a slot costs that slot, and holds nobody up.
type pool struct {
	Used  [slots / 64]atomic.Uint64
	_     [32]byte
	Slots [slots]slot
}

type slot struct {
	// Older is the outNewest that a send has replaced.
	Older uint32
	Size  uint32
	// Name is a struct sockaddr. It is empty in a send to the connected peer.
	NameSize uint32
	Name     [unix.SizeofSockaddrInet6]byte
	_        [24]byte
	Data     [SlotSize]byte
}

// take returns the lowest free slot, so that few pages are touched, or -1.
func (p *pool) take() int {
	for i := range p.Used {
		if bit := bits.TrailingZeros64(^p.Used[i].Load()); bit < 64 {
			p.Used[i].Or(1 << bit)
			return 64*i + bit
		}
	}
	return -1
}

func (p *pool) release(index int) { p.Used[index/64].And(^(1 << (index % 64))) }
