//go:build linux && !gords_portable

package client

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/internal/attach/direct"
	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/test/testnet"
)

func (h *host) counter(name string) uint64 {
	counters := h.node.State(false).Counters
	h.server.AddCounters(counters)
	return counters[name]
}

func (h *host) unread(p *Port) int {
	for _, s := range h.node.State(false).Sockets {
		if s.Port == p.Addr().Port {
			return s.Unread
		}
	}
	return -1
}

// permitted returns the ring that the next small datagram would take.
func permitted(from, to *Port) *direct.Sender {
	from.sendMu.Lock()
	defer from.sendMu.Unlock()
	return permittedLocked(from, to)
}

func permittedLocked(from, to *Port) *direct.Sender {
	a := from.current.Load()
	if r := a.destinations.to(new(shm.Pack(to.Addr()))); a.goesDirect(r, 0) {
		return r.direct
	}
	return nil
}

func mustSend(t *testing.T, from, to *Port, text string) {
	t.Helper()
	check(t, from.Send(patient(t), datagram(to, []byte(text), 0)))
}

func mustReceive(t *testing.T, from, to *Port, text string) endpoint.Receipt {
	t.Helper()
	buf := make([]byte, 64)
	r, err := to.Recv(patient(t), endpoint.Payload{Data: buf}, 0)
	if err != nil || r.From != from.Addr() || string(buf[:r.N]) != text {
		t.Fatalf("received %q from %v, %v; want %q from %v", buf[:r.N], r.From, err, text, from.Addr())
	}
	return r
}

func converse(t *testing.T, from, to *Port, datagrams int) {
	t.Helper()
	for range datagrams {
		mustSend(t, from, to, "")
		mustReceive(t, from, to, "")
	}
}

func goDirect(t *testing.T, from, to *Port) *direct.Sender {
	t.Helper()
	for ctx := patient(t); permitted(from, to) == nil; check(t, ctx.Err()) {
		converse(t, from, to, 1)
	}
	return permitted(from, to)
}

func wantRefusal(t *testing.T, from, to *Port) {
	t.Helper()
	mustSend(t, from, to, "refused")
	failures, err := from.Flush(patient(t))
	if want := []endpoint.Failure{{To: to.Addr(), Status: endpoint.Refused, Count: 1}}; err != nil || !slices.Equal(failures, want) {
		t.Errorf("Flush = %v, %v", failures, err)
	}
}

func TestDirectDatagramsLeaveTheNodeOut(t *testing.T) {
	h, ctx := newHost(t), context.Background()
	sender, receiver := h.dial(t), h.dial(t)
	goDirect(t, sender, receiver)
	m, a := datagram(receiver, make([]byte, 64), 0), sender.current.Load()
	position, sent, delivered := a.out.Position, h.counter("attach_direct_sent"), h.counter("recv_delivered")
	allocations := testing.AllocsPerRun(4999, func() {
		check(t, sender.Send(ctx, m))
		_, err := receiver.Recv(ctx, m.Payload, endpoint.DontWait)
		check(t, err)
	})
	sent, delivered = h.counter("attach_direct_sent")-sent, h.counter("recv_delivered")-delivered
	if allocations != 0 || a.out.Position != position || sent != 5000 || delivered != 5000 {
		t.Errorf("%v allocations each, %d bytes to the node, %d sent and %d delivered", allocations, a.out.Position-position, sent, delivered)
	}

	woken := make(chan error)
	ring := permitted(sender, receiver)
	ring.Shared.Asleep.Store(0)
	go func() { _, err := receiver.Recv(patient(t), endpoint.Payload{}, 0); woken <- err }()
	testnet.WaitFor(t, "the receiver to sleep", func() bool { return ring.Shared.Asleep.Load() != 0 })
	mustSend(t, sender, receiver, "")
	check(t, <-woken)
}

// sendMixture sends numbers in all the ways that take one route or the other.
func sendMixture(t *testing.T, from, to *Port, count int, random *rand.Rand) {
	ctx := patient(t)
	for next := 0; next < count; {
		batch := make([]endpoint.Outgoing, min(1+random.IntN(1<<random.IntN(6)), count-next))
		for i := range batch {
			data := make([]byte, 4+random.IntN(1<<random.IntN(10)))
			if random.IntN(1000) == 0 {
				data = make([]byte, 4+random.IntN(2*shm.MaxDirectPayload))
			}
			binary.BigEndian.PutUint32(data, uint32(next+i))
			if batch[i] = datagram(to, data, 0); random.IntN(50) == 0 {
				batch[i].Flags = endpoint.Notify
			}
		}
		if next += len(batch); shm.Plain(&batch[0]) && from.SendPlain(to.Addr().AddrPort(), 0, batch[0].Data) {
			batch = batch[1:]
		}
		if _, err := from.SendBatch(ctx, batch); err != nil {
			t.Error(err)
			return
		}
		if random.IntN(4) == 0 {
			time.Sleep(100 * time.Microsecond) // lets the receiver catch up, and the rings be used
		}
	}
}

func TestOrderHoldsAcrossBothRoutes(t *testing.T) {
	t.Parallel()
	const senders, count = 3, 10_000
	h, random, ctx := newHost(t), testnet.Rand(t), patient(t)
	h.server.Direct.Idle = 20 * time.Millisecond
	receiver, next := h.dial(t), map[address.Socket]uint32{}
	var sending sync.WaitGroup
	defer sending.Wait()
	for range senders {
		sender, own := h.dial(t), rand.New(rand.NewPCG(random.Uint64(), 0))
		sending.Go(func() { sendMixture(t, sender, receiver, count, own) })
	}
	batch := make([]endpoint.Incoming, 8)
	for i := range batch {
		batch[i].Data = make([]byte, 4)
	}
	for left := senders * count; left > 0; {
		var peeked endpoint.Receipt
		var err error
		switch chance := random.IntN(5000); {
		case chance == 0:
			err = receiver.Set(endpoint.ReadBuffer, []int64{64 << 10, 512 << 10, 4 << 20, 4 << 20}[random.IntN(4)])
		case chance < 50:
			time.Sleep(time.Millisecond) // lets both routes fill
		default:
			if random.IntN(4) == 0 {
				peeked, err = receiver.Recv(ctx, endpoint.Payload{}, endpoint.Peek)
			}
		}
		check(t, err)
		n := 1
		from, _, size := receiver.RecvPlain(batch[0].Data)
		batch[0].From, batch[0].Size = address.SocketFrom(from), size
		if size < 0 {
			n, err = receiver.RecvBatch(ctx, batch[:1+random.IntN(len(batch))], 0)
			check(t, err)
		} else if random.IntN(2) == 0 {
			more, _ := receiver.RecvBatch(ctx, batch[1:], endpoint.DontWait)
			n += more
		}
		if peeked.From.IsValid() && (peeked.From != batch[0].From || peeked.Size != batch[0].Size) {
			t.Fatalf("peeked %+v, and received %+v", peeked, batch[0].Receipt)
		}
		for _, m := range batch[:n] {
			if got := binary.BigEndian.Uint32(m.Data); got != next[m.From] {
				t.Fatalf("got %d from %v, want %d", got, m.From, next[m.From])
			}
			next[m.From]++
		}
		left -= n
	}
	t.Logf("%d of %d datagrams took %d direct rings", h.counter("attach_direct_sent"), senders*count, h.counter("attach_direct_opened"))
}

func TestDatagramsKeepTheirPlaceAtEachChangeOfRoute(t *testing.T) {
	h := newHost(t)
	sender, receiver := h.dial(t), h.dial(t)
	goDirect(t, sender, receiver)
	var sent []string
	for _, text := range []string{"a", "b", "c"} {
		for direct := 0; direct < 3; sent = append(sent, text) {
			if mustSend(t, sender, receiver, text); permitted(sender, receiver) != nil {
				direct++
			}
		}
		check(t, sender.Send(patient(t), datagram(receiver, []byte("node"), endpoint.Notify)))
		sent = append(sent, "node")
	}
	for _, text := range sent {
		mustReceive(t, sender, receiver, text)
	}
}

func TestDirectRingFollowsItsReceiversSettings(t *testing.T) {
	h := newHost(t)
	sender, receiver := h.dial(t), h.dial(t)
	goDirect(t, sender, receiver)
	mustSend(t, sender, receiver, "before")
	check(t, receiver.Connect(receiver.Addr()))
	for range 4 * direct.AskSoon {
		wantRefusal(t, sender, receiver)
	}
	mustReceive(t, sender, receiver, "before")

	check(t, receiver.Connect(sender.Addr()))
	goDirect(t, sender, receiver)
	check(t, receiver.Set(endpoint.Timestamps, 1))
	for range 4 * direct.AskSoon {
		if mustSend(t, sender, receiver, ""); mustReceive(t, sender, receiver, "").Arrived == 0 {
			t.Fatal("a datagram has no timestamp")
		}
	}

	check(t, receiver.Set(endpoint.Timestamps, 0))
	goDirect(t, sender, receiver)
	check(t, sender.Set(endpoint.WriteBuffer, 100))
	goDirect(t, sender, receiver)
	if err := sender.Send(patient(t), datagram(receiver, make([]byte, 101), 0)); !errors.Is(err, syscall.EMSGSIZE) {
		t.Errorf("a datagram larger than the send buffer gave %v", err)
	}
	mustSend(t, sender, receiver, "unread")
	_, err := receiver.Close()
	check(t, err)
	if wantRefusal(t, sender, receiver); h.counter("recv_drop_unread") != 1 {
		t.Errorf("%d datagrams count as dropped", h.counter("recv_drop_unread"))
	}
}

func TestDirectRingCountsAgainstTheReadBuffer(t *testing.T) {
	const buffer, size = 1 << 20, 976
	h, ctx := newHost(t), patient(t)
	filler, idler, receiver := h.dial(t), h.dial(t), h.dial(t)
	check(t, receiver.Set(endpoint.ReadBuffer, buffer))
	goDirect(t, filler, receiver)
	goDirect(t, idler, receiver)
	if mustSend(t, idler, receiver, ""); h.unread(receiver) != shm.Cost(0) {
		t.Errorf("%d bytes count as unread", h.unread(receiver))
	}
	m, accepted := datagram(receiver, make([]byte, size), endpoint.DontWait), 0
	for ; filler.Send(ctx, m) == nil; accepted++ {
	}
	if err := idler.Send(ctx, m); !errors.Is(err, endpoint.ErrCongested) || accepted < buffer/shm.Cost(size)-1 || accepted > buffer/shm.Cost(size)+1 {
		t.Fatalf("the port took %d datagrams, and then the idle sender got %v", accepted, err)
	}
	for range accepted + 1 {
		_, err := receiver.Recv(ctx, endpoint.Payload{}, 0)
		check(t, err)
	}
	goDirect(t, idler, receiver)
}

func TestDirectDatagramsOutliveTheirSenderAndTheNode(t *testing.T) {
	h := newHost(t)
	dying, sender, receiver := h.dial(t), h.dial(t), h.dial(t)
	goDirect(t, sender, receiver)
	goDirect(t, dying, receiver)
	mustSend(t, dying, receiver, "last")
	check(t, dying.current.Load().conn.CloseWrite()) // as in a crash
	h.awaitSockets(t, 2)
	successor, err := Dial(Options{Node: h.addr.AddrPort(), Port: dying.Addr().Port})
	check(t, err)
	defer successor.Close()
	for range 8 * direct.AskSoon {
		mustSend(t, successor, receiver, "next")
	}
	mustReceive(t, dying, receiver, "last")
	for range 8 * direct.AskSoon {
		mustReceive(t, successor, receiver, "next")
	}

	mustSend(t, sender, receiver, "queued")
	h.server.Close()
	testnet.WaitFor(t, "the node to hang up", receiver.current.Load().settled.Load)
	mustReceive(t, sender, receiver, "queued")
	if _, err := receiver.Recv(patient(t), endpoint.Payload{}, 0); !errors.Is(err, syscall.ENETDOWN) {
		t.Errorf("the next receive gave %v", err)
	}
}

// scribble overwrites a random selection of a ring's words and first records.
func scribble(memory []byte, random *rand.Rand) {
	for i := 0; i < shm.DirectSize-shm.DirectRingSize+4096; i += 8 {
		if random.IntN(3) == 0 {
			binary.NativeEndian.PutUint64(memory[i:], random.Uint64()>>random.IntN(64))
		}
	}
}

func TestScribblingOnADirectRingHarmsOnlyThatPair(t *testing.T) {
	t.Parallel()
	h, random := newHost(t), testnet.Rand(t)
	bystander, receiver := h.dial(t), h.dial(t)
	for range 20 {
		p := h.dial(t)
		goDirect(t, bystander, receiver)
		ring := goDirect(t, p, receiver)
		mustSend(t, p, receiver, "")
		scribble(ring.Memory, random)
		check(t, p.Send(patient(t), datagram(receiver, nil, endpoint.Notify)))
		check(t, bystander.Send(patient(t), datagram(receiver, nil, endpoint.Notify)))
		mustSend(t, bystander, receiver, "")
		_, err := p.Close()
		check(t, err)
		for heard, empty := 0, false; heard < 2 || !empty; {
			r, err := receiver.Recv(patient(t), endpoint.Payload{}, endpoint.DontWait)
			if empty = errors.Is(err, endpoint.ErrEmpty); r.From == bystander.Addr() {
				heard++
			} else if !empty && r.From != p.Addr() {
				t.Fatalf("received from %v, %v", r.From, err)
			}
		}
	}
}

func TestReceiverCannotKeepARingForItsPortsNextOwner(t *testing.T) {
	h := newHost(t)
	sender, receiver := h.dial(t), h.dial(t)
	ring := goDirect(t, sender, receiver)
	// The lock keeps the sender from hearing that the ring has ended.
	sender.sendMu.Lock()
	defer sender.sendMu.Unlock()
	_, err := receiver.Close()
	check(t, err)
	if ring.Shared.Head.And(^uint64(shm.DirectClosed)); permittedLocked(sender, receiver) != nil {
		t.Error("the sender would still use the ring")
	}
}

func TestDirectRingsAreBoundedAndEndWhenIdle(t *testing.T) {
	h := newHost(t)
	h.server.Direct.Limit = 3
	small, large, senders := h.dial(t), h.dial(t), []*Port{h.dial(t), h.dial(t), h.dial(t)}
	check(t, small.Set(endpoint.ReadBuffer, 3*shm.DirectRingSize))
	before := resources()
	goDirect(t, senders[0], small)
	converse(t, senders[1], small, 8*direct.AskSoon)
	goDirect(t, senders[0], large)
	goDirect(t, senders[1], large)
	if converse(t, senders[2], large, 8*direct.AskSoon); h.counter("attach_direct_opened") != 3 {
		t.Errorf("%d rings were opened", h.counter("attach_direct_opened"))
	}
	mustSend(t, senders[0], small, "kept")
	testnet.WaitFor(t, "the empty rings to go", func() bool { return h.server.Direct.Expire() == 1 })
	mustReceive(t, senders[0], small, "kept")
	testnet.WaitFor(t, "mappings and descriptors to be freed", func() bool { h.server.Direct.Expire(); return within(before) })
	goDirect(t, senders[2], large)
}
