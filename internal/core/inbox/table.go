package inbox

import (
	"sync"
	"sync/atomic"

	"github.com/gords/gords/cong"
)

// Table is a node's inboxes by port, and its congestion map. Looking one up takes
// no lock.
type Table struct {
	// Changed is called, under locks, after each change of the map.
	Changed func()
	pages   [256]atomic.Pointer[[256]atomic.Pointer[Inbox]]
	version atomic.Uint64

	mu         sync.Mutex // a leaf
	congestion cong.Map
}

// At returns the inbox of a port, or nil.
func (t *Table) At(port uint16) *Inbox {
	if page := t.pages[port>>8].Load(); page != nil {
		return page[port&255].Load()
	}
	return nil
}

// Set binds a port, or with nil frees it. The caller serialises the calls.
func (t *Table) Set(port uint16, in *Inbox) {
	page := &t.pages[port>>8]
	if page.Load() == nil {
		page.Store(new([256]atomic.Pointer[Inbox]))
	}
	page.Load()[port&255].Store(in)
}

// Version counts the changes of the map.
func (t *Table) Version() uint64 { return t.version.Load() }

// AppendMap adds the wire form of the map to b, and says which version that is.
func (t *Table) AppendMap(b []byte) ([]byte, uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.congestion.Append(b), t.Version()
}

func (t *Table) setCongested(port uint16, congested bool) {
	t.mu.Lock()
	t.congestion.Set(port, congested)
	t.version.Add(1)
	t.mu.Unlock()
	t.Changed()
}
