package mr

import (
	"net/netip"
	"os"
	"sync"
	"syscall"
	"unsafe"
)

// fakeDevice always hands out its lowest free key, the worst case for stale cookies.
type fakeDevice struct {
	claims, grants, maxBytes int
	// command, if set, runs at the start of each command.
	command func()

	mu    sync.Mutex
	open  map[uint32]*fakeKey
	bytes int
	// rotate makes it cycle through 256 keys instead, as real devices do.
	rotate bool
	turn   uint32
	// aside is the keys that it keeps out of use.
	aside map[uint32]bool
	first uint32 // no key up to this one is free
}

type fakeKey struct {
	device *fakeDevice
	key    uint32
	buf    []byte
	iova   uint64
}

func newFakeDevice() *fakeDevice {
	return &fakeDevice{claims: 1 << 20, grants: 1 << 20, maxBytes: 1 << 40, open: map[uint32]*fakeKey{}, aside: map[uint32]bool{}}
}

func (d *fakeDevice) MaxRegions() int { return d.claims }

func (d *fakeDevice) ReuseDistance() int             { return 0 }
func (d *fakeDevice) SetTrust(func(netip.Addr) bool) {}
func (d *fakeDevice) Admit(netip.Addr)               {}

func (*fakeDevice) OpenWindow([]byte, uint64, Access, func(uint32) bool) Window { return nil }

func (d *fakeDevice) Register(buf []byte, iova uint64, access Access) (Registration, error) {
	if access&RemoteAtomic != 0 {
		panic("a device was given the atomic right")
	}
	if d.command != nil {
		d.command()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if page := uint64(os.Getpagesize()); iova%page != uint64(uintptr(unsafe.Pointer(&buf[0])))%page {
		return nil, syscall.EINVAL
	}
	if len(d.open) >= d.grants || d.bytes+len(buf) > d.maxBytes {
		return nil, syscall.ENOMEM
	}
	for d.aside[d.first+1] {
		d.first++
	}
	k := &fakeKey{device: d, key: d.first + 1, buf: buf, iova: iova}
	if d.rotate {
		d.turn++
		k.key += d.turn % 256
	}
	for d.open[k.key] != nil || d.aside[k.key] {
		k.key++
	}
	d.open[k.key] = k
	d.bytes += len(buf)
	return k, nil
}

// reaches reports whether a peer with the cookie can touch any of size bytes.
func (d *fakeDevice) reaches(c Cookie, size int) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	k, start := d.open[c.Key()], uint64(c.Offset())
	return k != nil && start < k.iova+uint64(len(k.buf)) && k.iova < start+uint64(size)
}

func (d *fakeDevice) held() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.open)
}

func (k *fakeKey) Key() uint32 { return k.key }

func (k *fakeKey) SetAside(bool) bool {
	k.device.mu.Lock()
	k.device.aside[k.key] = true
	k.device.mu.Unlock()
	return k.Close() == nil
}

func (k *fakeKey) Close() error {
	if k.device.command != nil {
		k.device.command()
	}
	k.device.mu.Lock()
	defer k.device.mu.Unlock()
	if k.device.open[k.key] != k {
		panic("a registration was closed twice")
	}
	delete(k.device.open, k.key)
	k.device.bytes -= len(k.buf)
	return nil
}

// total sums the size classes.
func total(t *Table) Pool {
	pools := t.Pools()
	sum := pools[0]
	for _, p := range pools[1:] {
		sum.InUse += p.InUse
		sum.Dirty += p.Dirty
		sum.Peak += p.Peak
		sum.Bytes += p.Bytes
		sum.Flushes += p.Flushes
		sum.Exhausted += p.Exhausted
	}
	return sum
}

// spend is Retire and what it leaves to do.
func (t *Table) spend(owner uint16, key uint32) bool {
	spent, invalidate := t.Retire(owner, key)
	if invalidate != nil {
		invalidate()
	}
	return spent
}
