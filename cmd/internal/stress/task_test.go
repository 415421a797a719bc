//go:build linux && !gords_portable

package stress

import (
	"context"
	"io"
	"log"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/cmd/internal/stack"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// newLoneTask returns a task that is its own peer, so that a test can step it.
func newLoneTask(t *testing.T, change func(*Options)) *task {
	t.Helper()
	o := DefaultOptions()
	o.Passive, o.Depth, o.AckSize, o.Verify = testnet.Addr(t), 4, 100, true
	change(&o)
	s, err := stack.Open(address.Node{IP: o.Passive}, rds.Config{})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { s.Close() })
	self := rds.Addr{IP: o.Passive, Port: 4001}
	socket, err := s.Listen(self.Port, stack.Settings{})
	if err != nil {
		t.Fatal(err)
	}
	l := &load{
		Options: &o, local: self, remote: self, requesting: true,
		pattern: payloadPattern(int(o.RequestSize)), epoch: time.Now(), log: log.New(io.Discard, "", 0),
	}
	if err := l.allocateWord(); err != nil {
		t.Fatal(err)
	}
	lone, err := newTask(l, socket, 0)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(lone.close)
	return lone
}

// stepUntil steps the task until that many requests are acknowledged, or it fails.
func stepUntil(t *testing.T, lone *task, acked uint64) error {
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	defer cancel()
	for lone.peers[0].acked < acked {
		if err := lone.step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// meddler lets a test change or refuse each message that is sent.
type meddler struct {
	stack.Socket
	meddle  func(m *rds.Message) error
	cleared bool
}

func (s *meddler) SendBatch(ctx context.Context, batch []rds.Message) (int, error) {
	for i := range batch {
		if err := s.meddle(&batch[i]); err != nil {
			s.cleared = true
			return i, err
		}
		if _, err := s.Socket.SendBatch(ctx, batch[i:i+1]); err != nil {
			return i, err
		}
	}
	return len(batch), nil
}

func (s *meddler) Notification() (rds.Notification, bool) {
	if s.cleared {
		s.cleared = false
		return rds.Notification{Kind: rds.Uncongested}, true
	}
	return s.Socket.Notification()
}

func TestEveryKindOfDamageEndsTheRun(t *testing.T) {
	flip := func(at int) func(*rds.Message) { return func(m *rds.Message) { m.Data[at] ^= 0x40 } }
	for _, c := range []struct {
		name, want string
		mode       uint8
		damage     func(*rds.Message)
	}{
		{"payload", "corrupt payload: byte 36 of", ModeRead, flip(99)},
		{"old number", "lost, repeated or reordered", ModeRead, func(m *rds.Message) { m.Data[atSeq+3]-- }},
		{"later number", "its RDMA operation fails", ModeRead, flip(atSeq + 1)},
		{"address", "header's addresses", ModeRead, flip(atRoute + 1)},
		{"slot", "corrupt header: slot", ModeRead, flip(atIndex)},
		{"op", "neither request nor ack", ModeRead, flip(atOp)},
		{"RDMA size", "not part of this run", ModeRead, flip(atSize)},
		{"cut", "it has 99 bytes", ModeRead, func(m *rds.Message) { m.Data = m.Data[:99] }},
		{"stub", "too few for a header", ModeRead, func(m *rds.Message) { m.Data = m.Data[:9] }},
		{"no key", "brings no key", ModeRead, func(m *rds.Message) { m.Map = nil }},
		{"last byte read", "corrupt RDMA data: byte 2999 of 3000", ModeRead, func(m *rds.Message) {
			if m.Map != nil {
				m.Map.Data[2999]++
			}
		}},
		{"last byte written", "corrupt RDMA data: byte 2999 of 3000", ModeWrite, func(m *rds.Message) {
			if m.RDMA != nil {
				m.RDMA.Local[2][999]++
			}
		}},
		{"nothing written", "corrupt RDMA data", ModeWrite, func(m *rds.Message) { m.RDMA = nil }},
	} {
		t.Run(c.name, func(t *testing.T) {
			lone := newLoneTask(t, func(o *Options) { o.RDMASize, o.Vector, o.Mode = 1000, 3, c.mode })
			if err := stepUntil(t, lone, 50); err != nil {
				t.Fatal(err)
			}
			lone.socket = &meddler{Socket: lone.socket, meddle: func(m *rds.Message) error { c.damage(m); return nil }}
			if err := stepUntil(t, lone, 100); err == nil || !strings.Contains(err.Error(), c.want) {
				t.Errorf("got %v, want an error with %q", err, c.want)
			}
		})
	}
}

func TestRefusedSendsAreTriedAgainInOrder(t *testing.T) {
	for name, change := range map[string]func(*Options){
		"monitor":        func(*Options) {},
		"no monitor":     func(o *Options) { o.CongestionMonitor = false },
		"get-mr":         func(o *Options) { o.RDMASize, o.GetMR = 64, true },
		"software fence": func(o *Options) { o.RDMASize, o.Fence, o.UseOnce = 64, false, true },
	} {
		t.Run(name, func(t *testing.T) {
			lone, random := newLoneTask(t, change), testnet.Rand(t)
			lone.socket = &meddler{Socket: lone.socket, meddle: func(*rds.Message) error {
				return []error{syscall.EAGAIN, syscall.ENOBUFS, nil, nil, nil}[random.IntN(5)]
			}}
			if err := stepUntil(t, lone, 200); err != nil {
				t.Error(err)
			}
		})
	}
}

// mirror is a socket that returns each batch as it was sent, and allocates nothing.
type mirror struct {
	stack.Socket
	sent []rds.Message
}

func (s *mirror) SendBatch(_ context.Context, batch []rds.Message) (int, error) {
	s.sent = batch
	return len(batch), nil
}

func (s *mirror) RecvBatch(_ context.Context, batch []rds.Message) (int, error) {
	for i, m := range s.sent {
		batch[i].Addr, batch[i].N, batch[i].Size = m.Addr, copy(batch[i].Data, m.Data), len(m.Data)
	}
	return len(s.sent), nil
}

func TestSteadyLoadAllocatesNothing(t *testing.T) {
	lone := newLoneTask(t, func(*Options) {})
	lone.socket = &mirror{Socket: lone.socket}
	if err := stepUntil(t, lone, 50); err != nil {
		t.Fatal(err)
	}
	ctx := t.Context()
	allocations := testing.AllocsPerRun(1000, func() {
		if err := lone.step(ctx); err != nil {
			t.Fatal(err)
		}
	})
	if acked := lone.peers[0].acked; allocations != 0 || acked < 2000 {
		t.Errorf("%v allocations for a step, with %d requests done", allocations, acked)
	}
}
