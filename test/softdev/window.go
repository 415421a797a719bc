//go:build linux && !gords_portable

package softdev

import (
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
)

// firstWindow is above the keys of all regions.
const firstWindow = 1 << 31

// window has an entry among the adapter's regions while it opens something.
type window struct {
	resource
	key    uint32
	target *region
	opened uint32 // the key of that entry
}

func (d *device) NewWindow() (verbs.Window, error) {
	err := d.enter(CallNewWindow, netip.Addr{})
	if err != nil {
		return nil, err
	}
	defer d.unlock()
	d.nextWindow += verbs.WindowKeys
	return &window{resource: d.child("window", &d.usage.Windows), key: firstWindow + d.nextWindow}, nil
}

func (w *window) Key() uint32 { return w.key }

func (w *window) unbind() {
	if w.target != nil {
		w.target.children--
		w.target = nil
		delete(w.regions, w.opened)
	}
}

func (w *window) Close() error {
	_ = w.command(CallDestroy, netip.Addr{})
	w.lock()
	defer w.unlock()
	w.unbind()
	return w.release()
}

// PostBind serves only a queue pair that has no other sends.
func (q *queuePair) PostBind(target verbs.Window, b verbs.Binding) error {
	err := q.called(CallPostBind, q.sendCQ.peer)
	if err != nil {
		return err
	}
	q.lock()
	defer q.unlock()
	w, windowOK := target.(*window)
	r, regionOK := b.Region.(*region)
	switch {
	case !windowOK || !regionOK || q.peer == nil:
		return unix.EINVAL
	case w.closed || r.closed || q.sends.len() > 0:
		return q.misused("a bind of something closed, or behind other sends")
	}
	q.stats.Binds++
	w.key = verbs.NextKey(w.key)
	wasFailed := q.failed
	err = q.enqueue([]verbs.Work{{Flags: verbs.Signaled}}, &q.sends, &q.sendsUsed, q.sendSlots)
	if err == nil && !wasFailed {
		q.finishSend(w.bind(r, b))
	}
	return err
}

func (w *window) bind(r *region, b verbs.Binding) verbs.Status {
	if b.Size == 0 {
		if !w.quirks.KeepsWindowsOpen {
			w.unbind()
		}
		return verbs.Success
	}
	buf := r.device.memory(r.key, b.Address, b.Size, verbs.Bindable|verbs.LocalWrite)
	if buf == nil {
		return verbs.LocalProtection
	}
	w.unbind()
	r.children++
	w.target, w.opened = r, w.key
	w.regions[w.key] = &region{device: r.device, buf: buf, iova: b.Address, access: b.Access}
	return verbs.Success
}
