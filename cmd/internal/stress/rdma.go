//go:build linux && !gords_portable

package stress

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"syscall"

	"github.com/gords/gords/rds"
)

const (
	lastPlainSeq = 10
	// plainToken marks the completion of a message with no operation. Other
	// tokens are a peer's index times the depth, plus a slot's.
	plainToken = math.MaxUint64

	// The C tool fills and checks only the first of an operation's buffers, and
	// puts its process id, which leaves the top bits free, in the low half of a
	// pattern. We fill them all, and say so with these bits.
	requesterFillsAll = 1 << 31
	responderFillsAll = 1 << 30
)

// rdmaSlot is the RDMA state of a slot.
type rdmaSlot struct {
	// For our request: the memory that it opens, and its key while that lives.
	region  rds.Region
	cookie  rds.Cookie
	offered rdmaFields

	// For the peer's request: what it asks, and the memory on our side.
	asked     rdmaFields
	local     []byte
	operation rds.RDMA
	// busy lasts until operation completes. A read must then have brought pattern.
	busy    bool
	pattern uint64
	// fetched is set once a read has gone ahead of its ack.
	fetched bool
}

// bufferSize returns what to allocate for one operation: at least a page, so
// that it starts on one.
func (o *Options) bufferSize() int {
	if o.RDMASize == 0 {
		return 0
	}
	return max(o.regionSize()+int(o.Alignment), os.Getpagesize())
}

// allocate returns memory for one operation, which lasts as long as the task.
func (t *task) allocate() ([]byte, error) {
	memory, err := rds.Alloc(t.bufferSize())
	if err != nil {
		return nil, err
	}
	t.memory = append(t.memory, memory)
	clear(memory) // pages that were never written would all be the kernel's one page of zeros
	return memory[t.Alignment:][:t.regionSize()], nil
}

func (t *task) allocateRDMA() error {
	if t.RDMASize == 0 {
		return nil
	}
	if t.Mode == ModeRanges {
		return t.openRanges()
	}
	for i := range t.peers {
		for j := range t.peers[i].slots {
			var halves [2][]byte
			for k := range halves {
				var err error
				if halves[k], err = t.allocate(); err != nil {
					return err
				}
			}
			s := &rdmaSlot{local: halves[1]}
			s.region = rds.Region{Data: halves[0], Access: rds.RemoteRead | rds.RemoteWrite, UseOnce: t.UseOnce}
			s.operation.Local = slices.Collect(slices.Chunk(s.local, int(t.RDMASize)))
			t.peers[i].slots[j].rdmaSlot = s
		}
	}
	return nil
}

// planRegion makes request m open the slot's region. Turn alternates the operation.
func (t *task) planRegion(m *rds.Message, h *header, s *rdmaSlot, turn uint64) (err error) {
	if !t.GetMR {
		m.Map = &s.region
	} else if s.cookie == 0 {
		if s.cookie, err = t.socket.Register(s.region); err != nil {
			return err
		}
		t.noteKey(s.cookie)
	}
	m.Cookie = s.cookie
	s.offered = rdmaFields{
		op: t.Mode, pattern: uint64(h.seq)<<32 | requesterFillsAll | uint64(t.port), key: s.cookie, size: t.RDMASize, vector: t.Vector,
	}
	if t.Mode == ModeAlternate {
		s.offered.op = rdmaRead + uint8(turn%2)
	}
	if t.Verify && s.offered.op == rdmaRead {
		fillWords(s.region.Data, s.offered.pattern)
	}
	h.rdma = s.offered
	return nil
}

func (t *task) noteKey(cookie rds.Cookie) {
	if t.KeyOMeter {
		t.recent.keys = append(t.recent.keys, issuedKey{cookie.Key(), t.now()})
	}
}

// acceptRDMA notes what a request asks for.
func (t *task) acceptRDMA(s *slot, asked rdmaFields, cookie rds.Cookie) error {
	if cookie != 0 {
		asked.key = cookie
	}
	switch {
	case asked.op == 0 && asked.key == 0:
		if s.rdmaSlot != nil {
			s.asked.op = 0
		}
		return nil
	case asked.key == 0:
		return errors.New("it asks for RDMA but brings no key; a kernel does RDMA only with rds_rdma and a device")
	case s.rdmaSlot == nil || asked.size != t.RDMASize || asked.vector != t.Vector || (asked.op != rdmaRead && asked.op != rdmaWrite):
		return fmt.Errorf("corrupt header: RDMA op %d on %d buffers of %d bytes is not part of this run", asked.op, asked.vector, asked.size)
	}
	s.asked, s.fetched = asked, false
	return nil
}

// planOperation makes ack m carry out what its request asked for. Without the
// stack's fence, a read goes first with an empty datagram, and the ack follows
// its completion: then readFirst is true the first time.
func (t *task) planOperation(m *rds.Message, h *header, s *rdmaSlot, peer int) (readFirst bool) {
	h.rdma = s.asked
	if s.fetched {
		h.rdma.op = 0
		return false
	}
	op := &s.operation
	op.Op, op.Cookie, op.Offset = rds.RemoteRead, s.asked.key, s.asked.offset
	readFirst = s.asked.op == rdmaRead && !t.Fence
	// Even an empty datagram spends a use-once key, so it may not pass the read.
	op.NoFence = readFirst && !t.UseOnce
	if s.asked.op == rdmaWrite {
		op.Op = rds.RemoteWrite
		if s.asked.pattern&requesterFillsAll != 0 {
			h.rdma.pattern |= responderFillsAll
		}
		if t.Verify {
			fillWords(s.local, s.asked.pattern)
		}
	}
	m.RDMA, m.Token = op, uint64(peer)*uint64(t.Depth)+uint64(h.index)
	m.Flags |= rds.Notify
	return readFirst
}

// commitRDMA records that the socket took m.
func (t *task) commitRDMA(m *rds.Message, s *rdmaSlot) {
	switch {
	case m.Map != nil:
		s.cookie = m.Cookie
		t.noteKey(s.cookie)
	case m.RDMA != nil:
		s.busy, s.pattern, s.fetched = true, s.asked.pattern, len(m.Data) == 0
	}
}

// completed ends one of our operations, or a send under --async.
func (t *task) completed(n rds.Notification) error {
	if n.Err != nil {
		if t.stopping.Load() {
			return nil // the peer may have freed its regions already
		}
		return fmt.Errorf("a send or its RDMA operation failed: %w", n.Err)
	}
	if n.Token == plainToken {
		return nil
	}
	p := &t.peers[n.Token/uint64(t.Depth)]
	s := p.slots[n.Token%uint64(t.Depth)].rdmaSlot
	s.busy = false
	if s.operation.Op == rds.RemoteWrite {
		t.recent.rdmaOut += uint64(len(s.local))
		return nil
	}
	t.recent.rdmaIn += uint64(len(s.local))
	if err := t.checkRegion(s.local, s.pattern, s.pattern&requesterFillsAll != 0); err != nil {
		return fmt.Errorf("read from %v: %w", p.addr, err)
	}
	return nil
}

func (t *task) checkRegion(data []byte, pattern uint64, whole bool) error {
	if !t.Verify {
		return nil
	}
	if !whole {
		data = data[:t.RDMASize]
	}
	return checkWords(data, pattern)
}

// finishRDMA ends a request of ours with its ack.
func (t *task) finishRDMA(s *slot, ack rdmaFields) error {
	if s.rdmaSlot == nil || s.offered.op == 0 {
		return nil
	}
	if ack.key == 0 {
		return errors.New("the peer got no key with our request; a kernel does RDMA only with rds_rdma and a device")
	}
	if s.offered.op == rdmaRead {
		t.recent.rdmaOut += uint64(len(s.region.Data))
	} else {
		t.recent.rdmaIn += uint64(len(s.region.Data))
		if err := t.checkRegion(s.region.Data, s.offered.pattern, ack.pattern&responderFillsAll != 0); err != nil {
			return err
		}
	}
	if t.CacheKeys {
		return nil
	}
	cookie := s.cookie
	s.cookie = 0
	if t.UseOnce {
		return nil // the stack has freed it, which the end of the run checks
	}
	return t.socket.Unregister(cookie)
}

// freeRegions frees the keys that are kept for the run, or whose requests got no ack.
func (t *task) freeRegions() error {
	if t.wordKey != 0 {
		return t.socket.Unregister(t.wordKey)
	}
	for i := range t.peers {
		if key := t.peers[i].rangesKey; key != 0 {
			if err := t.socket.Unregister(key); err != nil {
				return err
			}
		}
		for _, s := range t.peers[i].slots {
			if s.rdmaSlot == nil || s.cookie == 0 {
				continue
			}
			// An unread ack may have spent a use-once key.
			if err := t.socket.Unregister(s.cookie); err != nil && (!t.UseOnce || !errors.Is(err, syscall.EINVAL)) {
				return err
			}
		}
	}
	return nil
}

// close closes the socket, after which no operation uses the task's memory.
func (t *task) close() {
	t.socket.Close() // its error lists the unacknowledged datagrams that end every run
	for _, memory := range t.memory {
		_ = rds.Free(memory) // fails only for memory that is not from Alloc
	}
}
