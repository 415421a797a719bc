//go:build linux && !gords_portable

package twin

import (
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/gords/gords/rds"
)

// A region stays in the list for a while after it has ended, so that stale cookies are tried.
type region struct {
	rds.Region
	cookie rds.Cookie
	live   bool
}

// memory returns a part of the subject's heap or Alloc memory. Parts often overlap.
func (w *world) memory(align int) []byte {
	whole := w.heap
	if w.chance(2) {
		whole = w.allocated
	}
	start := (w.size(memorySize/2) - 1) / align * align
	return whole[start : start+w.size(memorySize-start)]
}

func (w *world) register() {
	if len(w.regions) == 6 {
		w.end(w.regions[0])
		w.regions = slices.Delete(w.regions, 0, 1)
	}
	r := &region{Region: rds.Region{Access: rds.RemoteRead | rds.RemoteWrite | rds.RemoteAtomic, UseOnce: w.chance(3)}}
	if w.chance(2) {
		r.Access = []rds.Access{rds.RemoteRead, rds.RemoteWrite, rds.RemoteAtomic, rds.RemoteRead | rds.RemoteWrite}[w.random.IntN(4)]
	}
	r.Data = w.memory([]int{1, 8, 8, 4096}[w.random.IntN(4)])
	var err error
	if w.chance(2) {
		r.cookie, err = w.subject.Register(r.Region)
	} else {
		r.cookie, err = w.mapToPeer(&r.Region)
	}
	w.note("%d bytes, access %v, use-once %v: %s", len(r.Data), r.Access, r.UseOnce, outcome(err))
	if err == nil {
		r.live = true
		w.regions = append(w.regions, r)
	}
}

// mapToPeer returns the cookie as the peer received it.
func (w *world) mapToPeer(r *rds.Region) (rds.Cookie, error) {
	if err := w.subject.SendMsg(w.ctx, &rds.Message{Addr: w.addr(w.peer), Map: r}); err != nil {
		return 0, err
	}
	var m rds.Message
	w.must(w.peer.RecvMsg(w.ctx, &m))
	w.must(w.subject.Flush(w.ctx))
	return m.Cookie, nil
}

// someRegion registers one if there is none.
func (w *world) someRegion() *region {
	for len(w.regions) == 0 {
		w.register()
	}
	return w.regions[len(w.regions)-w.size(len(w.regions))]
}

func (w *world) unregister() { w.end(w.someRegion()) }

func (w *world) end(r *region) {
	w.note("unregister: %s", outcome(w.subject.Unregister(r.cookie)))
	r.live = false
}

// span returns a range within size bytes, or now and then one that ends beyond them.
func (w *world) span(size int) (offset, length int) {
	if w.chance(3) {
		return 0, size
	}
	offset = w.size(size) - 1
	if w.chance(12) {
		return offset, size - offset + 1
	}
	return offset, w.size(size - offset)
}

func (w *world) ownerWrites() {
	data := w.someRegion().Data
	offset, length := w.span(len(data))
	copy(data[offset:], w.content(length))
	w.note("%d bytes at %d", length, offset)
}

func (w *world) operation(cookie rds.Cookie, offset int, local []byte) *rds.RDMA {
	op := &rds.RDMA{Op: rds.RemoteWrite, Cookie: cookie, Offset: uint64(offset), Local: w.split(local), Silent: w.chance(3)}
	if w.chance(2) {
		op.Op = rds.RemoteRead
	}
	w.note("%v of %d bytes at %d, silent %v", op.Op, len(local), offset, op.Silent)
	return op
}

func (w *world) peerTransfers() {
	w.nextSender(w.peer)
	r := w.someRegion()
	offset, length := w.span(len(r.Data))
	local := w.content(length)
	op := w.operation(r.cookie, offset, local)
	w.must(w.peer.SendMsg(w.ctx, &rds.Message{Addr: w.addr(w.subject), RDMA: op, Flags: rds.Notify}))
	done, err := w.peer.RecvNotification(w.ctx, 0)
	w.must(err)
	w.note("%s, and the peer has %08x", outcome(done.Err), sum(local))
	if done.Err == nil && !op.Silent {
		w.unread++
		r.live = r.live && !r.UseOnce
	}
}

func (w *world) ownTransfer() {
	local := w.memory(1)
	offset := w.size(memorySize-len(local)+2) - 1 // the last is one too far
	op := w.operation(w.peerCookie, offset, local)
	m := rds.Message{Addr: w.addr(w.peer), RDMA: op}
	notify := w.chance(2)
	if notify {
		m.Flags = rds.Notify
	}
	w.must(w.subject.SendMsg(w.ctx, &m))
	if notify {
		w.complete()
		w.note("local is %08x", sum(local))
	}
	w.note("flush: %s", outcome(w.subject.Flush(w.ctx)))
	w.note("the peer's receive: %s", outcome(w.peer.RecvMsg(w.ctx, &rds.Message{Flags: rds.DontWait})))
}

// moveRanges reads or writes parts of local, at their own offsets in a region of the given size.
// What a call that fails has moved is left open, so then all ranges but the bad one are empty.
func (w *world) moveRanges(caller *rds.Socket, owner rds.Addr, cookie rds.Cookie, size int, local []byte) {
	var ranges []rds.Range
	for at, end := 0, min(size, len(local)); at < end; at += w.size(end) {
		length := w.size(end-at+1) - 1
		ranges = append(ranges, rds.Range{Cookie: cookie, Offset: uint64(at), Local: local[at : at+length]})
		at += length
	}
	if w.chance(6) {
		ranges = append(make([]rds.Range, len(ranges)), rds.Range{Cookie: cookie, Offset: uint64(size), Local: local})
	}
	w.random.Shuffle(len(ranges), func(i, j int) { ranges[i], ranges[j] = ranges[j], ranges[i] })
	move, verb := caller.WriteRemote, "write"
	if w.chance(2) {
		move, verb = caller.ReadRemote, "read"
	}
	w.note("%s of %d ranges: %s", verb, len(ranges), outcome(move(w.ctx, owner, ranges...)))
	w.note("local is %08x", sum(local))
}

func (w *world) ownRanges() {
	w.moveRanges(w.subject, w.addr(w.peer), w.peerCookie, memorySize, w.memory(1))
}

func (w *world) peerRanges() {
	r := w.someRegion()
	caller := w.other()
	w.moveRanges(caller, w.subjectFor(caller), r.cookie, len(r.Data), w.content(len(r.Data)))
}

func (w *world) atomic(caller *rds.Socket, owner rds.Addr, cookie rds.Cookie, size int) {
	offset := uint64(w.size(size) - 1)
	if !w.chance(10) {
		offset &^= 7
	}
	old, err := caller.FetchAdd(w.ctx, owner, cookie, offset, w.random.Uint64N(3))
	w.note("add at %d found %x: %s", offset, old, outcome(err))
	old, err = caller.CompareSwap(w.ctx, owner, cookie, offset, old+1, w.random.Uint64())
	w.note("swap found %x: %s", old, outcome(err))
}

func (w *world) peerAtomic() {
	r := w.someRegion()
	caller := w.other()
	w.atomic(caller, w.subjectFor(caller), r.cookie, len(r.Data))
}

func (w *world) ownAtomic() { w.atomic(w.subject, w.addr(w.peer), w.peerCookie, memorySize) }

// racingAdditions has the owner add to a word for as long as the peer does.
func (w *world) racingAdditions() {
	data := make([]byte, 16)[:8]
	if w.chance(2) {
		var err error
		data, err = rds.Alloc(8)
		w.must(err)
		defer func() { w.must(rds.Free(data)) }()
	}
	word := (*atomic.Uint64)(unsafe.Pointer(&data[0]))
	word.Store(0)
	cookie, err := w.subject.Register(rds.Region{Data: data, Access: rds.RemoteAtomic})
	w.must(err)
	var done atomic.Bool
	var owner sync.WaitGroup
	var own uint64
	owner.Go(func() {
		for !done.Load() {
			old := word.Load()
			swapped := word.CompareAndSwap(old, old+1)
			if swapped {
				own++
			}
		}
	})
	for i := 0; i < 10 && err == nil; i++ {
		_, err = w.peer.FetchAdd(w.ctx, w.addr(w.subject), cookie, 0, 1)
	}
	done.Store(true)
	owner.Wait()
	w.must(err)
	w.must(w.subject.Unregister(cookie))
	w.note("the peer has added %d", word.Load()-own)
}
