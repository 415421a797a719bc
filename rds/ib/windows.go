//go:build linux && !gords_portable

package ib

import (
	"sync"
	"time"

	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/verbs"
)

const (
	windowSize = 1 << 20
	maxWindows = 256
	// minDirect is the size below which a copy is cheaper than a request.
	minDirect = 4096
	// windowPause is how long a failed registration is not tried again.
	windowPause = time.Second
)

// windows keeps parts of the allocator's arenas registered, so that the local
// side of a transfer needs neither a copy nor a registration. Arenas are sparse,
// so only the parts that transfers use are pinned. A window gives peers no
// rights. It cannot go stale, because a held arena keeps its pages for good.
//
// No transfer waits for a window: it is copied while that is being registered.
type windows struct {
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
func (w *windows) find(buf []byte) (key uint32, n int) {
	if len(buf) < minDirect {
		return 0, 0
	}
	a, offset, ok := arena.Find(buf)
	if !ok {
		return 0, 0
	}
	at := place{a, offset / windowSize}
	w.mu.Lock()
	defer w.mu.Unlock()
	window, ok := w.byPlace[at]
	if !ok {
		if w.mayOpen() {
			w.opening = true
			w.opener.Go(func() { w.open(at) })
		}
		return 0, 0
	}
	return window.LocalKey(), min(len(buf), windowSize-offset%windowSize)
}

// mayOpen needs the lock. Windows take at most a quarter of the locked memory and
// of the regions, and leave the rest to links and to the program.
func (w *windows) mayOpen() bool {
	limits := w.domain.attributes
	most := min(maxWindows, limits.LockedMemory/4/windowSize, uint64(limits.MaxRegions/4))
	return !w.opening && !w.stopped && uint64(len(w.byPlace)) < most && !time.Now().Before(w.resume)
}

func (w *windows) open(at place) {
	memory := at.arena.Hold()[at.index*windowSize:][:windowSize]
	window, err := w.domain.register(memory, verbs.Address(memory), verbs.LocalWrite)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.opening = false
	if err != nil {
		w.resume = time.Now().Add(windowPause)
		return
	}
	w.byPlace[at] = window
}

// stop returns when no window is being opened, or will be.
func (w *windows) stop() {
	w.mu.Lock()
	w.stopped = true
	w.mu.Unlock()
	w.opener.Wait()
}

// close is for the domain's last holder.
func (w *windows) close() {
	for _, window := range w.byPlace {
		_ = window.Close()
	}
}
