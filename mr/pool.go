package mr

import "fmt"

// smallClassSize is the largest region of the first size class.
const smallClassSize = 8 << 10

var classNames = [...]string{"8K", "1M"}

// pool owns the regions' entries. An entry returns to its class's clean list
// only when its key is dead.
type pool struct {
	slots      []region
	classes    [len(classNames)]class
	dirtyBytes int64
	dying      map[*deviceKey]struct{}
}

type class struct {
	clean, dirty       []uint32 // indexes of slots
	inUse, peak, dying int
	taken              int   // entries that are not clean
	bytes              int64 // of those
	flushes, exhausted uint64
}

func (p *pool) classOf(size int) *class {
	if size <= smallClassSize {
		return &p.classes[0]
	}
	return &p.classes[1]
}

func (p *pool) bytes() int64    { return p.classes[0].bytes + p.classes[1].bytes }
func (p *pool) taken() int      { return p.classes[0].taken + p.classes[1].taken }
func (p *pool) dirtyCount() int { return len(p.classes[0].dirty) + len(p.classes[1].dirty) }

// take stores r in a clean entry.
func (p *pool) take(r region) (slot uint32) {
	c := p.classOf(r.size)
	c.taken++
	c.bytes += int64(r.size)
	if last := len(c.clean) - 1; last >= 0 {
		slot, c.clean = c.clean[last], c.clean[:last]
		p.slots[slot] = r
		return slot
	}
	p.slots = append(p.slots, r)
	return uint32(len(p.slots) - 1)
}

func (p *pool) activate(slot uint32, cookie Cookie) {
	r := &p.slots[slot]
	r.cookie, r.state = cookie, live
	c := p.classOf(r.size)
	c.inUse++
	c.peak = max(c.peak, c.inUse)
}

// move gives a region its next state, and returns its class.
func (p *pool) move(r *region, next state) *class {
	c := p.classOf(r.size)
	switch r.state {
	case live:
		c.inUse--
	case dirty:
		p.dirtyBytes -= int64(r.size)
	case dying:
		c.dying--
		delete(p.dying, r.key)
	case clean, reserved:
	}
	r.state = next
	return c
}

func (p *pool) markDirty(slot uint32) {
	r := &p.slots[slot]
	c := p.move(r, dirty)
	c.dirty = append(c.dirty, slot)
	p.dirtyBytes += int64(r.size)
}

func (p *pool) markDying(r *region) {
	p.move(r, dying).dying++
	p.dying[r.key] = struct{}{}
}

func (p *pool) recycle(slot uint32) {
	r := &p.slots[slot]
	c := p.move(r, clean)
	c.taken--
	c.bytes -= int64(r.size)
	c.clean = append(c.clean, slot)
	*r = region{}
}

// limit is the configured limit, fitted to the device. It needs mu.
func (t *Table) limit() int {
	if t.device == nil {
		return t.config.Limit
	}
	return min(t.config.Limit, t.index.Len()-t.device.held+t.device.grants)
}

// checkRoom checks the limits for one more region. It needs mu.
func (t *Table) checkRoom(size int) error {
	if t.pool.taken() < t.config.Limit && t.pool.bytes()+int64(size) <= t.config.MaxPinnedBytes {
		return nil
	}
	return fmt.Errorf("%w (%d of %d regions and %d of %d bytes are in use; free some or raise the limit)",
		ErrPoolFull, t.pool.taken(), t.config.Limit, t.pool.bytes(), t.config.MaxPinnedBytes)
}
