package inbox

import (
	"bytes"
	"net/netip"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/memory/lease"
)

const ownPort, peerPort = 4000, 5000

var peer = &Source{Addr: address.Peer{Node: address.Node{IP: netip.MustParseAddr("192.0.2.1")}}}

func newInbox(limit int) *Inbox {
	table := &Table{Changed: func() {}}
	in := New(ownPort, limit, table, new(stats.Counters))
	table.Set(ownPort, in)
	return in
}

func datagram(data []byte) *Datagram {
	return &Datagram{From: peer, Port: peerPort, Data: data, Size: len(data)}
}

// run returns a datagram whose Data goes on with plain frames for the further payloads.
func run(seq uint64, payloads ...[]byte) *Datagram {
	d := datagram(slices.Clone(payloads[0]))
	d.Seq = seq
	for i, payload := range payloads[1:] {
		h := wire.Header{Seq: seq + uint64(i) + 1, Len: uint32(len(payload)), SrcPort: peerPort, DstPort: ownPort}
		d.Data = append(h.Append(d.Data), payload...)
	}
	return d
}

// take returns the next datagram, or nil.
func take(in *Inbox) []byte {
	var r endpoint.Receipt
	into := endpoint.Payload{Data: make([]byte, 2*buffer.MaxPacked)}
	if taken, _ := in.Take(&into, false, false, &r); !taken {
		return nil
	}
	return into.Data[:r.N]
}

func TestEveryWayOfTakingKeepsOrderBytesAndCongestion(t *testing.T) {
	const limit = 4000
	rapid.Check(t, func(t *rapid.T) {
		in, buf := newInbox(limit), make([]byte, 2*buffer.MaxPacked)
		var queued [][]byte
		var number byte
		congested := false
		took := func(got []byte) {
			if len(queued) == 0 || !bytes.Equal(got, queued[0]) {
				t.Fatalf("took %d bytes that are not the oldest of %d datagrams", len(got), len(queued))
			}
			queued = queued[1:]
		}
		t.Repeat(map[string]func(*rapid.T){
			"deliver": func(t *rapid.T) {
				var payloads [][]byte
				for _, size := range rapid.SliceOfN(rapid.SampledFrom([]int{0, 1, 700, buffer.MaxPacked + 1}), 1, 4).Draw(t, "sizes") {
					number++
					payloads = append(payloads, bytes.Repeat([]byte{number}, size))
				}
				d := run(1, payloads...)
				if in.Deliver(d) == Queued {
					queued = append(queued, payloads[:1+d.More]...)
				}
			},
			"take": func(t *rapid.T) {
				got := take(in)
				if got != nil || len(queued) > 0 {
					took(got)
				}
			},
			"peek": func(t *rapid.T) {
				var r endpoint.Receipt
				taken, _ := in.Take(&endpoint.Payload{}, true, false, &r)
				if taken != (len(queued) > 0) || taken && r.Size != len(queued[0]) {
					t.Fatalf("a peek at %d datagrams gave %v, %+v", len(queued), taken, r)
				}
			},
			"plain": func(*rapid.T) {
				if _, _, size := in.TakePlain(buf); size >= 0 {
					took(buf[:size])
				}
			},
			"runs": func(t *rapid.T) {
				most := rapid.IntRange(0, 5).Draw(t, "most")
				in.TakeRuns(func(r *Arrived) {
					for ; most > 0 && r.Size() >= 0; most-- {
						took(buf[:r.Take(buf)])
					}
				})
			},
			"tick": func(*rapid.T) { in.Tick() },
			"": func(t *rapid.T) {
				var want, listed []int
				unread := 0
				for _, payload := range queued {
					want, unread = append(want, len(payload)), unread+overhead+len(payload)
				}
				congested = unread > limit || congested && 2*unread >= limit
				s := in.State(func(d snapshot.DatagramState) bool {
					listed = append(listed, d.Size)
					return true
				})
				if s.Unread != unread || s.Congested != congested || in.table.congestion.Congested(ownPort) != congested || !slices.Equal(listed, want) {
					t.Fatalf("got %+v with sizes %v; want %d bytes in %v, congested: %v", s, listed, unread, want, congested)
				}
			},
		})
		in.Close()
		if dropped := in.counters.Snapshot()["recv_drop_unread"]; dropped != uint64(len(queued)) || in.Congested() {
			t.Fatalf("Close counted %d of %d unread datagrams; congested: %v", dropped, len(queued), in.Congested())
		}
	})
}

func TestWhatAnInboxDoesNotTake(t *testing.T) {
	in := newInbox(1)
	want := func(what string, d *Datagram, outcome Outcome) {
		t.Helper()
		if judged, got := in.Judge(d), in.Deliver(d); judged != outcome || got != outcome {
			t.Errorf("%s was judged %d and delivered as %d, want %d", what, judged, got, outcome)
		}
	}
	pong := &Datagram{From: peer, Port: wire.PingPort}
	want("a pong with no ping", pong, Ignored)
	in.ExpectPongs()
	want("a pong", pong, Queued)
	in.Connect(address.Socket{IP: peer.Addr.IP, Port: peerPort + 1})
	want("a stranger's datagram", datagram(nil), Refused)
	in.Connect(address.Socket{})
	for range 2 {
		want("a datagram below the hard limit", datagram(make([]byte, wire.MaxPayload)), Queued)
	}
	want("a datagram at the hard limit", datagram(nil), Full)
	want("a forced datagram", &Datagram{From: peer, Port: peerPort, Force: true}, Queued)

	link := new(link)
	if !in.PauseIfFull(link) || link.wakes > 0 {
		t.Error("a link was not paused at the hard limit")
	}
	in.Close()
	want("a datagram after Close", datagram(nil), Refused)
	if link.wakes != 1 {
		t.Errorf("the paused link was woken %d times", link.wakes)
	}
}

// link records what an inbox tells a link, or a waiter.
type link struct {
	wakes, returns int
	grants         []int
}

func (l *link) Wake()                       { l.wakes++ }
func (l *link) Return(*lease.Lease)         { l.returns++ }
func (l *link) Grant(_, _ uint16, size int) { l.grants = append(l.grants, size) }
func (*link) Up() bool                      { return true }

func waitOn(q *wait.Queue) *link {
	l := new(link)
	q.Ticket().Add(&wait.Entry{Waker: l})
	return l
}

func TestAGateHidesAllThatIsBehindIt(t *testing.T) {
	in, gated := newInbox(1000), datagram([]byte("first"))
	gated.Gate = new(Gate)
	in.Deliver(gated)
	in.Deliver(datagram([]byte("second")))
	if got := take(in); got != nil {
		t.Fatalf("took %q through a closed gate", got)
	}
	older, newer := waitOn(&in.Readers), waitOn(&in.Readers)
	in.Open(gated.Gate)
	if older.wakes != 0 || newer.wakes != 1 || string(take(in)) != "first" || older.wakes != 1 || string(take(in)) != "second" {
		t.Errorf("the receivers were woken %d and %d times, or the order is wrong", older.wakes, newer.wakes)
	}
}

func TestAPostedBufferWakesOnlyItsOwner(t *testing.T) {
	in, holder := newInbox(1<<20), new(link)
	into := endpoint.Payload{Data: make([]byte, 2*buffer.MaxPacked)}
	var r endpoint.Receipt
	if _, posted := in.Take(&into, false, true, &r); !posted {
		t.Fatal("the buffer was not posted")
	}
	poster, other := waitOn(&in.Poster), waitOn(&in.Readers)
	if in.Claim(holder, peer, peerPort, len(into.Data)+1) != nil {
		t.Error("a buffer was claimed for a datagram that does not fit")
	}
	d := &Datagram{From: peer, Port: peerPort, Size: len(into.Data), Posted: in.Claim(holder, peer, peerPort, len(into.Data))}
	in.Deliver(d)
	if filled := in.Unpost(&r); !filled || r.N != d.Size || poster.wakes != 1 || other.wakes != 0 || holder.returns != 1 {
		t.Errorf("filled: %v, with %+v; poster %+v, other receiver %+v, link %+v", filled, r, poster, other, holder)
	}

	in.Take(&into, false, true, &r)
	poster = waitOn(&in.Poster)
	in.Deliver(datagram(nil))
	if poster.wakes != 0 || other.wakes != 1 {
		t.Errorf("a small datagram woke the poster %d times and the other receiver %d times", poster.wakes, other.wakes)
	}
	in.PassOn()
	if poster.wakes != 1 || in.Unpost(&r) {
		t.Error("the poster did not hear of a datagram that the other receiver left")
	}
}

func TestGrantsFollowTheReader(t *testing.T) {
	in, sender := newInbox(1000), new(link)
	for range 3 {
		in.Deliver(datagram(make([]byte, 400)))
	}
	take(in) // it reads, and is still congested
	in.Request(sender, peerPort, 300)
	if len(sender.grants) > 0 || in.State(nil).WaitingSenders != 1 {
		t.Fatalf("a congested inbox whose owner reads granted %v", sender.grants)
	}
	take(in)
	take(in)
	in.Request(sender, peerPort, 300)
	if want := []int{300, -1}; !slices.Equal(sender.grants, want) {
		t.Fatalf("the grants were %v, want %v", sender.grants, want)
	}

	for range 3 {
		in.Deliver(datagram(make([]byte, 400)))
	}
	take(in)
	in.Request(sender, peerPort, 200)
	in.Tick()
	in.Tick()
	if want := []int{300, -1, 200}; !slices.Equal(sender.grants, want) {
		t.Errorf("after the owner stopped reading, the grants were %v, want %v", sender.grants, want)
	}
}

// mailbox has room for two datagrams.
type mailbox struct {
	held, read []string
	backlog    bool
}

func (m *mailbox) Put(run *Arrived) {
	for len(m.held) < 2 && run.Size() >= 0 {
		data := make([]byte, run.Size())
		run.Take(data)
		m.held = append(m.held, string(data))
	}
}

func (m *mailbox) Collect() (datagrams, bytes int) {
	for _, data := range m.read {
		datagrams, bytes = datagrams+1, bytes+overhead+len(data)
	}
	m.read = nil
	return datagrams, bytes
}

func (*mailbox) Bypassed() int                 { return 0 }
func (m *mailbox) Deliver(_ int, backlog bool) { m.backlog = backlog }

func TestAMailboxCountsAgainstTheBufferUntilItIsRead(t *testing.T) {
	in, m, neighbour := newInbox(1000), new(mailbox), address.Socket{IP: peer.Addr.IP, Port: peerPort}
	in.Forward(m)
	in.Deliver(run(1, []byte("a"), []byte("b"), []byte("c")))
	if _, now := in.Bypass(neighbour, netip.Addr{}); now || !m.backlog || !slices.Equal(m.held, []string{"a", "b"}) || in.Room() != 1000-3*(overhead+1) {
		t.Fatalf("the mailbox is %+v, with room for %d bytes; may be bypassed: %v", m, in.Room(), now)
	}
	m.held, m.read = nil, m.held
	in.Refill()
	if _, now := in.Bypass(neighbour, netip.Addr{}); !now || m.backlog || !slices.Equal(m.held, []string{"c"}) || in.Room() != 1000-(overhead+1) {
		t.Fatalf("after a read the mailbox is %+v, with room for %d bytes; may be bypassed: %v", m, in.Room(), now)
	}
	in.Close()
	if counters := in.counters.Snapshot(); counters["recv_delivered"] != 2 || counters["recv_drop_unread"] != 1 {
		t.Errorf("the counters are %v", counters)
	}
}
