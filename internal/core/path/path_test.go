package path

import (
	"bytes"
	"encoding/binary"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/mr"
)

var sizes = []int{0, 1, 64, 8192, 70_000, 3, wire.MaxPayload, wire.MaxPayload, 5}

func TestDatagramsArriveWholeAndInOrderThroughANarrowLink(t *testing.T) {
	eachProtocol(t, func(w *pair, choose speaker) {
		w.send(w.a.flow, payload(9, 9))
		w.connect(choose)
		w.b.pipe.capacity = 1000
		for id, size := range sizes {
			w.send(w.a.flow, payload(id, size))
		}
		w.expect(w.b, payload(9, 9))
		for id, size := range sizes {
			w.expect(w.b, payload(id, size))
		}
		w.expectEnd(w.b)
	})
}

func TestABlockedWriteWaitsForSpace(t *testing.T) {
	w := newPair(t).connect(asGords)
	w.b.pipe.capacity, w.b.pipe.held = 100, true
	w.send(w.a.flow, payload(1, 1000))
	w.settle()
	if state, watched := w.a.link.writer.state, w.tasks[0].interest; state != blocked || watched&transport.Writable == 0 {
		t.Errorf("the writer is in state %d, and watched for %b", state, watched)
	}
	w.b.pipe.held = false
	w.expect(w.b, payload(1, 1000))
	if state, watched := w.a.link.writer.state, w.tasks[0].interest; state != idle || watched != transport.Readable {
		t.Errorf("afterwards the writer is in state %d, and watched for %b", state, watched)
	}
}

func TestWhatIsUnacknowledgedGoesAgainAndArrivesOnce(t *testing.T) {
	eachProtocol(t, func(w *pair, choose speaker) {
		w.connect(choose)
		w.a.pipe.held = true
		w.send(w.a.flow, payload(1, 10))
		w.expect(w.b, payload(1, 10))
		w.a.Drop(ErrReset)
		w.send(w.a.flow, payload(2, 10))
		w.settle()
		if s := w.a.Status(); s.State != Down || !s.Wanted || !errors.Is(s.DropReason, ErrReset) {
			w.t.Fatalf("after a reset the status is %+v", s)
		}
		w.connect(choose)
		w.expect(w.b, payload(2, 10))
		w.expectEnd(w.b)
	})
}

func TestRestartFailsWhatHadLeft(t *testing.T) {
	w := newPair(t).connect(asGords)
	w.b.pipe.held = true
	w.send(w.a.flow, payload(1, 10))
	w.settle()
	w.a.Replace()
	w.settle()
	w.send(w.a.flow, payload(2, 10))
	w.b = w.newHost(addrB, addrA, 3)
	w.connect(asGords)
	w.expect(w.b, payload(2, 10))
	w.expectEnd(w.b, endpoint.PeerRestarted)
}

func TestAnUnboundPortRefuses(t *testing.T) {
	w := newPair(t).connect(asGords)
	f := NewFlow(&w.a.account, port, address.Socket{IP: addrB, Port: port + 1}, 0)
	w.a.Add(f)
	w.send(f, nil)
	w.expectEnd(w.b, endpoint.Refused)
}

func TestAPingIsAnswered(t *testing.T) {
	eachProtocol(t, func(w *pair, choose speaker) {
		w.connect(choose)
		f := NewFlow(&w.a.account, port, address.Socket{IP: addrB, Port: wire.PingPort}, 0)
		w.a.Add(f)
		w.a.inbox.ExpectPongs()
		w.send(f, nil)
		w.expect(w.a, nil)
		w.expectEnd(w.a)
	})
}

// flood sends b more than its hard limit before its map can come back.
func (w *pair) flood() (count, size int) {
	count, size = 30, 100_000
	w.b.inbox.SetLimit(1)
	w.a.pipe.held = true
	for id := range count {
		w.send(w.a.flow, payload(id, size))
	}
	w.settle()
	return count, size
}

func TestAFullSocketHoldsBackItsSenderAndLosesNothing(t *testing.T) {
	eachProtocol(t, func(w *pair, choose speaker) {
		count, size := w.connect(choose).flood()
		w.a.pipe.held = false
		w.settle()
		if w.b.counter("recv_deferred")+w.b.counter("recv_link_paused") == 0 {
			w.t.Error("the hard limit did not act")
		}
		if _, err := w.a.flow.Allowance(1, Mode{}); !errors.Is(err, endpoint.ErrCongested) {
			w.t.Errorf("a further send got %v", err)
		}
		for id := range count {
			w.expect(w.b, payload(id, size))
		}
		w.expectEnd(w.b)
	})
}

func TestAnAtomicDoesNotOvertakeDeferredDatagrams(t *testing.T) {
	w := newPair(t).connect(asGords)
	word := make([]byte, 8)
	count, size := w.flood()
	result := w.add(w.a.flow, w.register(w.b, word), 7)
	w.settle()
	w.a.pipe.held = false
	w.settle()
	if got := binary.NativeEndian.Uint64(word); got != 0 {
		t.Fatalf("the word is %d while earlier datagrams are deferred", got)
	}
	for id := range count {
		w.expect(w.b, payload(id, size))
	}
	w.expectEnd(w.b)
	if got := binary.NativeEndian.Uint64(word); got != 7 || result.Old != 0 {
		t.Errorf("the word went from %d to %d", result.Old, got)
	}
}

func TestAKernelsLinkIsReadToItsEndBeforeItIsDropped(t *testing.T) {
	w := newPair(t).connect(asLinux)
	count, size := w.flood()
	w.b.Drop(ErrReset)
	w.settle()
	if s := w.b.Status(); s.State != Down || !errors.Is(s.DropReason, ErrReset) {
		t.Errorf("the status is %+v", s)
	}
	for id := range count {
		w.expect(w.b, payload(id, size))
	}
}

func TestOnlyAMeasuredStreamConfirmsWithoutPongs(t *testing.T) {
	for _, unmeasured := range []bool{false, true} {
		w := newPair(t).connect(asLinux)
		w.b.pipe.held, w.a.pipe.unmeasured = true, unmeasured
		w.send(w.a.flow, payload(1, 10))
		w.settle()
		w.tick(TicksPerTimeout/2, w.a)
		if left := w.a.account.Unacknowledged(); (left > 0) != unmeasured {
			t.Errorf("unmeasured %t: %d bytes are unacknowledged", unmeasured, left)
		}
	}
}

func TestHeartbeatsKeepALinkAndSilenceEndsIt(t *testing.T) {
	w := newPair(t).connect(asGords)
	w.tick(3*TicksPerTimeout, w.a, w.b)
	if s := w.a.Status(); s.State != Up {
		t.Fatalf("an idle link ended: %v", s.DropReason)
	}
	w.b.pipe.held = true
	w.tick(TicksPerTimeout+1, w.a)
	if s := w.a.Status(); !errors.Is(s.DropReason, ErrSilent) {
		t.Errorf("a silent link has the status %+v", s)
	}
}

func TestADoubtedLinkMustAnswer(t *testing.T) {
	for _, deaf := range []bool{false, true} {
		w := newPair(t).connect(asGords)
		w.b.pipe.held = deaf
		w.a.Doubt()
		w.pass(1100 * time.Millisecond)
		w.a.Doubt()
		if s := w.a.Status(); errors.Is(s.DropReason, errDisowned) != deaf {
			t.Errorf("deaf %t: the status is %+v", deaf, s)
		}
	}
}

func TestStopAcknowledgesAndSaysFarewell(t *testing.T) {
	w := newPair(t).connect(asGords)
	w.send(w.a.flow, payload(1, 10))
	w.a.Write()
	w.b.Read(w.buf, false)
	w.b.Stop()
	w.expect(w.b, payload(1, 10))
	w.expectEnd(w.b)
	if s := w.a.Status(); s.State != Down || !errors.Is(s.DropReason, ErrPeerStopped) {
		t.Errorf("the status is %+v", s)
	}
}

func TestViolationsEndTheLink(t *testing.T) {
	for want, h := range map[string]wire.Header{
		"over the limit":  {Seq: 1, Len: wire.MaxPayload + 1},
		"never sent":      {Seq: 1, Ack: 1 << 62},
		"do not end":      {Seq: 1, Len: 5, Flags: wire.FlagTail},
		"does not fit":    (&wire.Control{Op: wire.OpFragment, Value: 10, Offset: 5, Length: 1}).Header(),
		"did not ask":     (&wire.Control{Op: wire.OpReadReply, Seq: 5, Length: 1}).Header(),
		"address 0 of 17": (&wire.Control{Op: wire.OpAddress, Length: wire.MaxAddresses + 1}).Header(),
		"address 1 of 2":  (&wire.Control{Op: wire.OpAddress, Offset: 1, Length: 2}).Header(),
		"claims 0 bytes":  {Len: 1, Flags: wire.FlagMap, Ext: (&wire.Control{Op: wire.OpWrite}).Header().Ext},
	} {
		w := newPair(t).connect(asGords)
		w.b.pipe.unread.Write(h.Append(nil))
		w.settle()
		if s := w.b.Status(); s.State != Down || !strings.Contains(s.DropReason.Error(), want) {
			t.Errorf("the status is %+v, want a reason with %q", s, want)
		}
	}
}

func TestOnlyWhatWaitsExpires(t *testing.T) {
	w := newPair(t)
	for _, wait := range []time.Duration{10 * time.Millisecond, time.Hour} {
		w.must(w.a.flow.Send(new(endpoint.Outgoing), sendq.Ticket{Expiry: w.now + wait}, Mode{}))
	}
	w.settle()
	w.connect(asGords).expect(w.b, nil)
	w.expectEnd(w.b, endpoint.Expired)
}

func TestAnIdleFlowRetiresAndABusyOneIsWithdrawn(t *testing.T) {
	w := newPair(t)
	w.send(w.a.flow, nil)
	w.a.env.Ticks.Add(idleTicks + 1)
	if w.a.flow.Tick() {
		t.Error("a flow retired with a datagram in it")
	}
	w.a.flow.Withdraw(endpoint.Canceled, nil)
	w.expectEnd(w.b, endpoint.Canceled)
	retired := w.a.flow.Tick()
	if err := w.a.flow.Send(new(endpoint.Outgoing), sendq.Ticket{}, Mode{}); !retired || !errors.Is(err, ErrRetired) {
		t.Errorf("retired %t, and a send got %v", retired, err)
	}
}

func (w *pair) register(owner *host, memory []byte) mr.Cookie {
	w.t.Helper()
	cookie, err := owner.env.Regions.Table.Register(port, memory, mr.RemoteRead|mr.RemoteWrite|mr.RemoteAtomic, false)
	w.must(err)
	return cookie
}

func (w *pair) add(f *Flow, cookie mr.Cookie, operand uint64) *sendq.Result {
	w.t.Helper()
	result := &sendq.Result{Atomic: endpoint.Atomic{Cookie: cookie, Operand: operand}, Done: func(status endpoint.Status) {
		if status != endpoint.Delivered {
			w.t.Errorf("an addition ended with status %d", status)
		}
	}}
	w.must(f.Send(new(endpoint.Outgoing), sendq.Ticket{Result: result}, Mode{}))
	return result
}

func TestOperationsOnARegion(t *testing.T) {
	for _, local := range []bool{false, true} {
		w := newPair(t).connect(asGords)
		owner, f := w.b, w.a.flow
		if local {
			owner, f = w.a, NewFlow(&w.a.account, port, address.Socket{IP: addrA, Port: port}, 0)
			NewLoopback(&w.a.env, address.Node{IP: addrA}).Add(f)
		}
		const size = 2*wire.MaxPayload + 8 // so that it goes in pieces
		region, back := make([]byte, size), make([]byte, size)
		cookie := w.register(owner, region)
		for _, op := range []endpoint.Transfer{
			{Op: mr.RemoteWrite, Local: [][]byte{payload(1, size)}},
			{Op: mr.RemoteRead, Local: [][]byte{back}},
			{Op: mr.RemoteWrite, Local: [][]byte{payload(2, 16)}, Offset: size - 8},
		} {
			op.Cookie = cookie
			w.must(f.Send(&endpoint.Outgoing{Transfer: &op}, sendq.Ticket{}, Mode{}))
		}
		w.add(f, cookie, 1)
		second := w.add(f, cookie, 1)
		w.send(f, payload(3, 3))
		w.expect(owner, nil)
		w.expect(owner, nil)
		w.expect(owner, payload(3, 3))
		w.expectEnd(owner, endpoint.RemoteError)
		if !bytes.Equal(back, payload(1, size)) || !bytes.Equal(region[8:], back[8:]) || second.Old != 0x0101010101010102 {
			t.Errorf("local %t: the wrong bytes moved, or the second addition found %#x", local, second.Old)
		}
	}
}

func TestSmallDatagramsPassALargeOneInFragments(t *testing.T) {
	w := newPair(t).connect(asGords)
	small := NewFlow(&w.a.account, port+1, address.Socket{IP: addrB, Port: port}, 0)
	w.a.Add(small)
	for range 2 { // the path becomes shared
		w.send(w.a.flow, payload(1, 20<<10))
		w.a.Write()
		w.send(small, nil)
		w.expect(w.b, payload(1, 20<<10))
		w.expect(w.b, nil)
	}
	w.must(w.a.flow.Send(&endpoint.Outgoing{Payload: endpoint.Payload{Data: payload(2, 500_000)}, Flags: endpoint.Borrow}, sendq.Ticket{}, Mode{}))
	w.send(small, nil)
	w.expect(w.b, nil)
	w.expect(w.b, payload(2, 500_000))
	w.expectEnd(w.b)
}
