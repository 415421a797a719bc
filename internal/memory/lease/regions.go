package lease

import (
	"sync"

	"github.com/gords/gords/mr"
)

// Regions is a node's table of regions, with a lease for each one that a peer has
// reached through the node's software. Whatever frees a region revokes that lease.
type Regions struct {
	Table *mr.Table

	mu      sync.Mutex
	leases  map[uint16]map[uint32]*regionLease // by owner and key
	keepers map[uint16]*Keeper                 // by owner
}

type regionLease struct {
	Lease
	cookie mr.Cookie
}

// NewRegions returns an empty table.
func NewRegions(config mr.Config) *Regions {
	return &Regions{Table: mr.NewTable(config), leases: map[uint16]map[uint32]*regionLease{}, keepers: map[uint16]*Keeper{}}
}

// SetKeeper names the keeper of an owner's foreign regions, until FreeAll.
func (r *Regions) SetKeeper(owner uint16, k *Keeper) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.keepers[owner] = k
}

// Keeper returns that keeper, or nil.
func (r *Regions) Keeper(owner uint16) *Keeper {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.keepers[owner]
}

// Target is the way to some bytes of a region: Data, which may be used only while Lease
// is held, or else the Keeper of a foreign region. The zero value is a refusal.
type Target struct {
	Data   []byte
	Lease  *Lease
	Keeper *Keeper
	// Witness, which may be nil, says after a write to Data whether that has moved meanwhile.
	Witness *Keeper
}

// Allowed reports whether t is no refusal.
func (t *Target) Allowed() bool { return t.Lease != nil || t.Keeper != nil }

// Resolve returns the way to the bytes from offset to end of a region.
func (r *Regions) Resolve(owner uint16, c mr.Cookie, offset, end uint64, access mr.Access) Target {
	r.mu.Lock()
	defer r.mu.Unlock()
	data, err := r.Table.Resolve(owner, c, offset, int(end-offset), access)
	if err != nil {
		return Target{}
	}
	keeper := r.keepers[owner]
	if data == nil || keeper.Moved() {
		return Target{Keeper: keeper}
	}
	if r.leases[owner] == nil {
		r.leases[owner] = map[uint32]*regionLease{}
	}
	l := r.leases[owner][c.Key()]
	if l == nil {
		l = &regionLease{cookie: c}
		r.leases[owner][c.Key()] = l
	}
	return Target{Data: data, Lease: &l.Lease, Witness: keeper}
}

// Free ends a region. Even if another call was first, the memory is the caller's
// again when it returns. It may wait for a device.
func (r *Regions) Free(owner uint16, c mr.Cookie, invalidate bool) error {
	err := r.Table.Free(owner, c, invalidate)
	if l := r.find(owner, c.Key()); l != nil && l.cookie == c {
		r.revoke(owner, l)
	}
	return err
}

// Spend ends the region that a datagram names, if it is use-once. If a device
// still honours the key, it returns the slow call that ends that too.
func (r *Regions) Spend(owner uint16, key uint32) (invalidate func()) {
	spent, invalidate := r.Table.Retire(owner, key)
	if l := r.find(owner, key); spent && l != nil {
		r.revoke(owner, l)
	}
	return invalidate
}

// FreeAll is Free for all of an owner's regions.
func (r *Regions) FreeAll(owner uint16) {
	r.Table.FreeAll(owner)
	r.mu.Lock()
	leases := r.leases[owner]
	delete(r.leases, owner)
	delete(r.keepers, owner)
	r.mu.Unlock()
	for _, l := range leases {
		l.Revoke()
	}
}

func (r *Regions) find(owner uint16, key uint32) *regionLease {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.leases[owner][key]
}

// revoke leaves l to be found until it is done, so that a second caller waits too.
func (r *Regions) revoke(owner uint16, l *regionLease) {
	l.Revoke()
	r.mu.Lock()
	defer r.mu.Unlock()
	if key := l.cookie.Key(); r.leases[owner][key] == l {
		delete(r.leases[owner], key)
	}
}
