//go:build linux && !gords_portable

package stress

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/gords/gords/rds"
)

// hold is what keeps back a message that is due. The greatest decides the wait.
type hold uint8

const (
	notHeld hold = iota
	heldByCompletion
	heldBySocket
)

// opRead is the op of a planned read that goes ahead of its ack, with an empty
// datagram. It is not sent.
const opRead = 0

// plan describes a message of a batch. A peer's counts change only once the
// socket has taken the message, so a refused one is simply planned again.
type plan struct {
	peer   *peer
	slot   *slot
	op     uint8
	buffer []byte
}

// sendAll sends every ack that is owed and every request that there is room for.
func (t *task) sendAll(ctx context.Context) (hold, error) {
	for i := range t.peers {
		t.peers[i].full = false
	}
	for !t.stopping.Load() {
		n, held, err := t.planBatch()
		if n == 0 || err != nil {
			return held, err
		}
		start := t.now()
		sent, err := t.socket.SendBatch(ctx, t.out[:n])
		t.commit(sent, start, t.now()-start)
		if err != nil {
			if err := t.refused(t.planned[sent].peer, err); err != nil {
				return notHeld, err
			}
		} else if n < len(t.out) {
			return held, nil
		}
	}
	return notHeld, nil
}

// refused holds back sends to p, or returns err if a later try cannot help.
func (t *task) refused(p *peer, err error) error {
	switch congested := errors.Is(err, syscall.ENOBUFS); {
	case congested && t.CongestionMonitor:
		p.congested = true
		t.congested++
	case congested, errors.Is(err, syscall.EAGAIN), errors.Is(err, syscall.ENOSPC):
		p.full = true
	default:
		return err
	}
	if t.Trace {
		t.log.Printf("port %d holds back sends to %v: %v", t.port, p.addr, err)
	}
	return nil
}

// planBatch fills the front of t.out.
func (t *task) planBatch() (n int, held hold, err error) {
	for range t.peers {
		index := t.first
		t.first = (t.first + 1) % len(t.peers)
		var peerHeld hold
		n, peerHeld, err = t.planPeer(index, n)
		held = max(held, peerHeld)
		if err != nil || n == len(t.out) {
			break
		}
	}
	return n, held, err
}

// planPeer adds what is due to one peer, acks first, to the n messages so far.
func (t *task) planPeer(index, n int) (int, hold, error) {
	p, depth := &t.peers[index], uint64(t.Depth)
	if p.full || p.congested {
		return n, heldBySocket, nil
	}
	seq := p.sendSeq
	for number := p.replied; number < p.received && n < len(t.out); number++ {
		h := header{seq: seq, index: uint16(number % depth), op: opAck}
		s := &p.slots[h.index]
		if s.rdmaSlot != nil && s.busy && s.asked.op != 0 {
			return n, heldByCompletion, nil
		}
		m := t.planMessage(n, p, s, opAck, t.AckSize)
		if s.rdmaSlot != nil && s.asked.op != 0 {
			if readFirst := t.planOperation(m, &h, s.rdmaSlot, index); readFirst {
				t.planned[n].op, m.Data = opRead, nil
				return n + 1, heldByCompletion, nil
			}
		}
		h.put(m.Data, p.outward)
		n, seq = n+1, seq+1
	}
	requesting := t.requesting && !t.ending.Load()
	for number := p.requested; requesting && number < p.acked+depth && n < len(t.out); number++ {
		h := header{seq: seq, index: uint16(number % depth), op: opRequest}
		s := &p.slots[h.index]
		m := t.planMessage(n, p, s, opRequest, t.RequestSize)
		if t.atomics() {
			h.rdma = rdmaFields{op: t.Mode, key: t.wordKey}
		} else if t.Mode == ModeRanges {
			h.rdma, m.Cookie = rdmaFields{op: t.Mode, key: p.rangesKey}, p.rangesKey // so that a device lets the peer in
		}
		// The first messages are plain, so that a link is up before a region needs it.
		if s.rdmaSlot != nil && (seq > lastPlainSeq || number > lastPlainSeq) {
			if err := t.planRegion(m, &h, s.rdmaSlot, number+uint64(index)); err != nil {
				return n, heldBySocket, t.refused(p, fmt.Errorf("request to %v: %w", p.addr, err))
			}
		}
		h.put(m.Data, p.outward)
		n, seq = n+1, seq+1
	}
	return n, notHeld, nil
}

func (t *task) planMessage(n int, p *peer, s *slot, op uint8, size uint32) *rds.Message {
	planned, m := &t.planned[n], &t.out[n]
	planned.peer, planned.slot, planned.op = p, s, op
	m.Addr, m.Data, m.Flags = p.addr, planned.buffer[:size], rds.DontWait
	m.Cookie, m.Map, m.RDMA, m.Token = 0, nil, nil, plainToken
	if t.Async {
		m.Flags |= rds.Notify
	}
	return m
}

// commit records that the socket took the first n messages of the batch.
func (t *task) commit(n int, start, took time.Duration) {
	requests := 0
	for i := range n {
		planned, m := &t.planned[i], &t.out[i]
		p, s := planned.peer, planned.slot
		switch planned.op {
		case opRequest:
			p.sendSeq++
			p.requested++
			requests++
			s.sentAt = start
		case opAck:
			p.sendSeq++
			p.replied++
		}
		if m.Flags&rds.Notify != 0 {
			t.completions++
		}
		if s.rdmaSlot != nil {
			t.commitRDMA(m, s.rdmaSlot)
		}
		t.recent.bytes += uint64(len(m.Data))
		if t.Trace && planned.op != opRead {
			t.log.Printf("port %d sent to %v: %+v", t.port, p.addr, parseHeader(m.Data))
		}
	}
	if requests > 0 {
		t.recent.sent += uint64(requests)
		t.recent.sendTime += took * time.Duration(requests) / time.Duration(n)
	}
}
