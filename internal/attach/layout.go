package attach

import (
	"net/netip"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/mr"
)

// layoutVersion names all that this package defines. A node
// refuses a client of any other.
const layoutVersion = 2

// The bytes on the connection from the node, beside the bell's strokes, which are 0.
const (
	// A reply follows farewellMark, and then the end: the node has let go of the client's
	// memory. The reply lists the failures of all that the node took from the ring.
	farewellMark = iota + 1
	// A directNotice follows directMark.
	directMark
	// closingMark says that the port is closing, and that all its keys are dead.
	closingMark
	// stoppingMark says that the node takes no more calls or datagrams.
	stoppingMark
	// backlogMark comes before that, with a file of the records that did not fit the ring.
	backlogMark
	// noticesMark comes before the farewell, with a file of entries: the notifications not fetched.
	noticesMark
)

// gap keeps words with different writers in different cache lines.
type gap [128]byte

// shared is the memory of one attached socket.
type shared struct {
	sendHead atomic.Uint64
	_        gap
	sendTail atomic.Uint64
	_        gap
	recvHead atomic.Uint64
	_        gap
	recvTail atomic.Uint64
	// taken is the [tally] of what the client has received.
	taken atomic.Uint64
	_     gap

	// awaited has a bit for each topic that a call of the client sleeps on. The node
	// moves it to announced and rings, and the client clears that when it has heard.
	awaited, announced atomic.Uint64
	_                  gap
	// asleep is 1 while the node wants to be rung. The client clears it as it rings.
	asleep atomic.Uint32
	_      gap

	// These change rarely, and the client reads them often.
	revocations atomic.Uint32
	// backlog is 1 while the node has datagrams that did not fit the ring.
	backlog atomic.Uint32
	// mark is 0, markReached, or markSet with the bytes of taken at which the
	// node wants to hear from the client.
	mark atomic.Uint64
	// expelled is 1 if the node ended the session because of the client.
	expelled atomic.Uint32
	// slots has the client's word on each direct ring to it.
	slots [maxSocketRings]atomic.Uint32
	_     [len(gap{}) - 4*maxSocketRings]byte

	// events counts, for each topic, the times that a call which found the node not
	// ready was told to try again.
	events [topics]atomic.Uint32
	// call is a call's number, shifted, and its stage.
	call  atomic.Uint64
	reply reply
	_     gap

	// moved is 1 while some pages of the client's regions no longer show their arenas' files.
	moved     atomic.Uint32
	operation operation
	_         gap

	sendRing, recvRing [ringSize]byte
	operationData      [wire.MaxPayload]byte
}

// operation is a peer's on a foreign region. The client fills in outcome and old.
type operation struct {
	stage                         atomic.Uint32
	size                          uint32
	cookie                        mr.Cookie
	offset, operand, compare, old uint64
	kind                          mr.Access
	swap, outcome                 uint8
}

// spending says that a region is spent. A later call than the given one has not made it.
type spending struct {
	cookie mr.Cookie
	call   uint64
}

const sharedSize = int(unsafe.Sizeof(shared{}))

// topic is something that a client may wait for.
type topic uint8

const (
	// awaitPort is a change that the client makes itself, and so is never announced.
	awaitPort topic = iota
	awaitDatagram
	awaitRoom
	awaitReply
	// awaitEvent is a notification.
	awaitEvent
	// The node spreads the port's flows over the rest.
	firstFlowTopic
	topics = 64
)

const (
	markSet     = 1 << 32
	markReached = 2 << 32
)

// setFlag stores 1 or 0.
func setFlag(word *atomic.Uint32, on bool) {
	var value uint32
	if on {
		value = 1
	}
	word.Store(value)
}

// passed reports whether a tally has come to a mark that is set.
func passed(mark, tally uint64) bool { return mark&markSet != 0 && int32(tally-mark) >= 0 }

// cost is what a datagram takes of a socket's buffers.
func cost(size int) int { return wire.HeaderLen + size }

// tally counts a datagram in the high half and its cost in the low one, so that
// the difference of two sums gives both.
func tally(size int) uint64 { return 1<<32 + uint64(cost(size)) }

// The stages of a call. The client may take it back only while it is posted.
const (
	posted = iota + 1
	accepted
	answered
	withdrawn // only an operation
	stageBits = 2
)

type op uint8

const (
	opAdmit op = iota + 1
	opSend
	opNotification
	opFlush
	opCancel
	opConnect
	opSet
	opShareArena
	opRegister
	opUnregister
	opFlushRegions
	opWatch
	// opRegisterForeign has the region's size as its value, and its address as its offset. With
	// a destination, it fails with ErrNoRDMA where opNeedsDeviceKey would answer 1.
	opRegisterForeign
	opNeedsDeviceKey
	// opCheckSend fails as an opSend with an operation would, and queues nothing.
	opCheckSend
	opClose
)

// call starts a record of kindCall. Its places follow, and then the payload.
type call struct {
	number uint64
	// value is a size, a flush's epoch, an option's value, an arena, a token or a linger time.
	value          uint64
	cookie, remote mr.Cookie
	// offset is one in a region, or the present epoch.
	offset uint64
	// expiry is in Unix nanoseconds, or 0. The two ends may not share a monotonic clock.
	expiry           int64
	operand, compare uint64
	to               address
	places           uint16
	op               op
	flags            endpoint.Flags
	option           endpoint.Option
	access           mr.Access
	traits           uint8
}

// The traits of a call.
const (
	useOnce = 1 << iota
	hasTransfer
	noFence
	silent
	// atomicOp makes an opSend add to a word or, with swaps, compare and swap it. It
	// makes an opCancel withdraw only the one whose token is the value.
	atomicOp
	swaps
)

// plain reports whether nothing but its destination and size could make the node refuse
// m, which may then go in a record of kindDatagram.
func plain(m *endpoint.Outgoing) bool {
	return m.Flags&^endpoint.DontWait == 0 && m.Cookie == 0 && m.Transfer == nil && m.Expiry.IsZero()
}

// place is a buffer in one of the client's arenas.
type place struct{ arena, offset, size uint64 }

// departure starts a datagram from the client, and arrival one to it.
type (
	departure struct{ to address }
	arrival   struct {
		cookie  mr.Cookie
		arrived int64
		from    address
	}
)

// splitArrival takes a record of the receive ring apart. The header is nil if it is no datagram.
func splitArrival(k kind, record []byte) (spent []spending, header *arrival, data []byte) {
	if k == kindSpending {
		spent = view[spending](record)
		end := slices.IndexFunc(spent, func(s spending) bool { return s.cookie == 0 })
		if end < 0 {
			return nil, nil, nil
		}
		k, spent, record = kindDatagram, spent[:end], record[(end+1)*spendingSize:]
	}
	if k != kindDatagram || len(record) < arrivalSize {
		return nil, nil, nil
	}
	return spent, overlay[arrival](record), record[arrivalSize:]
}

const (
	callSize      = int(unsafe.Sizeof(call{}))
	placeSize     = int(unsafe.Sizeof(place{}))
	departureSize = int(unsafe.Sizeof(departure{}))
	arrivalSize   = int(unsafe.Sizeof(arrival{}))
	spendingSize  = int(unsafe.Sizeof(spending{}))
)

type reply struct {
	// value is an allowance or a cookie.
	value  uint64
	permit permit

	// A call that would have to wait may be repeated when the count of events on topic is no longer this one.
	events uint32
	topic  topic

	// An errno that is not zero means an error.
	errno    uint16
	sentinel uint8
	textSize uint16
	listed   uint16
	text     [1024]byte
	entries  [128]entry
}

// entry is a notification, or a count of failures.
type entry struct {
	token uint64
	// value is the count, or what an atomic operation found.
	value uint64
	// epoch is that of the datagrams that failed.
	epoch  uint32
	to     address
	status endpoint.Status
	news   endpoint.News
	// uncongested is 1 or 0.
	uncongested uint8
}

// address is an IP address, with IPv4 mapped and no zone, and a port.
type address struct {
	ip    [16]byte
	port  uint16
	valid uint16
}

func packAddress(a netip.AddrPort) address {
	if !a.IsValid() {
		return address{port: a.Port()}
	}
	return address{a.Addr().As16(), a.Port(), 1}
}

// unpack gives a link-local address the zone of the node's own.
func (a address) unpack(zone string) netip.AddrPort {
	if a.valid == 0 {
		return netip.AddrPortFrom(netip.Addr{}, a.port)
	}
	ip := netip.AddrFrom16(a.ip).Unmap()
	if zone != "" && ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(zone)
	}
	return netip.AddrPortFrom(ip, a.port)
}

// overlay views the start of aligned memory as a T, which must hold no pointer
// and be valid with any bits.
func overlay[T shared | call | departure | arrival | directShared | directHeader](memory []byte) *T {
	_ = memory[unsafe.Sizeof(*new(T))-1]
	return (*T)(unsafe.Pointer(unsafe.SliceData(memory)))
}

// view is overlay for as many as the memory holds.
func view[T place | spending | entry](memory []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(memory))), len(memory)/int(unsafe.Sizeof(*new(T))))
}

func bytesOf[T call | place | address | reply | entry | directNotice](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}
