package attach

import (
	"encoding/binary"
	"maps"
	"slices"
	"sync"

	"github.com/gords/gords/mr"
)

// maxSpent is how many IDs go before one datagram. The ring has room for them
// beside the largest.
const maxSpent = 2048

// regions are those of one session, under the IDs that its client gave them.
type regions struct {
	// unwatch has to be called before the port's number is free for another.
	unwatch func()

	mu    sync.Mutex // taken last
	ids   map[mr.Cookie]uint64
	spent []uint64
}

// watch starts following the table's use-once regions of that port.
func (r *regions) watch(table *mr.Table, port uint16) {
	r.ids = map[mr.Cookie]uint64{}
	table.OnSpend(port, r.spend)
	r.unwatch = sync.OnceFunc(func() { table.OnSpend(port, nil) })
}

func (r *regions) add(cookie mr.Cookie, id uint64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ids[cookie] = id
}

func (r *regions) remove(cookie mr.Cookie) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.ids, cookie)
}

func (r *regions) removeAll() []mr.Cookie {
	r.mu.Lock()
	defer r.mu.Unlock()
	defer clear(r.ids)
	return slices.Collect(maps.Keys(r.ids))
}

func (r *regions) spend(cookie mr.Cookie) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if id := r.ids[cookie]; id != 0 {
		r.spent = append(r.spent, id)
	}
	delete(r.ids, cookie)
}

// announce adds the record of a datagram to the ring, with the regions that have
// been spent so far. It returns the datagram's part, or nil if the ring is full.
func (r *regions) announce(ring *producer, size int) []byte {
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.spent) == 0 {
		return ring.add(kindDatagram, size)
	}
	ids := r.spent[:min(len(r.spent), maxSpent)]
	body := ring.add(kindSpending, (len(ids)+1)*idSize+size)
	if body == nil {
		return nil
	}
	for i, id := range ids {
		binary.NativeEndian.PutUint64(body[i*idSize:], id)
	}
	body = body[len(ids)*idSize:]
	r.spent = slices.Delete(r.spent, 0, len(ids))
	clear(body[:idSize])
	return body[idSize:]
}
