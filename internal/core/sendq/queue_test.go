package sendq

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/mr"
)

var (
	current    = Rules{Window: 10_000, Grants: true, Fragments: true, OwnerRDMA: true}
	onlyDevice = Rules{Device: true}
)

// fixture is a queue with a link, and the owner of its flows.
type fixture struct {
	Queue
	t     *testing.T
	now   time.Duration
	fates []endpoint.Status // one for each datagram
}

func newFixture(t *testing.T, d Rules) *fixture {
	x := &fixture{t: t, now: time.Second}
	x.Init(0, new(stats.Counters))
	x.Link(d, 0)
	return x
}

func (x *fixture) Settled(e *Entry, status endpoint.Status) {
	for range e.Frames {
		x.fates = append(x.fates, status)
	}
}

func (x *fixture) flowTo(port uint16) *Flow {
	f := &Flow{Owner: x, From: 100, To: port}
	x.Add(f)
	return f
}

func (x *fixture) send(f *Flow, size int, t Ticket, op *endpoint.Transfer) {
	frame := f.Alloc(wire.HeaderLen + size)
	(&wire.Header{Len: uint32(size), SrcPort: f.From, DstPort: f.To}).Put(frame.Bytes())
	x.Push(f, frame, t, op)
}

func (x *fixture) sendPlain(f *Flow, sizes ...int) {
	for _, size := range sizes {
		x.send(f, size, Ticket{}, nil)
	}
}

func (x *fixture) sendRun(f *Flow, sizes ...int) {
	var r Run
	x.OpenRun(f, &r, len(sizes)*(wire.HeaderLen+slices.Max(sizes)), 1<<20)
	for _, size := range sizes {
		if !r.Add(make([]byte, size)) {
			x.t.Fatalf("the run has no room for %d bytes", size)
		}
	}
	x.CloseRun(f, &r, 0, 0)
}

func (x *fixture) relink(d Rules, ack uint64) {
	x.Unlink()
	x.Link(d, 0)
	x.Acknowledge(ack)
	x.Sync(0)
}

var opNames = map[wire.Op]string{
	wire.OpWrite: "write", wire.OpWritePiece: "write", wire.OpRead: "read", wire.OpFragment: "fragment", wire.OpRequest: "request",
}

// take describes the frames of at most so many items. A datagram is "number:port/size".
func (x *fixture) take(items int) (frames []string) {
	for it := new(Item); items > 0 && x.Next(x.now, it); items-- {
		if c := it.Control; c.Op != 0 {
			frames = append(frames, fmt.Sprintf("%s %d+%d", opNames[c.Op], c.Offset, c.Length))
		}
		if it.Frames.Block == nil {
			continue
		}
		for data := it.Frames.Bytes(); len(data) > 0; data = data[wire.HeaderLen+wire.PayloadLen(data):] {
			var h wire.Header
			h.Parse(data)
			if it.Plain {
				frames = append(frames, fmt.Sprintf("%d:%d/%d", h.Seq, h.DstPort, int(h.Len)-it.Skip))
			} else {
				frames = append(frames, "resume")
			}
		}
	}
	return frames
}

func (x *fixture) expectFrames(want ...string) {
	x.t.Helper()
	if got := x.take(100); !slices.Equal(got, want) {
		x.t.Fatalf("the link got %q, want %q", got, want)
	}
}

func (x *fixture) expectFates(want ...endpoint.Status) {
	x.t.Helper()
	if !slices.Equal(x.fates, want) {
		x.t.Fatalf("the fates are %v, want %v", x.fates, want)
	}
	x.fates = nil
}

func TestFlowsShareByBytes(t *testing.T) {
	x := newFixture(t, current)
	x.sendPlain(x.flowTo(2), slices.Repeat([]int{200 << 10}, 20)...)
	x.sendPlain(x.flowTo(3), slices.Repeat([]int{1 << 10}, 4000)...)
	var given [4]int
	for it := new(Item); given[2] < 3<<20 && x.Next(x.now, it); {
		var h wire.Header
		h.Parse(it.Frames.Bytes())
		given[h.DstPort] += it.Frames.Len()
		if lead := given[2] - given[3]; max(lead, -lead) > 200<<10+Piece {
			t.Fatalf("the flows have been given %d and %d bytes", given[2], given[3])
		}
	}
	if given[2] < 3<<20 {
		t.Fatalf("the queue ran dry after %v bytes", given[2:])
	}
}

func TestVerdictsAndAcknowledgementsSplitARun(t *testing.T) {
	x := newFixture(t, current)
	x.sendRun(x.flowTo(2), 1, 2, 3, 4, 5)
	x.expectFrames("1:2/1", "2:2/2", "3:2/3", "4:2/4", "5:2/5")
	x.Judge(sequence.Verdict{First: 2, Last: 2, Reason: sequence.Refused})
	x.Acknowledge(3)
	x.expectFates(endpoint.Delivered, endpoint.Refused, endpoint.Delivered)
	x.relink(current, 3)
	x.expectFrames("4:2/4", "5:2/5")
}

func TestDeferredDatagramsGoAgainInOrder(t *testing.T) {
	x := newFixture(t, current)
	full, other := x.flowTo(2), x.flowTo(3)
	x.sendPlain(full, 1, 2)
	x.expectFrames("1:2/1", "2:2/2")
	x.sendPlain(full, 3)
	x.sendPlain(other, 4)
	x.Congestion.Set(2, true)
	x.Judge(sequence.Verdict{First: 1, Last: 2, Reason: sequence.Deferred})
	x.Acknowledge(2)
	x.expectFrames("resume", "request 0+150", "4:3/4")
	x.Grant(wire.Control{Value: 100, Port: 2, Length: 150})
	x.expectFrames("5:2/1", "6:2/2", "7:2/3", "request 0+0")
	x.expectFates()
}

func TestOnlyWhatHasNotLeftExpires(t *testing.T) {
	x := newFixture(t, current)
	f, soon, late := x.flowTo(2), 2*time.Second, 3*time.Second
	x.send(f, 1, Ticket{Expiry: soon}, nil)
	x.expectFrames("1:2/1")
	x.send(f, 2, Ticket{Expiry: late}, nil)
	x.send(f, 3, Ticket{Expiry: soon}, nil)
	x.sendPlain(f, 4)
	if next := x.Expire(soon); next != late {
		t.Errorf("the next expiry is at %v, want %v", next, late)
	}
	x.expectFates(endpoint.Expired)
	x.relink(current, 0)
	x.expectFrames("1:2/1", "2:2/2", "3:2/4")
}

func TestCongestedPortGetsOnlyWhatItGrants(t *testing.T) {
	x := newFixture(t, current)
	x.Congestion.Set(2, true)
	x.sendPlain(x.flowTo(2), 52, 152)
	x.sendPlain(x.flowTo(3), 1)
	x.expectFrames("request 0+300", "1:3/1")
	x.relink(current, 1)
	x.expectFrames("request 0+300")
	x.Grant(wire.Control{Value: 100, Port: 2, Length: 100})
	x.expectFrames("2:2/52", "request 0+200")
	x.Grant(wire.Control{Value: 100, Port: 2, Length: 200})
	x.expectFrames("3:2/152", "request 0+0")
}

func TestLargeDatagramMakesWayForSmallOnes(t *testing.T) {
	for _, c := range []struct {
		Rules
		want []string
	}{
		{current, []string{"fragment 0+65536", "5:3/1", "fragment 65536+65536", "6:2/18928"}},
		{onlyDevice, []string{"5:2/150000", "6:3/1"}},
	} {
		x := newFixture(t, c.Rules)
		bulk, small := x.flowTo(2), x.flowTo(3)
		for range 2 {
			x.Acknowledge(x.Handed())
			x.sendPlain(bulk, 20<<10)
			x.sendPlain(small, 1)
			x.take(100)
		}
		x.sendPlain(bulk, 150000)
		x.sendPlain(small, 1)
		x.expectFrames(c.want...)
	}
}

func transfer(op mr.Access, size int) *endpoint.Transfer {
	return &endpoint.Transfer{Op: op, Cookie: 1, Local: [][]byte{make([]byte, size)}}
}

func TestWriteGoesOnFromTheLastPieceThatArrived(t *testing.T) {
	x := newFixture(t, current)
	x.send(x.flowTo(2), 1, Ticket{}, transfer(mr.RemoteWrite, 2*wire.MaxPayload+5))
	x.expectFrames("write 0+1048576", "write 1048576+1048576", "write 2097152+5", "3:2/1")
	x.Unlink()
	x.Link(current, 0)
	x.expectFrames() // it may all have arrived
	x.Acknowledge(1)
	x.Sync(0)
	x.expectFrames("write 1048576+1048576", "write 2097152+5", "5:2/1")
	x.relink(current, 5)
	x.expectFrames()
	x.expectFates(endpoint.Delivered)
}

func TestDatagramWaitsForItsRead(t *testing.T) {
	x := newFixture(t, current)
	x.send(x.flowTo(2), 1, Ticket{}, transfer(mr.RemoteRead, 10))
	x.expectFrames("read 0+10")
	x.relink(current, 0)
	x.expectFrames("read 0+10")
	x.Complete(2, Moved)
	x.expectFrames("3:2/1")
}

func TestADeviceAloneGetsNoReplayOrLargeOperation(t *testing.T) {
	x := newFixture(t, onlyDevice)
	f := x.flowTo(2)
	x.send(f, 1, Ticket{}, transfer(mr.RemoteWrite, wire.MaxPayload+1))
	x.send(f, 2, Ticket{}, transfer(mr.RemoteWrite, 10))
	x.sendPlain(f, 3)
	x.expectFrames("2:2/2", "3:2/3")
	x.relink(onlyDevice, 0)
	x.expectFrames("3:2/3")
	x.expectFates(endpoint.KernelLimit, endpoint.Dropped)
}

func TestRestartFailsOnlyWhatHasLeft(t *testing.T) {
	x := newFixture(t, current)
	x.sendPlain(x.flowTo(2), 1, 2)
	x.take(1)
	x.Unlink()
	x.Restart()
	x.Link(current, 0)
	x.expectFates(endpoint.PeerRestarted)
	x.expectFrames("2:2/2")
}

func TestWithdrawnDatagramIsNotSentAgain(t *testing.T) {
	x := newFixture(t, current)
	canceled := x.flowTo(2)
	x.sendPlain(canceled, 1)
	x.sendPlain(x.flowTo(3), 2)
	x.expectFrames("1:2/1", "2:3/2")
	x.Withdraw(canceled, endpoint.Canceled, func(*Entry) bool { return true })
	x.relink(current, 0)
	x.expectFrames("2:3/2")
	x.Acknowledge(2)
	x.expectFates(endpoint.Canceled, endpoint.Delivered)
}

func TestMovedFlowSharesNoMemoryWithItsLastQueue(t *testing.T) {
	from, to := newFixture(t, current), newFixture(t, current)
	from.sendPlain(from.flowTo(1), 10)
	withdrawn, moving := from.flowTo(2), from.flowTo(3)
	from.sendPlain(withdrawn, 20)
	from.expectFrames("1:1/10", "2:2/20")
	from.Withdraw(withdrawn, endpoint.Canceled, func(*Entry) bool { return true })
	from.sendPlain(moving, 30, 40) // in the memory that the second slot still names
	from.Remove(moving)
	to.Add(moving)
	if from.flight.At(1).entry == moving.head {
		t.Error("a slot of the last queue names an entry of the next")
	}
	to.expectFrames("1:3/30", "2:3/40")
}

func TestDeviceDoesNotOvertakeWhatTheOwnerWasAskedFor(t *testing.T) {
	const domain = 3
	for op, finish := range map[mr.Access]func(*fixture){
		mr.RemoteWrite: func(x *fixture) { x.Acknowledge(1) },
		mr.RemoteRead:  func(x *fixture) { x.Complete(1, Moved) },
	} {
		x := newFixture(t, Rules{Device: true, OwnerRDMA: true})
		first, second := transfer(op, 10), transfer(mr.RemoteWrite, 10)
		first.Cookie, second.Cookie = domain<<60, domain<<60
		x.Sync(0)
		x.send(x.flowTo(2), 0, Ticket{}, first)
		x.take(100)
		x.Sync(domain)
		x.send(x.flowTo(3), 0, Ticket{}, second)
		var it Item
		if x.Next(x.now, &it) {
			t.Fatalf("after operation %d, the link got %+v too soon", op, it)
		}
		finish(x)
		for x.Next(x.now, &it) && it.Post == nil {
		}
		if it.Post == nil {
			t.Errorf("after operation %d, the device got nothing", op)
		}
	}
}

func TestOperationWithNoDatagramWaitsForThoseThatMayBeDeferred(t *testing.T) {
	silent := transfer(mr.RemoteWrite, 10)
	silent.Silent = true
	for name, push := range map[string]func(*fixture, *Flow){
		"atomic":       func(x *fixture, f *Flow) { x.send(f, wire.OperandsLen, Ticket{Result: new(Result)}, nil) },
		"silent write": func(x *fixture, f *Flow) { x.send(f, 0, Ticket{}, silent) },
	} {
		for _, postpones := range []bool{false, true} {
			rules := current
			rules.Postpones = postpones
			x := newFixture(t, rules)
			f := x.flowTo(2)
			x.sendPlain(f, 1)
			push(x, f)
			push(x, f)
			early := len(x.take(100)) - 1
			if !postpones && !x.MustAsk(0) {
				t.Errorf("%s: the acknowledgement that it waits for is not asked for", name)
			}
			x.Acknowledge(1)
			if late := len(x.take(100)); early+late != 2 || (early == 2) != postpones || early == 1 {
				t.Errorf("%s, owner postpones %t: %d left before the acknowledgement and %d after", name, postpones, early, late)
			}
		}
	}
}

func TestWriteWaitsWithItsDatagramForAGrant(t *testing.T) {
	const domain = 3
	for device, want := range map[bool][]string{false: {"write 0+10", "1:2/52"}, true: {"2:2/52"}} {
		x := newFixture(t, Rules{Grants: true, OwnerRDMA: true, Device: device})
		write, f := transfer(mr.RemoteWrite, 10), x.flowTo(2)
		write.Cookie = domain << 60
		x.Sync(domain)
		x.Congestion.Set(2, true)
		x.send(f, 52, Ticket{Expiry: x.now + 1}, write)
		x.expectFrames("request 0+100")
		x.Expire(x.now + 1)
		x.expectFates(endpoint.Expired)

		x.send(f, 52, Ticket{}, write)
		x.Grant(wire.Control{Value: 100, Port: 2, Length: 100})
		x.expectFrames(append(want, "request 0+0")...)
	}
}

func TestDeviceDoesNotOvertakeAWriteWithAKeyInSoftware(t *testing.T) {
	const domain = 3
	x := newFixture(t, Rules{Device: true, OwnerRDMA: true})
	data, flag, f := transfer(mr.RemoteWrite, 10), transfer(mr.RemoteWrite, 1), x.flowTo(2)
	data.Silent, flag.Cookie = true, domain<<60
	x.Sync(domain)
	x.send(f, 0, Ticket{}, data)
	x.send(f, 0, Ticket{}, flag)
	posts := func() (some bool) {
		for it := new(Item); x.Next(x.now, it); {
			some = some || it.Post != nil
		}
		return some
	}
	if posts() {
		t.Fatal("the device got the second write before the owner had the first")
	}
	x.Acknowledge(1)
	if !posts() {
		t.Error("the device never got the second write")
	}
}

// sendRanges queues a batch of 500, which lie in the given number of regions by turns.
func (x *fixture) sendRanges(op mr.Access, size, regions int) *Batch {
	targets := make([]endpoint.Target, 500)
	for i := range targets {
		targets[i] = endpoint.Target{Cookie: mr.Cookie(1 + i%regions), End: uint64(size)}
	}
	batch := NewBatch(targets, nil)
	x.send(x.flowTo(1), 0, Ticket{Batch: &batch}, &endpoint.Transfer{Op: op, Local: slices.Repeat([][]byte{make([]byte, size)}, 500), Silent: true})
	return &batch
}

func TestReadsStayWithinWhatTheOwnerTakes(t *testing.T) {
	many := current
	many.Ranges = true
	for _, c := range []struct {
		rules               Rules
		size, regions, want int
	}{
		{current, 4096, 1, fewReads}, {many, 4096, 2, MaxReads - wire.MaxRanges + 1}, {many, 100, 1, MaxReads / 500},
		{many, 100_000, 2, MaxReadBytes / 100_000}, {many, wire.MaxPayload, 1, fewReads},
	} {
		x := newFixture(t, c.rules)
		for range 12 {
			x.sendRanges(mr.RemoteRead, c.size, c.regions)
		}
		if got := len(x.take(2 * MaxReads)); got != c.want {
			t.Errorf("%d reads of %d bytes have left, want %d", got, c.size, c.want)
		}
		for id := range c.want / 4 {
			x.Complete(uint64(1+id), Moved)
		}
		if got := len(x.take(2 * MaxReads)); got != c.want/4 {
			t.Errorf("%d reads of %d bytes have followed %d replies", got, c.size, c.want/4)
		}
	}
}

func TestRangesOfOneRegionShareAPiece(t *testing.T) {
	rules := current
	rules.Ranges = true
	for _, op := range []mr.Access{mr.RemoteRead, mr.RemoteWrite} {
		x := newFixture(t, rules)
		batch := x.sendRanges(op, 4096, 1)
		if got := len(x.take(1000)); got != 2 {
			t.Fatalf("500 ranges of 4 KiB took %d pieces, want 2", got)
		}
		if op == mr.RemoteRead {
			x.RefuseRead(2, 7)
		} else {
			x.Judge(sequence.Verdict{First: 2, Last: 2, Reason: sequence.Answered, Value: 7})
			x.Acknowledge(2)
		}
		if want := wire.MaxPayload/4096 + 7; batch.Refused != want {
			t.Errorf("range %d is at fault, want %d", batch.Refused, want)
		}
	}
}
