//go:build linux && !gords_portable

package shard

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/poll"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

type asLink struct {
	transport.Link
	fd int
}

func (l asLink) Descriptor() int { return l.fd }

// manualPoller has an alarm that goes off only when the test says so, and counts naps.
type manualPoller struct {
	transport.Poller
	alarm chan struct{}
	naps  atomic.Int32
}

func (p *manualPoller) SetAlarm(d time.Duration) {
	if d == 0 {
		wait.Kick(p.alarm)
	}
}

func (p *manualPoller) AwaitAlarm() { <-p.alarm }

func (p *manualPoller) Nap(time.Duration) { p.naps.Add(1) }

func newManualGroup(t *testing.T, c Config) (*Group, *manualPoller) {
	c.NewPoller = func(gated bool) (transport.Poller, error) {
		p, err := poll.New(gated)
		return &manualPoller{Poller: p, alarm: make(chan struct{}, 1)}, err
	}
	g, err := NewGroup(c)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(g.Close)
	return g, g.First().poller.(*manualPoller)
}

// pipeWorker answers each byte that it reads.
type pipeWorker struct {
	Job
	task    *Task
	ends    [2]int
	answers atomic.Int32
}

func newPipeWorker(t *testing.T, g *Group) *pipeWorker {
	w := new(pipeWorker)
	w.Job = func() { w.answers.Add(1) }
	w.task = g.NewTask(w)
	if err := unix.Pipe2(w.ends[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
		t.Fatal(err)
	}
	link := asLink{fd: w.ends[0]}
	t.Cleanup(func() {
		_ = w.task.Watch(link, 0)
		testnet.WaitFor(t, "the last read to end", func() bool { return !w.task.Shard().inPoller() })
		_, _ = unix.Close(w.ends[0]), unix.Close(w.ends[1])
	})
	if err := w.task.Watch(link, transport.Readable); err != nil {
		t.Fatal(err)
	}
	return w
}

func (w *pipeWorker) Read(buf []byte, _ bool) int {
	n, _ := unix.Read(w.ends[0], buf[:1])
	if n > 0 {
		w.task.Schedule()
	}
	return max(n, 0)
}

// ask sends a byte and waits for the answer, with the shard's timer running or not.
func (w *pipeWorker) ask(t *testing.T, timer bool) {
	t.Helper()
	before := w.answers.Load()
	_, _ = unix.Write(w.ends[1], []byte{0})
	testnet.WaitFor(t, "an answer", func() bool {
		answered := w.answers.Load() > before
		if timer && !answered {
			wait.Kick(w.task.Shard().poller.(*manualPoller).alarm)
		}
		return answered
	})
}

// visit is a blocked call that ends at once.
func visit(g *Group, p *Partner) {
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	c := Callers{Partner: p}
	c.Wait(ctx, new(wait.Queue).Ticket(), c.Interrupts.Ticket(), g.ShardOf(p))
}

func TestASocketThatKeepsToItsLinkGetsAShardForAWhile(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(4))
	g, _ := newManualGroup(t, Config{BusyPoll: true})
	spinners, own, other := newPipeWorker(t, g), newPipeWorker(t, g), newPipeWorker(t, g)

	var spinning sync.WaitGroup
	defer spinning.Wait()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	spinner := Callers{Partner: new(Partner)}
	spinner.Partner.Set(spinners.task)
	spinning.Go(func() { spinner.Wait(ctx, new(wait.Queue).Ticket(), spinner.Interrupts.Ticket(), g.First()) })
	spinners.ask(t, false)

	visitInTurn := func(workers ...*pipeWorker) {
		var p Partner
		for i := range 4 * maxCollisions {
			p.Set(workers[i%len(workers)].task)
			visit(g, &p)
		}
	}
	visitInTurn(spinners)
	visitInTurn(own, other)
	if len(g.all()) != 1 {
		t.Fatal("a socket with the spinner's link, or one with two links, started a shard")
	}
	visitInTurn(own)
	if own.task.Shard() == g.First() || other.task.Shard() != g.First() {
		t.Fatal("the socket's link is not the one that moved")
	}
	own.ask(t, true)

	g.placement.gatheredAt = -gatherPeriod
	if started := g.Gather(); started != 1 || own.task.Shard() != g.First() {
		t.Fatalf("%d shards were started, and the link is back: %t", started, own.task.Shard() == g.First())
	}
	own.ask(t, false)
}

func TestOnlyTheFirstPeerWaitsForTheTimerWhileTheProgramIsAway(t *testing.T) {
	g, _ := newManualGroup(t, Config{Spin: -1})
	w, s := newPipeWorker(t, g), g.First()
	visit(g, new(Partner))
	w.ask(t, true)
	for range 3 {
		testnet.WaitFor(t, "the reader to sleep", s.asleep.Load)
		g.Receiving()
		w.ask(t, false)
	}
}

func TestTrustReturnsAfterShortAbsencesInARow(t *testing.T) {
	var tr trust
	stayAway := func(times int, d time.Duration) {
		for range times {
			tr.left(time.Second)
			tr.returned(time.Second + d)
		}
	}
	tr.lose()
	stayAway(probation-1, 0)
	stayAway(1, timerPeriod)
	stayAway(probation-1, 0)
	if !tr.isLost() {
		t.Error("a long absence was forgotten")
	}
	stayAway(1, 0)
	stayAway(1, timerPeriod)
	if tr.isLost() {
		t.Error("trust did not return, or was lost although no peer had waited")
	}
}

// burstWorker has a little more to write after each of its first writes.
type burstWorker struct {
	Job
	writes atomic.Uint64
}

func (w *burstWorker) Backlog() (uint64, bool) { return 1000 * w.writes.Load(), false }

func TestABurstWaitsForNoTimer(t *testing.T) {
	const writes = 100
	g, poller := newManualGroup(t, Config{Spin: -1})
	w := new(burstWorker)
	task := g.NewTask(w)
	w.Job = func() {
		if w.writes.Add(1) < writes {
			task.Schedule()
		}
	}
	task.Schedule()
	testnet.WaitFor(t, "all writes", func() bool { return w.writes.Load() == writes })
	if naps := poller.naps.Load(); naps > 0 {
		t.Errorf("the flusher took %d naps", naps)
	}
}

func TestAStreamIsKnownByItsPace(t *testing.T) {
	var m streamMeter
	var admitted uint64
	now := time.Second
	for i, step := range []struct {
		bytes     uint64
		within    time.Duration
		streaming bool
	}{
		{0, 0, false},
		{BurstBytes / 2, time.Microsecond, false},
		{BurstBytes / 2, time.Microsecond, true},
		{1, time.Microsecond, true},
		{1, maxPileTime, false},
		{BurstBytes, 2 * maxPileTime, false},
	} {
		admitted += step.bytes
		now += step.within
		if got := m.record(admitted, now); got != step.streaming {
			t.Errorf("after step %d, streaming is %t", i, got)
		}
	}
}
