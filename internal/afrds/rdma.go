//go:build linux && !gords_portable

package afrds

import (
	"fmt"
	"runtime"
	"unsafe"
)

// Cookie names a place in a registered region: R_Key | offset<<32.
type Cookie uint64

// Flags qualify a registration or an RDMA operation.
type Flags uint64

// The RDS_RDMA_* flags.
const (
	Write      Flags = 0x01 // operation: write to the peer; without it, read
	Fence      Flags = 0x02 // operation: hold the datagram until a read has finished
	Invalidate Flags = 0x04 // region: flush the pool when it is freed
	UseOnce    Flags = 0x08 // region: free it when a datagram names it
	Notify     Flags = 0x20 // operation: report its completion
	Silent     Flags = 0x40 // operation: send no datagram if that would be empty
)

// RDMA is a read or write that precedes a datagram. The kernel uses Local
// until the operation completes, so the caller keeps it reachable until then.
type RDMA struct {
	Cookie Cookie
	Offset uint64 // into the remote region
	Local  [][]byte
	Flags  Flags
	Token  uint64 // comes back in the Completion
}

// Status is the outcome of an RDMA operation.
type Status int32

// The RDS_RDMA_* statuses.
const (
	Success Status = iota
	RemoteError
	Canceled
	Dropped
	OtherError
)

func (s Status) String() string {
	if s < Success || s > OtherError {
		return fmt.Sprintf("status %d", int32(s))
	}
	return [...]string{"success", "remote error", "canceled", "dropped", "other error"}[s]
}

// Completion reports the end of an RDMA operation.
type Completion struct {
	Token  uint64
	Status Status
}

// GetMR registers memory, which the caller keeps reachable until it is freed.
// Mainline Linux refuses this for ordinary memory; [Message.Map] works there.
func (s *Socket) GetMR(memory []byte, flags Flags) (Cookie, error) {
	var pinner runtime.Pinner
	defer pinner.Unpin()
	cookie := new(Cookie)
	pinner.Pin(cookie)
	pinner.Pin(unsafe.SliceData(memory))
	args := [4]uint64{addressOf(unsafe.SliceData(memory)), uint64(len(memory)), addressOf(cookie), uint64(flags)}
	err := s.setOption("register memory", optGetMR, unsafe.Pointer(&args), unsafe.Sizeof(args))
	return *cookie, err
}

// FreeMR frees a region. Cookie 0 flushes the pools instead.
func (s *Socket) FreeMR(cookie Cookie, flags Flags) error {
	args := [2]uint64{uint64(cookie), uint64(flags)}
	return s.setOption("free memory region", optFreeMR, unsafe.Pointer(&args), unsafe.Sizeof(args))
}

// addressOf is for the kernel's u64 pointers. What p points to must be off the
// stack, which moves.
func addressOf[T Cookie | byte | iovec](p *T) uint64 {
	return uint64(uintptr(unsafe.Pointer(p)))
}
