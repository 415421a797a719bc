package mr

import (
	"cmp"
	cryptorand "crypto/rand"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/google/btree"
	"go.uber.org/zap"
)

const (
	maxRegionSize         = math.MaxUint32
	wordSize              = 8 // of atomic operations
	defaultLimit          = 2048
	defaultMaxPinnedBytes = 2 << 30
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
	// TrustAll lets every peer use the device's keys, and not only those that
	// [Table.Trust] names. It is for a node that admits only chosen peers.
	TrustAll bool
	// Logger must not block. Nil means silence.
	Logger *zap.Logger
}

// Table is the regions of one node. It is safe for concurrent use, and a slow
// device delays only the calls that register or invalidate one of its keys.
//
// A table that has a registrar must be given a nil one before it is dropped.
type Table struct {
	config Config
	epoch  time.Time

	// mu guards the fields below, and is never held while a device works.
	mu      sync.Mutex
	index   *btree.BTreeG[entry] // live, dirty and dying regions
	pool    pool
	device  *device // nil if keys are made in software
	domain  uint8   // of the latest device, so that the next one differs
	history history
	trust   trust
	random  *rand.Rand
	onSpend map[uint16]func(Cookie) // by owner
}

// entry holds no pointer, so the collector never scans the tree.
type entry struct{ key, slot uint32 }

// state is where an entry of the pool is in its life. A region with no device
// key skips dying, and only a lazy table has dirty ones.
//
//	clean → reserved → live → dirty → dying → clean
type state uint8

const (
	clean    state = iota
	reserved       // it counts against the limits, and has no key yet
	live
	dirty // freed, and its key awaits a flush
	dying // freed, and its key is being invalidated
)

type region struct {
	buf     []byte // nil if the region is foreign
	size    int
	cookie  Cookie
	born    time.Duration // since the table's epoch
	key     *deviceKey    // nil unless a device holds the key
	owner   uint16
	access  Access
	useOnce bool
	spent   bool // and its owner is yet to be told
	state   state
}

// NewTable returns an empty table that makes its keys in software.
func NewTable(config Config) *Table {
	config.Limit = cmp.Or(max(config.Limit, 0), defaultLimit)
	config.MaxPinnedBytes = cmp.Or(max(config.MaxPinnedBytes, 0), defaultMaxPinnedBytes)
	config.Logger = cmp.Or(config.Logger, zap.NewNop())
	var seed [32]byte
	_, _ = cryptorand.Read(seed[:]) // never fails
	return &Table{
		config:  config,
		epoch:   time.Now(),
		index:   btree.NewG(treeDegree, func(a, b entry) bool { return a.key < b.key }),
		pool:    pool{dying: map[*deviceKey]struct{}{}},
		history: newHistory(),
		trust:   trust{known: map[netip.Addr]*standing{}, misses: map[netip.Addr]int{}},
		onSpend: map[uint16]func(Cookie){},
		random:  rand.New(rand.NewChaCha8(seed)), //nolint:gosec // ChaCha8 with a secret seed is unpredictable
	}
}

// Register opens buf, of at least 1 byte and less than 4 GiB, to whoever has the
// returned cookie, which is never zero. The owner is a socket's port. A use-once
// region lives until [Table.Retire] names it.
//
// A device holds the key if there is one, unless it declines or has no safe key,
// the region is over 240 MiB, or its only right is [RemoteAtomic].
func (t *Table) Register(owner uint16, buf []byte, access Access, useOnce bool) (Cookie, error) {
	return t.register(region{buf: buf, size: len(buf), owner: owner, access: access, useOnce: useOnce}, addressOf(buf))
}

// RegisterForeign is Register for size bytes that the table's user cannot touch, and
// that have the given address where they are. The key is made in software, and
// [Table.Resolve] returns nil for the bytes.
func (t *Table) RegisterForeign(owner uint16, address uintptr, size int, access Access, useOnce bool) (Cookie, error) {
	return t.register(region{size: size, owner: owner, access: access, useOnce: useOnce}, address)
}

func (t *Table) register(r region, address uintptr) (Cookie, error) {
	if err := t.validate(address, r.size, r.access); err != nil {
		return 0, err
	}
	r.born, r.state = time.Since(t.epoch), reserved
	for flushed, declined := false, r.buf == nil; ; {
		cookie, request, err := t.reserve(r, !declined && r.suitsDevice())
		if request.device != nil {
			cookie, err = t.registerOnDevice(request)
		}
		switch {
		case err == nil:
			return cookie, nil
		case errors.Is(err, errDeviceChanged):
		case errors.Is(err, ErrDeclined):
			declined = true
		case !flushed && t.flush():
			flushed = true
		default:
			return 0, t.explainRefusal(request.device, r, err)
		}
	}
}

func (t *Table) validate(address uintptr, size int, access Access) error {
	switch {
	case size <= 0:
		return fmt.Errorf("register an empty buffer: %w (a region has at least 1 byte)", syscall.EINVAL)
	case int64(size) > maxRegionSize:
		return fmt.Errorf("register %d bytes: %w (a region has at most %d; split the buffer)",
			size, syscall.EMSGSIZE, int64(maxRegionSize))
	case int64(size) > t.config.MaxPinnedBytes:
		return fmt.Errorf("register %d bytes: %w (all regions together are limited to %d; raise that limit)",
			size, syscall.ENOMEM, t.config.MaxPinnedBytes)
	case access == 0 || access&^(deviceRights|RemoteAtomic) != 0:
		return fmt.Errorf("register with rights %#x: %w (give any of RemoteRead, RemoteWrite and RemoteAtomic)",
			uint8(access), syscall.EINVAL)
	case access&RemoteAtomic != 0 && address%wordSize != 0:
		return fmt.Errorf("register with RemoteAtomic: %w (the buffer starts %d bytes past a multiple of %d; align it)",
			syscall.EINVAL, address%wordSize, wordSize)
	}
	return nil
}

func addressOf(buf []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(buf))) }

// reserve finds room for r, and returns either its cookie or what to ask the device.
func (t *Table) reserve(r region, onDevice bool) (Cookie, request, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.checkRoom(r.size); err != nil {
		return 0, request{}, err
	}
	slot := t.pool.take(r)
	if onDevice && t.takesRegion() {
		return 0, t.device.newRequest(slot, r), nil
	}
	// Every byte has an address, and in domain 0 if that leaves enough to chance.
	size := uint64(r.size)
	addresses := min(addressSpace, 1<<32-size)
	if size <= addressSpace/2 {
		addresses -= size
	}
	for {
		cookie := Cookie(t.random.Uint64N(addresses)<<32) | Cookie(t.random.Uint32())
		published := t.publish(slot, cookie)
		if published {
			return cookie, request{}, nil
		}
	}
}

// publish makes a reserved region live, unless the cookie's key is taken. It needs mu.
func (t *Table) publish(slot uint32, cookie Cookie) bool {
	if cookie.Key() == 0 {
		return false
	}
	// Collisions are so rare that undoing one beats searching twice.
	other, taken := t.index.ReplaceOrInsert(entry{cookie.Key(), slot})
	if taken {
		t.index.ReplaceOrInsert(other)
		return false
	}
	t.pool.activate(slot, cookie)
	return true
}

// Owns reports whether c points into a live region of the owner.
func (t *Table) Owns(owner uint16, c Cookie) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.withKey(c.Key())
	return r != nil && r.state == live && r.owner == owner && r.contains(c)
}

// Resolve returns the length bytes at offset from the start of a live region,
// for an operation that the owner carries out. It fails with [ErrUnknownKey] or
// [ErrAccess]. The caller must stop using the bytes before the region is freed.
func (t *Table) Resolve(owner uint16, c Cookie, offset uint64, length int, access Access) ([]byte, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	r := t.withKey(c.Key())
	if r == nil || r.state != live || r.owner != owner || r.cookie != c {
		return nil, ErrUnknownKey
	}
	size := uint64(r.size)
	if access&^r.access != 0 || length < 0 || offset > size || uint64(length) > size-offset {
		return nil, ErrAccess
	}
	if r.buf == nil {
		return nil, nil
	}
	end := offset + uint64(length)
	return r.buf[offset:end:end], nil
}

// withKey returns the region that has a key, which may be dirty or dying. It needs mu.
func (t *Table) withKey(key uint32) *region {
	e, ok := t.index.Get(entry{key: key})
	if !ok {
		return nil
	}
	return &t.pool.slots[e.slot]
}

// contains reports whether c's address is that of one of the region's bytes.
func (r *region) contains(c Cookie) bool {
	return uint64(c.Offset()-r.cookie.Offset()) < uint64(r.size)
}
