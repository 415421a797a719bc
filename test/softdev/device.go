//go:build linux && !gords_portable

package softdev

import (
	"cmp"
	"fmt"
	"math/bits"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
)

// resource is the life cycle that everything on an adapter shares.
type resource struct {
	*Adapter
	kind     string
	count    *int // in the adapter's usage
	parent   *resource
	children int
	closed   bool
}

func (r *resource) child(kind string, count *int) resource {
	if r.closed {
		_ = r.misused(kind + " made on a closed " + r.kind)
	}
	r.children++
	*count++
	return resource{Adapter: r.Adapter, kind: kind, count: count, parent: r}
}

func (r *resource) usable() error {
	if r.closed {
		return r.misused(r.kind + " used when closed")
	}
	return nil
}

func (r *resource) release() error {
	if err := r.usable(); err != nil {
		return err
	}
	if r.children > 0 {
		return fmt.Errorf("%w: %w", r.misused(r.kind+" closed while in use"), unix.EBUSY)
	}
	r.closed = true
	*r.count--
	r.parent.children--
	return nil
}

type device struct {
	resource
	origin
	removed chan struct{}
	events  chan verbs.Event
}

// Open returns a device on the adapter of an address.
func (f *Fabric) Open(local netip.Addr) (verbs.Device, error) {
	f.mu.Lock()
	a := f.adapters[local]
	absent := a == nil || a.gone
	f.mu.Unlock()
	if absent {
		return nil, fmt.Errorf("%w: %v is on no RDMA device", verbs.ErrUnavailable, local)
	}
	if err := a.command(CallOpen, netip.Addr{}); err != nil {
		return nil, err
	}
	a.lock()
	defer a.unlock()
	root := &resource{Adapter: a}
	d := &device{resource: root.child("device", &a.usage.Devices), removed: a.removed, events: make(chan verbs.Event, 16)}
	d.origin = origin{d, local}
	a.devices[d] = struct{}{}
	return d, nil
}

type origin struct {
	device *device
	local  netip.Addr
}

func (d *device) At(local netip.Addr) (verbs.Origin, error) {
	d.lock()
	defer d.unlock()
	if d.fabric.adapters[local] != d.Adapter {
		return nil, fmt.Errorf("%w: %v is not on this device", verbs.ErrUnavailable, local)
	}
	return origin{d, local}, nil
}

// enter starts a call that creates something. On success the lock is held.
func (d *device) enter(call Call, peer netip.Addr) error {
	if err := d.command(call, peer); err != nil {
		return err
	}
	d.lock()
	if d.gone || d.removed != d.Adapter.removed {
		d.unlock()
		return verbs.ErrRemoved
	}
	return nil
}

func (d *device) Attributes() verbs.Attributes {
	d.lock()
	defer d.unlock()
	return verbs.Attributes{
		Name:         "soft0",
		Driver:       d.quirks.Driver,
		Vectors:      vectors,
		MaxWork:      cmp.Or(d.limits.ClaimedWork, d.limits.Work, 1<<14),
		MaxRegions:   cmp.Or(d.limits.ClaimedRegions, d.limits.Regions, 1<<20),
		LockedMemory: cmp.Or(d.limits.LockedMemory, verbs.Unlimited),
	}
}

func (d *device) Removed() <-chan struct{}   { return d.removed }
func (d *device) Events() <-chan verbs.Event { return d.events }

func (d *device) Close() error {
	d.lock()
	defer d.unlock()
	delete(d.devices, d)
	return d.release()
}

type region struct {
	resource
	device *device
	key    uint32
	buf    []byte
	iova   uint64
	access verbs.Access
	pinned uint64
	class  int // of size, when it was made
	skew   int // how far from its address a byte is found
}

func (d *device) Register(buf []byte, iova uint64, access verbs.Access) (verbs.Region, error) {
	if err := d.enter(CallRegister, netip.Addr{}); err != nil {
		return nil, err
	}
	defer d.unlock()
	page := uint64(os.Getpagesize())
	offset := verbs.Address(buf) % page
	pinned := (offset + uint64(len(buf)) + page - 1) / page * page
	switch {
	case len(buf) == 0, iova%page != offset, access&(verbs.RemoteWrite|verbs.LocalWrite) == verbs.RemoteWrite:
		return nil, unix.EINVAL
	case d.limits.Regions > 0 && d.usage.Regions >= d.limits.Regions,
		d.limits.LockedMemory > 0 && d.usage.Pinned+pinned > d.limits.LockedMemory:
		return nil, unix.ENOMEM
	}
	r := &region{
		resource: d.child("region", &d.usage.Regions), device: d,
		buf: buf, iova: iova, access: access, pinned: pinned, class: bits.Len64(pinned - 1),
	}
	if free := d.freeKeys[r.class]; len(free) > 0 {
		r.key, d.freeKeys[r.class] = free[len(free)-1], free[:len(free)-1]
	} else {
		d.nextKey++
		r.key = d.nextKey
	}
	if d.quirks.IgnoresIOVA {
		r.iova = verbs.Address(buf)
	}
	if d.quirks.LargePages {
		r.skew = int(iova%(2*page)) - int(verbs.Address(buf)%(2*page))
	}
	d.regions[r.key] = r
	d.usage.Pinned += pinned
	d.stats.Registrations++
	return r, nil
}

func (r *region) LocalKey() uint32  { return r.key }
func (r *region) RemoteKey() uint32 { return r.key }

func (r *region) Disable(page []byte) error {
	if err := r.device.enter(CallDisable, netip.Addr{}); err != nil {
		return err
	}
	defer r.unlock()
	if r.quirks.CannotDisable {
		return unix.EOPNOTSUPP
	}
	r.usage.Pinned += uint64(len(page)) - r.pinned
	r.buf, r.iova, r.access, r.pinned = page, verbs.Address(page), 0, uint64(len(page))
	return r.usable()
}

func (r *region) Close() error {
	_ = r.command(CallDestroy, netip.Addr{})
	r.lock()
	defer r.unlock()
	if err := r.release(); err != nil {
		return err
	}
	delete(r.regions, r.key)
	r.usage.Pinned -= r.pinned
	if r.quirks.ReissuesKeys {
		r.freeKeys[r.class] = append(r.freeKeys[r.class], r.key)
	}
	return nil
}

// memory returns the bytes that a key opens at an address, or nil.
func (d *device) memory(key uint32, address uint64, size int, need verbs.Access) []byte {
	r := d.regions[key]
	if r == nil || r.device != d || r.access&need != need || address < r.iova {
		return nil
	}
	start := address - r.iova
	if size > len(r.buf) || start > uint64(len(r.buf)-size) {
		return nil
	}
	if at := int(start) + r.skew; at >= 0 && at+size <= len(r.buf) {
		return r.buf[at:][:size]
	}
	if need == verbs.RemoteWrite {
		d.stats.StrayWrites++
	}
	return make([]byte, size) // somebody else's page
}
