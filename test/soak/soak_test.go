//go:build linux && !gords_portable

package soak

import (
	"encoding/json"
	"flag"
	"io"
	"maps"
	"math/rand/v2"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/gords/gords/test/testnet"
)

var (
	nodes       = flag.Int("nodes", 20, "nodes of the soak, from 10 up")
	duration    = flag.Duration("duration", 3*time.Second, "length of the soak; 0 only has all nodes reach each other")
	rate        = flag.Int("rate", 2000, "datagrams a second of all nodes together")
	peerTimeout = flag.Duration("peer-timeout", 10*time.Second, "that of the nodes; a longer one saves the CPU that heartbeats take")
)

const (
	// Half of the workers get killed. The others show what builds up.
	workers = 10
	samples = 12
	// killPeriod is for long runs. Short ones kill three times.
	killPeriod = 5 * time.Second
)

func TestMain(m *testing.M) {
	if os.Getenv(workerEnv) != "" {
		work()
		return
	}
	goleak.VerifyTestMain(m)
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// worker is the test's handle on such a process.
type worker struct {
	t       *testing.T
	plan    plan
	cmd     *exec.Cmd
	orders  io.Writer
	reports *json.Decoder
}

func (w *worker) start() {
	program, err := os.Executable()
	must(w.t, err)
	w.cmd = exec.Command(program)
	w.cmd.Env, w.cmd.Stderr = append(os.Environ(), workerEnv+"=1", "GORACE=halt_on_error=1"), os.Stderr
	w.cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} // a worker that waits for peers reads no orders
	w.orders, err = w.cmd.StdinPipe()
	must(w.t, err)
	reports, err := w.cmd.StdoutPipe()
	must(w.t, err)
	must(w.t, w.cmd.Start())
	w.reports = json.NewDecoder(reports)
	must(w.t, json.NewEncoder(w.orders).Encode(w.plan))
	w.await()
}

func (w *worker) kill() {
	_, _ = w.cmd.Process.Kill(), w.cmd.Wait()
	if w.cmd.ProcessState.Exited() {
		w.t.Errorf("the worker of %v had ended by itself: %v", w.plan.Own, w.cmd.ProcessState)
	}
}

func (w *worker) revive(life uint64) {
	w.plan.Life = life
	w.start()
	command(startLoad, w)
}

func (w *worker) await() (r report) {
	w.t.Helper()
	process := w.cmd.Process
	defer time.AfterFunc(3*testnet.Patience, func() { _ = process.Kill() }).Stop()
	if err := w.reports.Decode(&r); err != nil {
		w.t.Fatalf("the worker of %v found a violation, or hung: %v", w.plan.Own, err)
	}
	return r
}

// command has the workers carry out an order at the same time.
func command(next order, group ...*worker) (reports []report) {
	for _, w := range group {
		_ = json.NewEncoder(w.orders).Encode(next) // await notices
	}
	for _, w := range group {
		reports = append(reports, w.await())
	}
	return reports
}

// startWorkers returns when all nodes have reached each other.
func startWorkers(t *testing.T, random *rand.Rand, outages bool) (group, mortal, lasting []*worker) {
	if *nodes < workers || *rate < 1 {
		t.Fatalf("give at least %d nodes and a positive rate", workers)
	}
	all, mortalAddrs := testnet.Addrs(t, *nodes), []netip.Addr{}
	// The addresses are dealt out in turn, so that the lower and the higher end of a link both die.
	group = make([]*worker, workers)
	for i := range group {
		group[i] = &worker{t: t, plan: plan{All: all, Seed: random.Uint64(), Rate: *rate, PeerTimeout: *peerTimeout, Outages: outages}}
	}
	mortal, lasting = group[:workers/2], group[workers/2:]
	for i, ip := range all {
		if group[i%workers].plan.Own = append(group[i%workers].plan.Own, ip); i%workers < len(mortal) {
			mortalAddrs = append(mortalAddrs, ip)
		}
	}
	for _, w := range group {
		w.plan.Mortal = mortalAddrs
		w.start()
		t.Cleanup(w.kill)
	}
	start := time.Now()
	command(reachAll, group...)
	t.Logf("%d nodes reached each other in %v; half of them use %+v", len(all), time.Since(start), sum(command(measure, lasting...)))
	return group, mortal, lasting
}

func TestAllToAllThroughResetsAndKills(t *testing.T) {
	random := testnet.Rand(t)
	group, mortal, lasting := startWorkers(t, random, false)
	if *duration > 0 {
		command(startLoad, group...)
		history := killAndMeasure(t, random, mortal, lasting)
		command(endLoad, group...)
		command(reachAll, group...)
		checkFlat(t, history, *duration >= time.Minute)
	}
	checkAllArrived(t, group)
}

func killAndMeasure(t *testing.T, random *rand.Rand, mortal, lasting []*worker) (history []usage) {
	start, life, period := time.Now(), uint64(0), min(killPeriod, *duration/3)
	for len(history) < samples {
		killAt, sampleAt := period*time.Duration(life), *duration*time.Duration(len(history)+1)/samples
		if time.Sleep(min(killAt, sampleAt) - time.Since(start)); killAt < sampleAt {
			victim := mortal[random.IntN(len(mortal))]
			victim.kill()
			life++
			victim.revive(life)
		} else {
			history = append(history, sum(command(measure, lasting...)))
			t.Logf("after %v and %d kills: %+v", time.Since(start).Round(time.Second), life, history[len(history)-1])
		}
	}
	return history
}

func sum(reports []report) (total usage) {
	for _, r := range reports {
		total.Heap += r.Usage.Heap
		total.Resident += r.Usage.Resident
		total.Goroutines += r.Usage.Goroutines
		total.Descriptors += r.Usage.Descriptors
	}
	return total
}

// checkFlat compares the trough of the last third with the peak of the first,
// because links that are being replaced make single samples jump.
func checkFlat(t *testing.T, history []usage, long bool) {
	for name, value := range map[string]func(usage) int{
		"heap": func(u usage) int { return u.Heap }, "goroutines": func(u usage) int { return u.Goroutines },
		"descriptors": func(u usage) int { return u.Descriptors },
	} {
		var series []int
		for _, u := range history {
			series = append(series, value(u))
		}
		// In a short run, buffers are still being touched for the first time.
		percent := 110
		if !long {
			percent = 200
		}
		if early, late := slices.Max(series[:samples/3]), slices.Min(series[2*samples/3:]); 100*late > percent*early {
			t.Errorf("%s grew: %v", name, series)
		}
	}
}

// checkAllArrived returns some counters of all nodes together.
func checkAllArrived(t *testing.T, group []*worker) map[string]uint64 {
	var reports []report
	testnet.WaitFor(t, "each node to have read the last datagram of each other", func() bool {
		reports = command(tally, group...)
		received := map[netip.Addr]map[netip.Addr]stamp{}
		for _, r := range reports {
			maps.Copy(received, r.Received)
		}
		matched := 0
		for _, r := range reports {
			for from, sent := range r.Sent {
				for to, next := range sent {
					if received[to][from] == next {
						matched++
					}
				}
			}
		}
		return matched == *nodes*(*nodes-1)
	})
	total := map[string]uint64{}
	for _, name := range []string{
		"recv_delivered", "conn_reset", "conn_timed_out", "conn_peer_restarted", "send_retransmitted", "recv_drop_old_seq",
		"conn_up", "conn_dial_failed", "peer_down", "cong_send_error",
	} {
		for _, r := range reports {
			total[name] += r.Counters[name]
		}
	}
	t.Logf("counters of the processes that are alive: %v", total)
	if *duration > 0 && (total["conn_reset"] == 0 || total["conn_peer_restarted"] == 0) {
		t.Error("the faults left no trace")
	}
	return total
}
