//go:build linux && !gords_portable

package ib

// A program that lends the same buffer for one request after another would have it pinned
// and registered each time. So when a large buffer of the allocator comes again, it stays
// registered with no rights for peers, as a backing, and each use gets a key from a memory
// window. That takes one request to open and one to close, and no command.
//
// A window has few keys, and a backing only one address. So a window that has been through
// its keys rests, which keeps a spent key dead for as long as setting it aside would.

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/mr"
)

const (
	// minWindowed is the size from which registered regions use up their addresses, and so
	// may repeat a spent cookie, within windowRest of them.
	minWindowed = 256 << 10
	// windowRest is how many keys other windows give while one rests.
	windowRest = 1 << 17
	maxWindows = 4096
	maxBacked  = 256 << 20
	// maxSeen is how many buffers are remembered, to tell those that come again.
	maxSeen = maxBacked / minWindowed
	// backingLife is how long a backing stays unused, at least, before it is dropped.
	backingLife = 5 * time.Second
)

// extent identifies a buffer.
type extent struct {
	start uint64
	size  int
}

// backing is the registration of exactly one buffer, since Soft-RoCE holds an access against
// the region and not the window. It serves one window at a time.
type backing struct {
	extent
	region  region
	address uint64 // for peers
	freedAt time.Time
}

type window struct {
	verbs.Window
	binds int    // since it last rested
	wakes uint64 // the value of windows.opened at which its rest ends
}

// windows has the windows and backings of a device.
type windows struct {
	domain   *domain
	counters *counters
	binder   binder
	limit    int // of bytes
	rest     uint64
	dropping sync.WaitGroup

	mu       sync.Mutex // never held while the device works
	seen     map[extent]bool
	free     []*backing // the longest unused first
	bytes    int        // of all backings
	ready    []*window
	resting  []*window // the first to wake first
	count    int       // of all windows
	opened   uint64
	trimming bool // a call of trim is to come
	stopped  bool
}

// newWindows lets backings have an eighth of the locked memory and of the regions.
func newWindows(s *service) *windows {
	limits := s.domain.attributes
	return &windows{
		domain: s.domain, counters: s.counters, binder: binder{service: s}, rest: windowRest, seen: map[extent]bool{},
		limit: int(min(maxBacked, limits.LockedMemory/8, uint64(limits.MaxRegions/8)*minWindowed)),
	}
}

// open implements [mr.Registrar.OpenWindow].
func (ws *windows) open(buf []byte, iova uint64, rights verbs.Access, unused func(uint32) bool) mr.Window {
	if len(buf) < minWindowed {
		return nil
	}
	home, _, allocated := arena.Find(buf)
	if !allocated {
		return nil
	}
	held := ws.domain.hold()
	if !held {
		return nil
	}
	o := &opening{windows: ws, backing: ws.takeBacking(home, buf, iova)}
	if o.backing != nil {
		o.window = ws.takeWindow(o.backing, unused)
	}
	if o.window == nil {
		ws.putBacking(o.backing)
		_ = ws.domain.release()
		return nil
	}
	err := ws.bind(o.window, verbs.Binding{Region: o.backing.region.Region, Address: o.backing.address, Size: len(buf), Access: rights})
	if err != nil {
		_ = errors.Join(ws.closeWindow(o.window), ws.closeBacking(o.backing), ws.domain.release())
		return nil
	}
	o.key = o.window.Key()
	ws.counters.add(windowsOpened, 1)
	return o
}

func (ws *windows) bind(w *window, to verbs.Binding) error {
	w.binds++
	return ws.binder.bind(w.Window, to)
}

func (ws *windows) unbind(w *window, b *backing) error {
	return ws.bind(w, verbs.Binding{Region: b.region.Region})
}

// takeBacking returns nil if buf is not worth one, or cannot have one.
func (ws *windows) takeBacking(home *arena.Arena, buf []byte, iova uint64) *backing {
	b, isNew := ws.reserveBacking(extent{verbs.Address(buf), len(buf)})
	if !isNew {
		return b
	}
	home.Hold()
	registered, err := ws.domain.register(buf, iova, verbs.LocalWrite|verbs.Bindable)
	if err != nil {
		ws.forgetBacking(b)
		return nil
	}
	b.region, b.address = registered, iova
	return b
}

// reserveBacking returns a free one, or a new one that is yet to be registered, or nil.
func (ws *windows) reserveBacking(e extent) (_ *backing, isNew bool) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	i := slices.IndexFunc(ws.free, func(b *backing) bool { return b.extent == e })
	if i < 0 && !ws.seen[e] {
		if len(ws.seen) == maxSeen {
			clear(ws.seen)
		}
		ws.seen[e] = true
		return nil, false
	}
	canBind := ws.binder.ready()
	switch {
	case !canBind || i < 0 && ws.bytes+e.size > ws.limit:
		return nil, false
	case i < 0:
		ws.bytes += e.size
		return &backing{extent: e}, true
	}
	b := ws.free[i]
	ws.free = slices.Delete(ws.free, i, i+1)
	return b, false
}

// putBacking keeps one that no window opens. It ignores nil.
func (ws *windows) putBacking(b *backing) {
	if b == nil {
		return
	}
	ws.mu.Lock()
	stopped := ws.stopped
	if !stopped {
		b.freedAt = time.Now()
		ws.free = append(ws.free, b)
		ws.trimLater()
	}
	ws.mu.Unlock()
	if stopped {
		_ = ws.closeBacking(b) // only a device that is gone fails
	}
}

func (ws *windows) forgetBacking(b *backing) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.bytes -= b.size
	delete(ws.seen, b.extent)
}

func (ws *windows) closeBacking(b *backing) error {
	defer ws.forgetBacking(b)
	return b.region.Close()
}

// trimLater needs the lock.
func (ws *windows) trimLater() {
	if !ws.trimming && len(ws.free) > 0 {
		ws.trimming = true
		time.AfterFunc(backingLife, ws.trim)
	}
}

func (ws *windows) trim() {
	ws.dropBackings(backingLife)
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.trimming = false
	ws.trimLater()
}

// dropBackings closes those that have been free for so long, and reports whether there were any.
func (ws *windows) dropBackings(age time.Duration) bool {
	ws.mu.Lock()
	var old []*backing
	for len(ws.free) > 0 && time.Since(ws.free[0].freedAt) >= age {
		old = append(old, ws.free[0])
		ws.free = ws.free[1:]
		ws.dropping.Add(1)
	}
	ws.mu.Unlock()
	for _, b := range old {
		_ = ws.closeBacking(b) // only a device that is gone fails
		ws.dropping.Done()
	}
	return len(old) > 0
}

// takeWindow returns one whose next key is unused, or nil. It passes over the other keys
// by binds that open nothing.
func (ws *windows) takeWindow(b *backing, unused func(uint32) bool) *window {
	for range verbs.WindowKeys {
		w := ws.nextWindow()
		if w == nil || unused(verbs.NextKey(w.Key())) {
			return w
		}
		err := ws.unbind(w, b)
		if err != nil {
			_ = ws.closeWindow(w)
			return nil
		}
		ws.putWindow(w)
	}
	return nil
}

// nextWindow returns nil if the device has no more.
func (ws *windows) nextWindow() *window {
	w, isNew := ws.reserveWindow()
	if !isNew {
		return w
	}
	made, err := ws.domain.device.NewWindow()
	if err != nil {
		ws.forgetWindow()
		return nil
	}
	w.Window = made
	return w
}

// reserveWindow returns a free one, or a new one that is yet to be made, or nil.
func (ws *windows) reserveWindow() (w *window, isNew bool) {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.opened++
	switch last := len(ws.ready) - 1; {
	case last >= 0:
		w = ws.ready[last]
		ws.ready = ws.ready[:last]
	case len(ws.resting) > 0 && ws.resting[0].wakes <= ws.opened:
		w = ws.resting[0]
		ws.resting = ws.resting[1:]
	case ws.count < maxWindows:
		ws.count++
		return new(window), true
	}
	return w, false
}

// putWindow keeps one that opens nothing.
func (ws *windows) putWindow(w *window) {
	ws.mu.Lock()
	stopped := ws.stopped
	switch {
	case stopped:
	case w.binds+2 <= verbs.WindowKeys:
		ws.ready = append(ws.ready, w)
	default:
		w.binds, w.wakes = 0, ws.opened+ws.rest
		ws.resting = append(ws.resting, w)
	}
	ws.mu.Unlock()
	if stopped {
		_ = ws.closeWindow(w) // only a device that is gone fails
	}
}

func (ws *windows) forgetWindow() {
	ws.mu.Lock()
	defer ws.mu.Unlock()
	ws.count--
}

func (ws *windows) closeWindow(w *window) error {
	defer ws.forgetWindow()
	return w.Close()
}

// stop closes what is free, and has the rest closed when it comes back.
func (ws *windows) stop() {
	ws.binder.stop()
	ws.mu.Lock()
	ws.stopped = true
	free := slices.Concat(ws.ready, ws.resting)
	ws.ready, ws.resting = nil, nil
	ws.mu.Unlock()
	for _, w := range free {
		_ = ws.closeWindow(w) // only a device that is gone fails
	}
	ws.dropBackings(0)
	ws.dropping.Wait()
}

// opening is an [mr.Window]. It holds the domain.
type opening struct {
	windows *windows
	window  *window
	backing *backing
	key     uint32
}

func (o *opening) Key() uint32     { return o.key }
func (o *opening) Address() uint64 { return o.backing.address }

func (o *opening) Close(spent bool) error {
	ws := o.windows
	err := ws.unbind(o.window, o.backing)
	unbound := err == nil
	if unbound {
		ws.putWindow(o.window)
	} else {
		err = ws.closeWindow(o.window)
	}
	if unbound && spent {
		ws.putBacking(o.backing)
	} else {
		err = errors.Join(err, ws.closeBacking(o.backing))
	}
	return errors.Join(err, ws.domain.release())
}
