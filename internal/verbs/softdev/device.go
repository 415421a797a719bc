package softdev

import (
	"cmp"
	"fmt"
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
	removed chan struct{}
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
	if err := a.called(CallOpen, netip.Addr{}); err != nil {
		return nil, err
	}
	a.lock()
	defer a.unlock()
	root := &resource{Adapter: a}
	return &device{root.child("device", &a.usage.Devices), a.removed}, nil
}

// enter starts a call that creates something. On success the lock is held.
func (d *device) enter(call Call, peer netip.Addr) error {
	if err := d.called(call, peer); err != nil {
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
		MaxWork:      cmp.Or(d.limits.ClaimedWork, d.limits.Work, 1<<14),
		MaxRegions:   cmp.Or(d.limits.ClaimedRegions, d.limits.Regions, 1<<20),
		LockedMemory: cmp.Or(d.limits.LockedMemory, verbs.Unlimited),
	}
}

func (d *device) Removed() <-chan struct{} { return d.removed }

func (d *device) Close() error {
	d.lock()
	defer d.unlock()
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
	d.nextKey++
	r := &region{d.child("region", &d.usage.Regions), d, d.nextKey, buf, iova, access, pinned}
	d.regions[r.key] = r
	d.usage.Pinned += pinned
	d.stats.Registrations++
	return r, nil
}

func (r *region) LocalKey() uint32  { return r.key }
func (r *region) RemoteKey() uint32 { return r.key }

func (r *region) Close() error {
	r.lock()
	defer r.unlock()
	if err := r.release(); err != nil {
		return err
	}
	delete(r.regions, r.key)
	r.usage.Pinned -= r.pinned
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
	return r.buf[start:][:size]
}
