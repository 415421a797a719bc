// Package inbox is the receiving half of a socket: its queue, its congestion, the
// room that it grants to senders, and the calls that wait for a datagram.
//
// An inbox's lock comes after a path's, and before only those of leaves.
package inbox

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/presence"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/mr"
)

// overhead is what a datagram costs in a buffer besides its payload.
const overhead = wire.HeaderLen

// Source is the path that a datagram came by. It never changes.
type Source struct {
	Addr address.Peer
	TOS  uint8
	// Presence and Task are nil for the node itself.
	Presence *presence.Presence
	Task     *shard.Task
}

// Inbox is safe for concurrent use.
type Inbox struct {
	// Readers wait for a datagram, but for the one whose buffer is posted: that is Poster.
	Readers, Poster wait.Queue
	// standby is woken for a datagram that none of those wait for. The lock guards standingBy.
	standby    wait.Queue
	standingBy bool
	Monitor    presence.Monitor
	// Partner is the task of the path that the socket last dealt with, whose
	// shard is the one for its calls to poll.
	Partner   shard.Partner
	congested atomic.Bool
	port      uint16
	local     netip.Addr // invalid without BindTo
	table     *Table
	counters  *stats.Counters

	mu          sync.Mutex
	closed      bool
	only        address.Socket // the one source that it takes, if it is connected
	refusesIDs  bool
	timestamps  bool
	pinged      bool // the socket has sent a ping
	limit       int
	unread      int
	congestedAt time.Time
	arrivals    sequence.Ring[arrival]
	packer      buffer.Packer
	paused      []wait.Waker // links that wait for the queue to drain
	posted      Posted
	taking      Arrived
	forwarding
	grants
	// tally has yet to be added to the node's counters.
	tally struct{ queued, delivered, added, freed, copied int }
	// activity counts arrivals, to notice idleness.
	activity, activityAtTick uint
}

// arrival is a datagram in the queue. If it heads a run, more frames follow it in
// its block, and it moves on to the next when it is taken.
type arrival struct {
	buffer.Span
	from    *Source
	gate    *Gate
	seq     uint64
	cookie  mr.Cookie
	arrived int64
	runEnd  uint32
	port    uint16
}

// New returns the inbox of a port, which the caller puts in the table.
func New(port uint16, limit int, table *Table, counters *stats.Counters) *Inbox {
	return &Inbox{port: port, limit: limit, table: table, counters: counters}
}

// BindTo makes the inbox of a wildcard's port refuse what is sent to the node's other
// addresses. It is called before the inbox is in the table.
func (in *Inbox) BindTo(local netip.Addr) { in.local, in.Monitor.Local = local, local }

// name returns a source as the socket knows it.
func (in *Inbox) name(from *Source, port uint16) address.Socket {
	return from.Addr.NameFor(in.local).Socket(port)
}

// Congested costs one load. A nil inbox is not.
func (in *Inbox) Congested() bool { return in != nil && in.congested.Load() }

// Connect makes the inbox refuse all sources but one, or none if that is the zero value.
func (in *Inbox) Connect(only address.Socket) { in.change(func() { in.only = only }) }

// RefuseIDs makes the inbox take only from sources that have no ID. It is called before the
// inbox is in the table.
func (in *Inbox) RefuseIDs(on bool) { in.refusesIDs = on }

// SetLimit sets how many unread bytes make it congested.
func (in *Inbox) SetLimit(bytes int) { in.change(func() { in.limit = bytes }) }

func (in *Inbox) SetTimestamps(on bool) { in.change(func() { in.timestamps = on }) }

// ExpectPongs is for a socket that sends a ping.
func (in *Inbox) ExpectPongs() { in.change(func() { in.pinged = true }) }

func (in *Inbox) change(f func()) {
	in.mu.Lock()
	defer in.mu.Unlock()
	f()
	in.review()
	in.forward()
}

// hardLimit is where the queue stops growing.
func (in *Inbox) hardLimit() int { return 2*in.limit + 2*wire.MaxPayload }

// Room returns how many more bytes it takes to congest the inbox.
func (in *Inbox) Room() int {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.collect()
	return in.limit - in.unread
}

// PauseIfFull reports whether the queue is at its hard limit, and if so has w
// woken when it is back within its buffer.
func (in *Inbox) PauseIfFull(w wait.Waker) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	full := in.unread >= in.hardLimit()
	if full {
		in.paused = append(in.paused, w)
	}
	return full
}

// review brings congestion, grants and paused links in line with the queue. The
// port is congested above its limit and stays so until it is below half of it, so
// that a queue that hovers there does not send a map for each datagram.
func (in *Inbox) review() {
	in.collect()
	if len(in.paused) > 0 && in.unread <= in.limit {
		for _, w := range in.paused {
			w.Wake()
		}
		in.paused = nil
	}
	if was := in.Congested(); was && 2*in.unread < in.limit || !was && in.unread > in.limit {
		in.congested.Store(!was)
		in.congestedAt = time.Now()
		in.table.setCongested(in.port, !was)
	}
	in.grant()
}

// Tick lets go of what an idle inbox does not need.
func (in *Inbox) Tick() {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.arrivals.Len() == 0 && in.activity == in.activityAtTick {
		in.arrivals.Shrink()
		in.packer.Release()
	}
	in.activityAtTick = in.activity
	in.tickGrants()
}

// Close discards what is unread, and refuses all that comes later. When it
// returns, no link has the buffer of a blocked receiver.
func (in *Inbox) Close() {
	in.mu.Lock()
	in.closed = true
	in.stopForwarding()
	for in.arrivals.Len() > 0 {
		in.counters.Inc(stats.RecvDropUnread)
		in.dequeue().Block.Release()
	}
	in.packer.Release()
	in.review()
	in.publish()
	in.mu.Unlock()
	in.posted.Lease.Revoke() // or its datagram could go to the next owner of the port
	in.Monitor.Close()
	in.Readers.WakeAll()
	in.Poster.WakeAll()
	in.standby.WakeAll()
}

func (in *Inbox) publish() {
	t := in.tally
	in.tally.queued, in.tally.delivered, in.tally.added, in.tally.freed, in.tally.copied = 0, 0, 0, 0, 0
	in.counters.Add(stats.RecvQueued, t.queued)
	in.counters.Add(stats.RecvDelivered, t.delivered)
	in.counters.Add(stats.RecvBytesAdded, t.added)
	in.counters.Add(stats.RecvBytesFreed, t.freed)
	in.counters.Add(stats.CopyToUser, t.copied)
}

// State fills in the receiving half of a socket's state, and brings the node's
// counters up to date. The lister may be nil.
func (in *Inbox) State(list snapshot.Lister) snapshot.SocketState {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.collect()
	in.publish()
	s := snapshot.SocketState{Port: in.port, ReadBuffer: in.limit, Unread: in.unread, Congested: in.Congested(), WaitingSenders: in.requests.Len()}
	if s.Congested {
		s.CongestedFor = time.Since(in.congestedAt)
	}
	for i := 0; list != nil && i < in.arrivals.Len(); i++ {
		for a, more := *in.arrivals.At(i), true; more; more = a.advance() {
			from := in.name(a.from, a.port)
			if !list(snapshot.DatagramState{Queue: "receive", Port: in.port, Remote: from.AddrPort(), PeerID: from.ID, TOS: a.from.TOS, Seq: a.seq, Size: a.Len()}) {
				return s
			}
		}
	}
	return s
}
