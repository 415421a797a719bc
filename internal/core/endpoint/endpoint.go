// Package endpoint defines what stands behind a socket: a port of a node in
// this process, or of a node in another one. The public package documents the
// behaviour, which is the same for both.
package endpoint

import (
	"context"
	"net/netip"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/syserr"
	"github.com/gords/gords/mr"
)

// Port is a bound RDS port. It is safe for concurrent use. After Close, every
// call returns net.ErrClosed.
//
// The single forms of send and receive pass values, so that nothing of the
// caller's but its buffers has to live on the heap.
type Port interface {
	Addr() address.Socket
	// Connect sets the default destination and the only accepted source.
	// The zero value undoes that.
	Connect(peer address.Socket) error

	// SendPlain and RecvPlain do the common case at less cost, and never wait.
	// False, or a negative size, means that nothing was done: Send and Recv decide.
	// The address comes in two parts because Go keeps only values of up to 32 bytes in
	// registers, and copying a whole one costs a third of the rate.
	SendPlain(to netip.AddrPort, id address.ID, payload []byte) bool
	RecvPlain(buf []byte) (from netip.AddrPort, id address.ID, size int)

	Send(ctx context.Context, m Outgoing) error
	// SendBatch returns how many messages it queued, and why not the next.
	SendBatch(ctx context.Context, batch []Outgoing) (int, error)
	Recv(ctx context.Context, into Payload, flags Flags) (Receipt, error)
	// RecvBatch waits for one datagram at most, and returns how many it stored.
	RecvBatch(ctx context.Context, batch []Incoming, flags Flags) (int, error)
	RecvNotification(ctx context.Context, flags Flags) (Notification, error)
	// Readable reports whether a datagram is queued.
	Readable() bool

	// Peer describes the node of a socket. With redial, one that is down is dialled at once.
	Peer(ctx context.Context, of address.Socket, redial bool) (Peer, error)

	// Flush returns the failures that nobody has been told of.
	Flush(ctx context.Context) ([]Failure, error)
	Cancel(to address.Socket) error
	// Close lingers, then returns the failures that nobody has been told of.
	Close() ([]Failure, error)

	Set(option Option, value int64) error
	SetReadDeadline(t time.Time) error
	SetWriteDeadline(t time.Time) error

	Register(buf []byte, access mr.Access, useOnce bool) (mr.Cookie, error)
	Unregister(cookie mr.Cookie) error
	FlushRegions() error
	// Atomic returns the value that the word had, if the status is Delivered.
	Atomic(ctx context.Context, a Atomic) (old uint64, status Status, err error)
	// NewMover begins a call that moves batches. After an error of its Start or Finish, only Close may follow.
	NewMover(ctx context.Context, owner address.Socket) (Mover, error)
}

// DefaultLinger is how long Close waits for acknowledgements, unless that is set.
const DefaultLinger = 3 * time.Second

// Flags modify one call.
type Flags uint32

// The flags have the values of their public namesakes.
const (
	DontWait Flags = 1 << iota
	Peek
	Notify
	Borrow
	Standby
	Hold
)

// Option is a setting of a port.
type Option uint8

// The options, and the unit of their values.
const (
	ReadBuffer        Option = iota + 1 // bytes
	WriteBuffer                         // bytes
	Linger                              // nanoseconds
	TOS                                 // 0 to 255
	Timestamps                          // 0 or 1
	CongestionMonitor                   // 0 or 1
	PeerMonitor                         // 0 or 1
)

// These options are answered by whoever holds the port, and never reach the engine.
const (
	Owner       Option = iota + 128 // a process id
	CheckRegion                     // a cookie; sets nothing, and fails unless the region is live
)

// Check refuses a value that no port takes.
func (o Option) Check(value int64) error {
	const maxBuffer = 1 << 30
	if (o == ReadBuffer || o == WriteBuffer) && (value < 1 || value > maxBuffer) {
		return syserr.Errorf(syscall.EINVAL, "a buffer of %d bytes is out of range; choose from 1 byte to 1 GiB", value)
	}
	return nil
}

// Payload is the memory of one datagram: Data, then each of More.
type Payload struct {
	Data []byte
	More [][]byte
}

// Len returns the size of all segments together.
func (p *Payload) Len() int {
	n := len(p.Data)
	for _, segment := range p.More {
		n += len(segment)
	}
	return n
}

// Gather copies the payload to dst, which is at least Len bytes long.
func (p *Payload) Gather(dst []byte) {
	n := copy(dst, p.Data)
	for _, segment := range p.More {
		n += copy(dst[n:], segment)
	}
}

// Scatter copies as much of src as fits into the payload, and returns how much.
func (p *Payload) Scatter(src []byte) int {
	n := copy(p.Data, src)
	for _, segment := range p.More {
		n += copy(segment, src[n:])
	}
	return n
}

// Outgoing is a datagram to send.
type Outgoing struct {
	Payload
	To       address.Socket // the zero value means the connected peer
	Flags    Flags
	Token    uint64
	Cookie   mr.Cookie
	Transfer *Transfer
	Expiry   time.Time // the zero value means never
}

// Transfer is an RDMA operation. The port copies it and the list Local, and
// borrows the memory in that list.
type Transfer struct {
	Op      mr.Access
	Cookie  mr.Cookie
	Offset  uint64
	Local   [][]byte
	NoFence bool
	Silent  bool
}

// Atomic is an operation on one word of a region.
type Atomic struct {
	To     address.Socket
	Cookie mr.Cookie
	Offset uint64
	// Operand is added to the word or, with Swap, replaces it if it equals Compare.
	Operand, Compare uint64
	Swap             bool
}

// Receipt describes a received datagram.
type Receipt struct {
	From    address.Socket
	N, Size int // bytes stored, and bytes sent
	Cookie  mr.Cookie
	Arrived int64 // Unix nanoseconds, or 0 without timestamps
}

// Incoming is one place in a batch receive.
type Incoming struct {
	Payload
	Receipt
}

// Notification is the end of a send that asked for one or, if Uncongested is
// set, word that Peer takes datagrams again or, if News is, word of Peer's node.
type Notification struct {
	Peer        address.Socket
	Token       uint64
	Status      Status
	Uncongested bool
	// RegionLost means that the region whose cookie is Token has ended with its node.
	RegionLost bool
	News       News
	// Value is what an atomic operation found, or the segment of a batch that was refused.
	// With News for another process, it is the incarnation that the peer has by then, or 0 if that is not known.
	Value uint64
}

// News is what has become of a peer.
type News uint8

// The news.
const (
	Up News = iota + 1
	Down
	Restarted
	// Lost is of no peer. It stands in for news that there was no room for.
	Lost
	// Gone is Down for a peer that has stopped or refuses links. A notification has it
	// as Down with the status Refused.
	Gone
)

// Status is the fate of a datagram.
type Status uint8

// The fates.
const (
	Delivered     Status = iota
	Refused              // no socket took it
	PeerRestarted        // in flight when the peer restarted
	Canceled
	Undelivered // still unacknowledged when its socket closed
	RemoteError // the RDMA operation was refused
	Dropped     // the RDMA operation was cut off
	Unsupported // the peer cannot do RDMA on this link
	Expired
	Unreachable   // given up, because too much waited for peers that are down
	KernelLimit   // the peer knows no atomics or large operations
	NodeRestarted // it was with the node of an attached port when that ended
	ClientGone    // it was for a client that has left
	NoClients     // this node is a client, and the peer takes none
)

// Failure counts datagrams to one destination that shared a fate. Where too
// many destinations failed to list them all, To is the zero value.
type Failure struct {
	To     address.Socket
	Status Status
	Count  int
}
