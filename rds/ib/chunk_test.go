//go:build linux && !gords_portable

package ib

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"slices"
	"testing"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func TestFramesOfOneWriteShareChunks(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a, b := startHosts(t, rig, 0)
	near, far := connect(t, a, b)
	var sizes []int
	adapter.OnWork(func(_ netip.Addr, work verbs.Work) softdev.Verdict {
		sizes = append(sizes, len(work.Buf))
		return softdev.Proceed
	})
	stream := slices.Concat(frame(1, 10), frame(2, 4100), (&wire.Header{Ack: 1}).Append(nil))
	must(t, near.send(stream))
	must(t, far.expect(stream))
	if want := []int{smallChunk, len(stream) - smallChunk}; !slices.Equal(sizes, want) {
		t.Errorf("sends of %v bytes, want %v", sizes, want)
	}
}

// blockWith returns a block of the link's that holds stream.
func blockWith(t *testing.T, e *end, stream []byte) (b *buffer.Block) {
	testnet.WaitFor(t, "a block", func() bool {
		b = e.NewBlock(len(stream))
		return b != nil
	})
	t.Cleanup(b.Release)
	copy(b.Data, stream)
	return b
}

// awaitQuiet reads both ends, as their engines would, until done.
func awaitQuiet(t *testing.T, what string, near, far *end, done func() bool) {
	t.Helper()
	testnet.WaitFor(t, what, func() bool {
		must(t, errors.Join(near.poll(), far.poll()))
		return done()
	})
}

func TestLinkBorrowsForBulkAndGivesItBack(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := startHosts(t, rig, 0)
		near, far := connect(t, a, b)
		idle := a.domain.pinned.Load() + b.domain.pinned.Load()
		stream := frame(1, 300_000)
		for range 2 {
			testnet.WaitFor(t, "large buffers", func() bool {
				together(t, func() error { return near.send(stream) }, func() error { return far.expect(stream) })
				return far.link.send.credits.ownLarge.Load() == largeMask
			})
			awaitQuiet(t, "the pools to be empty", near, far, func() bool {
				near.shrink()
				far.shrink()
				a.domain.pool.trim()
				b.domain.pool.trim()
				return a.domain.pinned.Load()+b.domain.pinned.Load() == idle
			})
		}
		if near.inbox.Len()+far.inbox.Len() > 0 {
			t.Error("using up the receives has added to the streams")
		}
	})
}

func TestShrinkingAtAnyMomentHarmsNoStream(t *testing.T) {
	for _, slots := range []int{minSlots, defaultSlots} {
		rig, _, _ := softRig(t)
		a, b := startHosts(t, rig, slots)
		near, far := connect(t, a, b)
		random := testnet.Rand(t)
		for seq := range uint64(300) {
			stream := frame(seq+1, random.IntN(1<<random.IntN(19)))
			from, to, shrinks := near, far, random.IntN(4)
			if random.IntN(3) == 0 {
				from, to = far, near
			}
			together(t, func() error { return from.send(stream) }, func() error { return to.expect(stream) }, func() error {
				for range shrinks {
					near.shrink()
					far.shrink()
				}
				return nil
			})
		}
	}
}

func TestBlockIsSentInPlaceAndKeptUntilTheDeviceIsDone(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a, b := startHosts(t, rig, 0)
	near, far := connect(t, a, b)
	stream := frame(1, minBlock)
	block := blockWith(t, near, stream)
	adapter.OnWork(holdAll)
	_, _ = near.Write([][]byte{block.Data[:len(stream)]})
	block.Release()
	other := near.NewBlock(len(stream))
	if other == block {
		t.Fatal("the block was given out while the device had it")
	}
	other.Release()
	block.Hold()
	must(t, errors.Join(near.Close(), far.Close(), a.Close()))
	if block.Shared() || !bytes.Equal(block.Data[:len(stream)], stream) || a.count("ib_tx_in_place_bytes") == 0 {
		t.Error("the block has not outlived the device as plain memory, or was copied")
	}
}

func TestBulkGoesOnWhenThePoolHasNothing(t *testing.T) {
	rig, first, second := softRig(t)
	a, b := startHosts(t, rig, 0)
	near, far := connect(t, a, b)
	first.SetLimits(softdev.Limits{LockedMemory: first.Usage().Pinned})
	second.SetLimits(softdev.Limits{LockedMemory: second.Usage().Pinned})
	stream := frame(1, wire.MaxPayload)
	together(t, func() error { return near.send(stream) }, func() error { return far.expect(stream) })
}

func TestShutdownAfterAnUnsignaledSendEnds(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := startHosts(t, rig, 0)
		for _, count := range []uint64{1, chunkSlots - 1} { // the peer does not read, so no credit comes
			near, far := connect(t, a, b)
			var stream []byte
			for seq := range count {
				stream = append(stream, frame(seq+1, 10)...)
				must(t, near.send(frame(seq+1, 10)))
			}
			near.Shutdown()
			wantError(t, near.failure(), io.EOF)
			must(t, far.expect(stream))
		}
	})
}

func TestKernelsLinkMakesDoWithWhatCanBePinned(t *testing.T) {
	for limit, want := range map[uint64]int{1 << 20: defaultSlots, 500 << 10: 64, 100 << 10: chunkSlots} {
		rig, adapter, _ := softRig(t)
		a, b := startHosts(t, withLinuxFraming(rig), 0)
		adapter.SetLimits(softdev.Limits{LockedMemory: limit})
		near, far := connect(t, a, b)
		if got, shrunk := near.State().RecvSlots, a.count("ib_setup_ring_shrunk"); got != want || (shrunk == 1) != (want < defaultSlots) {
			t.Errorf("%d receives within %d bytes, counted %d times; want %d", got, limit, shrunk, want)
		}
		stream := frame(1, wire.MaxPayload)
		together(t, func() error { return far.send(stream) }, func() error { return near.expect(stream) })
		together(t, func() error { return near.send(stream) }, func() error { return far.expect(stream) })
	}
}

func TestLoneFramesWhileSpinningTakeFewCalls(t *testing.T) {
	const frames = 256
	rig, first, second := softRig(t)
	a, b := startHosts(t, rig, 0)
	from, to := connect(t, a, b)
	from.SetSpinning(true)
	to.SetSpinning(true)
	var requests, inline, signaled, events, calls int
	count := func(sign int) {
		for _, s := range []softdev.Stats{first.Stats(), second.Stats()} {
			requests += sign * s.Requests
			inline += sign * s.Inline
			signaled += sign * s.Signaled
			events += sign * (s.Arms + s.Events)
			calls += sign * (s.Posts + s.RecvPosts + s.Polls)
		}
	}
	count(-1)
	for seq := range uint64(frames) {
		must(t, errors.Join(from.send(frame(seq+1, 64)), to.expect(frame(seq+1, 64)), to.poll(), from.poll()))
		from, to = to, from
	}
	count(1)
	t.Logf("%d frames: %d requests, %d inline, %d signaled; %d calls besides polls that found nothing", frames, requests, inline, signaled, calls)
	if requests != frames || inline != frames || signaled > frames/32 || events > 0 || calls > 3*frames {
		t.Errorf("want one inline request for each, one in 32 signaled and 3 calls; and no event, of %d", events)
	}
}

func TestThousandIdleLinksPinLittle(t *testing.T) {
	const links = 1000
	rig, first, second := softRig(t)
	a, b := startHosts(t, rig, 0)
	greeting := frame(0, 8192)
	for range links {
		near, far := connect(t, a, b)
		must(t, errors.Join(near.send(greeting), far.send(greeting), near.expect(greeting), far.expect(greeting)))
	}
	pinned := max(first.Usage().Pinned, second.Usage().Pinned)
	t.Logf("%d links pin %.1f MiB", links, float64(pinned)/(1<<20))
	if pinned >= 100<<20 {
		t.Error("want under 100 MiB")
	}
}
