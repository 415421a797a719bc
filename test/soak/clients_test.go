//go:build linux && !gords_portable

package soak

import (
	"bytes"
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"net/netip"
	"os"
	"strconv"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/call"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

var clientCount = flag.Int("clients", 600, "how many clients come, call and go")

const (
	// maxWave is how many clients there are at a time, in a run of 12,000 or more.
	maxWave     = 1000
	steadyPause = time.Millisecond
	// longCrowd is the least count that gives enough samples for a verdict on memory and delays.
	longCrowd = 50_000
)

// part is what a worker of this test does.
type part string

const (
	serverPart part = "server"
	steadyPart part = "steady peer"
	crowdPart  part = "crowd"
)

// With come, the crowd's clients call and stay. With leave, they close.
const come, leave order = "come", "leave"

func TestClientsComeCallAndGo(t *testing.T) {
	ips, wave := testnet.Addrs(t, 2), max(1, min(maxWave, *clientCount/samples))
	start := func(p part) *worker {
		w := &worker{t: t, plan: plan{Part: p, All: ips, Wave: wave}}
		w.start()
		t.Cleanup(w.kill)
		return w
	}
	server, steady, crowd := start(serverPart), start(steadyPart), start(crowdPart)
	takeFromSteady := func() delays { return collectDelays([]*worker{steady}) }
	calmPeriod := func() delays {
		takeFromSteady()
		time.Sleep(min(time.Duration(*clientCount)*steadyPause/4, 10*time.Second))
		return takeFromSteady()
	}

	calm, began := calmPeriod(), time.Now()
	var crowded delays
	var history []usage
	waves := max(samples, *clientCount/wave)
	for i := 1; i <= waves; i++ {
		command(come, crowd)
		if len(history) < i*samples/waves {
			crowded = append(crowded, takeFromSteady()...)
			history = append(history, command(measure, server)[0].Usage)
			t.Logf("after %d clients and %v: %+v", i*wave, time.Since(began).Round(time.Millisecond), history[len(history)-1])
			takeFromSteady() // measuring has held them up
		}
		command(leave, crowd)
	}
	testnet.WaitFor(t, "the server to forget every client", func() bool {
		return command(tally, server)[0].Counters["conn_forgotten"] == uint64(waves*wave)
	})
	calm = append(calm, calmPeriod()...)

	ratio := float64(crowded.percentile(99)) / float64(calm.percentile(99))
	t.Logf("the steady peer's calls alone: %v", calm)
	t.Logf("among the clients: %v; that is %.2f times the p99", crowded, ratio)
	t.Logf("the server when all have gone: %+v", command(measure, server)[0].Usage)
	if dials := command(tally, server)[0].Counters["conn_dial_failed"]; dials > 0 || len(crowded) == 0 {
		t.Errorf("the server failed at %d dials, and the steady peer made %d calls", dials, len(crowded))
	}
	if *clientCount < longCrowd {
		return
	}
	checkFlat(t, history, true)
	if ratio > 2 {
		t.Error("the p99 more than doubled")
	}
}

// player is the worker's side of a part.
type player struct {
	server rds.Addr
	node   *rds.Node

	mu      sync.Mutex
	delays  []time.Duration
	clients []*call.Endpoint
}

func playPart(p *plan, in *json.Decoder, out *json.Encoder) {
	y := &player{server: rds.Addr{IP: p.All[0], Port: 4000}}
	switch p.Part {
	case serverPart:
		echo := func(_ context.Context, _ string, request []byte) ([]byte, error) { return request, nil }
		call.New(y.listen(p.All[0]), call.Config{Handler: echo})
	case steadyPart:
		go y.keepCalling(call.New(y.listen(p.All[1]), call.Config{}))
	case crowdPart:
		if p.Wave == maxWave { // a short run must not starve beside other tests
			yieldProcessors()
		}
	}
	check(out.Encode(report{}))
	for next := order(""); in.Decode(&next) == nil; {
		var r report
		switch next {
		case come:
			y.clients = make([]*call.Endpoint, p.Wave)
			together(p.Wave, y.come)
		case leave:
			together(p.Wave, func(i int) { check(y.clients[i].Close()) })
		case takeDelays:
			y.mu.Lock()
			r.Delays, y.delays = y.delays, nil
			y.mu.Unlock()
		case measure:
			r.Usage = measureUsage()
		case tally:
			r.Counters = y.node.State(rds.StateQuery{}).Counters
		}
		check(out.Encode(r))
	}
}

func (y *player) listen(ip netip.Addr) *rds.Socket {
	var err error
	y.node, err = rds.NewNode(ip.String(), nil)
	check(err)
	s, err := y.node.Listen(y.server.Port)
	check(err)
	return s
}

func (y *player) call(from *call.Endpoint, request []byte) {
	reply, err := from.Call(context.Background(), y.server, "echo", request)
	check(err)
	if !bytes.Equal(reply, request) {
		check(fmt.Errorf("the reply to %q is %q", request, reply))
	}
}

func (y *player) keepCalling(from *call.Endpoint) {
	for range time.Tick(steadyPause) {
		began := time.Now()
		y.call(from, []byte("steady"))
		took := time.Since(began)
		y.mu.Lock()
		y.delays = append(y.delays, took)
		y.mu.Unlock()
	}
}

// come starts a client that shares its node with no other, since its log is its own.
func (y *player) come(i int) {
	s, err := (&rds.Config{Logger: zap.NewNop(), Spin: -1}).Listen(":0")
	check(err)
	y.clients[i] = call.New(s, call.Config{})
	y.call(y.clients[i], []byte(s.Addr().String()))
}

func together(count int, f func(int)) {
	var all sync.WaitGroup
	for i := range count {
		all.Go(func() { f(i) })
	}
	all.Wait()
}

// yieldProcessors gives this process the lowest priority. Real clients have hosts of their own.
func yieldProcessors() {
	threads, err := os.ReadDir("/proc/self/task")
	check(err)
	for _, thread := range threads { // later ones inherit it
		id, _ := strconv.Atoi(thread.Name())
		_ = unix.SchedSetAttr(id, &unix.SchedAttr{Policy: unix.SCHED_IDLE}, 0) // it may have ended
	}
}
