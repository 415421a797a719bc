package mr

import (
	"errors"
	"math"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/gords/gords/test/testnet"
)

func onDevice(t *testing.T, config Config) (*Table, *fakeDevice) {
	t.Helper()
	table, device := NewTable(config), newFakeDevice()
	table.SetRegistrar(device)
	t.Cleanup(func() { table.SetRegistrar(nil) })
	return table, device
}

func mustRegister(t *testing.T, table *Table, buf []byte) Cookie {
	t.Helper()
	cookie, err := table.Register(1, buf, RemoteRead|RemoteWrite, true)
	if err != nil {
		t.Fatal(err)
	}
	return cookie
}

func mustFree(t *testing.T, table *Table, cookie Cookie) {
	t.Helper()
	if err := table.Free(1, cookie, false); err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, want error, words string) {
	t.Helper()
	if !errors.Is(err, want) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v; want %v with %q", err, want, words)
	}
}

func TestBadRegistrationsAreRefused(t *testing.T) {
	table, memory := NewTable(Config{MaxPinnedBytes: 100}), testnet.Mapped(t, maxRegionSize+1, false)
	for _, bad := range []struct {
		size   int
		access Access
		want   error
		words  string
	}{
		{0, RemoteRead, syscall.EINVAL, "at least 1"},
		{maxRegionSize + 1, RemoteRead, syscall.EMSGSIZE, "4294967295"},
		{101, RemoteRead, syscall.ENOMEM, "limited to 100"},
		{1, 0, syscall.EINVAL, "RemoteRead"},
		{1, 8, syscall.EINVAL, "RemoteRead"},
	} {
		_, err := table.Register(1, memory[:bad.size], bad.access, false)
		wantError(t, err, bad.want, bad.words)
	}
	_, err := table.Register(1, memory[4:][:16], RemoteRead|RemoteAtomic, false)
	wantError(t, err, syscall.EINVAL, "4 bytes past a multiple of 8")
}

func TestPoolIsFittedToWhatTheDeviceGrants(t *testing.T) {
	table, device := onDevice(t, Config{Limit: 20_000})
	device.claims, device.grants = 16384, 2048
	table.SetRegistrar(device)
	if limit := total(table).Limit; limit != 16384 {
		t.Errorf("the limit starts at %d", limit)
	}
	buf := make([]byte, 64)
	for range 2048 {
		mustRegister(t, table, buf)
	}
	_, err := table.Register(1, buf, RemoteRead, false)
	wantError(t, err, ErrPoolFull, "claims 16384 regions and grants 2048")
	if pool := total(table); pool.Limit != 2048 || pool.Exhausted != 1 {
		t.Errorf("pool %+v", pool)
	}

	device.grants++
	mustRegister(t, table, buf)
	if limit := total(table).Limit; limit != 2049 {
		t.Errorf("the limit is %d after the device granted one more", limit)
	}

	table.FreeAll(1)
	device.grants = 0
	_, err = table.Register(1, buf, RemoteRead, false)
	wantError(t, err, syscall.ENOMEM, "grants none")
}

func TestFullPoolIsCountedAndRecovers(t *testing.T) {
	for _, lazy := range []bool{false, true} {
		table, _ := onDevice(t, Config{Limit: 8, Lazy: lazy})
		buf := make([]byte, smallClassSize+1)
		var last Cookie
		for range 8 {
			last = mustRegister(t, table, buf)
		}
		_, err := table.Register(1, buf, RemoteRead, false)
		wantError(t, err, ErrPoolFull, "8 of 8 regions")
		mustFree(t, table, last)
		mustRegister(t, table, buf)
		if pool := table.Pools()[1]; pool.Class != "1M" || pool.InUse != 8 || pool.Peak != 8 || pool.Exhausted != 1 {
			t.Errorf("pool %+v", pool)
		}
	}
}

func TestLazyPoolFlushesInBatches(t *testing.T) {
	table, device := onDevice(t, Config{Limit: 100, Lazy: true})
	buf := make([]byte, 64)
	for i := 1; i <= 45; i++ {
		mustFree(t, table, mustRegister(t, table, buf))
		if pool := total(table); pool.Dirty != i%20 || pool.Flushes != uint64(i/20) || device.held() != pool.Dirty {
			t.Fatalf("after %d frees: pool %+v, and the device holds %d", i, pool, device.held())
		}
	}
	device.grants = device.held()
	mustRegister(t, table, buf)
	if pool := total(table); pool.Dirty != 0 || pool.Exhausted != 0 {
		t.Errorf("pool %+v after the device ran out", pool)
	}
}

func TestRacingReleasesFreeOnce(t *testing.T) {
	table, device := onDevice(t, Config{})
	memory := make([]byte, 16<<10)
	for round := range 20_000 {
		cookie := mustRegister(t, table, memory[round%3*2048+round%2:][:4096])
		var wins atomic.Int32
		var racers sync.WaitGroup
		for _, release := range []func() bool{
			func() bool { return table.Free(1, cookie, false) == nil },
			func() bool { return table.spend(1, cookie.Key()) },
			func() bool { table.FreeAll(1); return false },
		} {
			racers.Go(func() {
				if release() {
					wins.Add(1)
				}
				if device.reaches(cookie, 4096) {
					t.Error("a release returned with the key alive")
				}
			})
		}
		racers.Wait()
		if pool := total(table); wins.Load() > 1 || pool.InUse != 0 || pool.Bytes != 0 {
			t.Fatalf("round %d: %d releases won, pool %+v", round, wins.Load(), pool)
		}
	}
}

func TestOldCookieDoesNotReachRecycledKey(t *testing.T) {
	memory := make([]byte, 1<<20)
	for _, size := range []int{1, 8192, 1<<20 - 4096, 1 << 20} {
		table, device := onDevice(t, Config{})
		device.rotate = true
		var old []Cookie
		for range 600 {
			cookie := mustRegister(t, table, memory[:size])
			for age, stale := range old {
				if device.reaches(stale, size) || table.Owns(1, stale) || table.Free(1, stale, false) == nil {
					t.Fatalf("size %d: cookie %d opens region %d", size, age, len(old))
				}
			}
			mustFree(t, table, cookie)
			old = append(old, cookie)
		}
	}
}

func TestRegionsListsRangesAcrossBatches(t *testing.T) {
	table := filled(t, 3*snapshotBatch)
	all := table.Regions(0, math.MaxUint32)
	if len(all) != 3*snapshotBatch {
		t.Fatalf("%d regions", len(all))
	}
	for _, count := range []int{1, snapshotBatch - 1, snapshotBatch, snapshotBatch + 1} {
		if got := table.Regions(all[7].Key, all[6+count].Key); len(got) != count || got[0].Key != all[7].Key {
			t.Errorf("a range of %d keys gave %d", count, len(got))
		}
	}
}

func TestDeviceHoldsOnlyKeysThatSuitIt(t *testing.T) {
	memory := testnet.Mapped(t, maxRegionSize, false)
	table, device := onDevice(t, Config{MaxPinnedBytes: maxRegionSize})
	for _, c := range []struct {
		buf      []byte
		access   Access
		onDevice bool
	}{
		{memory[:128<<20], RemoteWrite, true},
		{memory[1:][:240<<20], RemoteRead, true},
		{memory[:240<<20+1], RemoteRead, false},
		{memory, RemoteRead, false},
		{memory[:8], RemoteAtomic, false},
		{memory[:8], RemoteAtomic | RemoteRead, true},
	} {
		cookie, err := table.Register(1, c.buf, c.access, false)
		if err != nil {
			t.Fatal(err)
		}
		last := cookie + Cookie(len(c.buf)-1)<<32
		if (cookie.Domain() != 0) != c.onDevice || device.reaches(last, 1) != c.onDevice || c.onDevice && last.Domain() != table.Domain() {
			t.Errorf("%d bytes with rights %d: cookie %#x in domain %d", len(c.buf), c.access, cookie, table.Domain())
		}
		if end, err := table.Resolve(1, cookie, uint64(len(c.buf)-8), 8, c.access); err != nil || &end[7] != &c.buf[len(c.buf)-1] {
			t.Errorf("the end of %d bytes: %v", len(c.buf), err)
		}
		mustFree(t, table, cookie)
	}
}
