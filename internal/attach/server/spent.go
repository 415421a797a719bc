//go:build linux && !gords_portable

package server

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/mr"
)

// maxSpent is how many regions go before one datagram. The ring has room for them
// beside the largest.
const maxSpent = 2048

// spentRegions are those of a session that its client has yet to be told of.
type spentRegions struct {
	// unwatch has to be called before the port's number is free for another.
	unwatch func()
	// registered is the number of the last call that made a region.
	registered atomic.Uint64
	// some means that the list is not empty, and spares most datagrams the lock.
	some atomic.Bool

	mu   sync.Mutex // a leaf
	list []shm.Spending
}

// watch starts following the table's use-once regions of that port.
func (r *spentRegions) watch(table *mr.Table, port uint16) {
	table.OnSpend(port, r.add)
	r.unwatch = sync.OnceFunc(func() { table.OnSpend(port, nil) })
}

func (r *spentRegions) add(cookie mr.Cookie) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.list = append(r.list, shm.Spending{Cookie: cookie, Call: r.registered.Load()})
	r.some.Store(true)
}

// announce adds the record of a datagram to the ring, with the regions that have
// been spent so far. It returns the datagram's part, or nil if the ring is full.
func (r *spentRegions) announce(ring *shm.Producer, size int) []byte {
	if !r.some.Load() {
		return ring.Add(shm.KindDatagram, size)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	some := r.list[:min(len(r.list), maxSpent)]
	body := ring.Add(shm.KindSpending, (len(some)+1)*shm.SpendingSize+size)
	if body == nil {
		return nil
	}
	copy(shm.View[shm.Spending](body), some)
	body = body[len(some)*shm.SpendingSize:]
	r.list = slices.Delete(r.list, 0, len(some))
	r.some.Store(len(r.list) > 0)
	clear(body[:shm.SpendingSize])
	return body[shm.SpendingSize:]
}
