package mr

import (
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"sync"
	"syscall"
)

const (
	domainBits = 4
	// addressBits is the part of a cookie's offset below the domain.
	addressBits = 32 - domainBits
	// maxDeviceRegion leaves a region at least 4,096 addresses to choose from.
	maxDeviceRegion = addressSpace - 16<<20
	// maxKeyAttempts bounds the search for an acceptable key. After one that has
	// failed, the next searchPause regions do not ask the device.
	maxKeyAttempts, searchPause = 64, 1024
)

// errDeviceChanged makes a registration start again.
var errDeviceChanged = errors.New("the device was replaced")

// device is the table's view of its registrar.
type device struct {
	registrar Registrar
	domain    uint8
	claims    int            // how many regions it says that it can hold
	requests  sync.WaitGroup // registrations in progress

	// The table's lock guards the rest.
	held   int // keys that are open
	grants int // claims, or held when it last refused
	pause  int // regions that are still to get their keys in software
	warned bool
}

// deviceKey is a key that a device holds for the region in a slot.
type deviceKey struct {
	device       *device
	registration Registration
	window       Window // in place of that
	slot         uint32
	spent        bool // the table's lock guards it
	pinner       runtime.Pinner
	closed       sync.Once
	err          error // of closing
}

// SetRegistrar makes r the source of new keys; nil selects keys made in
// software. The former device's registrations are closed when it returns, but
// their regions stay alive for [Table.Resolve].
func (t *Table) SetRegistrar(r Registrar) {
	var next *device
	if r != nil {
		claims := max(r.MaxRegions(), 0)
		next = &device{registrar: r, claims: claims, grants: claims}
	}
	t.mu.Lock()
	t.trust.registrar = r
	t.mu.Unlock()
	if r != nil {
		r.SetTrust(t.trusts)
	}
	former, keys := t.replaceDevice(next)
	t.invalidateAll(keys)
	if former != nil {
		former.requests.Wait()
	}
}

// replaceDevice returns the former device, and all keys that devices hold.
func (t *Table) replaceDevice(next *device) (former *device, keys []*deviceKey) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.condemnDirty()
	var users [1 << domainBits]int
	for slot := range t.pool.slots {
		r := &t.pool.slots[slot]
		if r.key != nil {
			keys = append(keys, r.key)
		}
		users[r.cookie.Domain()]++
	}
	former, t.device = t.device, next
	if next == nil {
		return former, keys
	}

	users[0], users[t.domain] = math.MaxInt, math.MaxInt
	var domain int
	for _, candidate := range t.random.Perm(len(users)) {
		if users[candidate] < users[domain] {
			domain = candidate
		}
	}
	t.domain = uint8(domain)
	next.domain = t.domain
	return former, keys
}

// Domain returns the [Cookie.Domain] of the keys that the present device holds,
// or zero if there is no device.
func (t *Table) Domain() uint8 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.device == nil {
		return 0
	}
	return t.device.domain
}

func offsetInPage(buf []byte) int { return int(addressOf(buf) % uintptr(os.Getpagesize())) }

// suitsDevice reports whether a device would have work to do for r, and a
// cookie has addresses for all of it.
func (r *region) suitsDevice() bool {
	return r.access&deviceRights != 0 && len(r.buf) <= maxDeviceRegion
}

// request is a registration that a device is yet to carry out.
type request struct {
	device *device
	slot   uint32
	buf    []byte
	access Access
	// useOnce regions may get a window.
	useOnce bool
}

// newRequest needs the table's lock. The request must go to registerOnDevice.
func (d *device) newRequest(slot uint32, r region) request {
	d.requests.Add(1)
	return request{d, slot, r.buf, r.access & deviceRights, r.useOnce}
}

// registerOnDevice makes a reserved region live, or else clean.
func (t *Table) registerOnDevice(q request) (Cookie, error) {
	defer q.device.requests.Done()
	key := &deviceKey{device: q.device, slot: q.slot}
	if q.useOnce {
		cookie := t.openWindow(q, key)
		if cookie != 0 {
			return cookie, nil
		}
	}
	key.pinner.Pin(&q.buf[0])
	cookie, err := t.findFreshKey(q, key)
	if err == nil {
		return cookie, nil
	}
	key.pinner.Unpin()
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pool.recycle(q.slot)
	if t.device != q.device {
		return 0, errDeviceChanged
	}
	return 0, err
}

// openWindow returns zero if the region has to be registered.
func (t *Table) openWindow(q request, key *deviceKey) Cookie {
	window := q.device.registrar.OpenWindow(q.buf, uint64(t.nextAddress(q)), q.access, t.isUnused)
	if window == nil {
		return 0
	}
	key.window = window
	cookie := Cookie(window.Address())<<32 | Cookie(window.Key())
	v, err := t.adopt(key, cookie)
	if err == nil && v == accept {
		return cookie
	}
	key.window = nil
	_ = window.Close(false) // only a device that is gone fails
	return 0
}

// isUnused reports whether a key suits a region at any address.
func (t *Table) isUnused(key uint32) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.withKey(key) == nil && !t.history.remembers(key)
}

// findFreshKey registers until it gets a key that no other region has, and that no
// old cookie could use. One that is taken is held until the end, or the device might
// hand it out again.
func (t *Table) findFreshKey(q request, key *deviceKey) (Cookie, error) {
	var unused []Registration
	defer func() {
		for _, registration := range unused {
			_ = registration.Close()
		}
	}()
	for attempts := 0; attempts < maxKeyAttempts; {
		address := t.nextAddress(q)
		registration, err := q.device.registrar.Register(q.buf, uint64(address), q.access)
		if err != nil {
			return 0, err
		}
		key.registration = registration
		cookie := Cookie(address)<<32 | Cookie(registration.Key())
		v, err := t.adopt(key, cookie)
		switch {
		case err != nil:
			unused = append(unused, registration)
			return 0, err
		case v == accept:
			return cookie, nil
		case v == taken:
			unused = append(unused, registration)
			attempts++
		case v == tryLower:
			_ = registration.Close()
			attempts++
		default:
			kept := t.setAside(registration, v == setAsideForGood)
			if !kept {
				attempts++
			}
		}
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.pauseDevice(q.device)
	return 0, ErrDeclined
}

// nextAddress returns the address at which peers will see a region.
func (t *Table) nextAddress(q request) uint32 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return uint32(q.device.domain)<<addressBits | t.history.place(q.buf, t.random)
}

func (t *Table) setAside(registration Registration, forGood bool) bool {
	kept := registration.SetAside(forGood)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.history.forgive(registration.Key(), kept)
	return kept
}

// takesRegion reports whether there is a device to ask for the next key. It needs mu.
func (t *Table) takesRegion() bool {
	switch d := t.device; {
	case d == nil:
	case len(t.history.unspent) >= maxUnspent:
		t.pauseDevice(d)
	case d.pause > 0:
		d.pause--
	default:
		return true
	}
	return false
}

// pauseDevice needs mu.
func (t *Table) pauseDevice(d *device) {
	if !d.warned {
		t.config.Logger.Warn("the RDMA device has no key left that an old cookie could not use, so keys are made in software, " +
			"which serves no kernel peer; raise ulimit -l, let use-once regions be spent, or restart the node")
	}
	d.pause, d.warned = searchPause, true
}

// adopt gives a reserved region its key, if that is acceptable.
func (t *Table) adopt(key *deviceKey, cookie Cookie) (verdict, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	d, r := key.device, &t.pool.slots[key.slot]
	if t.device != d {
		return taken, errDeviceChanged
	}
	v := t.history.judge(cookie.Key(), cookie.Offset()%addressSpace, uint32(len(r.buf)), r.useOnce)
	if v != accept {
		return v, nil
	}
	published := t.publish(key.slot, cookie)
	if !published {
		return taken, nil
	}
	r.key = key
	d.held++
	d.grants = max(d.grants, d.held)
	return accept, nil
}

// explainRefusal counts and describes a failure to register r, which is d's
// unless it is ErrPoolFull.
func (t *Table) explainRefusal(d *device, r region, err error) error {
	size := r.size
	noRoom := errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.ENOSPC)
	lacksMemory := errors.Is(err, syscall.EPERM)
	var memory lockedMemory
	if noRoom || lacksMemory {
		memory = readLockedMemory()
		// Drivers say ENOMEM both for locked memory and for regions.
		lacksMemory = lacksMemory || memory.exhausted() || t.grantsOneByte(d, r)
	}

	t.mu.Lock()
	defer t.mu.Unlock()
	switch {
	case errors.Is(err, ErrPoolFull):
		t.pool.classOf(size).exhausted++
		return fmt.Errorf("register %d bytes: %w", size, err)
	case lacksMemory:
		return fmt.Errorf("register %d bytes beside %d in regions: %w (%v; raise ulimit -l, "+
			"or the limit that a service manager or container sets, such as LimitMEMLOCK)", size, t.pool.bytes(), err, memory)
	case !noRoom:
		return fmt.Errorf("register %d bytes with the device, which holds %d regions: %w", size, d.held, err)
	}
	d.grants = d.held
	t.pool.classOf(size).exhausted++
	if d.held == 0 {
		return fmt.Errorf("register %d bytes: %w (the device claims %d regions and grants none, and %v; "+
			"stop its other users or use TCP)", size, err, d.claims, memory)
	}
	return fmt.Errorf("register %d bytes: %w (the device claims %d regions and grants %d; free some)",
		size, ErrPoolFull, d.claims, d.held)
}

func (t *Table) grantsOneByte(d *device, r region) bool {
	r.buf = r.buf[:1]
	t.mu.Lock()
	if t.device != d {
		t.mu.Unlock()
		return false
	}
	q := d.newRequest(0, r)
	t.mu.Unlock()
	defer d.requests.Done()

	var pinner runtime.Pinner
	pinner.Pin(&q.buf[0])
	defer pinner.Unpin()
	probe, err := d.registrar.Register(q.buf, uint64(offsetInPage(q.buf)), 0) // no cookie opens it
	if err == nil {
		_ = probe.Close()
	}
	return err == nil
}
