package sim

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gords/gords/test/testnet"
)

var (
	seeds     = flag.Int("seeds", 0, "how many seeds to simulate (default some hundreds, or 1 with "+testnet.SeedEnv+")")
	keepGoing = flag.Bool("keep-going", false, "go on after a seed has failed")
)

// inBubble runs f in virtual time, and returns its history. A goroutine that is
// left behind is a panic, and so is one that keeps the clock from moving.
func inBubble(t *testing.T, name string, detailed bool, f func(*history)) *history {
	t.Helper()
	var current atomic.Pointer[history]
	watchdog := time.AfterFunc(testnet.Patience, func() {
		panic(fmt.Sprintf("%s spins or is deadlocked on a mutex:\n%s", name, current.Load().report()))
	})
	defer watchdog.Stop()
	defer func() {
		if p := recover(); p != nil {
			panic(fmt.Sprintf("%s: %v\n%s", name, p, current.Load().report()))
		}
	}()
	pprof.Do(context.Background(), pprof.Labels("run", name), func(context.Context) {
		synctest.Test(t, func(*testing.T) {
			current.Store(newHistory(detailed))
			f(current.Load())
		})
	})
	return current.Load()
}

// simulate plays one seed, and adds the nodes' counters to counters.
func simulate(t *testing.T, seed uint64, whole, detailed bool, counters map[string]uint64) *history {
	t.Helper()
	return inBubble(t, fmt.Sprint("seed ", seed), detailed, func(h *history) {
		newWorld(h, seed, whole, counters).run()
	})
}

// useOneThread leaves the choice of the next goroutine to as few things as possible.
func useOneThread(t *testing.T) {
	threads, percent := runtime.GOMAXPROCS(1), debug.SetGCPercent(400)
	// A panic then shows the seed beside each goroutine.
	t.Setenv("GODEBUG", os.Getenv("GODEBUG")+",tracebacklabels=1")
	debug.SetTraceback("all")
	t.Cleanup(func() {
		runtime.GOMAXPROCS(threads)
		debug.SetGCPercent(percent)
	})
}

// eachSeed calls run for the usual number of seeds, or those that were asked for,
// until it fails the test. It reports whether they were as many as usual.
func eachSeed(t *testing.T, usual int, run func(seed uint64)) bool {
	useOneThread(t)
	first, count := uint64(1), usual
	if os.Getenv(testnet.SeedEnv) != "" {
		first, count = testnet.Seed(t), 1
	}
	count = cmp.Or(*seeds, count)
	for i := range uint64(count) {
		if run(first + i); t.Failed() && !*keepGoing {
			t.FailNow()
		}
	}
	t.Logf("%d seeds from %d", count, first)
	return count >= usual
}

// exercised lists the counters that the usual seeds must move, or a simulation no
// longer reaches what it is there to test.
var exercised = []string{
	"conn_peer_restarted", "conn_timed_out", "conn_route_down", "tcp_sndbuf_full", "send_retransmitted", "recv_drop_old_seq", "send_deferred",
	"recv_drop_unread", "recv_rdma_bytes", "recv_granted", "send_fragment", "send_rdma_replayed", "recv_atomic",
	"send_fail_refused", "send_fail_peer_restarted", "send_fail_canceled", "send_fail_undelivered",
	"send_fail_remote_error", "send_fail_dropped", "send_fail_unsupported", "send_fail_expired",
}

func checkExercised(t *testing.T, counters map[string]uint64, more ...string) {
	t.Logf("the nodes counted %v", nonZero(counters))
	for _, name := range append(more, exercised...) {
		if counters[name] == 0 {
			t.Errorf("no seed moved the counter %s", name)
		}
	}
}

func TestPartsKeepThePromise(t *testing.T) {
	counters := map[string]uint64{}
	if eachSeed(t, 400, func(seed uint64) {
		if simulate(t, seed, false, false, counters).failed() {
			t.Errorf("seed %d failed:\n%s\nrepeat with %s=%[1]d", seed, simulate(t, seed, false, true, counters).report(), testnet.SeedEnv)
		}
	}) {
		checkExercised(t, counters)
	}
}

func TestSeedOfThePartsRepeats(t *testing.T) {
	eachSeed(t, 30, func(seed uint64) {
		play := func() []string {
			return strings.Split(simulate(t, seed, false, true, map[string]uint64{}).String(), "\n")
		}
		first, second := play(), play()
		for i := range min(len(first), len(second)) { // only the last line is empty
			if first[i] != second[i] {
				t.Errorf("seed %d failed: after\n%s\ncame once\n%s\nand once\n%s", seed, strings.Join(first[:i], "\n"), first[i], second[i])
				break
			}
		}
	})
}

func TestEngineKeepsThePromise(t *testing.T) {
	counters := map[string]uint64{}
	if eachSeed(t, 100, func(seed uint64) {
		if h := simulate(t, seed, true, true, counters); h.failed() {
			t.Errorf("seed %d failed:\n%s\nrepeat with %s=%[1]d and, as goroutines may run in another order, -count=20", seed, h.report(), testnet.SeedEnv)
		}
	}) {
		checkExercised(t, counters, "conn_forgotten", "cong_send_blocked", "cong_send_error", "peer_down")
	}
}
