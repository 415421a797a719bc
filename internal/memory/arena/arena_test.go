//go:build linux && !gords_portable

package arena

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

func mustAlloc(t rapid.TB, size int) []byte {
	t.Helper()
	buf, err := Alloc(size)
	if err != nil {
		t.Fatal(err)
	}
	return buf
}

func mustFree(t rapid.TB, buf []byte) {
	t.Helper()
	if err := Free(buf); err != nil {
		t.Fatal(err)
	}
}

func TestBuddyAgreesWithBitmap(t *testing.T) {
	const top = 5
	rapid.Check(t, func(t *rapid.T) {
		b, used, orders := newBuddy(top), make([]bool, 1<<top), map[int]int{}
		mark := func(unit, order int, value bool) { copy(used[unit:], slices.Repeat([]bool{value}, 1<<order)) }
		t.Repeat(map[string]func(*rapid.T){
			"take": func(t *rapid.T) {
				order := rapid.IntRange(0, top+1).Draw(t, "order")
				want := 0
				for want+1<<order <= len(used) && slices.Contains(used[want:want+1<<order], true) {
					want += 1 << order
				}
				unit, ok := b.take(order)
				if ok != (want+1<<order <= len(used)) || ok && unit != want {
					t.Fatalf("take = %d, %v; the lowest free block is %d", unit, ok, want)
				}
				if ok {
					orders[unit] = order
					mark(unit, order, true)
				}
			},
			"give": func(t *rapid.T) {
				unit := rapid.IntRange(0, len(used)-1).Draw(t, "unit")
				want, allocated := orders[unit]
				if order, ok := b.give(unit); ok != allocated || order != want {
					t.Fatalf("give = %d, %v; want %d, %v", order, ok, want, allocated)
				}
				if allocated {
					delete(orders, unit)
					mark(unit, want, false)
				}
			},
			"": func(t *rapid.T) {
				if b.empty() != (len(orders) == 0) {
					t.Fatalf("empty = %v with %d blocks", b.empty(), len(orders))
				}
			},
		})
	})
}

func TestBuffersAreZeroedAlignedAndDisjoint(t *testing.T) {
	for range 2 {
		var bufs [][]byte
		for i, size := range []int{1, 255, 257, 4096, 8192, 65537, 1 << 20, largeBlock + 1} {
			buf := mustAlloc(t, size)
			if len(buf) != size || cap(buf) != size || bytes.Count(buf, []byte{0}) != size {
				t.Fatalf("a buffer of %d bytes has the wrong size or is not zero", size)
			}
			if page := os.Getpagesize(); size >= page && address(buf)%uintptr(page) != 0 {
				t.Errorf("a buffer of %d bytes does not start on a page", size)
			}
			copy(buf, bytes.Repeat([]byte{byte(i + 1)}, size))
			bufs = append(bufs, buf)
		}
		for i, buf := range bufs {
			if bytes.Count(buf, []byte{byte(i + 1)}) != len(buf) {
				t.Errorf("buffer %d was overwritten", i)
			}
			mustFree(t, buf)
		}
	}
}

func TestBadCallsAreErrors(t *testing.T) {
	for _, size := range []int{0, -1, maxSize + 1} {
		if _, err := Alloc(size); !errors.Is(err, unix.EINVAL) {
			t.Errorf("Alloc(%d) = %v", size, err)
		}
	}
	buf, freed := mustAlloc(t, 4096), mustAlloc(t, 4096)
	mustFree(t, freed)
	for name, bad := range map[string][]byte{
		"nil": nil, "heap": make([]byte, 8), "middle": buf[1:], "inner unit": buf[2048:], "twice": freed,
	} {
		if err := Free(bad); !errors.Is(err, unix.EINVAL) {
			t.Errorf("%s: Free = %v", name, err)
		}
	}
	mustFree(t, buf[:0])
}

func TestLargeBufferGivesItsPagesBack(t *testing.T) {
	buf := mustAlloc(t, 1<<lastArenaShift+1)
	buf[0], buf[len(buf)-1] = 1, 1
	a, _, _ := Find(buf)
	mustFree(t, buf)
	var file unix.Stat_t
	if err := unix.Fstat(a.Descriptor, &file); err != nil || file.Blocks != 0 {
		t.Errorf("the arena holds %d blocks, error %v", file.Blocks, err)
	}
}

func TestArenaIsSharedSealedAndClosedOnExec(t *testing.T) {
	buf := mustAlloc(t, 100)
	defer mustFree(t, buf)
	a, offset, ok := Find(buf[10:])
	if !ok {
		t.Fatal("the buffer is in no arena")
	}
	other, err := Map(a.Descriptor)
	if err != nil {
		t.Fatal(err)
	}
	other[offset] = 7
	if err := unix.Munmap(other); err != nil || buf[10] != 7 {
		t.Errorf("a write through a second mapping reads %d, error %v", buf[10], err)
	}
	if err := unix.Ftruncate(a.Descriptor, 0); !errors.Is(err, unix.EPERM) {
		t.Errorf("truncate = %v", err)
	}
	if flags, _ := unix.FcntlInt(uintptr(a.Descriptor), unix.F_GETFD, 0); flags&unix.FD_CLOEXEC == 0 {
		t.Error("the descriptor survives exec")
	}
}

func TestMapRefusesMemoryThatCanShrink(t *testing.T) {
	fd, err := unix.MemfdCreate("unsealed", unix.MFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	if err := unix.Ftruncate(fd, 4096); err != nil {
		t.Fatal(err)
	}
	if _, err := Map(fd); !errors.Is(err, unix.EINVAL) {
		t.Errorf("Map = %v", err)
	}
}

func TestHeldArenaKeepsItsPagesAndStillZeroes(t *testing.T) {
	buf := mustAlloc(t, largeBlock)
	a, _, _ := Find(buf)
	memory := a.Hold()
	defer func() { a.held = false }()
	buf[0] = 1
	mustFree(t, buf)
	if len(memory) != a.Size() || buf[0] != 1 {
		t.Error("a held page was given back")
	}
	again := mustAlloc(t, largeBlock)
	defer mustFree(t, again)
	if &again[0] != &buf[0] || again[0] != 0 {
		t.Error("the block was not reused, or not zeroed")
	}
}
