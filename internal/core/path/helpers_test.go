package path

import (
	"bytes"
	"io"
	"math"
	"net/netip"
	"slices"
	"testing"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/account"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/presence"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/protocol/gords"
	"github.com/gords/gords/internal/core/protocol/linux"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

const port = 4000

// pipe is one end of a stream in memory.
type pipe struct {
	transport.Link
	far      *pipe
	unread   bytes.Buffer
	capacity int
	// held hides what is unread, and ended lets no more come.
	held, ended bool
	unmeasured  bool
	lost        bool // what is unread has not even reached the host
	// onWrite, if it is set, is called in each write.
	onWrite func()
}

func (p *pipe) Read(bufs [][]byte) (got int, err error) {
	if p.held {
		return 0, nil
	}
	if p.ended && p.unread.Len() == 0 {
		return 0, io.EOF
	}
	for _, buf := range bufs {
		got += copy(buf, p.unread.Next(len(buf)))
	}
	return got, nil
}

func (p *pipe) Write(bufs [][]byte) (written int, err error) {
	if p.onWrite != nil {
		p.onWrite()
	}
	if p.far.ended {
		return 0, io.ErrClosedPipe
	}
	for _, buf := range bufs {
		n, _ := p.far.unread.Write(buf[:min(len(buf), p.far.capacity-p.far.unread.Len())])
		written += n
		if n < len(buf) {
			return written, transport.ErrFull
		}
	}
	return written, nil
}

func (*pipe) Peer() netip.Addr { return netip.Addr{} }

func (p *pipe) Shutdown() { p.far.ended = true }

func (p *pipe) Seal() { p.ended, p.far.ended = true, true }

func (p *pipe) Close() error {
	p.Seal()
	return nil
}

func (p *pipe) State() (s transport.LinkState) {
	s.Measured = !p.unmeasured
	if p.far.lost {
		s.Unconfirmed = p.far.unread.Len()
	}
	return s
}

type task struct {
	worker             shard.Worker
	now                *time.Duration
	scheduled, delayed bool
	timerAt            time.Duration
	interest           transport.Interest
}

func (t *task) Schedule()                     { t.scheduled = true }
func (t *task) ScheduleAfter(d time.Duration) { t.timerAt = *t.now + d }
func (t *task) Delay()                        { t.delayed = true }
func (*task) MarkReady()                      {}
func (*task) Waits() uint32                   { return 0 }
func (*task) ExpectAnswer(time.Duration)      {}
func (*task) ReadInPassing()                  {}

func (t *task) Watch(_ transport.Link, interest transport.Interest) error {
	t.interest = interest
	return nil
}

// host is a node with one socket, and one path to the other host.
type host struct {
	*Path
	env       Env
	presence  presence.Presence
	abandoned *Abandoned
	multipath linux.Multipath
	account   account.Account
	inbox     *inbox.Inbox
	flow      *Flow
	pipe      *pipe
}

func (*host) Changed() {}

func (h *host) Presence() *presence.Presence { return &h.presence }

func (h *host) Abandoned() *Abandoned { return h.abandoned }

func (h *host) counter(name string) uint64 { return h.env.Counters.Snapshot()[name] }

// pair is two hosts that one goroutine drives.
type pair struct {
	t     *testing.T
	a, b  *host
	now   time.Duration
	tasks []*task
	jobs  []func()
	buf   []byte
}

var addrA, addrB = netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("192.0.2.2")

func newPair(t *testing.T) *pair {
	w := &pair{t: t, now: time.Second, buf: make([]byte, 256<<10)}
	w.a, w.b = w.newHost(addrA, addrB, 1), w.newHost(addrB, addrA, 2)
	return w
}

func (w *pair) newHost(addr, peer netip.Addr, incarnation uint64) *host {
	counters := new(stats.Counters)
	h := &host{abandoned: new(Abandoned), env: Env{
		Addr: addr, Offer: gords.Offer, PeerTimeout: 10 * time.Second, Inboxes: new(inbox.Table), Regions: lease.NewRegions(mr.Config{}),
		Counters: counters, Log: &stats.Log{Logger: zap.NewNop(), Counters: counters},
		Now: func() time.Duration { return w.now },
		Go:  func(job func()) { w.jobs = append(w.jobs, job) },
		NewTask: func(worker shard.Worker) Task {
			w.tasks = append(w.tasks, &task{worker: worker, now: &w.now})
			return w.tasks[len(w.tasks)-1]
		},
	}}
	h.env.Inboxes.Changed = h.env.MapChanged
	h.inbox = inbox.New(port, 4<<20, h.env.Inboxes, counters)
	h.env.Inboxes.Set(port, h.inbox)
	h.account.Counters = counters
	h.account.Limit.Store(64 << 20)
	h.Path = New(&h.env, h, address.Peer{Node: address.Node{IP: peer}}, Key{}, incarnation)
	h.flow = NewFlow(&h.account, port, address.Socket{IP: peer, Port: port}, 0)
	h.Add(h.flow)
	return h
}

// A speaker chooses the protocol of a host's link, given the peer's greeting.
type speaker func(*host, *wire.Header) protocol.Protocol

func asGords(_ *host, hello *wire.Header) protocol.Protocol {
	return gords.Protocol{Agreement: ext.Agreement{Features: gords.Offer.Features}, Incarnation: hello.Seq}
}

func asLinux(h *host, _ *wire.Header) protocol.Protocol {
	return linux.Protocol{Multipath: &h.multipath}
}

func eachProtocol(t *testing.T, test func(*pair, speaker)) {
	t.Run("gords", func(t *testing.T) { test(newPair(t), asGords) })
	t.Run("linux", func(t *testing.T) { test(newPair(t), asLinux) })
}

// connect has a dial b.
func (w *pair) connect(choose speaker) *pair {
	a, b := w.a, w.b
	a.pipe, b.pipe = &pipe{capacity: math.MaxInt}, &pipe{capacity: math.MaxInt}
	a.pipe.far, b.pipe.far = b.pipe, a.pipe
	adopt := func(h *host, g *Greeting) {
		g.Link, g.Closed = h.pipe, func() {}
		g.Header.Parse(g.Frame)
		g.Protocol = choose(h, &g.Header)
		h.Adopt(g)
		h.Start()
	}
	hello, version := a.Hello()
	adopt(b, &Greeting{Frame: hello})
	b.Write()
	adopt(a, &Greeting{Frame: slices.Clone(a.pipe.unread.Next(wire.HeaderLen + cong.Size)), Dialed: true, MapVersion: version})
	w.pass(time.Millisecond)
	return w
}

// pass runs all that becomes due within d, a millisecond at a time.
func (w *pair) pass(d time.Duration) {
	for end := w.now + d; w.now < end; w.now += time.Millisecond {
		for w.step() {
		}
		for _, t := range w.tasks {
			if t.delayed {
				t.delayed = false
				t.worker.Delayed()
			}
		}
	}
}

func (w *pair) step() (busy bool) {
	jobs := w.jobs
	w.jobs = nil
	for _, job := range jobs {
		job()
	}
	for _, t := range w.tasks {
		if t.timerAt != 0 && t.timerAt <= w.now {
			t.timerAt, t.scheduled = 0, true
		}
		if t.scheduled {
			t.scheduled, busy = false, true
			t.worker.Write()
		}
	}
	for _, h := range []*host{w.a, w.b} {
		hasRoom := h.pipe != nil && h.pipe.far.unread.Len() < h.pipe.far.capacity
		got := h.Read(w.buf, hasRoom)
		busy = busy || got > 0
	}
	return busy || len(w.jobs) > 0 || slices.ContainsFunc(w.tasks, func(t *task) bool { return t.scheduled })
}

func (w *pair) settle() { w.pass(50 * time.Millisecond) }

// tick advances the slow clock of the given hosts.
func (w *pair) tick(count int, hosts ...*host) {
	for range count {
		for _, h := range hosts {
			h.env.Ticks.Add(1)
			h.Tick()
		}
		w.pass(2 * time.Millisecond)
	}
}

func payload(id, size int) []byte { return bytes.Repeat([]byte{byte(id)}, size) }

func (w *pair) must(err error) {
	w.t.Helper()
	if err != nil {
		w.t.Fatal(err)
	}
}

func (w *pair) send(f *Flow, data []byte) {
	w.t.Helper()
	sent := f.SendPlain(data)
	if !sent {
		w.must(f.Send(&endpoint.Outgoing{Payload: endpoint.Payload{Data: data}}, sendq.Ticket{}, Mode{}))
	}
}

// expect reads the next datagram of h, giving it time to come.
func (w *pair) expect(h *host, want []byte) {
	w.t.Helper()
	w.pass(2 * time.Millisecond)
	var r endpoint.Receipt
	buf := make([]byte, len(want))
	taken, _ := h.inbox.Take(&endpoint.Payload{Data: buf}, false, false, &r)
	if !taken || r.Size != len(want) || !bytes.Equal(buf, want) {
		w.t.Fatalf("got a datagram: %t, of %d bytes %.4x; want %d bytes %.4x", taken, r.Size, buf, len(want), want)
	}
}

// expectEnd checks that h has nothing more to read, and that all of a's datagrams have their fate.
func (w *pair) expectEnd(h *host, failed ...endpoint.Status) {
	w.t.Helper()
	w.settle()
	if taken, _ := h.inbox.Take(new(endpoint.Payload), false, false, new(endpoint.Receipt)); taken {
		w.t.Error("one more datagram came")
	}
	failures := w.a.account.TakeFailures()
	var got []endpoint.Status
	for _, f := range failures {
		got = append(got, f.Status)
	}
	if left := w.a.account.Unacknowledged(); left != 0 || !slices.Equal(got, failed) {
		w.t.Errorf("%d bytes are unacknowledged and the failures are %v, want none and %v", left, got, failed)
	}
}
