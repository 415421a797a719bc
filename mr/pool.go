package mr

import "fmt"

// smallClassSize is the largest region of the first size class.
const smallClassSize = 8 << 10

var classNames = [...]string{"8K", "1M"}

// pool owns the regions' entries. An entry goes from a class's clean list to
// being live, perhaps to the dirty list, and back to the clean list only when
// its key is dead.
type pool struct {
	slots      []region
	classes    [len(classNames)]class
	dirtyBytes int64
}

type class struct {
	clean, dirty       []uint32 // indexes of slots
	inUse, peak        int
	bytes              int64 // of live and dirty regions
	flushes, exhausted uint64
}

func (p *pool) classOf(size int) *class {
	if size <= smallClassSize {
		return &p.classes[0]
	}
	return &p.classes[1]
}

func (p *pool) bytes() int64    { return p.classes[0].bytes + p.classes[1].bytes }
func (p *pool) dirtyCount() int { return len(p.classes[0].dirty) + len(p.classes[1].dirty) }

// take stores r in a clean entry.
func (p *pool) take(r region) (slot uint32) {
	c := p.classOf(len(r.buf))
	c.inUse++
	c.peak = max(c.peak, c.inUse)
	c.bytes += int64(len(r.buf))
	if last := len(c.clean) - 1; last >= 0 {
		slot, c.clean = c.clean[last], c.clean[:last]
		p.slots[slot] = r
		return slot
	}
	p.slots = append(p.slots, r)
	return uint32(len(p.slots) - 1)
}

func (p *pool) markDirty(slot uint32) {
	r := &p.slots[slot]
	c := p.classOf(len(r.buf))
	r.state = dirty
	c.inUse--
	c.dirty = append(c.dirty, slot)
	p.dirtyBytes += int64(len(r.buf))
}

// recycle invalidates a region that has left the index, and makes its entry clean.
func (t *Table) recycle(slot uint32) error {
	r := &t.pool.slots[slot]
	err := t.device.drop(r)
	c := t.pool.classOf(len(r.buf))
	if r.state == live {
		c.inUse--
	}
	c.bytes -= int64(len(r.buf))
	c.clean = append(c.clean, slot)
	*r = region{}
	return err
}

func (t *Table) flushDue() bool {
	return t.pool.dirtyCount() >= t.limit()/5 || t.pool.dirtyBytes >= t.config.MaxPinnedBytes/4
}

// flush recycles the dirty regions, and reports whether there were any.
func (t *Table) flush() (flushed bool) {
	for i := range t.pool.classes {
		c := &t.pool.classes[i]
		if len(c.dirty) == 0 {
			continue
		}
		for _, slot := range c.dirty {
			t.index.Delete(entry{key: t.pool.slots[slot].cookie.Key()})
			_ = t.recycle(slot) // only a device that is gone fails, and its keys went with it
		}
		c.dirty = c.dirty[:0]
		c.flushes++
		flushed = true
	}
	t.pool.dirtyBytes = 0
	return flushed
}

// limit is the configured limit, fitted to the device.
func (t *Table) limit() int {
	if t.device.registrar == nil {
		return t.config.Limit
	}
	return min(t.config.Limit, t.index.Len()-t.device.held+t.device.grants)
}

// makeRoom checks the limits for one more region, reclaiming dirty ones if need be.
func (t *Table) makeRoom(size int) error {
	fits := func() bool {
		return t.index.Len() < t.config.Limit && t.pool.bytes()+int64(size) <= t.config.MaxPinnedBytes
	}
	if fits() || t.flush() && fits() {
		return nil
	}
	t.pool.classOf(size).exhausted++
	return fmt.Errorf("register %d bytes: %w (%d of %d regions and %d of %d bytes are in use; free some or raise the limit)",
		size, ErrPoolFull, t.index.Len(), t.config.Limit, t.pool.bytes(), t.config.MaxPinnedBytes)
}
