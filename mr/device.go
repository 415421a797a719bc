package mr

import (
	"errors"
	"fmt"
	"math"
	"os"
	"syscall"
	"unsafe"
)

const (
	domainBits = 4
	// addressBits is the part of a cookie's offset below the domain.
	addressBits = 32 - domainBits
	// maxKeyAttempts bounds the search for a device key that is not taken.
	maxKeyAttempts = 64
)

// device is the table's view of its registrar.
type device struct {
	registrar Registrar
	domain    uint8 // kept while there is no registrar, so that the next one differs
	held      int   // registrations that are open
	grants    int   // what it claims to hold, or held when it last refused
	nextPage  int
}

// SetRegistrar makes r the source of new keys; nil selects keys made in
// software. The former device's registrations are closed, but their regions stay
// alive for [Table.Resolve].
func (t *Table) SetRegistrar(r Registrar) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.flush()
	var users [1 << domainBits]int
	for slot := range t.pool.slots {
		if region := &t.pool.slots[slot]; region.state == live {
			_ = t.device.drop(region) // only a device that is gone fails
			users[region.cookie.Domain()]++
		}
	}
	if r == nil {
		t.device = device{domain: t.device.domain}
		return
	}

	users[0], users[t.device.domain] = math.MaxInt, math.MaxInt
	var domain int
	for _, candidate := range t.random.Perm(len(users)) {
		if users[candidate] < users[domain] {
			domain = candidate
		}
	}
	t.device = device{
		registrar: r,
		domain:    uint8(domain),
		grants:    max(r.MaxRegions(), 0),
		nextPage:  t.random.IntN(1 << addressBits / os.Getpagesize()),
	}
}

// Domain returns the [Cookie.Domain] of the keys that the present device holds,
// or zero if there is no device.
func (t *Table) Domain() uint8 {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.device.registrar == nil {
		return 0
	}
	return t.device.domain
}

// nextAddress returns the address at which peers will see buf.
//
// Devices recycle keys, some after 256 uses. Successive regions therefore get
// successive addresses with a gap between them, and an old cookie whose key has
// come round again points outside the new region. The step is odd so that the
// addresses do not come round together with the keys.
func (d *device) nextAddress(buf []byte) uint32 {
	pageSize := os.Getpagesize()
	inPage := int(uintptr(unsafe.Pointer(&buf[0])) % uintptr(pageSize))
	step := ((inPage+len(buf)-1)/pageSize + 2) | 1
	if (d.nextPage+step)*pageSize > 1<<addressBits {
		d.nextPage = 0
	}
	address := d.nextPage*pageSize + inPage
	d.nextPage += step
	return uint32(d.domain)<<addressBits | uint32(address)
}

// drop closes r's registration, if it has one.
func (d *device) drop(r *region) error {
	if r.registration == nil {
		return nil
	}
	err := r.registration.Close()
	r.registration = nil
	r.pinner.Unpin()
	d.held--
	if err != nil {
		return fmt.Errorf("invalidate key %#08x: %w", r.cookie.Key(), err)
	}
	return nil
}

func (t *Table) registerOnDevice(r region) (Cookie, error) {
	r.pinner.Pin(&r.buf[0])
	address := t.device.nextAddress(r.buf)
	registration, err := t.freshKey(r.buf, address, r.access)
	if err != nil && t.flush() {
		registration, err = t.freshKey(r.buf, address, r.access)
	}
	if err != nil {
		err = t.explainRefusal(r.buf, r.access, err)
		r.pinner.Unpin()
		return 0, err
	}
	t.device.held++
	t.device.grants = max(t.device.grants, t.device.held)
	r.registration = registration
	r.cookie = Cookie(address)<<32 | Cookie(registration.Key())
	t.index.ReplaceOrInsert(entry{r.cookie.Key(), t.pool.take(r)})
	return r.cookie, nil
}

// freshKey registers buf under a key that no other region has. The device knows
// nothing of keys made in software or by its predecessor. One that collides is
// held until the end, or the device might hand it out again.
func (t *Table) freshKey(buf []byte, address uint32, access Access) (Registration, error) {
	var collided []Registration
	defer func() {
		for _, registration := range collided {
			_ = registration.Close()
		}
	}()
	for range maxKeyAttempts {
		registration, err := t.device.registrar.Register(buf, uint64(address), access)
		if err != nil {
			return nil, err
		}
		if key := registration.Key(); key != 0 && !t.index.Has(entry{key: key}) {
			return registration, nil
		}
		collided = append(collided, registration)
	}
	return nil, fmt.Errorf("%w (the device offers only keys that older regions have; free those)", ErrPoolFull)
}

// explainRefusal finds out what the device lacks. Drivers say ENOMEM both for
// locked memory and for regions, so it tries again with a single byte.
func (t *Table) explainRefusal(buf []byte, access Access, err error) error {
	size, d := len(buf), &t.device
	if errors.Is(err, ErrPoolFull) {
		t.pool.classOf(size).exhausted++
		return fmt.Errorf("register %d bytes: %w", size, err)
	}
	if !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.ENOSPC) && !errors.Is(err, syscall.EPERM) {
		return fmt.Errorf("register %d bytes with the device, which holds %d regions: %w", size, d.held, err)
	}

	probe, probeErr := d.registrar.Register(buf[:1], uint64(d.nextAddress(buf[:1])), access)
	if probeErr == nil {
		_ = probe.Close()
	}
	memory := readLockedMemory()
	if probeErr == nil || memory.exhausted() || errors.Is(err, syscall.EPERM) {
		return fmt.Errorf("register %d bytes beside %d in regions: %w (%v; raise ulimit -l, "+
			"or the limit that a service manager or container sets, such as LimitMEMLOCK)", size, t.pool.bytes(), err, memory)
	}

	d.grants = d.held
	t.pool.classOf(size).exhausted++
	if d.held == 0 {
		return fmt.Errorf("register %d bytes: %w (the device claims %d regions and grants none, and %v; "+
			"stop its other users or use TCP)", size, err, d.registrar.MaxRegions(), memory)
	}
	return fmt.Errorf("register %d bytes: %w (the device claims %d regions and grants %d; free some)",
		size, ErrPoolFull, d.registrar.MaxRegions(), d.held)
}
