package sim

import (
	"context"
	"flag"
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/pprof"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/gords/gords/internal/testnet"
)

var (
	seeds     = flag.Int("seeds", 0, "how many seeds to simulate (default 200, or 1 with "+testnet.SeedEnv+")")
	keepGoing = flag.Bool("keep-going", false, "go on after a seed has failed")
)

// inBubble runs f in virtual time, and returns its history. A goroutine that is
// left behind is a panic, and so is one that keeps the clock from moving.
func inBubble(t *testing.T, name string, f func(*history)) *history {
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
			current.Store(newHistory())
			f(current.Load())
		})
	})
	return current.Load()
}

// simulate plays one seed, and adds the nodes' counters to counters.
func simulate(t *testing.T, seed uint64, counters map[string]uint64) *history {
	t.Helper()
	return inBubble(t, fmt.Sprint("seed ", seed), func(h *history) {
		newWorld(h, seed, counters).run()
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

// exercised lists the counters that a few hundred seeds must move, or the
// simulation no longer reaches what it is there to test.
var exercised = []string{
	"conn_peer_restarted", "conn_timed_out", "conn_forgotten", "tcp_sndbuf_full", "send_retransmitted", "recv_drop_old_seq",
	"cong_send_blocked", "cong_send_error", "send_deferred", "recv_drop_unread", "recv_rdma_bytes",
	"send_fail_refused", "send_fail_peer_restarted", "send_fail_canceled", "send_fail_undelivered",
	"send_fail_remote_error", "send_fail_dropped", "send_fail_unsupported", "send_fail_expired",
	"recv_granted", "send_fragment", "send_rdma_replayed", "recv_atomic", "peer_down",
}

func TestPromiseHoldsUnderFaults(t *testing.T) {
	const usual = 200
	useOneThread(t)
	first, count := uint64(1), usual
	if os.Getenv(testnet.SeedEnv) != "" {
		first, count = testnet.Seed(t), 1
	}
	if *seeds > 0 {
		count = *seeds
	}
	counters := map[string]uint64{}
	for i := range count {
		seed := first + uint64(i)
		if h := simulate(t, seed, counters); h.failed() {
			t.Errorf("seed %d failed:\n%s\nrepeat with %s=%d and, as goroutines may run in another order, -count=20",
				seed, h.report(), testnet.SeedEnv, seed)
			if !*keepGoing {
				return
			}
		}
	}
	t.Logf("%d seeds from %d; the nodes counted %v", count, first, counters)
	for _, name := range exercised {
		if count >= usual && counters[name] == 0 {
			t.Errorf("no seed moved the counter %s", name)
		}
	}
}
