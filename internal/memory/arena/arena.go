// Package arena allocates memory that is off the Go heap and can be shared with
// another process.
//
// Memory comes from arenas: sparse, sealed memory files that are closed on
// exec. An arena is never unmapped, so a buffer that is freed too early is a
// mistake of its user but crashes no node. Idle pages go back to the system.
//
// A [Lender] is the record of the memory that a socket has lent for RDMA. It stops
// [Free] from reusing that, carries out operations on what the node cannot reach, and
// lets the program take memory back from a node in another process without its help.
package arena

import (
	"fmt"
	"math/bits"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"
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
	// forCopies means that it holds only the copies of loans, and no buffer of the program.
	forCopies bool
	// private lists the pages that no longer show the file, in order. It is written with mu.
	private atomic.Pointer[[]span]

	// These are guarded by mu.
	blocks buddy
	held   bool
	// parts and freed are keyed by a block's offset. A block is freed, and not yet
	// given back, while a node may be using a revoked loan of it.
	parts map[int]*part
	freed map[int]bool
	// file is a second mapping, which shows the file under private pages too.
	file []byte
}

var (
	mu     sync.Mutex // guards the blocks and parts of all arenas
	arenas atomic.Pointer[[]*Arena]
)

func all() []*Arena {
	if list := arenas.Load(); list != nil {
		return *list
	}
	return nil
}

// Alloc returns size zeroed bytes. A buffer of a page or more starts on a page.
func Alloc(size int) ([]byte, error) { return alloc(size, false) }

func alloc(size int, forCopies bool) ([]byte, error) {
	if size <= 0 || size > maxSize {
		return nil, fmt.Errorf("allocate %d bytes: %w (ask for 1 to %d)", size, syscall.EINVAL, maxSize)
	}
	a, offset, zeroed, err := reserve(bits.Len(uint(size-1)), forCopies)
	if err != nil {
		return nil, err
	}
	buf := a.memory[offset : offset+size : offset+size]
	if !zeroed && !forCopies { // a copy is not touched until it is filled
		clear(buf)
	}
	return buf, nil
}

// reserve finds a block of at least 1<<shift bytes.
func reserve(shift int, forCopies bool) (_ *Arena, offset int, zeroed bool, _ error) {
	mu.Lock()
	defer mu.Unlock()
	list, alike := all(), 0
	for _, a := range list {
		if a.forCopies != forCopies {
			continue
		}
		if offset, ok := a.take(shift); ok {
			shared := a.reshare(span{offset, offset + 1<<shift})
			return a, offset, shared && 1<<shift >= largeBlock && a.discard(offset, 1<<shift), nil
		}
		alike++
	}
	arenaShift := max(shift, min(firstArenaShift+alike, lastArenaShift))
	unitShift := max(minUnitShift, arenaShift-maxUnitsShift)
	memory, fd, err := Create("gords-arena", 1<<arenaShift)
	if err != nil {
		return nil, 0, false, err
	}
	a := &Arena{
		ID: uint32(len(list) + 1), Descriptor: fd,
		memory: memory, unitShift: unitShift, blocks: newBuddy(arenaShift - unitShift),
		forCopies: forCopies, parts: map[int]*part{}, freed: map[int]bool{},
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

// Free takes back a buffer, which must start where [Alloc]'s did. It first
// recalls the buffer's loans, and fails with EBUSY if one remains.
func Free(buf []byte) error {
	a, offset, ok := locate(buf)
	if !ok {
		return fmt.Errorf("free a buffer that is not from the allocator: %w", syscall.EINVAL)
	}
	for recalled := 0; ; recalled++ {
		loans, err := a.freeUnlessLent(offset)
		if len(loans) == 0 {
			return err
		}
		// Operations come first, so that a Free which fails has ended no region.
		if recalled == 2 || recalled == 1 && !loans[0].region {
			return fmt.Errorf("free a buffer that an RDMA operation is using: %w "+
				"(wait for its call or notification, or Flush or Close its socket)", syscall.EBUSY)
		}
		for _, loan := range loans {
			loan.do()
		}
	}
}

// freeUnlessLent frees a block, or returns the loans of its operations or, if it
// has none, of its regions.
func (a *Arena) freeUnlessLent(offset int) ([]recall, error) {
	mu.Lock()
	defer mu.Unlock()
	if start, ok := a.blockAt(offset); !ok || start != offset {
		return nil, fmt.Errorf("free a buffer twice, or from its middle: %w", syscall.EINVAL)
	}
	var regions, operations []recall
	for p := a.parts[offset]; p != nil; p = p.next {
		switch l := p.loan; {
		case l.revoked:
		case l.isRegion:
			regions = append(regions, recall{lender: l.lender, region: true, cookie: l.cookie})
		case !slices.Contains(operations, recall{lender: l.lender}):
			operations = append(operations, recall{lender: l.lender})
		}
	}
	switch {
	case operations != nil:
		return operations, nil
	case regions != nil:
		return regions, nil
	case a.parts[offset] != nil:
		a.freed[offset] = true
	default:
		a.give(offset)
	}
	return nil, nil
}

// blockAt returns the start of the allocated block that holds offset. It needs mu.
func (a *Arena) blockAt(offset int) (start int, ok bool) {
	unit, ok := a.blocks.find(offset >> a.unitShift)
	return unit << a.unitShift, ok && !a.freed[unit<<a.unitShift]
}

// give makes an allocated block available again. It needs mu.
func (a *Arena) give(offset int) {
	order, _ := a.blocks.give(offset >> a.unitShift)
	size := 1 << (order + a.unitShift)
	a.reshare(span{offset, offset + size})
	// The smallest arenas keep their pages, or a program with one buffer would
	// fault them in for each use.
	if len(a.memory) > 1<<firstArenaShift && a.blocks.empty() {
		a.discard(0, len(a.memory))
	} else if size >= largeBlock {
		a.discard(offset, size)
	}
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

// Find returns the arena whose file holds buf, and buf's offset in it. Memory
// that [Lender.RevokeRegion] has made private is in none. It takes no lock.
func Find(buf []byte) (a *Arena, offset int, ok bool) {
	if a, offset, ok = locate(buf); !ok || !a.shares(span{offset, offset + len(buf)}) {
		return nil, 0, false
	}
	return a, offset, true
}

// Holds reports whether buf is the allocator's memory. It takes no lock.
func Holds(buf []byte) bool {
	_, _, ok := locate(buf)
	return ok && len(buf) > 0
}

// locate is Find for private memory too.
func locate(buf []byte) (a *Arena, offset int, ok bool) {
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
