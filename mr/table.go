package mr

import (
	"cmp"
	cryptorand "crypto/rand"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"syscall"
	"time"

	"github.com/google/btree"
)

const (
	maxRegionSize         = 1 << 20
	defaultLimit          = 2048
	defaultMaxPinnedBytes = defaultLimit * maxRegionSize
	treeDegree            = 32
)

// Config sets a table's limits. Zero values select the defaults.
type Config struct {
	// Limit is how many regions may exist at once, in both size classes
	// together. The default is 2,048. A device may grant fewer.
	Limit int
	// MaxPinnedBytes limits the sum of the regions' sizes. The default is 2 GiB.
	MaxPinnedBytes int64
	// Lazy leaves freed regions dirty, as Linux does, until a fifth of the limit
	// or a quarter of the bytes is dirty, the pool is full, or a flush is asked
	// for. Until then a device still lets peers use their keys.
	Lazy bool
}

// Table is the regions of one node. It is safe for concurrent use.
//
// A table that has a registrar must be given a nil one before it is dropped.
type Table struct {
	config Config
	epoch  time.Time

	// mu guards the fields below. It stays held while the device works, so that
	// the loser of a race to free a key also returns with the key dead.
	mu     sync.Mutex
	index  *btree.BTreeG[entry] // live and dirty regions
	pool   pool
	device device
	random *rand.Rand
}

// entry holds no pointer, so the collector never scans the tree.
type entry struct{ key, slot uint32 }

type state uint8

const (
	clean state = iota
	live
	dirty
)

type region struct {
	buf          []byte
	cookie       Cookie
	born         time.Duration // since the table's epoch
	registration Registration  // nil unless the device holds the key
	pinner       runtime.Pinner
	owner        uint16
	access       Access
	useOnce      bool
	state        state
}

// NewTable returns an empty table that makes its keys in software.
func NewTable(config Config) *Table {
	config.Limit = cmp.Or(max(config.Limit, 0), defaultLimit)
	config.MaxPinnedBytes = cmp.Or(max(config.MaxPinnedBytes, 0), defaultMaxPinnedBytes)
	var seed [32]byte
	_, _ = cryptorand.Read(seed[:]) // never fails
	return &Table{
		config: config,
		epoch:  time.Now(),
		index:  btree.NewG(treeDegree, func(a, b entry) bool { return a.key < b.key }),
		random: rand.New(rand.NewChaCha8(seed)), //nolint:gosec // ChaCha8 with a secret seed is unpredictable
	}
}

// Register opens buf, of 1 byte to 1 MiB, to whoever has the returned cookie,
// which is never zero. The owner is a socket's port. A use-once region lives
// until [Table.Spend] names it.
func (t *Table) Register(owner uint16, buf []byte, access Access, useOnce bool) (Cookie, error) {
	if err := t.validate(len(buf), access); err != nil {
		return 0, err
	}
	r := region{buf: buf, born: time.Since(t.epoch), owner: owner, access: access, useOnce: useOnce, state: live}

	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.makeRoom(len(buf)); err != nil {
		return 0, err
	}
	if t.device.registrar != nil {
		return t.registerOnDevice(r)
	}
	slot := t.pool.take(r)
	for {
		cookie := Cookie(t.random.Uint64() >> domainBits)
		if cookie.Key() == 0 {
			continue
		}
		// Collisions are so rare that undoing one beats searching twice.
		if other, taken := t.index.ReplaceOrInsert(entry{cookie.Key(), slot}); taken {
			t.index.ReplaceOrInsert(other)
			continue
		}
		t.pool.slots[slot].cookie = cookie
		return cookie, nil
	}
}

func (t *Table) validate(size int, access Access) error {
	switch {
	case size == 0:
		return fmt.Errorf("register an empty buffer: %w (a region has at least 1 byte)", syscall.EINVAL)
	case size > maxRegionSize:
		return fmt.Errorf("register %d bytes: %w (a region has at most %d; split the buffer)",
			size, syscall.EMSGSIZE, maxRegionSize)
	case int64(size) > t.config.MaxPinnedBytes:
		return fmt.Errorf("register %d bytes: %w (all regions together are limited to %d; raise that limit)",
			size, syscall.ENOMEM, t.config.MaxPinnedBytes)
	case access == 0 || access&^(RemoteRead|RemoteWrite) != 0:
		return fmt.Errorf("register with rights %#x: %w (give RemoteRead, RemoteWrite or both)", uint8(access), syscall.EINVAL)
	}
	return nil
}

// Free releases a region. Unless the table is lazy and invalidate is false, the
// key is dead when Free returns, even if it returns [ErrUnknownKey] because the
// region was spent or freed before.
func (t *Table) Free(owner uint16, c Cookie, invalidate bool) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	found, err := t.release(c.Key(), func(r *region) bool { return r.owner == owner && r.cookie == c })
	if invalidate {
		t.flush()
	}
	if !found {
		return fmt.Errorf("free key %#08x: %w", c.Key(), ErrUnknownKey)
	}
	return err
}

// Spend records that a datagram which names key has reached the owner's socket.
// It frees the region if that is use-once, and reports whether it did.
func (t *Table) Spend(owner uint16, key uint32) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	found, _ := t.release(key, func(r *region) bool { return r.owner == owner && r.useOnce })
	return found
}

// release frees the live region with that key, if it matches.
func (t *Table) release(key uint32, matches func(*region) bool) (found bool, err error) {
	if t.config.Lazy {
		e, ok := t.index.Get(entry{key: key})
		if !ok || t.pool.slots[e.slot].state != live || !matches(&t.pool.slots[e.slot]) {
			return false, nil
		}
		t.pool.markDirty(e.slot)
		if t.flushDue() {
			t.flush()
		}
		return true, nil
	}
	// Nearly every release matches, so one search is saved by deleting first.
	e, ok := t.index.Delete(entry{key: key})
	if !ok {
		return false, nil
	}
	if !matches(&t.pool.slots[e.slot]) {
		t.index.ReplaceOrInsert(e)
		return false, nil
	}
	return true, t.recycle(e.slot)
}

// FreeAll frees the owner's regions, and returns when their keys are dead.
func (t *Table) FreeAll(owner uint16) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.index.Len() == 0 {
		return
	}
	for slot := range t.pool.slots {
		if r := &t.pool.slots[slot]; r.state == live && r.owner == owner {
			t.pool.markDirty(uint32(slot))
		}
	}
	t.flush()
}

// Flush invalidates the keys of all dirty regions.
func (t *Table) Flush() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.flush()
}

// Owns reports whether c names a live region of the owner.
func (t *Table) Owns(owner uint16, c Cookie) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.find(owner, c) != nil
}

// Resolve returns the length bytes at offset from the start of a live region,
// for an operation that the owner carries out. It fails with [ErrUnknownKey] or
// [ErrAccess]. The caller must stop using the bytes before the region is freed.
func (t *Table) Resolve(owner uint16, c Cookie, offset uint64, length int, access Access) ([]byte, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.find(owner, c)
	if r == nil {
		return nil, ErrUnknownKey
	}
	size := uint64(len(r.buf))
	if access&^r.access != 0 || length < 0 || offset > size || uint64(length) > size-offset {
		return nil, ErrAccess
	}
	end := offset + uint64(length)
	return r.buf[offset:end:end], nil
}

func (t *Table) find(owner uint16, c Cookie) *region {
	e, ok := t.index.Get(entry{key: c.Key()})
	if !ok {
		return nil
	}
	if r := &t.pool.slots[e.slot]; r.state == live && r.owner == owner && r.cookie == c {
		return r
	}
	return nil
}
