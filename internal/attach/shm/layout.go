//go:build linux && !gords_portable

// Package shm is what an attached socket and its node share: the layout of their
// memory, the rings in it, and the messages on their connection.
// docs/shared-memory.md specifies all of it.
package shm

import (
	"net/netip"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/mr"
)

// Version names all that this package defines. A node refuses a client of any other.
const Version = 2

// The bytes on the connection from the node, beside the bell's strokes, which are 0.
const (
	// A reply follows FarewellMark, and then the end: the node has let go of the client's
	// memory. The reply lists the failures of all that the node took from the ring.
	FarewellMark = iota + 1
	// A DirectNotice follows DirectMark.
	DirectMark
	// ClosingMark says that the port is closing, and that all its keys are dead.
	ClosingMark
	// StoppingMark says that the node takes no more calls or datagrams.
	StoppingMark
	// BacklogMark comes before that, with a file of the records that did not fit the ring.
	BacklogMark
	// NoticesMark comes before the farewell, with a file of entries: the notifications not fetched.
	NoticesMark
)

// Gap keeps words with different writers in different cache lines.
type Gap [128]byte

// Socket is the memory of one attached socket.
type Socket struct {
	SendHead atomic.Uint64
	_        Gap
	SendTail atomic.Uint64
	_        Gap
	RecvHead atomic.Uint64
	_        Gap
	RecvTail atomic.Uint64
	// Taken is the [Tally] of what the client has received.
	Taken atomic.Uint64
	_     Gap

	// Awaited has a bit for each topic that a call of the client sleeps on. The node
	// moves it to Announced and rings, and the client clears that when it has heard.
	Awaited, Announced atomic.Uint64
	_                  Gap
	// Asleep is 1 while the node wants to be rung. The client clears it as it rings.
	Asleep atomic.Uint32
	_      Gap

	// These change rarely, and the client reads them often.
	Revocations atomic.Uint32
	// Backlog is 1 while the node has datagrams that did not fit the ring.
	Backlog atomic.Uint32
	// Mark is 0, MarkReached, or MarkSet with the bytes of Taken at which the
	// node wants to hear from the client.
	Mark atomic.Uint64
	// Expelled is 1 if the node ended the session because of the client.
	Expelled atomic.Uint32
	// Slots has the client's word on each direct ring to it.
	Slots [MaxSocketRings]atomic.Uint32
	_     [len(Gap{}) - 4*MaxSocketRings]byte

	// Events counts, for each topic, the times that a call which found the node not
	// ready was told to try again.
	Events [Topics]atomic.Uint32
	// Call is a call's number, shifted, and its stage.
	Call  atomic.Uint64
	Reply Reply
	_     Gap

	// Moved is 1 while some pages of the client's regions no longer show their arenas' files.
	Moved     atomic.Uint32
	Operation Operation
	_         Gap

	SendRing, RecvRing [RingSize]byte
	OperationData      [wire.MaxPayload]byte
}

// Operation is a peer's on a foreign region. The client fills in Outcome and Old.
type Operation struct {
	Stage                         atomic.Uint32
	Size                          uint32
	Cookie                        mr.Cookie
	Offset, Operand, Compare, Old uint64
	Kind                          mr.Access
	Swap, Outcome                 uint8
}

// Spending says that a region is spent. A later call than the given one has not made it.
type Spending struct {
	Cookie mr.Cookie
	Call   uint64
}

// Topic is something that a client may wait for.
type Topic uint8

const (
	// TopicPort is a change that the client makes itself, and so is never announced.
	TopicPort Topic = iota
	TopicDatagram
	TopicRoom
	TopicReply
	TopicNotification
	// The node spreads the port's flows over the rest.
	FirstFlowTopic
	Topics = 64
)

const (
	MarkSet     = 1 << 32
	MarkReached = 2 << 32
)

// SetFlag stores 1 or 0.
func SetFlag(word *atomic.Uint32, on bool) {
	var value uint32
	if on {
		value = 1
	}
	word.Store(value)
}

// Passed reports whether a tally has come to a mark that is set.
func Passed(mark, tally uint64) bool { return mark&MarkSet != 0 && int32(tally-mark) >= 0 }

// Cost is what a datagram takes of a socket's buffers.
func Cost(size int) int { return wire.HeaderLen + size }

// Tally counts a datagram in the high half and its cost in the low one, so that
// the difference of two sums gives both.
func Tally(size int) uint64 { return 1<<32 + uint64(Cost(size)) }

// The stages of a call. The client may take it back only while it is posted.
const (
	Posted = iota + 1
	Accepted
	Answered
	Withdrawn // only an operation
	StageBits = 2
)

// Op is what a call asks for.
type Op uint8

const (
	OpAdmit Op = iota + 1
	OpSend
	OpNotification
	OpFlush
	OpCancel
	OpConnect
	OpSet
	OpShareArena
	OpRegister
	OpUnregister
	OpFlushRegions
	OpWatch
	// OpRegisterForeign has the region's size as its value, and its address as its offset. With
	// a destination, it fails with ErrNoRDMA where OpNeedsDeviceKey would answer 1.
	OpRegisterForeign
	OpNeedsDeviceKey
	// OpCheckSend fails as an OpSend with an operation would, and queues nothing.
	OpCheckSend
	OpClose
	// OpPeer has the value 0, [PeerRedial] or [PeerAwaited]. See [Reply.SetPeer].
	OpPeer
)

// Call starts a record of KindCall. Its places follow, and then the payload.
type Call struct {
	Number uint64
	// Value is a size, a flush's epoch, an option's value, an arena, a token or a linger time.
	Value          uint64
	Cookie, Remote mr.Cookie
	// Offset is one in a region, or the present epoch.
	Offset uint64
	// Expiry is in Unix nanoseconds, or 0. The two ends may not share a monotonic clock.
	Expiry           int64
	Operand, Compare uint64
	To               Address
	Places           uint16
	Op               Op
	Flags            endpoint.Flags
	Option           endpoint.Option
	Access           mr.Access
	Traits           uint8
}

// The traits of a call.
const (
	UseOnce = 1 << iota
	HasTransfer
	NoFence
	Silent
	// AtomicOp makes an OpSend add to a word or, with Swaps, compare and swap it. It
	// makes an OpCancel withdraw only the one whose token is the value.
	AtomicOp
	Swaps
	// Scattered makes an OpSend move a batch, with a [Target] for each place as its payload.
	// It makes an OpCancel withdraw only the batch whose token is the value.
	Scattered
)

// Plain reports whether nothing but its destination and size could make the node refuse
// m, which may then go in a record of KindDatagram.
func Plain(m *endpoint.Outgoing) bool {
	return m.Flags&^endpoint.DontWait == 0 && m.Cookie == 0 && m.Transfer == nil && m.Expiry.IsZero()
}

// Place is a buffer in one of the client's arenas.
type Place struct{ Arena, Offset, Size uint64 }

// Target is where in a peer's region the place of a batch goes.
type Target = endpoint.Target

// Arrival starts a datagram to the client. One from it starts with its destination.
type Arrival struct {
	Cookie  mr.Cookie
	Arrived int64
	From    Address
}

// SplitArrival takes a record of the receive ring apart. The header is nil if it is no datagram.
func SplitArrival(k Kind, record []byte) (spent []Spending, header *Arrival, data []byte) {
	if k == KindSpending {
		spent = View[Spending](record)
		end := slices.IndexFunc(spent, func(s Spending) bool { return s.Cookie == 0 })
		if end < 0 {
			return nil, nil, nil
		}
		k, spent, record = KindDatagram, spent[:end], record[(end+1)*SpendingSize:]
	}
	if k != KindDatagram || len(record) < ArrivalSize {
		return nil, nil, nil
	}
	return spent, Overlay[Arrival](record), record[ArrivalSize:]
}

const (
	SocketSize   = int(unsafe.Sizeof(Socket{}))
	CallSize     = int(unsafe.Sizeof(Call{}))
	PlaceSize    = int(unsafe.Sizeof(Place{}))
	AddressSize  = int(unsafe.Sizeof(Address{}))
	ArrivalSize  = int(unsafe.Sizeof(Arrival{}))
	SpendingSize = int(unsafe.Sizeof(Spending{}))
)

// Reply is the answer to a call.
type Reply struct {
	// Value is an allowance or a cookie.
	Value  uint64
	Permit Permit

	// A call that would have to wait may be repeated when the count of events on Topic is no longer this one.
	Events uint32
	Topic  Topic

	// An errno that is not zero means an error.
	Errno    uint16
	Sentinel uint8
	TextSize uint16
	Listed   uint16
	Text     [1024]byte
	Entries  [128]Entry
}

// Entry is a notification, or a count of failures.
type Entry struct {
	Token uint64
	// Value is the count, what an atomic operation found, or the place of a batch that was refused.
	Value uint64
	// Epoch is that of the datagrams that failed.
	Epoch  uint32
	To     Address
	Status endpoint.Status
	News   endpoint.News
	// Uncongested is 1 or 0.
	Uncongested uint8
}

// Address is an IP address, with IPv4 mapped and no zone, and a port.
type Address struct {
	IP    [16]byte
	Port  uint16
	Valid uint16
	ID    address.ID
}

// OtherLink, as Address.Valid, stands for a zone that is not the node's. The node refuses that.
const OtherLink = 2

// Pack leaves out the zone.
func Pack(a address.Socket) Address {
	if !a.IsValid() {
		return Address{Port: a.Port}
	}
	return Address{a.IP.As16(), a.Port, 1, a.ID}
}

// Unpack gives a link-local address the zone of the node's own.
func (a Address) Unpack(zone string) address.Socket {
	if a.Valid == 0 {
		return address.Socket{Port: a.Port}
	}
	ip := netip.AddrFrom16(a.IP).Unmap()
	if a.Valid == OtherLink {
		zone = "another link"
	}
	if zone != "" && ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(zone)
	}
	return address.Socket{IP: ip, Port: a.Port, ID: a.ID}
}

// Overlay views the start of aligned memory as a T, which must hold no pointer
// and be valid with any bits.
func Overlay[T Socket | Call | Address | Arrival | Direct | DirectHeader](memory []byte) *T {
	_ = memory[unsafe.Sizeof(*new(T))-1]
	return (*T)(unsafe.Pointer(unsafe.SliceData(memory)))
}

// View is Overlay for as many as the memory holds.
func View[T Place | Target | Spending | Entry](memory []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), len(memory)/int(unsafe.Sizeof(*new(T))))
}

// BytesOfTargets views them as they lie in memory.
func BytesOfTargets(targets []Target) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(targets))), len(targets)*int(unsafe.Sizeof(Target{})))
}

// BytesOf views a value as it lies in memory.
func BytesOf[T Call | Place | Address | Reply | Entry | DirectNotice](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}
