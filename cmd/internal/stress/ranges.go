//go:build linux && !gords_portable

package stress

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"

	"github.com/gords/gords/rds"
)

// With ModeRanges, a task keeps one region open to each remote task. Before each ack, that
// one writes all of it in ranges, in a random order, and reads them back.

const (
	// MaxRanges is the limit of [Options.Vector] in that mode.
	MaxRanges      = 1 << 20
	maxRangesBytes = 1 << 30
	// rangeOverhead is the memory that a range takes beside its data.
	rangeOverhead = 40
)

var errNoRanges = errors.New("the peer moves no ranges; -M 5 needs a gords rds-stress that has it on both sides")

func (o *Options) validateRanges() error {
	switch {
	case o.RDMASize == 0 || o.Vector == 0 || o.Vector > MaxRanges:
		return fmt.Errorf("-M %d moves -I ranges of -D bytes; give -D, and -I from 1 to 1m", o.Mode)
	case uint64(o.RDMASize)*uint64(o.Vector) > maxRangesBytes:
		return fmt.Errorf("%d ranges of %d bytes are too much; keep -D times -I within 1g", o.Vector, o.RDMASize)
	}
	return nil
}

func (t *task) openRanges() error {
	local, err := t.allocate()
	if err != nil {
		return err
	}
	size := int(t.RDMASize)
	for i, place := range rand.Perm(int(t.Vector)) {
		t.ranges = append(t.ranges, rds.Range{Offset: uint64(place * size), Local: local[i*size:][:size]})
	}
	for i := range t.peers {
		region, err := t.allocate()
		if err != nil {
			return err
		}
		t.peers[i].rangesKey, err = t.socket.Register(rds.Region{Data: region, Access: rds.RemoteRead | rds.RemoteWrite})
		if err != nil {
			return err
		}
	}
	return nil
}

// moveRanges carries out what a request of p asks for. The waits need nothing of p's task.
func (t *task) moveRanges(ctx context.Context, p *peer, h *header) error {
	if h.rdma.op != ModeRanges {
		return errNoRanges
	}
	if t.stopping.Load() {
		return nil
	}
	err := t.writeAndReadBack(ctx, p.addr, h.rdma.key, uint64(h.seq)<<32)
	if _, failed := errors.AsType[*net.OpError](err); failed && t.stopping.Load() {
		return nil // the peer may have freed its region already
	}
	if err == nil {
		t.countRanges()
	}
	return err
}

func (t *task) writeAndReadBack(ctx context.Context, owner rds.Addr, key rds.Cookie, pattern uint64) error {
	for i := range t.ranges {
		t.ranges[i].Cookie = key
		if t.Verify {
			fillWords(t.ranges[i].Local, pattern+uint64(i))
		}
	}
	if err := t.socket.WriteRemote(ctx, owner, t.ranges...); err != nil {
		return err
	}
	for i := 0; t.Verify && i < len(t.ranges); i++ {
		clear(t.ranges[i].Local)
	}
	if err := t.socket.ReadRemote(ctx, owner, t.ranges...); err != nil {
		return err
	}
	for i := 0; t.Verify && i < len(t.ranges); i++ {
		if err := checkWords(t.ranges[i].Local, pattern+uint64(i)); err != nil {
			return fmt.Errorf("range %d: %w", i, err)
		}
	}
	return nil
}

func (t *task) countRanges() {
	t.recent.rdmaIn += uint64(t.regionSize())
	t.recent.rdmaOut += uint64(t.regionSize())
}
