//go:build linux && !gords_portable

package ib

import (
	"errors"
	"fmt"
	"slices"

	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/verbs"
)

const (
	defaultSlots = 128
	// minSlots leaves sends a credit while half of them are owed and one is kept back.
	minSlots = 4
	maxSlots = 4096
	// baseRing is the most that a link's own send ring starts with.
	baseRing = 24 << 10

	fragmentPayload = 4096
	fragmentSize    = wire.HeaderLen + fragmentPayload
	cacheLine       = 64
	recvStride      = (fragmentSize + cacheLine - 1) / cacheLine * cacheLine
)

// ringSize is the size of a queue pair, from which a link's memory follows.
type ringSize struct{ sends, recvs int }

func (r ringSize) String() string {
	return fmt.Sprintf("%d sends and %d receives", r.sends, r.recvs)
}

func (r ringSize) atMost(slots int) ringSize {
	slots = max(slots, minSlots)
	return ringSize{min(r.sends, slots), min(r.recvs, slots)}
}

func (r ringSize) half() ringSize { return r.atMost(max(r.sends, r.recvs) / 2) }

// sendBytes is the ring that sends to a kernel are copied into. Most are small, so
// it has less than a full fragment for each.
func (r ringSize) sendBytes() int { return max(r.sends*2048, minSlots*recvStride) }

func (r ringSize) baseRecvBytes() int { return min(r.recvs, chunkSlots) * recvStride }

// baseBytes is what a link starts with, and all that an idle one between gords nodes has.
func (r ringSize) baseBytes() int { return r.baseRecvBytes() + min(r.sendBytes(), baseRing) }

// setUp gives the link its queues and memory, with all receives posted. Devices
// promise more than they can always give, so it halves the size until it fits.
func (l *link) setUp(size ringSize) error {
	channel, err := l.domain.newChannel()
	if err != nil {
		l.counters.add(channelFailures, 1)
		return fmt.Errorf("create a completion channel (%d links in use): %w", l.domain.links.Load(), err)
	}
	l.channel = channel
	for l.size = size; ; l.size = l.size.half() {
		failed, err := l.allocate()
		if err == nil {
			break
		}
		_ = l.free()
		if l.size == (ringSize{minSlots, minSlots}) {
			l.counters.add(failed, 1)
			return err
		}
	}
	if l.size != size {
		l.counters.add(smallRings, 1)
	}
	err = l.recv.post(0, len(l.recv.slots))
	if err == nil {
		err = l.recv.queue.arm()
	}
	if err != nil {
		return err
	}
	return l.gate.enter(l)
}

// allocate makes the queue pair last, since only closing the endpoint undoes that.
func (l *link) allocate() (failed counter, err error) {
	inUse := l.domain.links.Load()
	var queues [2]verbs.CQ
	for i, entries := range [...]int{l.size.sends, l.size.recvs} {
		queues[i], err = l.channel.NewCQ(entries)
		if err != nil {
			return cqFailures, fmt.Errorf("create a completion queue of %d entries (%d in use): %w", entries, 2*inUse, err)
		}
		l.parts = append(l.parts, queues[i])
	}
	buffers, err := l.domain.newBuffers(l.size.baseBytes())
	if err != nil {
		return bufferFailures, err
	}
	l.parts = append(l.parts, buffers)
	qp, err := l.endpoint.CreateQP(verbs.QPConfig{
		SendCQ: queues[0], RecvCQ: queues[1], SendSlots: l.size.sends, RecvSlots: l.size.recvs, Stopped: l.setStopped,
	})
	if err != nil {
		return qpFailures, fmt.Errorf("create a queue pair of %v (%d in use): %w", l.size, inUse, err)
	}
	l.domain.links.Add(1)
	l.qp = qp
	l.recv.link, l.recv.queue.cq = l, queues[1]
	l.recv.addSlots(buffers.memory[:l.size.baseRecvBytes()], buffers.LocalKey())
	l.send.init(l, queues[0], buffers.memory[l.size.baseRecvBytes():], buffers.LocalKey())
	return 0, nil
}

// extend gives a link to a kernel, which has no credits and no large sends, the rest of
// its receives and a larger send ring: as much of that as can be pinned. A dialler
// learns only from the reply that it needs them.
func (l *link) extend() error {
	posted := len(l.recv.slots)
	for size := l.size; size.recvs > posted || size.sendBytes() > baseRing; size = size.half() {
		recvBytes := max(size.recvs-posted, 0) * recvStride
		buffers, err := l.domain.newBuffers(recvBytes + size.sendBytes())
		if err == nil {
			l.parts = append(l.parts, buffers)
			l.send.ring.use(buffers.memory[recvBytes:], buffers.LocalKey())
			l.recv.addSlots(buffers.memory[:recvBytes], buffers.LocalKey())
			return l.recv.post(posted, len(l.recv.slots)-posted)
		}
		if size == l.size {
			l.counters.add(smallRings, 1)
		}
	}
	return nil
}

// free undoes allocate, once there is no queue pair.
func (l *link) free() (err error) {
	for _, part := range slices.Backward(l.parts) {
		err = errors.Join(err, part.Close())
	}
	l.parts = nil
	return err
}
