//go:build linux && !gords_portable

package ib

import (
	"sync"
	"time"

	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/verbs"
)

const (
	sectionSize = 1 << 20
	maxSections = 256
	// minDirect is the size below which a copy is cheaper than a request.
	minDirect = 4096
	// sectionPause is how long a failed registration is not tried again.
	sectionPause = time.Second
)

// sections keeps parts of the allocator's arenas registered, so that the local
// side of a transfer needs neither a copy nor a registration. Arenas are sparse,
// so only the parts that transfers use are pinned. A section gives peers no
// rights. It cannot go stale, because a held arena keeps its pages for good.
//
// No transfer waits for a section: it is copied while that is being registered.
type sections struct {
	domain *domain

	opener sync.WaitGroup

	mu      sync.Mutex // never held while the device works
	byPlace map[place]region
	opening bool // one at a time, so that a stuck device ties up one thread
	stopped bool
	resume  time.Time
}

type place struct {
	arena *arena.Arena
	index int
}

// find returns the local key for the first n bytes of buf. If n is zero, buf has
// to be copied.
func (w *sections) find(buf []byte) (key uint32, n int) {
	if len(buf) < minDirect {
		return 0, 0
	}
	a, offset, ok := arena.Find(buf)
	if !ok {
		return 0, 0
	}
	at := place{a, offset / sectionSize}
	w.mu.Lock()
	defer w.mu.Unlock()
	section, ok := w.byPlace[at]
	if !ok {
		if w.mayOpen() {
			w.opening = true
			w.opener.Go(func() { w.open(at) })
		}
		return 0, 0
	}
	return section.LocalKey(), min(len(buf), sectionSize-offset%sectionSize)
}

// mayOpen needs the lock. Sections take at most a quarter of the locked memory and
// of the regions, and leave the rest to links and to the program.
func (w *sections) mayOpen() bool {
	limits := w.domain.attributes
	most := min(maxSections, limits.LockedMemory/4/sectionSize, uint64(limits.MaxRegions/4))
	return !w.opening && !w.stopped && uint64(len(w.byPlace)) < most && !time.Now().Before(w.resume)
}

func (w *sections) open(at place) {
	memory := at.arena.Hold()[at.index*sectionSize:][:sectionSize]
	section, err := w.domain.register(memory, verbs.Address(memory), verbs.LocalWrite)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.opening = false
	if err != nil {
		w.resume = time.Now().Add(sectionPause)
		return
	}
	w.byPlace[at] = section
}

// stop returns when no section is being opened, or will be.
func (w *sections) stop() {
	w.mu.Lock()
	w.stopped = true
	w.mu.Unlock()
	w.opener.Wait()
}

// close is for the domain's last holder.
func (w *sections) close() {
	for _, section := range w.byPlace {
		_ = section.Close()
	}
}
