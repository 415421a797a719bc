// Package testnet holds what the tests of all packages share: loopback
// addresses of their own, a repeatable seed, waiting on a condition, and skips
// that fail where the feature is promised.
package testnet

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/gords/gords/internal/sys"
)

const (
	// SeedEnv names the variable that fixes the value of [Seed].
	SeedEnv = "GORDS_SEED"
	// RequireEnv names the variable that, set to "all", makes [Skip] fail.
	RequireEnv = "GORDS_REQUIRE"
	// Patience is how long a test waits for something that must happen. It is
	// long because only a failing test uses it up, and the CPU may be emulated.
	Patience = 60 * time.Second

	hostsPerBlock = 254
)

// Addr returns a loopback address that no other running test has.
func Addr(tb testing.TB) netip.Addr {
	tb.Helper()
	return Addrs(tb, 1)[0]
}

// Addrs returns n loopback addresses in ascending order. No other test, in
// this process or another, gets them until tb ends. The claim holds a
// descriptor open, so a test that counts descriptors takes its addresses first.
func Addrs(tb testing.TB, n int) []netip.Addr {
	tb.Helper()
	addrs := make([]netip.Addr, 0, n)
	for len(addrs) < n {
		addr := claimBlock(tb)
		for range min(n-len(addrs), hostsPerBlock) {
			addr = addr.Next()
			addrs = append(addrs, addr)
		}
	}
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}

// drawn has the blocks that this process has tried. One is not given out again while there
// are others, since a process that has been attached on an address starts no node there.
var drawn sync.Map

// claimPort is the UDP port that a test holds on the first address of its block.
const claimPort = 16384

// claimBlock reserves a random 127.x.y.0/24. A bound port has the scope of loopback
// addresses, the network namespace, and is released even if the process is killed.
func claimBlock(tb testing.TB) netip.Addr {
	tb.Helper()
	if runtime.GOOS == "darwin" {
		NeedLinux(tb, "a loopback address other than 127.0.0.1")
	}
	var err error
	for try := range 1000 {
		// 127.0.y.z is left to people and to the commands' defaults.
		block := netip.AddrFrom4([4]byte{127, byte(1 + rand.N(254)), byte(rand.N(256)), 0})
		_, again := drawn.LoadOrStore(block, true)
		if again && try < 100 {
			continue
		}
		var claim *net.UDPConn
		claim, err = net.ListenUDP("udp", &net.UDPAddr{IP: block.Next().AsSlice(), Port: claimPort})
		if err == nil {
			tb.Cleanup(func() { claim.Close() })
			return block
		}
	}
	tb.Fatalf("claim loopback addresses: %v", err)
	return netip.Addr{}
}

// Seed returns the value of GORDS_SEED, or else a random one, and logs it.
func Seed(tb testing.TB) uint64 {
	tb.Helper()
	seed := rand.Uint64()
	if text := os.Getenv(SeedEnv); text != "" {
		var err error
		if seed, err = strconv.ParseUint(text, 0, 64); err != nil {
			tb.Fatalf("%s must be an unsigned number: %v", SeedEnv, err)
		}
	}
	tb.Logf("repeat with %s=%d", SeedEnv, seed)
	return seed
}

// Rand returns a generator started from [Seed]. It is not safe for concurrent use.
func Rand(tb testing.TB) *rand.Rand {
	tb.Helper()
	return rand.New(rand.NewPCG(Seed(tb), 0))
}

// WaitFor polls done until it reports true, and fails the test after
// [Patience]. The text completes the sentence "waited for ...".
func WaitFor(tb testing.TB, what string, done func() bool) {
	tb.Helper()
	deadline := time.Now().Add(Patience)
	for pause := 100 * time.Microsecond; !done(); pause = min(2*pause, 20*time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("waited %v for %s", Patience, what)
		}
		time.Sleep(pause)
	}
}

// Skip skips the test for the given reason. With GORDS_REQUIRE=all, which the
// kernel suite sets, it fails the test instead.
func Skip(tb testing.TB, format string, args ...any) {
	tb.Helper()
	reason := fmt.Sprintf(format, args...)
	if os.Getenv(RequireEnv) == "all" {
		tb.Fatalf("%s=all forbids this skip: %s", RequireEnv, reason)
	}
	tb.Skip(reason)
}

// NeedLinux skips the test in the portable build, and never in the ordinary one.
func NeedLinux(tb testing.TB, what string) {
	tb.Helper()
	if sys.Portable {
		tb.Skipf("%s needs Linux, and this is the portable build", what)
	}
}
