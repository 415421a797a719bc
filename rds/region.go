package rds

import (
	"context"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
)

// Cookie names a registered region to peers. It is a plain 64-bit number that
// may be forwarded, with the owner's address, to any node. Its Key method gives
// the R_Key that rds-info shows.
type Cookie = mr.Cookie

// Access is what peers may do to a region.
type Access = mr.Access

// The rights of a region, which may be combined, and the two RDMA operations.
const (
	RemoteRead  = mr.RemoteRead
	RemoteWrite = mr.RemoteWrite
	// RemoteAtomic allows [Socket.FetchAdd] and [Socket.CompareSwap]. The region
	// must start at a multiple of 8 bytes in memory.
	RemoteAtomic = mr.RemoteAtomic
)

// Region is memory to open to peers.
type Region struct {
	// Data is the memory, from 1 byte to under 4 GiB. Memory from [Alloc] is
	// the fastest. For any other, rdsd passes each operation to the program of an
	// attached socket, and a kernel peer can use it only as the UseOnce region of
	// a [Message.Map].
	Data   []byte
	Access Access
	// UseOnce frees the region when the datagram of an RDMA operation on it
	// reaches the socket.
	UseOnce bool
}

// RDMA is a read or write of a peer's region. The message's Addr must be the
// socket that registered the region.
type RDMA struct {
	// Op is [RemoteRead], to copy from the region to Local, or [RemoteWrite].
	Op     Access
	Cookie Cookie
	// Offset is where in the region the operation starts.
	Offset uint64
	// Local is the memory on this side: up to 1,024 segments, and from 1 byte
	// to 1 GiB in all, or [MaxDatagram] with a kernel.
	// It is borrowed until the message's notification,
	// or until a later Flush has completed or Close has returned. A socket
	// attached to rdsd copies memory that is not from [Alloc].
	Local [][]byte
	// NoFence lets the datagram leave before a read has finished. That saves a
	// round trip, but the read fails if the datagram makes the owner free the
	// region too soon.
	NoFence bool
	// Silent sends no datagram, so the owner notices nothing and a use-once key
	// is not spent. The message must have no payload.
	Silent bool
}

// Alloc returns size bytes outside the Go heap, for regions and the local side
// of RDMA operations. The memory lives until it is passed to [Free].
func Alloc(size int) ([]byte, error) {
	buf, err := arena.Alloc(size)
	return buf, opError("alloc", Addr{}, Addr{}, err)
}

// Free gives back memory from [Alloc], and unregisters the regions in it. If an
// operation has borrowed some of it, Free does nothing and the error matches EBUSY.
func Free(buf []byte) error { return opError("free", Addr{}, Addr{}, arena.Free(buf)) }

// Register opens r to every peer that learns the cookie, until it is spent or
// unregistered or the socket closes. If the node has too many regions, the error
// matches [ErrPoolFull].
func (s *Socket) Register(r Region) (Cookie, error) {
	cookie, err := s.port.Register(r.Data, r.Access, r.UseOnce)
	if err != nil {
		return 0, s.fail("register", Addr{}, err)
	}
	return cookie, nil
}

// Unregister frees a region without waiting on any peer. Whatever it returns, no
// operation can touch the memory any more, unless the node has
// [Config.LazyInvalidation]. For a key that is unknown or already spent, the
// error matches EINVAL.
//
// The cookie reaches no later region either, even if a device issues its key again.
func (s *Socket) Unregister(cookie Cookie) error {
	return s.fail("unregister", Addr{}, s.port.Unregister(cookie))
}

// FlushRegions invalidates the keys of all freed regions of the node. Only a
// node with [Config.LazyInvalidation] needs it.
func (s *Socket) FlushRegions() error { return s.fail("unregister", Addr{}, s.port.FlushRegions()) }

// attachedPort is what a port has beyond [endpoint.Port] if its node is in another process.
type attachedPort interface {
	Map(ctx context.Context, flags endpoint.Flags, to address.Socket, region arena.Region) (Cookie, error)
	Unmap(Cookie)
}

func (s *Socket) sendMapped(ctx context.Context, m *Message) error {
	var cookie Cookie
	var err error
	if r := m.Map; s.attached != nil {
		cookie, err = s.attached.Map(ctx, endpoint.Flags(m.Flags), m.Addr.socket(),
			arena.Region{Data: r.Data, Size: len(r.Data), Access: r.Access, UseOnce: r.UseOnce})
	} else {
		cookie, err = s.port.Register(r.Data, r.Access, r.UseOnce)
	}
	if err != nil {
		return s.fail("register", Addr{}, err)
	}
	plain := *m
	plain.Map, plain.Cookie = nil, cookie
	if err := s.SendMsg(ctx, &plain); err != nil {
		if s.attached != nil {
			s.attached.Unmap(cookie)
		} else {
			_ = s.port.Unregister(cookie) // fails only if Close has freed it
		}
		return err
	}
	m.Cookie = cookie
	return nil
}
