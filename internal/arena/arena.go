// Package arena allocates memory that is off the Go heap and can be shared with
// another process.
//
// Memory comes from arenas: sparse, sealed memory files that are closed on
// exec. An arena is never unmapped, so a buffer that is freed too early is a
// mistake of its user but crashes no node. Idle pages go back to the system.
package arena

import (
	"fmt"
	"math/bits"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// A device locks a whole arena, so they start at 4 MiB and double up to 64 MiB.
	firstArenaShift = 22
	lastArenaShift  = 26
	minUnitShift    = 8
	maxUnitsShift   = 18
	maxSize         = 16 << 30
	// largeBlock is the size from which pages are dropped and not kept for reuse.
	largeBlock = 4 << 20
)

// Arena is one memory file. It lasts as long as the process.
type Arena struct {
	// ID is unique in the process, and never zero.
	ID uint32
	// Descriptor is for [Map] in another process. It must not be closed.
	Descriptor int

	memory    []byte
	unitShift int
	blocks    buddy // guarded by mu
	held      bool  // guarded by mu
}

var (
	mu     sync.Mutex // serialises Alloc's and Free's bookkeeping
	arenas atomic.Pointer[[]*Arena]
)

func all() []*Arena {
	if list := arenas.Load(); list != nil {
		return *list
	}
	return nil
}

// Alloc returns size zeroed bytes. A buffer of a page or more starts on a page.
func Alloc(size int) ([]byte, error) {
	if size <= 0 || size > maxSize {
		return nil, fmt.Errorf("allocate %d bytes: %w (ask for 1 to %d)", size, unix.EINVAL, maxSize)
	}
	a, offset, zeroed, err := reserve(bits.Len(uint(size - 1)))
	if err != nil {
		return nil, err
	}
	buf := a.memory[offset : offset+size : offset+size]
	if !zeroed {
		clear(buf)
	}
	return buf, nil
}

// reserve finds a block of at least 1<<shift bytes.
func reserve(shift int) (_ *Arena, offset int, zeroed bool, _ error) {
	mu.Lock()
	defer mu.Unlock()
	list := all()
	for _, a := range list {
		if offset, ok := a.take(shift); ok {
			return a, offset, 1<<shift >= largeBlock && a.discard(offset, 1<<shift), nil
		}
	}
	arenaShift := max(shift, min(firstArenaShift+len(list), lastArenaShift))
	unitShift := max(minUnitShift, arenaShift-maxUnitsShift)
	memory, fd, err := Create("gords-arena", 1<<arenaShift)
	if err != nil {
		return nil, 0, false, err
	}
	a := &Arena{
		ID: uint32(len(list) + 1), Descriptor: fd,
		memory: memory, unitShift: unitShift, blocks: newBuddy(arenaShift - unitShift),
	}
	list = append(list, a)
	arenas.Store(&list)
	offset, _ = a.take(shift)
	return a, offset, true, nil
}

func (a *Arena) take(shift int) (offset int, ok bool) {
	unit, ok := a.blocks.take(max(shift-a.unitShift, 0))
	return unit << a.unitShift, ok
}

// Free takes back a buffer, which must start where [Alloc]'s did.
func Free(buf []byte) error {
	a, offset, ok := Find(buf)
	if !ok {
		return fmt.Errorf("free a buffer that is not from the allocator: %w", unix.EINVAL)
	}
	mu.Lock()
	defer mu.Unlock()
	order := 0
	if ok = offset%(1<<a.unitShift) == 0; ok {
		order, ok = a.blocks.give(offset >> a.unitShift)
	}
	if !ok {
		return fmt.Errorf("free a buffer twice, or from its middle: %w", unix.EINVAL)
	}
	// The first arena keeps its pages, or a program with one buffer would fault
	// them in for each use.
	if size := 1 << (order + a.unitShift); a.ID > 1 && a.blocks.empty() {
		a.discard(0, len(a.memory))
	} else if size >= largeBlock {
		a.discard(offset, size)
	}
	return nil
}

// discard zeroes a range by giving its pages back, and reports whether it could.
func (a *Arena) discard(offset, size int) bool {
	const punch = unix.FALLOC_FL_PUNCH_HOLE | unix.FALLOC_FL_KEEP_SIZE
	return !a.held && unix.Fallocate(a.Descriptor, punch, int64(offset), int64(size)) == nil
}

// Hold returns all of the arena's memory, and promises that its pages are never
// given back from now on. A registration that outlives one buffer needs that, or
// it would go on pointing at pages that the arena no longer has.
func (a *Arena) Hold() []byte {
	mu.Lock()
	defer mu.Unlock()
	a.held = true
	return a.memory
}

// Size returns the arena's size in bytes.
func (a *Arena) Size() int { return len(a.memory) }

// Find returns the arena that holds buf, and buf's offset in it. It takes no lock.
func Find(buf []byte) (a *Arena, offset int, ok bool) {
	if cap(buf) == 0 {
		return nil, 0, false
	}
	for _, a := range all() {
		if distance := address(buf) - address(a.memory); distance < uintptr(len(a.memory)) {
			return a, int(distance), true
		}
	}
	return nil, 0, false
}

func address(buf []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(buf))) }
