package arena

import (
	"errors"
	"io"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// Memory is a region's memory that is reached by calls.
type Memory interface {
	io.ReaderAt
	io.WriterAt
	// Release is called once, when the region has ended.
	Release()
}

// Region is memory to open to peers.
type Region struct {
	// Data is the memory or, if Memory is set, nil.
	Data    []byte
	Memory  Memory
	Size    int
	Access  mr.Access
	UseOnce bool
}

// Lender is the record of what one socket has lent, wherever its node is. A loan is a
// region, which is known by its cookie, or the local memory of an operation, which a
// remote node knows by an ID. It is safe for concurrent use.
//
// Its lock comes before the allocator's. The exported fields are set before its first use.
type Lender struct {
	// Remote means that the node is in another process, and sees only the arenas' files.
	Remote bool
	// RecallRegion and RecallOperations are called by [Free], with no lock held, to end
	// a region, and the loans of the operations that are over.
	RecallRegion     func(mr.Cookie)
	RecallOperations func()
	// Moved is told whether any region has pages that the node's file no longer shows.
	// It is called under locks, before the first such page moves. It may be nil.
	Moved func(some bool)
	// Lost is called in a goroutine of its own for such a region whose key a device holds,
	// unless it is use-once. It has to end the region.
	Lost func(mr.Cookie)

	movedRegions int // guarded by the allocator's lock

	mu         sync.Mutex
	regions    map[mr.Cookie]*Loan
	operations map[uint64]*Loan
	count      atomic.Int64 // of both
}

// Offer begins the loan of a region, which goes on with Name or Withdraw. If the place has
// no arena, a remote node has to pass operations to [Lender.Execute]. With asCopy it gets
// a copy instead, which is filled by Name and comes back whole at the end.
func (r *Lender) Offer(region Region, asCopy bool) (*Loan, Place, error) {
	l := newLoan(r, region.Access&^mr.RemoteRead != 0)
	l.region, l.isRegion = region, true
	place, err := l.add(region.Data, asCopy)
	if err != nil {
		l.release(false)
		return nil, Place{}, err
	}
	if place.Copied {
		l.region.Data = l.parts[0].copy
	}
	return l, place, nil
}

// Withdraw ends a loan that has no name, and of which no peer can know. It may be nil.
func (l *Loan) Withdraw() {
	if l != nil {
		l.release(false)
	}
}

// Name enters a region under its cookie. The serial numbers of a remote node's regions
// must grow, since word that one is spent may come when another has its cookie.
func (r *Lender) Name(l *Loan, cookie mr.Cookie, serial uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if spent := r.regions[cookie]; spent != nil {
		r.endRegion(spent)
	}
	if r.regions == nil {
		r.regions = map[mr.Cookie]*Loan{}
	}
	l.serial = serial
	l.fill()
	l.setCookie(cookie)
	r.regions[cookie] = l
	r.count.Add(1)
}

// HasRegion reports whether a region is on record, and not revoked.
func (r *Lender) HasRegion(cookie mr.Cookie) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	l := r.regions[cookie]
	return l != nil && !l.revoked
}

// EndRegion ends a region, if it is on record, of which the node has let go.
func (r *Lender) EndRegion(cookie mr.Cookie) { r.EndSpent(cookie, 1<<64-1) }

// EndSpent is EndRegion for one whose serial number is no higher than the given one.
func (r *Lender) EndSpent(cookie mr.Cookie, serial uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if l := r.regions[cookie]; l != nil && l.serial <= serial {
		r.endRegion(l)
	}
}

// EndRegions is EndRegion for all.
func (r *Lender) EndRegions() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, l := range r.regions {
		r.endRegion(l)
	}
}

func (r *Lender) endRegion(l *Loan) {
	delete(r.regions, l.cookie)
	r.count.Add(-1)
	l.close()
	l.release(l.copiesBack())
}

// Execute carries out a peer's operation on the memory of a region.
func (r *Lender) Execute(op *lease.Operation) lease.Outcome {
	r.mu.Lock()
	l := r.regions[op.Cookie]
	if l == nil || l.revoked || !l.allows(op) {
		r.mu.Unlock()
		return lease.Refused
	}
	if l.lease == nil {
		l.lease = new(lease.Lease)
	}
	held, data, memory := l.lease, l.region.Data, l.region.Memory
	r.mu.Unlock()

	outcome := lease.Refused
	held.Use(func() {
		if memory == nil {
			op.Apply(data[op.Offset:][:op.Size()])
			outcome = lease.Done
		} else {
			outcome = applyByCalls(op, memory)
		}
	})
	return outcome
}

// applyByCalls is atomic only with other calls of it under the same lease.
func applyByCalls(op *lease.Operation, memory Memory) lease.Outcome {
	whole := func(call func([]byte, int64) (int, error), buf []byte) lease.Outcome {
		if n, _ := call(buf, int64(op.Offset)); n < len(buf) { // a short count tells of any error
			return lease.Refused
		}
		return lease.Done
	}
	switch op.Kind {
	case mr.RemoteRead:
		return whole(memory.ReadAt, op.Data)
	case mr.RemoteWrite:
		return whole(memory.WriteAt, op.Data)
	default:
		var value uint64
		word := unsafe.Slice((*byte)(unsafe.Pointer(&value)), lease.WordSize)
		if whole(memory.ReadAt, word) != lease.Done {
			return lease.Refused
		}
		op.Apply(word)
		if value == op.Old {
			return lease.Done
		}
		return whole(memory.WriteAt, word)
	}
}

// LendLocal begins the loan of an operation's memory to a node in this process, which ends
// it. It returns nil if none of that is the allocator's. It does not take the lender's lock.
func (r *Lender) LendLocal(local [][]byte, writable bool) (*Loan, error) {
	if !slices.ContainsFunc(local, Holds) {
		return nil, nil
	}
	l := newLoan(r, writable)
	for _, buf := range local {
		if _, err := l.add(buf, false); err != nil {
			l.Withdraw()
			return nil, err
		}
	}
	return l, nil
}

// End is for a loan from LendLocal, of which the node has let go.
func (l *Loan) End() { l.release(l.copiesBack()) }

// Lend adds buf to the local memory of a remote node's operation, which has to be ended even
// if that fails. What the node cannot see gets a copy, which stays untouched until Fill.
func (r *Lender) Lend(id uint64, buf []byte, writable bool) (Place, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	l := r.operations[id]
	if l == nil {
		if r.operations == nil {
			r.operations = map[uint64]*Loan{}
		}
		l = newLoan(r, writable)
		l.id, r.operations[id] = id, l
		r.count.Add(1)
	}
	return l.add(buf, true)
}

// Fill brings the copies of an operation up to date.
func (r *Lender) Fill(id uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if l := r.operations[id]; l != nil {
		l.fill()
	}
}

// End ends an operation, if it is on record, of which the node has let go. Unless it is
// known to have failed, what the node had in place of the program's memory comes back whole.
func (r *Lender) End(id uint64, failed bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if l := r.operations[id]; l != nil {
		r.endOperation(l, failed)
	}
}

func (r *Lender) endOperation(l *Loan, failed bool) {
	delete(r.operations, l.id)
	r.count.Add(-1)
	l.release(!failed && l.copiesBack())
}

// Lending reports whether anything is on record. It takes no lock.
func (r *Lender) Lending() bool { return r.count.Load() > 0 }

// RevokeRegion takes a region back from a remote node that may still be using it. It keeps
// the memory's content, and whatever the node or its device does from now on goes to pages
// that the program no longer sees. Those are reused only after the region's end. If it
// fails, the node may still reach some of the memory.
func (r *Lender) RevokeRegion(cookie mr.Cookie) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if l := r.regions[cookie]; l != nil {
		return revoke([]*Loan{l})
	}
	return nil
}

// RevokeOperation is RevokeRegion for the local memory of an operation.
func (r *Lender) RevokeOperation(id uint64) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if l := r.operations[id]; l != nil {
		return revoke([]*Loan{l})
	}
	return nil
}

// RevokeAll is RevokeRegion for all loans.
func (r *Lender) RevokeAll() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return revoke(r.loans())
}

// loans has the operations in the order of their IDs, in which reads into one buffer came.
func (r *Lender) loans() []*Loan {
	loans := slices.Collect(maps.Values(r.regions))
	for _, id := range slices.Sorted(maps.Keys(r.operations)) {
		loans = append(loans, r.operations[id])
	}
	return loans
}

// Settle empties the record when a remote node has gone, and returns the regions that the
// program still had. Unless the node has released the memory, all is revoked for good.
func (r *Lender) Settle(released bool) (lost []mr.Cookie) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for cookie, l := range r.regions {
		if !l.revoked {
			lost = append(lost, cookie)
		}
	}
	slices.SortFunc(lost, func(a, b mr.Cookie) int { return int(r.regions[a].serial - r.regions[b].serial) })
	if !released {
		_ = revoke(r.loans()) // only a process that is out of mappings fails, and it has no other remedy
		r.regions, r.operations = nil, nil
		r.count.Store(0)
		return lost
	}
	for _, l := range r.loans() {
		if l.isRegion {
			r.endRegion(l)
		} else {
			r.endOperation(l, false)
		}
	}
	return lost
}

// revoke is called with the lock of the loans' lender.
func revoke(loans []*Loan) (err error) {
	loans = slices.DeleteFunc(loans, func(l *Loan) bool { return l.revoked })
	for _, l := range loans {
		l.close()
		l.detach()
		if l.copiesBack() {
			l.copyBack()
		}
	}
	mu.Lock()
	defer mu.Unlock()
	for _, l := range loans {
		l.revoked = true
	}
	for _, l := range loans {
		for _, p := range l.parts {
			if p.arena != nil && !p.empty() {
				err = errors.Join(err, p.arena.unshare(p.span))
			}
		}
	}
	return err
}
