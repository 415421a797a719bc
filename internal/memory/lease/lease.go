// Package lease lets links use a program's memory, and the program take it back
// at any moment without waiting on a peer. Regions, the local buffers of RDMA
// operations and the buffer of a blocked receiver are all lent this way.
// Memory that the node cannot touch has no lease there: a [Keeper] passes
// operations on it to its owner.
package lease

import (
	"slices"
	"sync"
)

// Holder uses lent memory.
type Holder interface {
	// Return makes the holder stop using the memory of l, by copying or skipping
	// what is left. It may wait for a system call, but not for a peer, and does
	// nothing if the holder has finished with l.
	Return(l *Lease)
}

// Lease stands for one piece of lent memory. The zero value is in force.
type Lease struct {
	// revoking makes a second Revoke wait for the first. Holders' locks come
	// after it, and before mu.
	revoking sync.Mutex
	mu       sync.Mutex
	revoked  bool
	holders  []Holder
}

// Hold reports whether h may use the memory, until it calls Drop or is told to Return.
func (l *Lease) Hold(h Holder) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.revoked {
		l.holders = append(l.holders, h)
	}
	return !l.revoked
}

// Use calls f, which must be brief, unless the lease is revoked, and reports whether it did.
func (l *Lease) Use(f func()) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.revoked {
		f()
	}
	return !l.revoked
}

// Drop undoes one Hold.
func (l *Lease) Drop(h Holder) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, holder := range slices.Backward(l.holders) { // from the end, as one holder may be there very often
		if holder == h {
			l.holders = slices.Delete(l.holders, i, i+1)
			return
		}
	}
}

// Revoke returns when nothing touches the memory any more.
func (l *Lease) Revoke() {
	l.revoking.Lock()
	defer l.revoking.Unlock()
	for h := l.nextToReturn(); h != nil; h = l.nextToReturn() {
		h.Return(l)
	}
}

func (l *Lease) nextToReturn() (h Holder) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.revoked = true
	if last := len(l.holders) - 1; last >= 0 {
		h = l.holders[last]
		l.holders = slices.Delete(l.holders, last, last+1)
	}
	return h
}

// Renew puts a revoked lease in force again, for other memory.
func (l *Lease) Renew() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.revoked = false
}

// Held reports whether anyone holds the lease.
func (l *Lease) Held() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.holders) > 0
}
