//go:build linux && !gords_portable

package ib

import (
	"bytes"
	"errors"
	"net/netip"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/verbstest"
)

func allocate(t testing.TB, size int) []byte {
	t.Helper()
	buf, err := arena.Alloc(size)
	must(t, err)
	t.Cleanup(func() { must(t, arena.Free(buf)) })
	return buf
}

// expose registers buf as Linux would, and returns a transfer that names it.
func expose(t testing.TB, h *host, buf []byte, access mr.Access) (transport.Transfer, mr.Registration) {
	t.Helper()
	iova := verbs.Address(buf) % uint64(os.Getpagesize())
	registration, err := h.Registrar().Register(buf, iova, access)
	must(t, err)
	t.Cleanup(func() { must(t, registration.Close()) })
	return transport.Transfer{Key: registration.Key(), Offset: iova}, registration
}

// carryOut returns the outcome of one transfer.
func (e *end) carryOut(t testing.TB, transfer transport.Transfer) error {
	t.Helper()
	e.results, transfer.ID = nil, 77
	must(t, e.post(&transfer))
	if err := e.until(func() bool { return len(e.results) > 0 }); err != nil {
		must(t, e.ctx.Err())
		must(t, e.Close())
	}
	if e.results = e.Completions(e.results); len(e.results) != 1 || e.results[0].ID != 77 {
		t.Fatalf("completions %v, want exactly one", e.results)
	}
	return e.results[0].Err
}

func TestTransfersUseAnyLocalMemory(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		own := allocate(t, 2*sectionSize)
		layouts := map[string][][]byte{
			"one byte":        {make([]byte, 1)},
			"heap":            {make([]byte, wire.MaxPayload)},
			"across sections": {own[sectionSize-5000:][:300_000]},
			"many small":      slices.Collect(slices.Chunk(make([]byte, 102_400), 100)),
			"many direct":     slices.Collect(slices.Chunk(own[:200*minDirect], minDirect)),
			"mixed":           {make([]byte, 3), nil, own[:70_000], make([]byte, 70_000), own[100_000:][:9]},
		}
		for _, slots := range []int{minSlots, defaultSlots} {
			a, b := startHosts(t, rig, slots)
			near, far := connect(t, a, b)
			for name, local := range layouts {
				size := len(slices.Concat(local...))
				remote := allocate(t, size+7)[7:]
				transfer, registration := expose(t, b, remote, mr.RemoteRead|mr.RemoteWrite)
				copy(remote, pattern(1, size))
				transfer.Local = local
				if err := near.carryOut(t, transfer); err != nil || !bytes.Equal(slices.Concat(local...), remote) {
					t.Errorf("%s with %d slots: read wrong bytes, error %v", name, slots, err)
				}
				clear(remote)
				transfer.Write = true
				if err := near.carryOut(t, transfer); err != nil || !bytes.Equal(remote, pattern(1, size)) {
					t.Errorf("%s with %d slots: wrote wrong bytes, error %v", name, slots, err)
				}
				must(t, registration.Close())
				clear(own)
			}
			must(t, errors.Join(near.Close(), far.Close(), a.Close(), b.Close()))
		}
	})
}

func TestWrittenDataPrecedesTheFrameAfterIt(t *testing.T) {
	eachFraming(t, func(t *testing.T, rig verbstest.Rig) {
		a, b := startHosts(t, rig, minSlots)
		near, far := connect(t, a, b)
		remote, data := allocate(t, 300_000), pattern(5, 300_000)
		transfer, _ := expose(t, b, remote, mr.RemoteWrite)
		transfer.Write, transfer.Local = true, [][]byte{data}
		together(t, func() error {
			return errors.Join(near.post(&transfer), near.send(frame(1, 1)))
		}, func() error {
			if err := far.expect(frame(1, 1)); err != nil || bytes.Equal(remote, data) {
				return err
			}
			return errors.New("the frame overtook the data")
		})
	})
}

func TestRefusedTransferTouchesNoMemory(t *testing.T) {
	verbstest.Each(t, func(t *testing.T, rig verbstest.Rig) {
		const size = 200_000
		a, b := startHosts(t, rig, 0)
		for name, spoil := range map[string]func(*transport.Transfer, mr.Registration){
			"past the end": func(tr *transport.Transfer, _ mr.Registration) { tr.Offset++ },
			"unknown key":  func(tr *transport.Transfer, _ mr.Registration) { tr.Key ^= 0x7f0000 },
			"freed key":    func(_ *transport.Transfer, r mr.Registration) { must(t, r.Close()) },
			"wrong right":  func(tr *transport.Transfer, _ mr.Registration) { tr.Write = !tr.Write },
		} {
			for _, access := range []mr.Access{mr.RemoteRead, mr.RemoteWrite} {
				near, far := connect(t, a, b)
				remote, local := allocate(t, size), pattern(2, size)
				transfer, registration := expose(t, b, remote, access)
				transfer.Write, transfer.Local = access == mr.RemoteWrite, [][]byte{local}
				spoil(&transfer, registration)
				if err := near.carryOut(t, transfer); !errors.Is(err, transport.ErrRemoteAccess) {
					t.Errorf("%s, write %t: got %v, want a remote access error", name, transfer.Write, err)
				}
				if !bytes.Equal(remote, make([]byte, size)) || !bytes.Equal(local, pattern(2, size)) {
					t.Errorf("%s, write %t: memory was touched", name, transfer.Write)
				}
				if err := far.failure(); far.ctx.Err() != nil {
					t.Fatalf("%s: the owner's link lives on: %v", name, err)
				}
			}
		}
	})
}

func TestEachTransferEndsOnceWhenTheLinkBreaks(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a, b := startHosts(t, rig, 0)
	transfer, _ := expose(t, b, allocate(t, 100), mr.RemoteWrite)
	transfer.Write, transfer.Local = true, [][]byte{make([]byte, 100)}
	for _, fault := range []softdev.Verdict{softdev.BreakBefore, softdev.BreakAfter, softdev.Hold} {
		near, _ := connect(t, a, b)
		adapter.OnWork(func(netip.Addr, verbs.Work) softdev.Verdict { return softdev.Hold })
		for transfer.ID = 0; transfer.ID < 5; transfer.ID++ {
			must(t, near.Post(&transfer))
		}
		adapter.OnWork(func(_ netip.Addr, work verbs.Work) softdev.Verdict {
			if work.ID < 2 {
				return softdev.Proceed
			}
			return fault
		})
		must(t, near.Close())
		results := near.Completions(nil)
		for i, result := range results {
			if result.ID != uint64(i) || (result.Err == nil) != (i < 2) || errors.Is(result.Err, transport.ErrRemoteAccess) {
				t.Errorf("fault %d: completion %d is %+v", fault, i, result)
			}
		}
		if len(results) != 5 || len(near.Completions(nil)) != 0 {
			t.Errorf("fault %d: %d completions, want 5", fault, len(results))
		}
	}
}

func TestAllocatorMemoryIsRegisteredOnceAndThenNotCopied(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a, b := startHosts(t, rig, 0)
	near, _ := connect(t, a, b)
	transfer, _ := expose(t, b, allocate(t, 1<<16), mr.RemoteWrite)
	transfer.Write, transfer.Local = true, [][]byte{allocate(t, 1<<16)}
	a.domain.pool.stop() // or the first copy would have it make a ring
	start := adapter.Stats()
	must(t, near.carryOut(t, transfer))
	a.domain.sections.opener.Wait()
	before, first := adapter.Stats(), a.count("ib_rdma_bounced_bytes")
	for range 100 {
		must(t, near.carryOut(t, transfer))
	}
	after := adapter.Stats()
	if n, requests, copied := after.Registrations-start.Registrations, after.Requests-before.Requests,
		a.count("ib_rdma_bounced_bytes")-first; n != 1 || requests != 100 || copied != 0 {
		t.Errorf("%d registrations, %d requests and %d bytes copied; want 1, 100 and 0", n, requests, copied)
	}
}

func TestTransferIsCopiedWhenNothingMoreCanBePinned(t *testing.T) {
	rig, adapter, _ := softRig(t)
	a, b := startHosts(t, rig, 0)
	near, _ := connect(t, a, b)
	remote, local := allocate(t, 1<<16), allocate(t, 1<<16)
	copy(local, pattern(3, 1<<16))
	transfer, _ := expose(t, b, remote, mr.RemoteWrite)
	transfer.Write, transfer.Local = true, [][]byte{local}
	adapter.SetLimits(softdev.Limits{LockedMemory: adapter.Usage().Pinned})
	if err := near.carryOut(t, transfer); err != nil || !bytes.Equal(remote, local) {
		t.Errorf("wrong bytes, error %v", err)
	}
}

func TestBadTransferLeavesTheLinkUnharmed(t *testing.T) {
	rig, _, _ := softRig(t)
	a, b := startHosts(t, rig, 0)
	near, far := connect(t, a, b)
	for _, size := range []int{0, wire.MaxPayload + 1} {
		if err := near.Post(&transport.Transfer{Local: [][]byte{make([]byte, size)}}); !errors.Is(err, unix.EINVAL) {
			t.Errorf("%d bytes: got %v, want EINVAL", size, err)
		}
	}
	must(t, near.send(frame(1, 1)))
	must(t, far.expect(frame(1, 1)))
}
