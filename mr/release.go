package mr

// A region is freed in two steps. Under the table's lock it is condemned: it
// stops being live. Then, with no lock held, whoever needs its key dead
// invalidates it: the first of them calls the device, and the others wait.

import (
	"fmt"
	"maps"
	"slices"
)

// Free releases a region. Unless the table is lazy and invalidate is false, the
// key is dead when Free returns, even if it returns [ErrUnknownKey] because the
// region was spent or freed before.
func (t *Table) Free(owner uint16, c Cookie, invalidate bool) error {
	found, key, flush := t.release(c.Key(), false, func(r *region) bool { return r.owner == owner && r.cookie == c })
	if flush || invalidate && t.config.Lazy {
		t.flush()
	}
	var err error
	if key != nil {
		err = t.invalidate(key)
	}
	if !found {
		return fmt.Errorf("free key %#08x: %w", c.Key(), ErrUnknownKey)
	}
	return err
}

// Retire records that a datagram which names key has reached the owner's socket. It
// frees the region if that is use-once, and reports whether it did. [Table.Resolve]
// fails from now on, and invalidate, unless it is nil, does what must wait for a device:
// it blocks until the key is dead or, in a lazy table, until the flush that has become
// due is done. It may be set even if another call freed the region first.
func (t *Table) Retire(owner uint16, key uint32) (spent bool, invalidate func()) {
	spent, held, flush := t.release(key, true, func(r *region) bool { return r.owner == owner && r.useOnce })
	switch {
	case flush:
		return spent, t.Flush
	case held != nil:
		return spent, func() { _ = t.invalidate(held) }
	}
	return spent, nil
}

// OnSpend has f called with the cookie of each use-once region of the owner that
// is spent, once its key is dead or, in a lazy table, at once. Nil removes it. The
// table is locked during the call, so f must be quick and must not use the table.
func (t *Table) OnSpend(owner uint16, f func(Cookie)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.onSpend[owner] = f
	if f == nil {
		delete(t.onSpend, owner)
	}
}

// announce tells r's owner, once, if r was spent. It needs mu.
func (t *Table) announce(r *region) {
	if f := t.onSpend[r.owner]; f != nil && r.spent {
		f(r.cookie)
	}
	r.spent = false
}

// release frees the live region with that key, if it matches. It leaves its
// caller a key to invalidate, or a flush to finish, or neither.
func (t *Table) release(key uint32, spend bool, matches func(*region) bool) (found bool, _ *deviceKey, flush bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	e, ok := t.index.Get(entry{key: key})
	if !ok || !matches(&t.pool.slots[e.slot]) {
		return false, nil, false
	}
	r := &t.pool.slots[e.slot]
	switch {
	case r.state != live && t.config.Lazy:
		return false, nil, false
	case r.state != live:
		return false, r.key, false
	}
	r.spent = spend
	if r.key != nil {
		r.key.spent = spend
	}
	if r.key == nil || t.config.Lazy {
		t.announce(r)
	}
	if !t.config.Lazy {
		return true, t.condemn(e.slot), false
	}
	t.pool.markDirty(e.slot)
	due := t.pool.dirtyCount() >= t.limit()/5 || t.pool.dirtyBytes >= t.config.MaxPinnedBytes/4
	return true, nil, due && t.condemnDirty()
}

// FreeAll frees the owner's regions, and returns when their keys are dead. It
// waits for no other owner's keys.
func (t *Table) FreeAll(owner uint16) { t.invalidateAll(t.condemnOwned(owner)) }

func (t *Table) condemnOwned(owner uint16) (keys []*deviceKey) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.index.Len() == 0 {
		return nil
	}
	for i := range t.pool.classes {
		c := &t.pool.classes[i]
		c.dirty = slices.DeleteFunc(c.dirty, func(slot uint32) bool { return t.pool.slots[slot].owner == owner })
	}
	for slot := range t.pool.slots {
		if r := &t.pool.slots[slot]; r.owner == owner && r.state >= live {
			key := t.condemn(uint32(slot))
			if key != nil {
				keys = append(keys, key)
			}
		}
	}
	return keys
}

// Flush returns when the keys of all regions that have been freed are dead.
func (t *Table) Flush() { t.flush() }

// flush reports whether there was anything to do.
func (t *Table) flush() bool {
	t.mu.Lock()
	some := t.pool.dirtyCount()+len(t.pool.dying) > 0
	t.condemnDirty()
	keys := slices.Collect(maps.Keys(t.pool.dying))
	t.mu.Unlock()
	t.invalidateAll(keys)
	return some
}

// condemnDirty reports whether it left keys to invalidate. It needs mu.
func (t *Table) condemnDirty() (left bool) {
	for i := range t.pool.classes {
		c := &t.pool.classes[i]
		if len(c.dirty) == 0 {
			continue
		}
		for _, slot := range c.dirty {
			left = t.condemn(slot) != nil || left
		}
		c.dirty = c.dirty[:0]
		c.flushes++
	}
	return left
}

// condemn recycles a region, or else returns the key that must die first. It needs mu.
func (t *Table) condemn(slot uint32) *deviceKey {
	r := &t.pool.slots[slot]
	if r.key == nil {
		t.remove(slot)
		return nil
	}
	t.pool.markDying(r)
	return r.key
}

// remove needs mu.
func (t *Table) remove(slot uint32) {
	t.index.Delete(entry{key: t.pool.slots[slot].cookie.Key()})
	t.pool.recycle(slot)
}

// invalidate returns when key is dead. A region that was not condemned lives on
// without it.
func (t *Table) invalidate(key *deviceKey) error {
	key.closed.Do(func() {
		err := t.closeKey(key)
		t.mu.Lock()
		defer t.mu.Unlock()
		key.device.held--
		r := &t.pool.slots[key.slot]
		t.history.record(r.cookie.Key(), r.cookie.Offset()%addressSpace, key.spent, key.device.registrar.ReuseDistance())
		if err != nil {
			key.err = fmt.Errorf("invalidate key %#08x: %w", r.cookie.Key(), err)
		}
		if r.state == dying {
			t.announce(r)
			t.remove(key.slot)
		} else {
			r.key = nil
		}
	})
	return key.err
}

func (t *Table) closeKey(key *deviceKey) error {
	if key.window == nil {
		defer key.pinner.Unpin()
		return key.registration.Close()
	}
	t.mu.Lock()
	spent := key.spent
	t.mu.Unlock()
	return key.window.Close(spent)
}

func (t *Table) invalidateAll(keys []*deviceKey) {
	for _, key := range keys {
		_ = t.invalidate(key) // only a device that is gone fails, and its keys went with it
	}
}
