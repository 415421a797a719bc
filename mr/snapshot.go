package mr

import (
	"slices"
	"time"
)

// snapshotBatch is how many regions are copied for each hold of the lock.
const snapshotBatch = 512

// Region describes a region for operators. It leaves out the cookie's offset,
// without which a key made in software opens nothing.
type Region struct {
	Key     uint32 `json:"key"`
	Port    uint16 `json:"port"` // of the socket that owns it
	Size    int    `json:"size_bytes"`
	Access  Access `json:"access"` // the sum of 1 for read, 2 for write and 4 for atomic
	UseOnce bool   `json:"use_once"`
	// State is "device" if a device holds the key, "software" if the owner
	// carries out the operations, and "dirty" if the region is freed and its
	// key not yet dead.
	State string        `json:"state"`
	Age   time.Duration `json:"age_ns"`
}

// Pool describes one size class of the pool.
type Pool struct {
	// Class is "8K" for regions of up to 8 KiB, and "1M" for the rest.
	Class string `json:"class"`
	// Limit is shared by the classes, and fitted to what the device grants.
	Limit int `json:"limit"`
	InUse int `json:"in_use"`
	Dirty int `json:"dirty"`
	Peak  int `json:"peak"` // the highest InUse so far
	// Bytes is the size of the regions that are in use or dirty.
	Bytes   int64  `json:"bytes"`
	Flushes uint64 `json:"flushes"`
	// Exhausted counts the registrations that found the pool full.
	Exhausted uint64 `json:"exhausted"`
}

// Regions returns the regions with keys from first to last, in order. It lets
// other calls in between batches, so a region that comes or goes meanwhile may
// or may not be listed.
func (t *Table) Regions(first, last uint32) []Region {
	var regions []Region
	for {
		before := len(regions)
		regions = t.appendBatch(slices.Grow(regions, snapshotBatch), first, last)
		if len(regions)-before < snapshotBatch || regions[len(regions)-1].Key == last {
			return regions
		}
		first = regions[len(regions)-1].Key + 1
	}
}

func (t *Table) appendBatch(regions []Region, first, last uint32) []Region {
	t.mu.Lock()
	defer t.mu.Unlock()
	now, end := time.Since(t.epoch), len(regions)+snapshotBatch
	t.index.AscendGreaterOrEqual(entry{key: first}, func(e entry) bool {
		if e.key > last {
			return false
		}
		r := &t.pool.slots[e.slot]
		regions = append(regions, Region{
			Key: e.key, Port: r.owner, Size: r.size, Access: r.access,
			UseOnce: r.useOnce, State: r.stateName(), Age: now - r.born,
		})
		return len(regions) < end
	})
	return regions
}

func (r *region) stateName() string {
	switch {
	case r.state != live:
		return "dirty"
	case r.key != nil:
		return "device"
	default:
		return "software"
	}
}

// Pools returns the state of each size class, the smaller first.
func (t *Table) Pools() []Pool {
	t.mu.Lock()
	defer t.mu.Unlock()
	pools := make([]Pool, len(t.pool.classes))
	for i, c := range t.pool.classes {
		pools[i] = Pool{
			Class: classNames[i], Limit: t.limit(), InUse: c.inUse, Dirty: len(c.dirty) + c.dying,
			Peak: c.peak, Bytes: c.bytes, Flushes: c.flushes, Exhausted: c.exhausted,
		}
	}
	return pools
}
