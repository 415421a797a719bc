//go:build linux && !gords_portable

// Package verbstest lets one test run on the in-process device and on a real one.
//
// Tests on real verbs use the addresses in GORDS_RDMA_ADDRESSES: two addresses
// of this host on an RDMA device, separated by a comma. Without them they are
// skipped, unless GORDS_REQUIRE is "all", when they fail.
package verbstest

import (
	"errors"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
)

// Rig is two addresses that can reach each other through a provider. Tests on
// a real one share its ports, and so must not run in parallel.
type Rig struct {
	Provider verbs.Provider
	A, B     netip.Addr
	// Quirks are those of the in-process device.
	Quirks softdev.Quirks
	// Reroute, if set, ends the connections of A as a change in the network does.
	// The test is to connect, call it, and work with the next connection.
	Reroute func()
}

// Real returns the rig of this host's device, or skips the test.
func Real(t testing.TB) Rig {
	t.Helper()
	addresses := os.Getenv("GORDS_RDMA_ADDRESSES")
	if addresses == "" {
		testnet.Skip(t, "needs an RDMA device, and two of its addresses in GORDS_RDMA_ADDRESSES")
	}
	first, second, _ := strings.Cut(addresses, ",")
	a, errA := netip.ParseAddr(first)
	b, errB := netip.ParseAddr(second)
	if errA != nil || errB != nil {
		t.Fatalf("GORDS_RDMA_ADDRESSES is %q; want two addresses and a comma between them", addresses)
	}
	return Rig{Provider: verbs.System(), A: a, B: b}
}

// NewFabric returns a fabric that fails the test if anything on it is left
// open, or was misused, when the test ends.
func NewFabric(t testing.TB) *softdev.Fabric {
	t.Helper()
	fabric := softdev.NewFabric()
	t.Cleanup(func() {
		if err := fabric.Check(); err != nil {
			t.Error(err)
		}
	})
	return fabric
}

// Guest returns the rig of a guest of the kernel suite, where a test may change
// the network and both addresses are on rxe0 over eth0. Elsewhere it skips the test.
func Guest(t testing.TB) Rig {
	t.Helper()
	if os.Getenv("GORDS_GUEST") == "" {
		testnet.Skip(t, "needs a guest with Soft-RoCE; run \"go run ./test/kernel verbs ib\"")
	}
	return Real(t)
}

// mode is a way in which real adapters differ from the plain in-process one.
type mode struct {
	quirks  softdev.Quirks
	reroute func(*softdev.Adapter)
}

var modes = map[string]mode{
	"large pages":   {quirks: softdev.Quirks{LargePages: true}},
	"ignores iova":  {quirks: softdev.Quirks{IgnoresIOVA: true}},
	"reissues keys": {quirks: softdev.Quirks{ReissuesKeys: true}},
	"silent flush":  {quirks: softdev.Quirks{SilentFlush: true}},
	"slow commands": {quirks: softdev.Quirks{CommandTime: 100 * time.Microsecond}},
	"failover":      {reroute: (*softdev.Adapter).FailOver},
	"new next hop":  {reroute: (*softdev.Adapter).MoveNextHop},
}

func soft(first, second string, m mode, test func(*testing.T, Rig)) func(*testing.T) {
	return func(t *testing.T) {
		fabric, a, b := NewFabric(t), netip.MustParseAddr(first), netip.MustParseAddr(second)
		rig, adapter := Rig{Provider: fabric, A: a, B: b, Quirks: m.quirks}, fabric.Attach(a)
		adapter.SetQuirks(m.quirks)
		fabric.Attach(b).SetQuirks(m.quirks)
		if m.reroute != nil {
			rig.Reroute = func() { m.reroute(adapter) }
		}
		test(t, rig)
	}
}

// Each runs test on the in-process device, with IPv4 and IPv6, and on a real one.
func Each(t *testing.T, test func(*testing.T, Rig)) {
	t.Helper()
	t.Run("soft4", soft("192.0.2.1", "192.0.2.2", mode{}, test))
	t.Run("soft6", soft("2001:db8::1", "2001:db8::2", mode{}, test))
	t.Run("real", func(t *testing.T) { test(t, Real(t)) })
}

// EachMode is [Each], and runs test in all modes of the in-process device too.
func EachMode(t *testing.T, test func(*testing.T, Rig)) {
	t.Helper()
	Each(t, test)
	for name, m := range modes {
		t.Run("soft-"+name, soft("192.0.2.1", "192.0.2.2", m, test))
	}
}

// Readable reports whether a poller would find a descriptor readable now.
func Readable(t testing.TB, fd int) bool {
	t.Helper()
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		if err == nil {
			return n > 0
		}
		if !errors.Is(err, unix.EINTR) {
			t.Fatal(err)
		}
	}
}
