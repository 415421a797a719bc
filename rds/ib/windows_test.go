//go:build linux && !gords_portable

package ib

import (
	"bytes"
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

// lender lends one buffer again and again.
type lender struct {
	t     *testing.T
	host  *host
	table *mr.Table
	buf   []byte
}

func newLender(t *testing.T, h *host) *lender {
	memory := allocate(t, minWindowed+200)
	l := &lender{t, h, mr.NewTable(mr.Config{TrustAll: true}), memory[100:][:minWindowed]}
	l.table.SetRegistrar(h.keys)
	t.Cleanup(func() { l.table.SetRegistrar(nil) })
	return l
}

// startLender returns when the buffer has a backing.
func startLender(t *testing.T, h *host) *lender {
	l := newLender(t, h)
	l.spend(l.lendByWindow(mr.RemoteRead))
	return l
}

func (l *lender) lend(access mr.Access) (_ mr.Cookie, byWindow bool) {
	before := l.host.count("ib_mr_window_keys")
	cookie, err := l.table.Register(1, l.buf, access, true)
	must(l.t, err)
	return cookie, l.host.count("ib_mr_window_keys") > before
}

func (l *lender) lendByWindow(access mr.Access) (cookie mr.Cookie) {
	testnet.WaitFor(l.t, "a window", func() (byWindow bool) {
		cookie, byWindow = l.lend(access)
		if !byWindow {
			l.spend(cookie)
		}
		return byWindow
	})
	return cookie
}

func (l *lender) spend(cookie mr.Cookie) {
	_, invalidate := l.table.Retire(1, cookie.Key())
	invalidate()
}

// writeThrough has the peer's device write data, on a link of its own.
func (l *lender) writeThrough(peer *host, cookie mr.Cookie, offset int, data []byte) error {
	near, far := connect(l.t, peer, l.host)
	defer far.Close()
	defer near.Close()
	return near.carryOut(l.t, transport.Transfer{
		Write: true, Key: cookie.Key(), Offset: uint64(int(cookie.Offset()) + offset), Local: [][]byte{data},
	})
}

func TestWindowOpensExactlyOneUseOfItsBuffer(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		owner, peer := startHosts(t, rig, 0)
		l := startLender(t, owner)
		clear(l.buf)
		refused := func(what string, cookie mr.Cookie, offset int) {
			t.Helper()
			err := l.writeThrough(peer, cookie, offset, []byte("xx"))
			if !errors.Is(err, transport.ErrRemoteAccess) || bytes.Contains(l.buf, []byte("x")) {
				t.Errorf("a write %s: %v", what, err)
			}
		}
		first := l.lendByWindow(mr.RemoteWrite)
		must(t, l.writeThrough(peer, first, len(l.buf)-2, []byte("ok")))
		if !bytes.HasSuffix(l.buf, []byte("ok")) {
			t.Error("the write has missed")
		}
		refused("before the start", first, -1)
		refused("past the end", first, len(l.buf)-1)
		l.spend(first)
		refused("with a spent key", first, 0)

		second := l.lendByWindow(mr.RemoteWrite)
		refused("with the key of the use before", first, 0)
		must(t, l.table.Free(1, second, true))
		refused("with a freed key", second, 0)
		refused("with no right", l.lendByWindow(mr.RemoteRead), 0)
	})
}

func TestWindowsRepeatNoUnspentKeyAndSpentOnesLate(t *testing.T) {
	const rest = 500
	rig, _, _ := softRig(t)
	l := startLender(t, startHost(t, Config{Addr: rig.A, Provider: rig.Provider}))
	l.host.keys.windows.rest = rest
	random := testnet.Rand(t)
	lastUse, unspent := map[uint32]int{}, map[uint32]bool{}
	repeats := 0
	for i := range 4 * rest {
		w := l.host.keys.OpenWindow(l.buf, verbs.Address(l.buf), mr.RemoteRead, func(key uint32) bool { return !unspent[key] })
		if w == nil { // the last use has ended the backing
			continue
		}
		last, used := lastUse[w.Key()]
		if used {
			repeats++
		}
		if unspent[w.Key()] || used && i-last < rest/2 { // keys that are passed over count too
			t.Fatalf("use %d has the key of use %d, which was unspent: %t", i, last, unspent[w.Key()])
		}
		lastUse[w.Key()] = i
		unspent[w.Key()] = random.IntN(50) == 0
		must(t, w.Close(!unspent[w.Key()]))
	}
	if repeats == 0 {
		t.Error("no key came again")
	}
}

func TestWindowPassesOverKeysThatTheTableRemembers(t *testing.T) {
	rig, _, _ := softRig(t)
	l := startLender(t, startHost(t, Config{Addr: rig.A, Provider: rig.Provider}))
	l.host.keys.windows.rest = 0
	used := map[uint32]bool{}
	for i := range verbs.WindowKeys/2 + 4 {
		cookie, _ := l.lend(mr.RemoteRead)
		if used[cookie.Key()] {
			t.Fatalf("use %d has an earlier key", i)
		}
		used[cookie.Key()] = true
		l.spend(cookie)
	}
}

func TestOnlyASpentKeyLeavesItsBufferPinned(t *testing.T) {
	rig, adapter, _ := softRig(t)
	l := startLender(t, startHost(t, Config{Addr: rig.A, Provider: rig.Provider}))
	must(t, l.table.Free(1, l.lendByWindow(mr.RemoteRead), true))
	if pinned := adapter.Usage().Pinned; pinned >= minWindowed {
		t.Errorf("%d bytes are pinned after a free", pinned)
	}

	l.spend(l.lendByWindow(mr.RemoteRead))
	adapter.SetLimits(softdev.Limits{LockedMemory: adapter.Usage().Pinned})
	_, err := l.table.Register(1, l.buf[1:], mr.RemoteRead, false)
	if err != nil {
		t.Errorf("the backing has not made room for a region: %v", err)
	}
}

func TestKeyDiesWhenItsWindowCannotBeUnbound(t *testing.T) {
	rig, adapter, _ := softRig(t)
	owner, peer := startHosts(t, rig, 0)
	l := startLender(t, owner)
	cookie := l.lendByWindow(mr.RemoteWrite)
	adapter.Break()
	l.spend(cookie)
	wantError(t, l.writeThrough(peer, cookie, 0, []byte("x")), transport.ErrRemoteAccess)
	must(t, l.writeThrough(peer, l.lendByWindow(mr.RemoteWrite), 0, []byte("x")))
}

func TestDeviceWithNoWindowsRegistersEachUse(t *testing.T) {
	rig, adapter, _ := softRig(t)
	owner, peer := startHosts(t, rig, 0)
	tried := make(chan struct{}, 100)
	adapter.OnCall(func(call softdev.Call, _ netip.Addr) error {
		if call != softdev.CallNewWindow {
			return nil
		}
		tried <- struct{}{}
		return unix.EOPNOTSUPP
	})
	l := newLender(t, owner)
	for use := range 4 {
		cookie, byWindow := l.lend(mr.RemoteWrite)
		must(t, l.writeThrough(peer, cookie, 0, []byte{byte(use)}))
		l.spend(cookie)
		if byWindow || l.buf[0] != byte(use) {
			t.Errorf("use %d had a window, or missed", use)
		}
		if use == 1 {
			receive(t, tried)
		}
	}
}
