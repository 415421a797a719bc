package mr

import (
	"errors"
	"math"
	"sync"
	"testing"
	"testing/synctest"
)

// stall makes the device's commands wait until resume is called. Each announces itself.
func stall(device *fakeDevice) (entered <-chan struct{}, resume func()) {
	commands, resumed := make(chan struct{}, 64), make(chan struct{})
	device.command = func() {
		commands <- struct{}{}
		<-resumed
	}
	return commands, sync.OnceFunc(func() { close(resumed) })
}

func TestStalledDeviceDelaysOnlyTheCaller(t *testing.T) {
	buf := make([]byte, 64)
	for name, call := range map[string]func(*Table, Cookie){
		"Register":     func(table *Table, _ Cookie) { _, _ = table.Register(1, buf, RemoteRead, false) },
		"Free":         func(table *Table, c Cookie) { _ = table.Free(1, c, true) },
		"Spend":        func(table *Table, c Cookie) { table.spend(1, c.Key()); table.Flush() },
		"FreeAll":      func(table *Table, _ Cookie) { table.FreeAll(1) },
		"SetRegistrar": func(table *Table, _ Cookie) { table.SetRegistrar(nil) },
	} {
		for _, lazy := range []bool{false, true} {
			table, device := onDevice(t, Config{Lazy: lazy})
			cookie := mustRegister(t, table, buf)
			other, _ := table.Register(2, buf, RemoteRead, true)
			entered, resume := stall(device)
			var caller sync.WaitGroup
			caller.Go(func() { call(table, cookie) })
			<-entered

			_, resolveErr := table.Resolve(2, other, 0, 1, RemoteRead)
			software, registerErr := table.Register(3, buf, RemoteAtomic, false)
			if err := errors.Join(resolveErr, registerErr); err != nil || !table.Owns(3, software) {
				t.Errorf("during %s: %v", name, err)
			}
			table.FreeAll(3)
			table.Domain()
			table.Pools()
			table.Regions(0, math.MaxUint32)
			if spent, _ := table.Retire(2, other.Key()); !spent || table.Owns(2, other) {
				t.Errorf("during %s a region was not retired", name)
			}
			resume()
			caller.Wait()
		}
	}
}

func TestRetiredKeyDiesForWhoeverNeedsItDead(t *testing.T) {
	buf := make([]byte, 64)
	for name, finish := range map[string]func(*Table, Cookie, func()){
		"its function": func(_ *Table, _ Cookie, invalidate func()) { invalidate() },
		"Free":         func(table *Table, c Cookie, _ func()) { _ = table.Free(1, c, false) },
		"Spend":        func(table *Table, c Cookie, _ func()) { table.spend(1, c.Key()) },
		"FreeAll":      func(table *Table, _ Cookie, _ func()) { table.FreeAll(1) },
		"Flush":        func(table *Table, _ Cookie, _ func()) { table.Flush() },
		"a full pool":  func(table *Table, _ Cookie, _ func()) { mustFree(t, table, mustRegister(t, table, buf)) },
	} {
		table, device := onDevice(t, Config{Limit: 1})
		cookie := mustRegister(t, table, buf)
		spent, invalidate := table.Retire(1, cookie.Key())
		if _, err := table.Resolve(1, cookie, 0, 1, RemoteRead); !spent || !errors.Is(err, ErrUnknownKey) || device.held() != 1 {
			t.Fatalf("spent %t, with %d keys held and Resolve giving %v", spent, device.held(), err)
		}
		if finish(table, cookie, invalidate); device.held() != 0 || total(table).Bytes != 0 {
			t.Errorf("%s left the key alive", name)
		}
		next := mustRegister(t, table, buf)
		if invalidate(); !device.reaches(next, 1) {
			t.Errorf("after %s, a late invalidation killed the next region", name)
		}
	}
	table := NewTable(Config{})
	if spent, invalidate := table.Retire(1, mustRegister(t, table, buf).Key()); !spent || invalidate != nil {
		t.Error("a key made in software left work to do")
	}
}

func TestRegistrationOutlivesItsDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table, former := onDevice(t, Config{})
		entered, resume := stall(former)
		next := newFakeDevice()
		var cookie Cookie
		var calls sync.WaitGroup
		calls.Go(func() { cookie = mustRegister(t, table, make([]byte, 64)) })
		<-entered
		calls.Go(func() {
			if table.SetRegistrar(next); former.held() != 0 {
				t.Error("the former device still holds a key")
			}
		})
		synctest.Wait()
		resume()
		if calls.Wait(); !next.reaches(cookie, 1) || cookie.Domain() != table.Domain() || total(table).InUse != 1 {
			t.Errorf("cookie %#x in domain %d, pool %+v", cookie, table.Domain(), total(table))
		}
	})
}

func TestOwnerHearsOfASpentRegionWhenItsKeyIsDead(t *testing.T) {
	buf := make([]byte, 64)
	for _, lazy := range []bool{false, true} {
		for _, access := range []Access{RemoteRead, RemoteAtomic} {
			table, device := onDevice(t, Config{Lazy: lazy})
			var heard []Cookie
			table.OnSpend(1, func(c Cookie) {
				if heard = append(heard, c); !lazy && device.reaches(c, 1) {
					t.Error("the key is still alive")
				}
			})
			spend := func(owner uint16) Cookie {
				cookie, _ := table.Register(owner, buf, access, true)
				table.spend(owner, cookie.Key())
				return cookie
			}
			want := spend(1)
			spend(2)
			mustFree(t, table, mustRegister(t, table, buf))
			table.Flush()
			table.OnSpend(1, nil)
			if spend(1); len(heard) != 1 || heard[0] != want {
				t.Errorf("lazy %t, rights %d: heard of %#x, want %#x", lazy, access, heard, want)
			}
		}
	}
}
