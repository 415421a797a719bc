//go:build linux && !gords_portable

package ib

import (
	"errors"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
)

func failCall(adapter *softdev.Adapter, which softdev.Call, err error) {
	adapter.OnCall(func(call softdev.Call, _ netip.Addr) error {
		if call == which {
			return err
		}
		return nil
	})
}

// rounds is fewer in a guest, which is slow and runs these tests for no new reason.
func rounds() int {
	if os.Getenv("GORDS_GUEST") != "" {
		return 20
	}
	return 1000
}

func holdAll(netip.Addr, verbs.Work) softdev.Verdict { return softdev.Hold }

// The device reports nothing for work that is pending when a pair is destroyed,
// and has no events besides completions.
func TestTeardownRecoversEverythingWithWorkPending(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a, b := startHosts(t, rig, 64)
	adapter.SetLimits(softdev.Limits{LockedMemory: uint64(a.size.baseBytes() + 1<<16)}) // for one link
	adapter.OnWork(holdAll)
	adapter.HoldSendCompletions(true)
	idle, stream := adapter.Usage(), frame(1, 10)
	for range rounds() {
		near, far := connect(t, a, b)
		for range chunkSlots - 1 {
			must(t, near.send(stream))
		}
		must(t, errors.Join(near.Close(), far.Close()))
		if now := adapter.Usage(); now != idle || near.size != a.size {
			t.Fatalf("a link of %v left %+v, want %+v", near.size, now, idle)
		}
	}
}

func TestDisconnectUnderLoadHarmsNoLaterLink(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a, b := startHosts(t, rig, 8)
	random := testnet.Rand(t)
	for round := range uint64(rounds()) {
		near, far := connect(t, a, b)
		stream, count := frame(round+1, 5000), random.IntN(4)
		together(t, func() error {
			for near.send(stream) == nil {
			}
			return errors.Join(near.ctx.Err(), near.Close())
		}, func() (err error) {
			for range count {
				err = errors.Join(err, far.expect(stream))
			}
			// The last completions come late, or after the link has gone.
			adapter.HoldSendCompletions(true)
			if round%2 == 0 {
				adapter.Break()
			}
			defer adapter.HoldSendCompletions(false)
			return errors.Join(err, far.Close())
		})
		if near.State().LocalQP != 1 {
			t.Fatal("the queue pair's number was not used again")
		}
	}
}

func TestQueuePairShrinksUntilItFits(t *testing.T) {
	rig, first, second := softRig(t)
	a, b := startHosts(t, rig, 0)
	first.SetLimits(softdev.Limits{Work: 20})
	second.SetLimits(softdev.Limits{LockedMemory: 64 << 10})
	near, far := connect(t, a, b)
	if x, y := near.State().SendSlots, far.State().RecvSlots; x != 16 || y != 8 || a.count("ib_setup_ring_shrunk") != 1 {
		t.Errorf("got %d and %d slots, want 16 and 8, and one counted", x, y)
	}
	stream := frame(1, 100_000)
	together(t, func() error { return near.send(stream) }, func() error { return far.expect(stream) })
}

func TestEachFailedSetupStepIsNamedCountedAndUndone(t *testing.T) {
	for call, c := range map[softdev.Call]struct{ phrase, counter string }{
		softdev.CallNewChannel: {"create a completion channel (1 links in use)", "ib_setup_channel_failed"},
		softdev.CallNewCQ:      {"create a completion queue of 4 entries (2 in use)", "ib_setup_cq_failed"},
		softdev.CallRegister:   {"register 33280 bytes (91136 in use in 1 regions", "ib_setup_buffers_failed"},
		softdev.CallCreateQP:   {"create a queue pair of 4 sends and 4 receives (1 in use)", "ib_setup_qp_failed"},
		softdev.CallPostRecv:   {phrase: "post receives"},
		softdev.CallArmRecv:    {phrase: "arm a completion queue"},
		softdev.CallAccept:     {},
	} {
		t.Run(string(call), func(t *testing.T) {
			rig, _, adapter := softRig(t)
			a, b := startHosts(t, rig, 0)
			near, far := connect(t, a, b)
			before := adapter.Usage()
			failCall(adapter, call, unix.ENOMEM)
			_, err := a.Dial(patiently(t), routeTo(rig.B), 1)
			wantError(t, err, unix.ENOMEM, "refused by the peer", c.phrase, "may help")
			wantError(t, receive(t, b.failures), unix.ENOMEM, c.phrase)
			if c.counter != "" && b.count(c.counter) != 1 {
				t.Errorf("%s is %d", c.counter, b.count(c.counter))
			}
			if call != softdev.CallAccept {
				_, err = b.Dial(patiently(t), routeTo(rig.A), 1)
				wantError(t, err, unix.ENOMEM, c.phrase)
			}
			if after := adapter.Usage(); after != before {
				t.Errorf("left %+v, want %+v", after, before)
			}
			adapter.OnCall(nil)
			must(t, near.send(frame(1, 1)))
			must(t, far.expect(frame(1, 1)))
			connect(t, a, b)
		})
	}
}

func TestListenUndoesItsWorkWhenAStepFails(t *testing.T) {
	rig, adapter, _ := softRig(t)
	config := Config{Addr: rig.A, Provider: rig.Provider}
	for _, call := range []softdev.Call{softdev.CallOpen, softdev.CallRegister, softdev.CallListen} {
		failCall(adapter, call, unix.EIO)
		_, err := Listen(config, newHost())
		wantError(t, err, unix.EIO)
	}
	adapter.OnCall(nil)
	adapter.SetLimits(softdev.Limits{LockedMemory: 65536})
	_, err := Listen(config, newHost())
	wantError(t, err, unix.ENOMEM, "register 91136 bytes", "may lock 65536 bytes", "ulimit -l", "service manager")
}

func TestFailedRouteNamesDevicePortAndGID(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a, _ := startHosts(t, rig, 0)
	failCall(adapter, softdev.CallConnect, unix.EHOSTUNREACH)
	_, err := a.Dial(patiently(t), routeTo(rig.B), 0)
	wantError(t, err, unix.EHOSTUNREACH, "soft0 port 1", "GID ::ffff:192.0.2.1", "192.0.2.2")
}

func TestRemovalWakesLinksAndReleasesTheDevice(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a, b := startHosts(t, rig, 0)
	near, _ := connect(t, a, b)
	_, registration := expose(t, a, allocate(t, 100), mr.RemoteRead)
	adapter.OnWork(holdAll)
	must(t, near.Post(&transport.Transfer{Local: [][]byte{allocate(t, 1<<16)}}))
	adapter.Remove()
	wantError(t, receive(t, a.lost), verbs.ErrRemoved, "soft0")
	wantError(t, near.failure(), verbs.ErrRemoved)
	// Any order will do.
	must(t, errors.Join(a.Close(), near.Close(), registration.Close()))
	if results := near.Completions(nil); len(results) != 1 || results[0].Err == nil {
		t.Errorf("completions %v, want one failure", results)
	}
	if usage := adapter.Usage(); usage != (softdev.Usage{}) {
		t.Errorf("still holding %+v", usage)
	}
}

func TestSendersNeverOutrunPostedReceives(t *testing.T) {
	rig, adapter, _ := softRig(t)
	adapter.SetLimits(softdev.Limits{NoRNRRetry: true})
	a := startHost(t, Config{Addr: rig.A, Provider: rig.Provider})
	b := startHost(t, Config{Addr: rig.B, Provider: rig.Provider, RecvSlots: 8})
	stream := frames(testnet.Rand(t), 100)
	var tasks []func() error
	for range 64 {
		near, far := connect(t, a, b)
		// The receiver is asleep at first, and then takes little at a time.
		n, err := near.Write([][]byte{stream})
		wantError(t, err, transport.ErrFull)
		far.scratch = far.scratch[:500]
		tasks = append(tasks, func() error { return near.send(stream[n:]) }, func() error { return far.expect(stream) })
	}
	together(t, tasks...)
	if stats := adapter.Stats(); stats.NotReady != 0 || a.count("ib_tx_throttle") == 0 || b.count("ib_tx_credit_updates") == 0 {
		t.Errorf("%+v; throttled %d times, with %d updates", stats, a.count("ib_tx_throttle"), b.count("ib_tx_credit_updates"))
	}
}

func TestCreditsFlowWhileTheSendRingIsFull(t *testing.T) {
	rig, _, adapter := softRig(t)
	a := startHost(t, Config{Addr: rig.A, Provider: rig.Provider})
	b := startHost(t, Config{Addr: rig.B, Provider: rig.Provider, RecvSlots: 8})
	near, far := connect(t, a, b)
	adapter.HoldSendCompletions(true)
	_, err := far.Write([][]byte{frame(1, 1<<20)})
	wantError(t, err, transport.ErrFull)
	for seq := range uint64(40) {
		must(t, near.send(frame(seq+1, 10)))
		must(t, far.expect(frame(seq+1, 10)))
	}
}

func TestCreditsDoNotOpenAFullSendQueue(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a := startHost(t, Config{Addr: rig.A, Provider: rig.Provider, SendSlots: 4, RecvSlots: 4})
	b := startHost(t, Config{Addr: rig.B, Provider: rig.Provider})
	near, far := connect(t, a, b)
	stream := frame(1, 10)
	for range 50 {
		adapter.HoldSendCompletions(true)
		sent := 0
		for full := false; !full; sent++ {
			_, err := near.Write([][]byte{stream})
			full = errors.Is(err, transport.ErrFull)
		}
		// Replies bring credits, and make a credit update due, while no slot is free.
		for range 2 {
			must(t, far.send(stream))
			must(t, near.expect(stream))
		}
		_, err := near.Write([][]byte{stream})
		wantError(t, err, transport.ErrFull)
		adapter.HoldSendCompletions(false)
		must(t, near.send(stream))
		for range sent {
			must(t, far.expect(stream))
		}
	}
	if stats := adapter.Stats(); stats.FailedPosts != 0 || a.count("ib_tx_ring_full") == 0 {
		t.Errorf("%+v; the ring was full %d times", stats, a.count("ib_tx_ring_full"))
	}
}

// beforeArming runs act once, between a queue's last poll and its next arming.
func beforeArming(adapter *softdev.Adapter, which softdev.Call, act func()) (ran *atomic.Bool) {
	ran = new(atomic.Bool)
	once := sync.OnceFunc(func() { act(); ran.Store(true) })
	adapter.OnCall(func(call softdev.Call, _ netip.Addr) error {
		if call == which {
			once()
		}
		return nil
	})
	return ran
}

func TestCompletionJustBeforeArmingIsSeen(t *testing.T) {
	check := func(name string, test func(t *testing.T, adapter *softdev.Adapter, near, far *end, b *host) *atomic.Bool) {
		t.Run(name, func(t *testing.T) {
			rig, adapter, _ := softRig(t)
			a := startHost(t, Config{Addr: rig.A, Provider: rig.Provider, SendSlots: 4})
			b := startHost(t, Config{Addr: rig.B, Provider: rig.Provider})
			near, far := connect(t, a, b)
			if !test(t, adapter, near, far, b).Load() {
				t.Error("nothing landed in the gap")
			}
		})
	}
	check("receive", func(t *testing.T, adapter *softdev.Adapter, near, far *end, _ *host) *atomic.Bool {
		must(t, far.send(frame(1, 1)))
		must(t, near.expect(frame(1, 1)))
		ran := beforeArming(adapter, softdev.CallArmRecv, func() { must(t, far.send(frame(2, 1))) })
		must(t, near.expect(frame(2, 1)))
		return ran
	})
	check("send", func(t *testing.T, adapter *softdev.Adapter, near, far *end, _ *host) *atomic.Bool {
		adapter.HoldSendCompletions(true)
		ran := beforeArming(adapter, softdev.CallArmSend, func() { adapter.HoldSendCompletions(false) })
		must(t, near.send(frame(1, 20_000)))
		must(t, far.expect(frame(1, 20_000)))
		return ran
	})
	check("transfer", func(t *testing.T, adapter *softdev.Adapter, near, _ *end, b *host) *atomic.Bool {
		transfer, _ := expose(t, b, allocate(t, 1), mr.RemoteRead)
		transfer.Local = [][]byte{make([]byte, 1)}
		must(t, near.Post(&transfer))
		adapter.OnWork(holdAll)
		must(t, near.Post(&transfer))
		ran := beforeArming(adapter, softdev.CallArmSend, func() { adapter.OnWork(nil) })
		must(t, near.until(func() bool { return len(near.results) == 2 }))
		return ran
	})
}

func TestBatchOfFramesCostsOnePostAndNoEvent(t *testing.T) {
	rig, adapter, other := softRig(t)
	a, b := startHosts(t, rig, 0)
	near, far := connect(t, a, b)
	const batches = 1000
	var batch [][]byte
	for seq := range uint64(8) { // in three chunks
		batch = append(batch, frame(seq+1, 1024))
	}
	room := [][]byte{far.scratch}
	before := [...]softdev.Stats{adapter.Stats(), other.Stats()}
	allocations := testing.AllocsPerRun(batches-1, func() {
		for _, way := range [...][2]*end{{near, far}, {far, near}} {
			written, writeErr := way[0].Write(batch)
			if read, err := way[1].Read(room); read != written || writeErr != nil || err != nil {
				t.Fatalf("wrote %d (%v) and read %d (%v)", written, writeErr, read, err)
			}
		}
	})
	for i, after := range [...]softdev.Stats{adapter.Stats(), other.Stats()} {
		want := before[i]
		want.Posts += batches
		want.Requests += batches * 3
		want.Signaled, want.RecvPosts, want.Polls, want.EmptyPolls = after.Signaled, after.RecvPosts, after.Polls, after.EmptyPolls
		if after != want || allocations != 0 {
			t.Errorf("%v allocations a round, and %+v; want none, and %+v", allocations, after, want)
		}
	}
}
