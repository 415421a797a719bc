//go:build linux && !gords_portable

// Package direct is the rings between two attached sockets: the node's table of them,
// and their two ends.
//
// A direct ring carries plain datagrams from one attached socket to another of the
// same node. What is in it has reached the receiver's queue. The node makes it when
// a sender keeps asking for an allowance, and then only watches:
//
//	offered to the receiver ──▶ accepted ──▶ offered to the sender ──▶ ended ──▶ retired
//
// The sender may use it from a permit, which comes with an allowance, until that allowance
// is revoked or it sends the same socket something through the node. Two rules keep
// the order across both ways:
//
//   - A permit is given only when all that the sender sent through the node is in
//     the receiver's own ring, and each direct record says how far that ring then went.
//   - Before a datagram from the node, the receiver takes what its sender has written directly.
//
// Either end may write anything to the ring. So who sends, whether it still may,
// and whether the receiver has finished, is never read from there.
package direct

import (
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/memory/arena"
)

// mapping is a ring's memory in one process.
type mapping struct {
	ID     uint32
	Memory []byte
	Shared *shm.Direct
}

// mapOffer closes the descriptors but, if it succeeds, for the second, which is the bell.
func mapOffer(id uint32, fds []int) (_ mapping, ok bool) {
	var memory []byte
	if len(fds) == 2 && fds[1] >= 0 {
		memory, _ = arena.Map(fds[0])
	}
	if len(memory) < shm.DirectSize {
		shm.CloseAll(fds)
		return mapping{}, false
	}
	_ = unix.Close(fds[0])
	return mapping{id, memory, shm.Overlay[shm.Direct](memory)}, true
}

func (m *mapping) unmap() { _ = unix.Munmap(m.Memory) } // it is a whole mapping
