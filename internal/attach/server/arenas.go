//go:build linux && !gords_portable

package server

import (
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/syserr"
)

// A process that runs out of mappings or addresses crashes, so clients together
// get well under what Linux gives by default, and each a small share of that.
var (
	socketShare  = footprint{mappings: 1024, bytes: 128 << 30}
	processShare = footprint{mappings: 32768, bytes: 16 << 40}
)

type footprint struct{ mappings, bytes int }

func (f footprint) fits(size int, share footprint) bool {
	return f.mappings < share.mappings && f.bytes+size <= share.bytes
}

var mapped struct {
	sync.Mutex
	footprint
}

// arenas are those of a client's allocator that its session has mapped.
type arenas struct {
	byID map[uint64][]byte
	footprint
}

// add closes fd.
func (a *arenas) add(id uint64, fd int) error {
	defer unix.Close(fd)
	if a.byID[id] != nil {
		return shm.ErrCorrupt
	}
	memory, err := arena.Map(fd)
	if err != nil {
		return err
	}
	mapped.Lock()
	defer mapped.Unlock()
	if !a.fits(len(memory), socketShare) || !mapped.fits(len(memory), processShare) {
		_ = unix.Munmap(memory) // it is a whole mapping
		return syserr.Errorf(syscall.ENOMEM, "the node has mapped %d arenas and %d bytes for this socket, "+
			"and %d and %d for all; use fewer sockets or less memory for RDMA", a.mappings, a.bytes, mapped.mappings, mapped.bytes)
	}
	if a.byID == nil {
		a.byID = map[uint64][]byte{}
	}
	a.byID[id] = memory
	a.mappings, a.bytes = a.mappings+1, a.bytes+len(memory)
	mapped.mappings, mapped.bytes = mapped.mappings+1, mapped.bytes+len(memory)
	return nil
}

func (a *arenas) resolve(p shm.Place) ([]byte, error) {
	memory := a.byID[p.Arena]
	if p.Offset > uint64(len(memory)) || p.Size > uint64(len(memory))-p.Offset {
		return nil, shm.ErrCorrupt
	}
	return memory[p.Offset:][:p.Size:p.Size], nil
}

func (a *arenas) unmap() {
	for _, memory := range a.byID {
		_ = unix.Munmap(memory) // it is a whole mapping
	}
	mapped.Lock()
	defer mapped.Unlock()
	mapped.mappings, mapped.bytes = mapped.mappings-a.mappings, mapped.bytes-a.bytes
}
