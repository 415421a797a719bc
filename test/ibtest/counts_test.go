//go:build linux && !gords_portable

package ibtest

import (
	"bytes"
	"errors"
	"net/netip"
	"runtime"
	"sync/atomic"
	"testing"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/softdev"
	"github.com/gords/gords/test/testnet"
)

// What the data path asks of a device, which on an adapter is its cost. A link needs a
// few datagrams to borrow its buffers, and returns them if the test is held up. So each
// test waits for a round that has the counts.

func allocate(t *testing.T, size int) []byte {
	buf, err := arena.Alloc(size)
	must(t, err)
	t.Cleanup(func() { must(t, arena.Free(buf)) })
	return buf
}

func TestLargeDatagramTakesFewRequestsAndOneCopyAtEachEnd(t *testing.T) {
	b := startBlocks(t)
	from, to := b.server, b.client
	sent, got := make([]byte, wire.MaxPayload), allocate(t, wire.MaxPayload) // which the race detector does not watch
	// The sender's one copy is into its queue, if the device then reads the frame where it lies.
	var run, longestRun, runEnd atomic.Uint64
	from.OnWork(func(_ netip.Addr, work verbs.Work) softdev.Verdict {
		if verbs.Address(work.Buf) != runEnd.Load() {
			run.Store(0)
		}
		runEnd.Store(verbs.Address(work.Buf) + uint64(len(work.Buf)))
		longestRun.Store(max(longestRun.Load(), run.Add(uint64(len(work.Buf)))))
		return softdev.Proceed
	})
	requests := func() int { return from.Stats().Requests + to.Stats().Requests }
	round := byte(0)
	exchange := func(flags endpoint.Flags) int {
		round++
		copy(sent, bytes.Repeat([]byte{round}, len(sent)))
		before, m := requests(), datagram(b.owner, sent)
		m.Flags = flags
		longestRun.Store(0)
		must(t, b.worker.Send(from.ctx, m))
		_, err := b.owner.Recv(to.ctx, endpoint.Payload{Data: got}, 0)
		must(t, err)
		_, err = b.worker.Flush(from.ctx)
		if must(t, err); !bytes.Equal(got, sent) {
			t.Fatal("the datagram has changed")
		}
		return requests() - before
	}
	var plain, borrowed int
	testnet.WaitFor(t, "a datagram in 8 requests of both ends, sent in place", func() bool {
		plain = exchange(0)
		return plain <= 8 && longestRun.Load() == wire.HeaderLen+wire.MaxPayload && from.counter("ib_tx_in_place_bytes") > 0
	})
	testnet.WaitFor(t, "a borrowed one in 8", func() bool {
		borrowed = exchange(endpoint.Borrow)
		return borrowed <= 8
	})
	t.Logf("%d requests, and %d with Borrow", plain, borrowed)

	// The receiver's one copy is from the link to the buffer of a waiting call, which
	// therefore fills while the last part is still held back.
	testnet.WaitFor(t, "a datagram that goes straight to its receiver", func() bool {
		passed := 0
		from.OnWork(func(_ netip.Addr, work verbs.Work) softdev.Verdict {
			if passed > len(sent)/2 {
				return softdev.Hold
			}
			passed += len(work.Buf)
			return softdev.Proceed
		})
		clear(got)
		received, reposts := make(chan error), to.Stats().RecvPosts
		go func() {
			_, err := b.owner.Recv(to.ctx, endpoint.Payload{Data: got}, 0)
			received <- err
		}()
		runtime.Gosched()
		must(t, b.worker.Send(from.ctx, datagram(b.owner, sent)))
		testnet.WaitFor(t, "the first part to be read", func() bool { return to.Stats().RecvPosts > reposts })
		direct := got[len(got)/2-1] == round
		from.OnWork(nil)
		must(t, <-received)
		return direct
	})
}

// Package ib has the other counts of such datagrams.
func TestLoneDatagramsWhileSpinningNeedNoEvent(t *testing.T) {
	nodes := plan(t, 2)
	a, b := nodes[0], nodes[1]
	a.config.BusyPoll, b.config.BusyPoll = true, true
	startWithoutTCP(nodes...)
	near, far := a.bind(), b.bind()
	// Each goes only when its receiver has polled in vain, after which a sleeper would arm.
	send := func(from, to *engine.Port, receiver *node) error {
		for polls := receiver.Stats().EmptyPolls; receiver.Stats().EmptyPolls < polls+4 && a.ctx.Err() == nil; {
			runtime.Gosched()
		}
		return from.Send(a.ctx, datagram(to, make([]byte, 64)))
	}
	receive := func(port *engine.Port) error {
		_, err := port.Recv(a.ctx, endpoint.Payload{}, 0)
		return err
	}
	must(t, errors.Join(near.Send(a.ctx, datagram(far, nil)), receive(far)))
	events := func() int { return a.Stats().Arms + a.Stats().Events + b.Stats().Arms + b.Stats().Events }
	testnet.WaitFor(t, "a round trip with no event", func() bool {
		echoed := make(chan error)
		go func() {
			echoed <- errors.Join(receive(far), send(far, near, a), receive(far), send(far, near, a))
		}()
		must(t, errors.Join(send(near, far, b), receive(near)))
		before := events() // both are spinning by now
		must(t, errors.Join(send(near, far, b), receive(near)))
		after := events()
		must(t, <-echoed)
		return after == before
	})
}
