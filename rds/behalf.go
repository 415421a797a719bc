package rds

import (
	"errors"
	"fmt"
	"io"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
)

// SetOwner names the process that rds-info shows for the socket, for a program
// that holds it on behalf of another. It grants no rights.
func (s *Socket) SetOwner(pid int) error {
	if s.embedded == nil {
		return s.set(endpoint.Owner, int64(pid))
	}
	s.embedded.SetPID(pid)
	return nil
}

// Registered reports whether a region of this socket is live: neither spent nor
// unregistered.
func (s *Socket) Registered(cookie Cookie) (bool, error) {
	if s.embedded != nil {
		return s.embedded.Owns(cookie), nil
	}
	err := s.set(endpoint.CheckRegion, int64(cookie))
	if errors.Is(err, mr.ErrUnknownKey) {
		return false, nil
	}
	return err == nil, err
}

// Memory is memory that is reached by calls, such as that of another process.
type Memory interface {
	// ReadAt and WriteAt get exactly the bytes that a peer's operation names. A short
	// count refuses the operation. They may block, and are called one at a time.
	io.ReaderAt
	io.WriterAt
	// Release is called once, when the region has ended in any way and the last of those
	// calls has returned. It must be quick, and must not call the socket.
	Release()
}

// RegisterMemory is [Socket.Register] for size bytes of m. Only gords peers can use the
// cookie. An atomic operation is a ReadAt and, if it changes the word, a WriteAt, so it is
// atomic only with those of other peers. If the call fails, m is not released.
func (s *Socket) RegisterMemory(m Memory, size int, access Access, useOnce bool) (cookie Cookie, err error) {
	region := arena.Region{Memory: m, Size: size, Access: access, UseOnce: useOnce}
	if m == nil {
		err = fmt.Errorf("%w (the Memory is nil)", syscall.EINVAL)
	} else {
		cookie, err = s.port.(anyMemory).RegisterRegion(region)
	}
	return cookie, s.fail("register", Addr{}, err)
}

// anyMemory is what both kinds of port have beyond [endpoint.Port].
type anyMemory interface {
	RegisterRegion(arena.Region) (Cookie, error)
	NeedsDeviceKey(to address.Socket) bool
}

// NeedsDeviceKey reports whether a region for the peer at to should be from [Alloc] and not
// a [Memory]: the node has an RDMA device, and that peer is a kernel or has not been heard yet.
func (s *Socket) NeedsDeviceKey(to Addr) bool {
	return s.port.(anyMemory).NeedsDeviceKey(to.socket())
}
