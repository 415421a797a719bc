package arena

import (
	"fmt"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Terms say how memory is lent.
type Terms struct {
	// Region means that Recall can end the loan. That of an operation has to run its course.
	Region bool
	// Writable means that the node may change the memory.
	Writable bool
	// Counters means that both sides may add to its words.
	Counters bool
	// Remote means that the node is in another process. Memory that is in no
	// arena's file is then lent as a copy, whose changes come back at the end.
	Remote bool
	// Live has [Lender.Push] and [Lender.Pull] keep that copy in step meanwhile.
	Live bool
}

// Place is where a node finds lent memory. Its Arena is nil for an empty buffer,
// and for one that a node in this process takes from elsewhere.
type Place struct {
	Arena        *Arena
	Offset, Size int
	// Copied means that this is the place of a copy.
	Copied bool
}

// Lender keeps the loans of one socket. A loan is a region or an operation, has
// an ID that the socket chooses, and holds one lease for each of its buffers.
// It is safe for concurrent use.
type Lender struct {
	// Recall is called by [Free], with no lock held, to end a loan if that is possible.
	Recall func(id uint64)
	// Moved, if set, is called when some pages of a loan have become private with
	// those of a revoked one. A device in this process would go on using the old ones.
	Moved func(id uint64)

	loans map[uint64]*lease // guarded by mu

	// mirrorMu guards live and the leases' mirrors. It is taken after mu.
	mirrorMu sync.Mutex
	live     map[*lease]struct{}
	copying  atomic.Bool
}

type loan struct {
	lender *Lender
	id     uint64
	region bool
}

// lease is one buffer of a loan.
type lease struct {
	loan
	sibling  *lease // in the loan
	writable bool
	counters bool
	revoked  bool

	// arena is nil unless the buffer is from Alloc. The links are those of its block's list.
	arena *Arena
	span
	block      int
	prev, next *lease

	// storage holds the copy, if the whole buffer is lent as one.
	storage []byte
	mirrors []mirror
}

var spareLeases = sync.Pool{New: func() any { return new(lease) }}

// Lend adds buf to a loan. The loan has to be ended even if that fails.
func (r *Lender) Lend(id uint64, buf []byte, terms Terms) (Place, error) {
	a, offset, ours := locate(buf)
	if len(buf) == 0 || !ours && !terms.Remote {
		return Place{}, nil
	}
	l := spareLeases.Get().(*lease)
	l.loan, l.writable, l.counters = loan{r, id, terms.Region}, terms.Writable, terms.Counters
	l.arena, l.span = a, span{offset, offset + len(buf)}
	shared, err := r.add(l, terms.Remote)
	if err != nil || shared || !terms.Remote {
		return Place{a, offset, len(buf), false}, err
	}

	// The copy has the buffer's alignment, which atomic operations need.
	const alignment = 64
	skew, stride := int(address(buf)%alignment), (len(buf)+2*alignment)&^(alignment-1)
	size := stride
	if terms.Writable {
		size *= 2
	}
	if l.storage, err = alloc(size, true); err != nil {
		return Place{}, err
	}
	m := mirror{own: buf, lent: l.storage[skew:][:len(buf)], counters: terms.Counters}
	if terms.Writable {
		m.last = l.storage[stride+skew:][:len(buf)]
	}
	m.push()
	r.addMirror(l, m, terms.Live)
	a, offset, _ = locate(m.lent)
	return Place{a, offset, len(buf), true}, nil
}

// add enters a lease, and reports whether its memory shows a file.
func (r *Lender) add(l *lease, remote bool) (shared bool, err error) {
	mu.Lock()
	defer mu.Unlock()
	if a := l.arena; a != nil {
		var allocated bool
		if l.block, allocated = a.blockAt(l.start); !allocated {
			return false, fmt.Errorf("lend a buffer that has been freed: %w (keep it until its last use)", unix.EFAULT)
		}
		if l.next = a.leases[l.block]; l.next != nil {
			l.next.prev = l
		}
		a.leases[l.block] = l
		if shared = a.shares(l.span); !shared && remote {
			l.span = span{} // the node sees none of it
		}
	}
	if r.loans == nil {
		r.loans = map[uint64]*lease{}
	}
	l.sibling, r.loans[l.id] = r.loans[l.id], l
	return shared, nil
}

func (r *Lender) addMirror(l *lease, m mirror, live bool) {
	if r.Moved != nil {
		go r.Moved(l.id)
	}
	r.mirrorMu.Lock()
	defer r.mirrorMu.Unlock()
	if l.mirrors = append(l.mirrors, m); live {
		if r.live == nil {
			r.live = map[*lease]struct{}{}
		}
		r.live[l] = struct{}{}
		r.copying.Store(true)
	}
}

// dropMirrors brings back what the node has written, for the last time.
func (r *Lender) dropMirrors(l *lease) {
	r.mirrorMu.Lock()
	defer r.mirrorMu.Unlock()
	for i := range l.mirrors {
		l.mirrors[i].pull()
	}
	l.mirrors = nil
	delete(r.live, l)
	r.copying.Store(len(r.live) > 0)
}

// Copying reports whether Push and Pull have anything to do.
func (r *Lender) Copying() bool { return r.copying.Load() }

// Push shows the node what the program has written to live loans.
func (r *Lender) Push() { r.eachLive((*mirror).push) }

// Pull shows the program what the node has written to live loans.
func (r *Lender) Pull() { r.eachLive((*mirror).pull) }

func (r *Lender) eachLive(do func(*mirror)) {
	if !r.Copying() {
		return
	}
	r.mirrorMu.Lock()
	defer r.mirrorMu.Unlock()
	for l := range r.live {
		for i := range l.mirrors {
			do(&l.mirrors[i])
		}
	}
}

// End ends a loan, if it exists, of which the node has let go. Calls of End and
// Revoke for one loan must not overlap each other or Lend.
func (r *Lender) End(id uint64) {
	mu.Lock()
	first := r.loans[id]
	delete(r.loans, id)
	var mirrored bool
	for l := first; l != nil; l = l.sibling {
		// From here on it gets no mirror, and keeps its block only from being reused.
		l.revoked, mirrored = true, mirrored || l.mirrors != nil
	}
	if mirrored {
		mu.Unlock()
		for l := first; l != nil; l = l.sibling {
			r.dropMirrors(l)
		}
		mu.Lock()
	}
	defer mu.Unlock()
	for first != nil {
		l := first
		first = l.sibling
		l.release()
	}
}

// release needs mu.
func (l *lease) release() {
	if a, offset, ok := locate(l.storage); ok {
		a.give(offset)
	}
	if a := l.arena; a != nil {
		if l.next != nil {
			l.next.prev = l.prev
		}
		switch {
		case l.prev != nil:
			l.prev.next = l.next
		case l.next != nil:
			a.leases[l.block] = l.next
		default:
			if delete(a.leases, l.block); a.freed[l.block] {
				delete(a.freed, l.block)
				a.give(l.block)
			}
		}
	}
	*l = lease{}
	spareLeases.Put(l)
}

// Revoke takes loans back from a node in another process that may still be using
// them. It keeps the memory's content, and whatever the node or its device does
// from now on goes to pages that the program no longer sees. Those are reused only
// after End. If Revoke fails, the node may still reach some of the memory.
func (r *Lender) Revoke(ids ...uint64) error {
	var leases []*lease
	mu.Lock()
	defer mu.Unlock()
	for _, id := range ids {
		for l := r.loans[id]; l != nil; l = l.sibling {
			l.revoked, leases = true, append(leases, l)
		}
	}
	for _, l := range leases {
		if r.dropMirrors(l); l.arena != nil && !l.empty() {
			if err := l.arena.unshare(l.span); err != nil {
				return err
			}
		}
	}
	return nil
}

// Block returns a number that names the buffer from [Alloc] of which buf is a
// part, or 0 if there is none.
func Block(buf []byte) uint64 {
	a, offset, ok := locate(buf)
	if !ok || len(buf) == 0 {
		return 0
	}
	mu.Lock()
	defer mu.Unlock()
	if start, allocated := a.blockAt(offset); allocated {
		offset = start
	}
	return uint64(address(a.memory[offset:]))
}
