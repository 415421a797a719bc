//go:build linux && !gords_portable

package client

import (
	"bytes"
	"context"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"go.uber.org/goleak"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/attach/server"
	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/engine"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
	"github.com/gords/gords/test/enginetest"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(tb testing.TB, err error) {
	if err != nil {
		tb.Helper()
		tb.Fatal(err)
	}
}

func patient(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testnet.Patience)
	tb.Cleanup(cancel)
	return ctx
}

// host is a node with no transport, so whatever address a test makes up, nothing leaves it.
type host struct {
	addr   address.Socket
	node   *engine.Node
	server *server.Server
}

func newHost(tb testing.TB) *host {
	h := &host{addr: address.Socket{IP: testnet.Addr(tb), Port: 16385}}
	var err error
	h.node, err = enginetest.New(enginetest.Config{Addr: h.addr.IP, Allow: []netip.Prefix{netip.PrefixFrom(h.addr.IP, 32)}})
	check(tb, err)
	h.server = server.New(h.node, 1024, zap.NewNop())
	socket, err := control.Listen(control.Service[int, int]{Addr: h.addr.AddrPort(), Daemon: true, Attach: h.server.Attach})
	check(tb, err)
	tb.Cleanup(func() { h.server.Close(); socket.Close(); h.node.Close() })
	return h
}

func (h *host) dial(tb testing.TB) *Port {
	tb.Helper()
	p, err := Dial(Options{Node: h.addr.AddrPort()})
	check(tb, err)
	tb.Cleanup(func() { _, _ = p.Close() })
	return p
}

func (h *host) awaitSockets(tb testing.TB, want int) {
	tb.Helper()
	testnet.WaitFor(tb, "sockets to be released", func() bool { return len(h.node.State(false).Sockets) == want })
}

func datagram(to *Port, data []byte, flags endpoint.Flags) endpoint.Outgoing {
	return endpoint.Outgoing{Payload: endpoint.Payload{Data: data}, To: to.Addr(), Flags: flags}
}

func mustEcho(tb testing.TB, p *Port) {
	tb.Helper()
	buf, ctx := make([]byte, 16), patient(tb)
	check(tb, p.Send(ctx, datagram(p, []byte("echo"), 0)))
	if r, err := p.Recv(ctx, endpoint.Payload{Data: buf}, 0); err != nil || string(buf[:r.N]) != "echo" {
		tb.Fatalf("received %q, %v", buf[:r.N], err)
	}
}

func TestBacklogBeyondTheRingIsNeverReportedEmpty(t *testing.T) {
	h := newHost(t)
	sender, receiver, ctx := h.dial(t), h.dial(t), patient(t)
	check(t, receiver.Set(endpoint.ReadBuffer, 64<<20))
	random := testnet.Rand(t)
	var sent [][]byte
	for total := 0; total < 5*shm.RingSize; total += len(sent[len(sent)-1]) {
		sent = append(sent, bytes.Repeat([]byte{byte(len(sent))}, random.IntN(1<<random.IntN(21)+1)))
		check(t, sender.Send(ctx, datagram(receiver, sent[len(sent)-1], 0)))
	}
	_, err := sender.Flush(ctx)
	check(t, err)
	buf := make([]byte, 1<<20)
	for i, want := range sent {
		if r, err := receiver.Recv(ctx, endpoint.Payload{Data: buf}, endpoint.DontWait); err != nil || !bytes.Equal(buf[:r.N], want) {
			t.Fatalf("datagram %d of %d bytes: got %d, %v", i, len(want), r.N, err)
		}
	}
	if unread, delivered := h.unread(receiver), h.counter("recv_delivered"); unread != 0 || delivered != uint64(len(sent)) {
		t.Errorf("%d bytes are unread, and %d of %d datagrams delivered", unread, delivered, len(sent))
	}
}

func TestRingCountsAgainstTheReadBufferAndCongestionRevokesAllowance(t *testing.T) {
	h := newHost(t)
	filler, idler, receiver, ctx := h.dial(t), h.dial(t), h.dial(t), patient(t)
	m := datagram(receiver, make([]byte, 52), endpoint.DontWait)
	check(t, receiver.Set(endpoint.ReadBuffer, 1000))
	check(t, idler.Send(ctx, m))
	_, err := idler.Flush(ctx)
	check(t, err)
	revocations := &idler.current.Load().shared.Revocations
	accepted, before := 1, revocations.Load()
	for ; filler.Send(ctx, m) == nil; accepted++ {
	}
	testnet.WaitFor(t, "the revocation", func() bool { return revocations.Load() != before })
	if err := idler.Send(ctx, m); accepted != 11 || !errors.Is(err, endpoint.ErrCongested) {
		t.Fatalf("the port took %d datagrams of 100 bytes, and then the idle sender got %v", accepted, err)
	}

	m.Flags = 0
	unblocked := make(chan error)
	go func() { unblocked <- idler.Send(ctx, m) }()
	for range 7 { // just below half
		_, err := receiver.Recv(ctx, endpoint.Payload{}, 0)
		check(t, err)
	}
	check(t, <-unblocked)
	_, err = idler.Flush(ctx)
	check(t, err)
	_, err = receiver.Close()
	if dropped := h.node.State(false).Counters["recv_drop_unread"]; err != nil || dropped != 5 {
		t.Errorf("Close = %v, and dropped %d", err, dropped)
	}
}

func TestSteadyTrafficNeedsNoCallAndNoAllocation(t *testing.T) {
	p, ctx := newHost(t).dial(t), context.Background()
	m := datagram(p, make([]byte, 64), 0)
	mustEcho(t, p)
	calls := p.current.Load().calls
	allocations := testing.AllocsPerRun(1000, func() {
		check(t, p.Send(ctx, m))
		_, err := p.Recv(ctx, m.Payload, 0)
		check(t, err)
	})
	if allocations != 0 || p.current.Load().calls != calls {
		t.Errorf("%v allocations for each datagram, and %d calls", allocations, p.current.Load().calls-calls)
	}
}

// resources counts the process's shared mappings and its descriptors.
func resources() [2]int {
	maps, _ := os.ReadFile("/proc/self/maps")
	descriptors, _ := os.ReadDir("/proc/self/fd")
	return [2]int{bytes.Count(maps, []byte("memfd:gords")), len(descriptors)}
}

// within allows for what earlier tests had yet to free.
func within(before [2]int) bool {
	now := resources()
	return now[0] <= before[0] && now[1] <= before[1]
}

func TestCloseLeavesNoMappingOrDescriptor(t *testing.T) {
	h := newHost(t)
	buf, err := arena.Alloc(64)
	check(t, err)
	defer func() { check(t, arena.Free(buf)) }()
	before := resources()
	for i := range 10 {
		p := h.dial(t)
		_, err := p.Register(buf, mr.RemoteRead, false)
		check(t, err)
		if i%2 == 0 {
			_ = p.current.Load().conn.CloseWrite() // as in a crash
		}
		_, _ = p.Close()
	}
	testnet.WaitFor(t, "mappings and descriptors to be freed", func() bool { return within(before) })
}

func TestBadHandshakesReleaseThePort(t *testing.T) {
	h := newHost(t)
	for layout, remedy := range map[int]string{shm.Version - 1: "upgrade the program", shm.Version + 1: "upgrade rdsd"} {
		_, _, _, err := control.Attach(h.addr.AddrPort(), control.Binding{Port: 0, Layout: layout}, false, nil)
		if !errors.Is(err, syscall.EPROTONOSUPPORT) || !strings.Contains(err.Error(), remedy) {
			t.Errorf("Attach with layout %d = %v", layout, err)
		}
	}
	unsealed, err := unix.MemfdCreate("unsealed", unix.MFD_CLOEXEC)
	check(t, err)
	defer unix.Close(unsealed)
	check(t, unix.Ftruncate(unsealed, int64(shm.SocketSize)))
	memory, small, err := arena.Create("small", 4096)
	check(t, err)
	defer func() { check(t, errors.Join(unix.Munmap(memory), unix.Close(small))) }()

	for _, fds := range [][]int{{unsealed}, {small}, {small, small, small}} {
		conn, _, _, err := control.Attach(h.addr.AddrPort(), control.Binding{Port: 4000, Layout: shm.Version}, false, nil)
		check(t, err)
		_, _, err = conn.WriteMsgUnix([]byte{0}, unix.UnixRights(fds...), nil)
		check(t, err)
		h.awaitSockets(t, 0)
		conn.Close()
	}
}

func TestScribblerLosesOnlyItsOwnSocket(t *testing.T) {
	h := newHost(t)
	bystander, random := h.dial(t), testnet.Rand(t)
	for range 30 {
		p := h.dial(t)
		mustEcho(t, p)
		a := p.current.Load()
		for i := range a.memory[:unsafe.Offsetof(a.shared.SendRing)+4096] {
			a.memory[i] = byte(random.Uint32())
		}
		a.bell.Ring()
		h.awaitSockets(t, 1)
		testnet.WaitFor(t, "the node to hang up", a.down.Load)
		if _, err := p.Close(); err == nil {
			t.Error("Close reported nothing")
		}
		mustEcho(t, bystander)
	}
	counters := map[string]uint64{}
	if h.server.AddCounters(counters); counters["attach_corrupt"] != 30 {
		t.Errorf("counters %v", counters)
	}
}

func TestSendingWithoutAllowanceIsBounded(t *testing.T) {
	h := newHost(t)
	cheat, receiver, ctx := h.dial(t), h.dial(t), patient(t)
	check(t, receiver.Set(endpoint.ReadBuffer, 10_000))
	m := datagram(receiver, make([]byte, 952), 0)
	for range 100 {
		a := cheat.current.Load()
		a.write(a.destinations.to(new(shm.Pack(m.To))), &m.Payload, m.Len())
	}
	failures, err := cheat.Flush(ctx)
	if want := []endpoint.Failure{{To: m.To, Status: endpoint.Undelivered, Count: 89}}; err != nil || !slices.Equal(failures, want) {
		t.Errorf("Flush = %v, %v", failures, err)
	}
}

// FuzzSession gives a node a record of any content, and any values in the words
// that a client writes, beside a socket that must not notice.
func FuzzSession(f *testing.F) {
	h := newHost(f)
	buf, err := arena.Alloc(4096)
	check(f, err)
	f.Cleanup(func() { check(f, arena.Free(buf)) })
	a, offset, _ := arena.Find(buf)
	here, local := shm.Place{Arena: uint64(a.ID), Offset: uint64(offset), Size: uint64(len(buf))}, shm.Pack(address.Socket{IP: h.addr.IP, Port: 0})
	for o := range shm.OpClose + 2 {
		c := shm.Call{Op: o, To: local, Value: 64, Places: 1, Access: mr.RemoteRead, Option: endpoint.ReadBuffer, Traits: shm.HasTransfer}
		f.Add(uint32(shm.KindCall), slices.Concat(shm.BytesOf(&c), shm.BytesOf(&here), []byte("data")), uint64(0), uint64(0))
	}
	for _, traits := range []uint8{0, shm.AtomicOp, shm.AtomicOp | shm.Swaps} {
		c := shm.Call{Op: shm.OpSend, To: local, Traits: traits}
		f.Add(uint32(shm.KindCall), slices.Concat(shm.BytesOf(&c), shm.BytesOf(&here)), uint64(0), uint64(0))
	}
	// A Close that fails before it gets to the port must still end with the port closed.
	f.Add(uint32(shm.KindCall), slices.Concat(shm.BytesOf(&shm.Call{Op: shm.OpClose, Places: 1}), shm.BytesOf(&shm.Place{Size: 1})), uint64(0), uint64(0))
	f.Add(uint32(shm.KindDatagram), shm.BytesOf(&local), uint64(1<<63), shm.Tally(0))
	f.Add(uint32(shm.KindWrap), []byte{}, uint64(8), uint64(1<<64-1))

	f.Fuzz(func(t *testing.T, k uint32, record []byte, tail, taken uint64) {
		p, bystander := h.dial(t), h.dial(t)
		_, err := p.Register(buf, mr.RemoteRead, false)
		check(t, err)
		check(t, bystander.Connect(bystander.Addr()))
		at := p.current.Load()
		at.shared.RecvTail.Store(tail)
		at.shared.Taken.Store(taken)
		body := at.out.Add(shm.Kind(k), len(record))
		if copy(body, record); len(body) >= shm.CallSize {
			at.shared.Call.Store(shm.Overlay[shm.Call](body).Number<<shm.StageBits | shm.Posted)
		}
		at.out.Publish()
		at.rouse()
		// A call for an arena waits for its descriptor, which this gives it.
		_ = at.sendDescriptor(a.Descriptor)
		for !at.down.Load() && at.shared.SendTail.Load() != at.out.Position {
			mustEcho(t, bystander)
		}
		mustEcho(t, bystander)
		_ = at.conn.CloseWrite()
		h.awaitSockets(t, 1)
		if regions := h.node.Regions().Regions(0, 1<<32-1); len(regions) != 0 {
			t.Errorf("regions remain: %+v", regions)
		}
	})
}

func TestTheNodeRefusesAnAddressOnAnotherLink(t *testing.T) {
	p, to := newHost(t).dial(t), address.SocketFrom(netip.MustParseAddrPort("[fe80::1%other]:4000"))
	for _, err := range []error{p.Connect(to), p.Cancel(to), p.Send(patient(t), endpoint.Outgoing{To: to})} {
		if !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), "is not on the link of") {
			t.Errorf("got %v", err)
		}
	}
}
