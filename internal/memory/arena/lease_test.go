package arena

import (
	"bytes"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

var remoteRegion = Terms{Region: true, Writable: true, Remote: true, Live: true}

// lendTo returns the memory of a new lease as another process would see it.
func lendTo(t testing.TB, r *Lender, id uint64, buf []byte, terms Terms) []byte {
	t.Helper()
	place, err := r.Lend(id, buf, terms)
	if err != nil {
		t.Fatal(err)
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

func TestFreeRecallsRegionsAndYieldsToOperations(t *testing.T) {
	buf, r := mustAlloc(t, 1000), &Lender{}
	var recalled []uint64
	r.Recall = func(id uint64) {
		if recalled = append(recalled, id); id == 1 {
			r.End(id)
		}
	}
	lendTo(t, r, 1, buf[900:], remoteRegion)
	lendTo(t, r, 2, buf[10:20], Terms{Remote: true})
	if err := Free(buf); !errors.Is(err, unix.EBUSY) || len(recalled) != 1 || recalled[0] != 2 {
		t.Fatalf("Free = %v after recalling %v", err, recalled)
	}
	r.End(2)
	mustFree(t, buf)
	if _, err := r.Lend(3, buf, remoteRegion); !errors.Is(err, unix.EFAULT) || len(r.loans) != 0 {
		t.Errorf("lending freed memory = %v, and left %d loans", err, len(r.loans))
	}
}

func TestRevokedMemoryIsOutOfReachAndItsNeighbourIsNot(t *testing.T) {
	page := os.Getpagesize()
	buf, r, other := mustAlloc(t, 4*page), &Lender{}, &Lender{}
	revoked, neighbour := buf[100:2*page+100], buf[2*page+100:]
	late, live := lendTo(t, r, 1, revoked, remoteRegion), lendTo(t, other, 1, neighbour, remoteRegion)
	fill(late, 1)
	if err := r.Revoke(1); err != nil {
		t.Fatal(err)
	}
	fill(late, 2)
	fill(live, 3)
	other.Pull()
	wantAll(t, "revoked", revoked, 1)
	wantAll(t, "neighbour", neighbour, 3)
	fill(buf, 4)
	other.Push()
	wantAll(t, "the revoked lease's view", late, 2)
	wantAll(t, "the neighbour's view", live, 4)
	other.End(1)

	again := lendTo(t, other, 2, revoked, remoteRegion)
	wantAll(t, "a later lease", again, 4)
	fill(again, 5)
	other.End(2)
	wantAll(t, "after a later lease", revoked, 5)

	mustFree(t, buf)
	next := mustAlloc(t, len(buf))
	defer mustFree(t, next)
	fill(late, 6)
	wantAll(t, "the next buffer", next, 0)
	r.End(1)
	if _, _, shared := Find(buf); !shared || Free(buf) == nil {
		t.Error("the block was not given back, and shared again, when the node let go")
	}
}

func TestRevokingLosesNoWriteOfAnotherThread(t *testing.T) {
	for range 20 {
		buf, r := mustAlloc(t, 64*os.Getpagesize()), &Lender{}
		lendTo(t, r, 1, buf[:len(buf)-8], remoteRegion)
		word := (*uint64)(unsafe.Pointer(&buf[len(buf)-8]))
		var stop atomic.Bool
		var writer sync.WaitGroup
		var count uint64
		writer.Go(func() {
			for ; !stop.Load(); count++ {
				atomic.AddUint64(word, 1)
			}
		})
		err := r.Revoke(1)
		stop.Store(true)
		if writer.Wait(); err != nil || *word != count {
			t.Fatalf("Revoke = %v, and left %d of %d increments", err, *word, count)
		}
		r.End(1)
		mustFree(t, buf)
	}
}

// Both sides write, to different bytes between two synchronisations.
func TestCopyCarriesOnlyChanges(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		size, skew := rapid.IntRange(1, 9000).Draw(rt, "size"), rapid.IntRange(0, 9).Draw(rt, "skew")
		own, r := make([]byte, skew+size)[skew:], &Lender{}
		place, err := r.Lend(1, own, remoteRegion)
		if err != nil || !place.Copied || uintptr(place.Offset)%8 != address(own)%8 {
			rt.Fatalf("Lend = %+v, %v", place, err)
		}
		defer r.End(1)
		lent, want := place.Arena.memory[place.Offset:][:size], make([]byte, size)
		for range 4 {
			split := rapid.IntRange(0, size).Draw(rt, "split")
			parts := [][2]int{{0, split}, {split, size}}
			for i, side := range rapid.Permutation([][]byte{own, lent}).Draw(rt, "sides") {
				values := rapid.SliceOfN(rapid.Byte(), 1, 11).Draw(rt, "values")
				for j := parts[i][0]; j < parts[i][1]; j++ {
					side[j], want[j] = values[j%len(values)], values[j%len(values)]
				}
			}
			for _, step := range rapid.Permutation([]func(){r.Push, r.Pull}).Draw(rt, "order") {
				step()
			}
			if !bytes.Equal(own, want) || !bytes.Equal(lent, want) {
				rt.Fatal("the two sides differ from what was written")
			}
		}
	})
}

func TestLargeBufferIsLentWithoutTouchingIt(t *testing.T) {
	buf, r := mustAlloc(t, 1<<30), &Lender{}
	defer mustFree(t, buf)
	defer r.End(1)
	place, err := r.Lend(1, buf, remoteRegion)
	var file unix.Stat_t
	if err != nil || place.Copied || unix.Fstat(place.Arena.Descriptor, &file) != nil || file.Blocks != 0 {
		t.Errorf("Lend = %+v, %v, and %d blocks are in use", place, err, file.Blocks)
	}
}

func TestAdditionsOfBothSidesToACopyAddUp(t *testing.T) {
	const each = 10_000
	buf, r, terms := make([]byte, 64)[3:29], &Lender{}, remoteRegion
	terms.Counters = true
	lent := lendTo(t, r, 1, buf, terms)
	word := func(memory []byte) *uint64 { return (*uint64)(unsafe.Pointer(&memory[5])) }
	for range each {
		atomic.AddUint64(word(buf), 1)
		atomic.AddUint64(word(lent), 3)
		r.Push()
		atomic.AddUint64(word(buf), 5)
		r.Pull()
	}
	buf[0], lent[1], buf[13], lent[14], buf[24], lent[25] = 1, 2, 3, 4, 5, 6
	r.Push()
	r.Pull()
	if got := []byte{lent[0], buf[1], lent[13], buf[14], lent[24], buf[25]}; *word(buf) != 9*each ||
		!bytes.Equal(buf, lent) || !bytes.Equal(got, []byte{1, 2, 3, 4, 5, 6}) {
		t.Errorf("the sum is %d, and the two sides hold %v and %v", *word(buf), buf, lent)
	}
	r.End(1)
}
