//go:build linux && !gords_portable

package ibtest

import (
	"bytes"
	"math/rand/v2"
	"net/netip"
	"sync/atomic"
	"testing"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
)

// scatter returns a batch whose segments have the given sizes, and lie in a region in reverse order.
func scatter(random *rand.Rand, op mr.Access, cookie mr.Cookie, end int, sizes ...int) *endpoint.Batch {
	b := &endpoint.Batch{Op: op}
	for _, size := range sizes {
		local := make([]byte, size)
		for i := range local {
			local[i] = byte(random.Uint32())
		}
		b.Local = append(b.Local, local)
		b.Targets = append(b.Targets, endpoint.Target{Cookie: cookie, Offset: uint64(end - size), End: uint64(end)})
		end -= size
	}
	return b
}

func (b *blocks) move(batch *endpoint.Batch) (status endpoint.Status, refused int) {
	b.t.Helper()
	mover, err := b.worker.NewMover(b.server.ctx, b.owner.Addr())
	must(b.t, err)
	defer mover.Close()
	must(b.t, mover.Start(batch))
	status, refused, err = mover.Finish()
	must(b.t, err)
	return status, refused
}

// moveExactly writes a batch to a new region, and reads it into another.
func (b *blocks) moveExactly(random *rand.Rand, sizes ...int) {
	b.t.Helper()
	region := make([]byte, 2<<20)
	for _, op := range []mr.Access{mr.RemoteWrite, mr.RemoteRead} {
		cookie, err := b.owner.Register(region, op, false)
		must(b.t, err)
		batch := scatter(random, op, cookie, len(region), sizes...)
		if status, _ := b.move(batch); status != endpoint.Delivered {
			b.t.Fatalf("operation %v has the status %d", op, status)
		}
		must(b.t, b.owner.Unregister(cookie))
		for i, target := range batch.Targets {
			if !bytes.Equal(batch.Local[i], region[target.Offset:target.End]) {
				b.t.Fatalf("operation %v has moved segment %d wrongly", op, i)
			}
		}
	}
}

func TestBatchIsExactWhereverItsLinkBreaks(t *testing.T) {
	b, random := startBlocks(t), testnet.Rand(t)
	sizes := []int{1, 4096, 8192, 70_000, 3, 1<<20 + 1, 500, 9}
	b.moveExactly(random, sizes...)
	if byOwner := b.client.counter("recv_rdma_bytes"); byOwner > 0 {
		t.Errorf("%d bytes went past the device", byOwner)
	}
	var untilBreak, breaks atomic.Int64
	b.server.OnWork(func(_ netip.Addr, work verbs.Work) softdev.Verdict {
		if work.Op != verbs.OpSendImmediate && untilBreak.Add(-1) == 0 {
			return []softdev.Verdict{softdev.BreakBefore, softdev.BreakAfter}[breaks.Add(1)%2]
		}
		return softdev.Proceed
	})
	for work := range int64(14) {
		untilBreak.Store(1 + 4*work)
		b.moveExactly(random, sizes...)
	}
	if b.server.counter("send_rdma_replayed") == 0 {
		t.Error("nothing was cut off")
	}
}

func TestDeviceNamesTheSegmentThatItRefuses(t *testing.T) {
	for name, offer := range map[string]*ext.Offer{"gords": nil, "kernel": asKernel} {
		t.Run(name, func(t *testing.T) {
			b, random := startBlocksOf(t, offer), testnet.Rand(t)
			for _, op := range []mr.Access{mr.RemoteWrite, mr.RemoteRead} {
				b.moveExactly(random, 1, 1<<20, 4096, 600_000)
				_, cookie := b.expose(1)
				batch := scatter(random, op, cookie, blockSize, 10, 20, 30, 40)
				batch.Targets[2].Offset, batch.Targets[2].End = blockSize-29, blockSize+1
				if status, refused := b.move(batch); status != endpoint.RemoteError || refused != 2 {
					t.Errorf("operation %v has the status %d, for segment %d", op, status, refused)
				}
				b.settle()
			}
		})
	}
}
