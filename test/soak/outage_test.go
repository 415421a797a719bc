//go:build linux && !gords_portable

package soak

import (
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/test/testnet"
)

// outAtOnce of the workers are a fifth of the nodes.
const outAtOnce = workers / 5

// outages keeps outAtOnce workers dead, stopped or not reading.
type outages struct {
	t       *testing.T
	random  *rand.Rand
	healthy []*worker
	ends    []func() // oldest first
	begun   int
	life    uint64
}

// rotate begins outages before it ends the oldest, so that there are never too few.
func (o *outages) rotate() {
	for o.begin(); len(o.ends) < outAtOnce; {
		o.begin()
	}
	o.endAllBut(outAtOnce)
}

func (o *outages) begin() {
	i := o.random.IntN(len(o.healthy))
	w := o.healthy[i]
	var end func()
	switch o.begun++; o.begun % 3 {
	case 0:
		w.kill()
		end = func() {
			o.life++
			w.revive(o.life)
		}
	case 1:
		must(o.t, w.cmd.Process.Signal(syscall.SIGSTOP))
		end = func() { must(o.t, w.cmd.Process.Signal(syscall.SIGCONT)) }
	case 2:
		command(stopReading, w)
		end = func() { command(readAgain, w) }
	}
	o.healthy, o.ends = slices.Delete(o.healthy, i, i+1), append(o.ends, func() {
		end()
		o.healthy = append(o.healthy, w)
	})
}

func (o *outages) endAllBut(left int) {
	for ; len(o.ends) > left; o.ends = o.ends[1:] {
		o.ends[0]()
	}
}

// delays are those from a send to its receive, between nodes that are never out.
type delays []time.Duration

func collectDelays(lasting []*worker) (all delays) {
	for _, r := range command(takeDelays, lasting...) {
		all = append(all, r.Delays...)
	}
	return all
}

func (d delays) percentile(p int) time.Duration {
	if slices.Sort(d); len(d) == 0 {
		return 0
	}
	return d[(len(d)-1)*p/100].Round(time.Microsecond)
}

func (d delays) String() string {
	return fmt.Sprintf("p50 %v, p99 %v and at most %v over %d datagrams", d.percentile(50), d.percentile(99), d.percentile(100), len(d))
}

// sample measures the lasting workers, which delays them alike in every period.
func sample(t *testing.T, name string, lasting []*worker) (delays, usage) {
	d := collectDelays(lasting)
	used := sum(command(measure, lasting...))
	load, err := os.ReadFile("/proc/loadavg")
	must(t, err)
	t.Logf("%s: %v; %+v; load average %s", name, d, used, strings.Fields(string(load))[0])
	return d, used
}

// A period with no faults comes before the outages, and another after them.
func TestHealthyNodesAmongOutages(t *testing.T) {
	if *duration == 0 {
		t.Skip("-duration 0 leaves no time for outages")
	}
	random := testnet.Rand(t)
	group, mortal, lasting := startWorkers(t, random, true)
	period := *duration / samples
	var calm, troubled delays
	runCalm := func() {
		command(startLoad, group...)
		command(measure, lasting...)
		collectDelays(lasting) // they are those of reachAll
		time.Sleep(period)
		d, _ := sample(t, "no faults", lasting)
		calm = append(calm, d...)
	}
	runCalm()

	o := outages{t: t, random: random, healthy: slices.Clone(mortal)}
	var history []usage
	length := min(*peerTimeout*3/2, *duration/2) // so that stopped peers time out
	start, rotateAt := time.Now(), time.Duration(0)
	for len(history) < samples {
		sampleAt := period * time.Duration(len(history)+1)
		if time.Sleep(min(rotateAt, sampleAt) - time.Since(start)); rotateAt < sampleAt {
			o.rotate()
			rotateAt += length / outAtOnce
		} else {
			d, used := sample(t, fmt.Sprintf("after %v and %d outages", time.Since(start).Round(time.Second), o.begun), lasting)
			troubled, history = append(troubled, d...), append(history, used)
		}
	}
	o.endAllBut(0)
	command(endLoad, group...)
	command(reachAll, group...)
	runCalm()
	command(endLoad, group...)
	command(reachAll, group...)

	checkFlat(t, history, *duration >= time.Minute)
	counters := checkAllArrived(t, group)
	ratio := float64(troubled.percentile(99)) / float64(calm.percentile(99))
	t.Logf("with no faults: %v", calm)
	t.Logf("among outages: %v; that is %.2f times the p99", troubled, ratio)
	if len(troubled) == 0 {
		t.Error("healthy nodes exchanged nothing among the outages")
	}
	// A short run has too few samples, and too little load to fill a port.
	if *duration < time.Minute {
		return
	}
	if counters["cong_send_error"] == 0 {
		t.Error("no port that was not read held back a sender")
	}
	if ratio > 2 {
		t.Error("the p99 more than doubled")
	}
}
