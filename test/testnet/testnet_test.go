package testnet

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"syscall"
	"testing"

	"github.com/gords/gords/internal/syserr"
)

func TestAddrsAreDistinctAscendingLoopback(t *testing.T) {
	seen := map[netip.Addr]bool{}
	for _, n := range []int{1, 2, 254, 600} {
		addrs := Addrs(t, n)
		if len(addrs) != n || !slices.IsSortedFunc(addrs, netip.Addr.Compare) {
			t.Fatalf("Addrs(%d) = %v", n, addrs)
		}
		for _, addr := range addrs {
			if seen[addr] || !addr.IsLoopback() {
				t.Fatalf("%v is repeated or not a loopback address", addr)
			}
			seen[addr] = true
		}
	}
}

func TestClaimExcludesOthers(t *testing.T) {
	_, err := net.ListenUDP("udp", &net.UDPAddr{IP: Addr(t).AsSlice(), Port: claimPort})
	if !errors.Is(syserr.Normalize(err), syscall.EADDRINUSE) {
		t.Fatalf("second claim: %v, want EADDRINUSE", err)
	}
}

func TestSeedComesFromEnvironment(t *testing.T) {
	t.Setenv(SeedEnv, "42")
	if seed := Seed(t); seed != 42 {
		t.Fatalf("seed %d, want 42", seed)
	}
}

func TestWaitForReturnsOnceDone(t *testing.T) {
	calls := 0
	WaitFor(t, "the third call", func() bool { calls++; return calls == 3 })
	if calls != 3 {
		t.Fatalf("%d calls, want 3", calls)
	}
}

// verdictRecorder notes how a test would have ended.
type verdictRecorder struct {
	testing.TB
	verdict chan string
}

func (r verdictRecorder) Fatalf(string, ...any) { r.verdict <- "fail" }
func (r verdictRecorder) Skip(...any)           { r.verdict <- "skip" }

func TestSkipFailsWhereEverythingIsRequired(t *testing.T) {
	for require, want := range map[string]string{"": "skip", "all": "fail"} {
		t.Setenv(RequireEnv, require)
		recorder := verdictRecorder{t, make(chan string, 2)}
		Skip(recorder, "no device")
		if got := <-recorder.verdict; got != want {
			t.Errorf("%s=%q: %s, want %s", RequireEnv, require, got, want)
		}
	}
}
