//go:build linux && !gords_portable

// Package verbs is the part of RDMA verbs and rdma_cm that RDS needs: reliable
// connected queue pairs, their completion queues, and memory regions and windows.
//
// [System] drives real devices through rdma-core, which it loads at run time.
// Package softdev holds a second implementation for tests, and one conformance
// suite keeps the two alike. Failures match the errno of the underlying call.
//
// Calls that create, change or destroy something are commands to the device's
// firmware, and may take a minute. They delay only their caller, and other
// commands on the same endpoint. Posting, polling, arming, taking events and
// [Endpoint.Err] never wait for a command.
//
// Everything is safe for concurrent use, except that posts to one queue, and
// polls of one completion queue, come from one goroutine at a time, and that
// nothing is used during or after its Close. Close things in the reverse order
// of their creation.
package verbs

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"
)

// ErrUnavailable means that this program or host has no RDMA for an address.
var ErrUnavailable = errors.New("RDMA is unavailable")

// ErrRemoved means that the device has gone, or no longer serves the address.
var ErrRemoved = errors.New("the RDMA device was removed")

// ErrDisconnected means that the peer ended the connection.
var ErrDisconnected = errors.New("the peer disconnected")

// ErrRerouted means that the hardware address of one end has changed, as when a
// bond fails over. A new connection will work.
var ErrRerouted = errors.New("the path to the peer changed")

// Provider finds devices.
type Provider interface {
	// Open returns the device that holds a local address, or an error that
	// matches [ErrUnavailable] if there is none.
	Open(local netip.Addr) (Device, error)
}

// Device is one protection domain on the device of one local address.
type Device interface {
	Attributes() Attributes
	// Removed is closed when the device goes away. Its user must then close
	// everything, since the removal waits for that.
	Removed() <-chan struct{}
	// Events reports what happens to the device and its ports. Those that are
	// not taken in time are dropped.
	Events() <-chan Event

	// Origin is the address by which the device was opened.
	Origin
	// At returns another address of the device, or an error that matches
	// [ErrUnavailable]. It needs no closing.
	At(local netip.Addr) (Origin, error)

	// Register pins buf, which must stay in place until the region is closed.
	// Work requests address its first byte as iova, whose offset in its page
	// must be that of buf.
	Register(buf []byte, iova uint64, access Access) (Region, error)
	// NewWindow fails on a device that has no memory windows.
	NewWindow() (Window, error)
	// NewChannel makes a channel whose queues use an interrupt vector, from 0 to
	// Attributes.Vectors-1.
	NewChannel(vector int) (Channel, error)

	Close() error
}

// Origin is one local address on a device.
type Origin interface {
	// Listen receives requests for connections to an rdma_cm port, or to any
	// free one for 0. It outlasts a failover that leaves the address on this device.
	Listen(port uint16) (Listener, error)
	// Resolve finds a route to a peer, and with it the GIDs to use.
	Resolve(ctx context.Context, peer netip.AddrPort, tos uint8) (Endpoint, error)
}

// Attributes are a device's name and limits.
type Attributes struct {
	Name       string
	Driver     string // the kernel's, such as mlx5_core; empty if unknown
	Firmware   string
	Vectors    int // at least 1
	MaxWork    int // requests in one queue of a queue pair
	MaxRegions int
	// LockedMemory is how many bytes this process may pin. It is [Unlimited] for
	// one that may ignore its limit.
	LockedMemory uint64
}

// Unlimited is the value of a locked-memory limit that is not set.
const Unlimited = ^uint64(0)

// Listener queues requests for connections.
type Listener interface {
	Port() uint16
	// Next waits for a request, and returns it with its private data, which
	// may be padded with zeros. The caller accepts or rejects it, and closes it.
	Next(ctx context.Context) (Endpoint, []byte, error)
	// Close refuses the requests that are still queued.
	Close() error
}

// MaxRejectData is the most private data that a refusal carries.
const MaxRejectData = 148

// Endpoint is one end of a connection.
//
// Both ends retry without limit while the other has no receive posted. When
// either disconnects, both queue pairs fail and flush their work.
type Endpoint interface {
	Route() Route
	// CreateQP gives the endpoint its queue pair, which lasts until Close.
	// After a failure it may be called again.
	CreateQP(QPConfig) (QP, error)

	// AllowRemoteAccess lets the peer read and write through every key of the
	// device. Until then an attempt fails the connection. It may be called at any
	// time before Close.
	AllowRemoteAccess() error

	// Connect sends a request and returns the private data of the reply. A
	// refusal is a [*RejectError].
	Connect(ctx context.Context, data []byte) ([]byte, error)
	// Accept answers a request and waits until the connection is established. If
	// the dialler's packets are too large for the port, the error matches EMSGSIZE.
	Accept(ctx context.Context, data []byte) error
	Reject(data []byte) error

	Disconnect()
	// Err returns why the connection was ended from outside: nil,
	// [ErrDisconnected], [ErrRerouted], [ErrRemoved] or an [Event].
	Err() error
	// Close destroys the queue pair too. Work that was pending yields no
	// completion, and its memory is not touched afterwards.
	Close() error
}

// Route is the path of a connection, as rdma_cm reports it.
type Route struct {
	Local, Remote       netip.AddrPort
	LocalGID, RemoteGID netip.Addr
	Port                uint8 // of the device
	ServiceLevel        uint8
	RemoteQP            uint32 // once it is known
	// AckTimeout is how long an established connection waits before it sends
	// a packet again.
	AckTimeout time.Duration
}

// roceAckTimeout encodes 0.54 s, as Oracle's RDS sets it. Linux 6.1 would wait
// four times as long for each lost packet.
const roceAckTimeout = 17

const ackTimeoutUnit = 4096 * time.Nanosecond

// RejectError is a peer's refusal to connect.
type RejectError struct {
	// Reason is the InfiniBand connection manager's code.
	Reason int
	// Data is what the peer passed to Reject, perhaps padded with zeros.
	Data []byte
}

// The reasons that RDS tells apart.
const (
	RejectNoListener = 8
	RejectConsumer   = 28
)

func (e *RejectError) Error() string {
	return fmt.Sprintf("the peer rejected the connection (reason %d)", e.Reason)
}

// Access is a set of rights to a region. Local reads are always allowed.
type Access uint32

// The rights. RemoteWrite needs LocalWrite too.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	// Bindable lets a [Window] open the region.
	Bindable Access = 1 << 4
)

// Region is registered memory.
type Region interface {
	LocalKey() uint32
	RemoteKey() uint32
	// Disable moves the region to page and takes away its rights, so that the key
	// opens nothing and yet is not issued again. Not every device can, and one
	// that can may change the key. Whatever the result, Close is still needed.
	Disable(page []byte) error
	// Close returns when the keys no longer work.
	Close() error
}
