//go:build linux && !gords_portable

package verbs_test

import (
	"context"
	"errors"
	"io"
	"net/netip"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/testnet"
	"github.com/gords/gords/test/verbstest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	port = 20001
	// slots is one less than a power of two, which Soft-RoCE grants exactly.
	slots = 7
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

// keep closes a resource when the test ends.
func keep(t *testing.T, resource io.Closer, err error) {
	t.Helper()
	must(t, err)
	t.Cleanup(func() { must(t, resource.Close()) })
}

// side is one end of a connection, and what it needs.
type side struct {
	verbs.Endpoint
	verbs.QP
	device         verbs.Device
	listener       verbs.Listener
	channel        verbs.Channel
	sendCQ, recvCQ verbs.CQ
	memory         []byte
	key            uint32
	stopped        atomic.Bool
}

func mapMemory(t *testing.T) []byte {
	t.Helper()
	memory, err := unix.Mmap(-1, 0, 1<<16, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	must(t, err)
	t.Cleanup(func() { must(t, unix.Munmap(memory)) })
	return memory
}

func newSide(t *testing.T, provider verbs.Provider, address netip.Addr) *side {
	t.Helper()
	s := &side{memory: mapMemory(t)}
	var err error
	s.device, err = provider.Open(address)
	keep(t, s.device, err)
	s.channel, err = s.device.NewChannel(s.device.Attributes().Vectors - 1)
	keep(t, s.channel, err)
	s.sendCQ, err = s.channel.NewCQ(slots)
	keep(t, s.sendCQ, err)
	s.recvCQ, err = s.channel.NewCQ(slots)
	keep(t, s.recvCQ, err)
	region, err := s.device.Register(s.memory, verbs.Address(s.memory), verbs.LocalWrite)
	keep(t, region, err)
	s.key = region.LocalKey()
	return s
}

// adopt gives the side an endpoint, which the test may close and set to nil.
func (s *side) adopt(t *testing.T, endpoint verbs.Endpoint, err error) {
	t.Helper()
	must(t, err)
	s.Endpoint = endpoint
	t.Cleanup(func() {
		if s.Endpoint != nil {
			must(t, s.Close())
		}
	})
	s.QP, err = endpoint.CreateQP(verbs.QPConfig{
		SendCQ: s.sendCQ, RecvCQ: s.recvCQ, SendSlots: slots, RecvSlots: slots, Stopped: func() { s.stopped.Store(true) },
	})
	must(t, err)
}

type reply struct {
	data []byte
	err  error
}

// request has a ask b for a connection, and returns the data that b sees.
func request(t *testing.T, rig verbstest.Rig, data []byte) (a, b *side, seen []byte, replies <-chan reply) {
	t.Helper()
	a, b = newSide(t, rig.Provider, rig.A), newSide(t, rig.Provider, rig.B)
	listener, err := b.device.Listen(port)
	keep(t, listener, err)
	b.listener = listener
	ctx := patiently(t)
	endpoint, err := a.device.Resolve(ctx, netip.AddrPortFrom(rig.B, port), 0)
	a.adopt(t, endpoint, err)
	result := make(chan reply, 1)
	go func() {
		data, err := a.Connect(ctx, data)
		result <- reply{data, err}
	}()
	endpoint, seen, err = listener.Next(ctx)
	b.adopt(t, endpoint, err)
	return a, b, seen, result
}

// connectAsStranger leaves a with no access to b's keys.
func connectAsStranger(t *testing.T, rig verbstest.Rig) (a, b *side) {
	t.Helper()
	a, b, _, replies := request(t, rig, []byte{1})
	must(t, b.Accept(patiently(t), []byte{1}))
	must(t, (<-replies).err)
	return a, b
}

func connect(t *testing.T, rig verbstest.Rig) (a, b *side) {
	t.Helper()
	a, b = connectAsStranger(t, rig)
	if rig.Reroute != nil {
		if rig.Reroute(); !errors.Is(a.Err(), verbs.ErrRerouted) {
			t.Fatalf("the first connection has %v, want ErrRerouted", a.Err())
		}
		redial(t, rig, a, b, 0)
	}
	must(t, b.AllowRemoteAccess())
	return a, b
}

// send returns a request on the first n bytes of the side's memory.
func (s *side) send(id uint64, n int, flags verbs.Flags) verbs.Work {
	return verbs.Work{ID: id, Buf: s.memory[:n], LocalKey: s.key, Op: verbs.OpSend, Flags: flags}
}

// await posts receives of 100 bytes each, one after the other in memory.
func (s *side) await(t *testing.T, count int) {
	t.Helper()
	var work []verbs.Work
	for i := range count {
		work = append(work, verbs.Work{ID: uint64(i), Buf: s.memory[100*i:][:100], LocalKey: s.key})
	}
	must(t, s.PostRecv(work))
}

// expect waits for the next completion, and checks it.
func expect(t *testing.T, cq verbs.CQ, id uint64, status verbs.Status) verbs.Completion {
	t.Helper()
	var got [1]verbs.Completion
	testnet.WaitFor(t, "a completion", func() bool {
		n, err := cq.Poll(got[:])
		must(t, err)
		return n == 1
	})
	if got[0].ID != id || got[0].Status != status {
		t.Fatalf("request %d ended with %q, want %d with %q", got[0].ID, got[0].Status, id, status)
	}
	return got[0]
}

// redial replaces the connection of two sides, through the same listener. That
// refuses requests for a moment after a failover, so it tries again, as a node does.
func redial(t *testing.T, rig verbstest.Rig, a, b *side, tos uint8) {
	t.Helper()
	testnet.WaitFor(t, "a new connection", func() bool {
		err := tryRedial(t, rig, a, b, tos)
		if err != nil {
			t.Log(err)
		}
		return err == nil
	})
}

func tryRedial(t *testing.T, rig verbstest.Rig, a, b *side, tos uint8) (err error) {
	for _, s := range []*side{a, b} {
		if s.Endpoint != nil {
			must(t, s.Close())
			s.Endpoint = nil
		}
	}
	createQP := func(s *side) (err error) {
		s.QP, err = s.CreateQP(verbs.QPConfig{SendCQ: s.sendCQ, RecvCQ: s.recvCQ, SendSlots: slots, RecvSlots: slots})
		return err
	}
	ctx, cancel := context.WithCancel(patiently(t))
	defer cancel()
	if a.Endpoint, err = a.device.Resolve(ctx, netip.AddrPortFrom(rig.B, port), tos); err != nil {
		return err
	}
	must(t, createQP(a))
	accepted := make(chan error, 1)
	go func() {
		var err error
		if b.Endpoint, _, err = b.listener.Next(ctx); err == nil {
			err = errors.Join(createQP(b), b.Accept(ctx, []byte{1}))
		}
		accepted <- err
	}()
	if _, err = a.Connect(ctx, []byte{1}); err != nil {
		cancel()
	}
	return errors.Join(err, <-accepted)
}
