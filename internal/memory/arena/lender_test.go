//go:build linux && !gords_portable

package arena

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

const allRights = mr.RemoteRead | mr.RemoteWrite | mr.RemoteAtomic

// offer lends a region, and returns its memory as another process would see it, if at all.
func offer(t testing.TB, r *Lender, cookie mr.Cookie, region Region, asCopy bool) []byte {
	t.Helper()
	region.Size, region.Access = max(region.Size, len(region.Data)), cmp.Or(region.Access, allRights)
	loan, place, err := r.Offer(region, asCopy)
	if err != nil {
		t.Fatal(err)
	}
	r.Name(loan, cookie, 1)
	return view(t, place)
}

// lendTo is offer for an operation that writes to its local memory.
func lendTo(t testing.TB, r *Lender, id uint64, buf []byte) []byte {
	t.Helper()
	place, err := r.Lend(id, buf, true)
	if err != nil {
		t.Fatal(err)
	}
	r.Fill(id)
	return view(t, place)
}

func view(t testing.TB, place Place) []byte {
	t.Helper()
	if place.Arena == nil {
		return nil
	}
	file, err := Map(place.Arena.Descriptor)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(file) })
	return file[place.Offset:][:place.Size]
}

func fill(buf []byte, value byte) { copy(buf, bytes.Repeat([]byte{value}, len(buf))) }

func wantAll(t *testing.T, what string, buf []byte, value byte) {
	t.Helper()
	if n := bytes.Count(buf, []byte{value}); n != len(buf) {
		t.Errorf("%s: %d of %d bytes are %d", what, n, len(buf), value)
	}
}

func write(r *Lender, cookie mr.Cookie, offset uint64, data []byte) lease.Outcome {
	return r.Execute(&lease.Operation{Kind: mr.RemoteWrite, Cookie: cookie, Offset: offset, Data: data})
}

func TestFreeRecallsRegionsAndYieldsToOperations(t *testing.T) {
	buf, r := mustAlloc(t, 1000), &Lender{Remote: true}
	recalls := 0
	r.RecallOperations = func() { recalls++ }
	r.RecallRegion = r.EndRegion
	offer(t, r, 1, Region{Data: buf[904:]}, false)
	lendTo(t, r, 2, buf[10:20])
	lendTo(t, r, 3, buf[30:40])
	if err := Free(buf); !errors.Is(err, unix.EBUSY) || recalls != 1 || !r.HasRegion(1) {
		t.Fatalf("Free = %v after %d recalls", err, recalls)
	}
	r.End(2, false)
	r.End(3, false)
	mustFree(t, buf)
	if _, _, err := r.Offer(Region{Data: buf}, false); !errors.Is(err, unix.EFAULT) || r.Lending() {
		t.Errorf("lending freed memory = %v, and lending is %v", err, r.Lending())
	}
}

func TestRevokedMemoryIsOutOfReachAndItsNeighbourIsNot(t *testing.T) {
	page, moved := os.Getpagesize(), false
	buf, r, other := mustAlloc(t, 4*page), &Lender{Remote: true}, &Lender{Remote: true, Moved: func(some bool) { moved = some }}
	local, revoked, neighbour := buf[:100], buf[100:2*page+100], buf[2*page+100:]
	late, reading := offer(t, r, 1, Region{Data: revoked}, false), lendTo(t, other, 1, local)
	offer(t, other, 1, Region{Data: neighbour}, false)
	fill(late, 1)
	if err := r.RevokeRegion(1); err != nil || !moved {
		t.Fatalf("RevokeRegion = %v, and the neighbour's node knows of it: %v", err, moved)
	}
	fill(late, 2)
	fill(reading, 3)
	other.End(1, false)
	if write(other, 1, 0, bytes.Repeat([]byte{3}, len(neighbour))) != lease.Done || write(r, 1, 0, []byte{3}) != lease.Refused {
		t.Error("the neighbour refuses a write, or the revoked region takes one")
	}
	wantAll(t, "revoked", revoked, 1)
	wantAll(t, "neighbour", neighbour, 3)
	wantAll(t, "the neighbouring read", local, 3)
	fill(buf, 4)
	wantAll(t, "the revoked region's view", late, 2)
	other.EndRegion(1)
	if wantAll(t, "the neighbour after its end", neighbour, 4); moved {
		t.Error("the node still passes all operations on")
	}

	again := lendTo(t, other, 2, revoked)
	wantAll(t, "a later loan", again, 4)
	fill(again, 5)
	other.End(2, false)
	wantAll(t, "after a later loan", revoked, 5)

	mustFree(t, buf)
	next := mustAlloc(t, len(buf))
	defer mustFree(t, next)
	fill(late, 6)
	wantAll(t, "the next buffer", next, 0)
	r.EndRegion(1)
	if _, _, shared := Find(buf); !shared || Free(buf) == nil {
		t.Error("the block was not given back, and shared again, when the node let go")
	}
}

func TestNeighbourOnADeviceIsLostUnlessItIsUseOnce(t *testing.T) {
	const lasting, once = 1<<60 | 2, 1<<60 | 3
	lost := make(chan mr.Cookie, 2)
	buf, r := mustAlloc(t, os.Getpagesize()), &Lender{Remote: true, Lost: func(c mr.Cookie) { lost <- c }}
	defer mustFree(t, buf)
	defer r.EndRegions()
	offer(t, r, 1, Region{Data: buf[:8]}, false)
	offer(t, r, lasting, Region{Data: buf[8:16]}, false)
	device := offer(t, r, once, Region{Data: buf[16:24], UseOnce: true}, false)
	if err := r.RevokeRegion(1); err != nil || <-lost != lasting {
		t.Fatalf("RevokeRegion = %v, or the wrong region is lost", err)
	}
	fill(device, 1)
	r.EndRegion(once)
	wantAll(t, "the use-once region", buf[16:24], 1)
}

func TestRevokingLosesNoWriteOfAnotherThread(t *testing.T) {
	for range 20 {
		buf, r := mustAlloc(t, 64*os.Getpagesize()), &Lender{Remote: true}
		offer(t, r, 1, Region{Data: buf[:len(buf)-8]}, false)
		word := (*uint64)(unsafe.Pointer(&buf[len(buf)-8]))
		var stop atomic.Bool
		var writer sync.WaitGroup
		var count uint64
		writer.Go(func() {
			for ; !stop.Load(); count++ {
				atomic.AddUint64(word, 1)
			}
		})
		err := r.RevokeRegion(1)
		stop.Store(true)
		if writer.Wait(); err != nil || *word != count {
			t.Fatalf("Revoke = %v, and left %d of %d increments", err, *word, count)
		}
		r.EndRegion(1)
		mustFree(t, buf)
	}
}

func TestOperationTouchesExactlyItsBytes(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		size, r := rapid.IntRange(1, 9000).Draw(rt, "size"), &Lender{Remote: true}
		own, want := make([]byte, size), make([]byte, size)
		if offer(t, r, 1, Region{Data: own}, false) != nil {
			rt.Fatal("the node was given a copy")
		}
		for round := range 4 {
			start := rapid.IntRange(0, size).Draw(rt, "start")
			data := bytes.Repeat([]byte{7}, rapid.IntRange(0, size-start+1).Draw(rt, "length"))
			fits := start+len(data) <= size
			if fits {
				copy(want[start:], data)
			}
			read := lease.Operation{Kind: mr.RemoteRead, Cookie: 1, Data: make([]byte, size)}
			if done := write(r, 1, uint64(start), data) == lease.Done; done != fits || r.Execute(&read) != lease.Done ||
				!bytes.Equal(own, want) || !bytes.Equal(read.Data, want) {
				rt.Fatal("the region, or a read of it, differs from what was written")
			}
			fill(own[start/2:], byte(round))
			copy(want, own)
		}
	})
}

func TestCopyComesBackWholeAndOnce(t *testing.T) {
	own, r := []byte{1, 1, 1}, &Lender{Remote: true}
	lent := offer(t, r, 1, Region{Data: own, UseOnce: true}, true)
	wantAll(t, "the copy", lent, 1)
	fill(lent, 2)
	if r.EndSpent(1, 0); !r.HasRegion(1) {
		t.Error("word of an earlier region with this cookie has ended it")
	}
	if err := r.RevokeRegion(1); err != nil {
		t.Fatal(err)
	}
	wantAll(t, "a revoked region", own, 2)
	fill(lent, 3)
	r.EndSpent(1, 1)
	fill(lendTo(t, r, 1, own), 4)
	r.End(1, true)
	wantAll(t, "after a late write and a failed read", own, 2)
}

func TestLargeBufferIsLentWithoutTouchingIt(t *testing.T) {
	buf, r := mustAlloc(t, 1<<30), &Lender{Remote: true}
	defer mustFree(t, buf)
	defer r.End(1, false)
	for _, copied := range []bool{false, true} {
		local := buf
		if copied {
			local = make([]byte, 128<<20)
		}
		place, err := r.Lend(1, local, true)
		var file unix.Stat_t
		if err != nil || place.Copied != copied || unix.Fstat(place.Arena.Descriptor, &file) != nil || file.Blocks != 0 {
			t.Errorf("Lend = %+v, %v, and %d blocks are in use", place, err, file.Blocks)
		}
	}
}
