//go:build linux && !gords_portable

package direct

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/memory/arena"
)

const (
	maxNodeRings = 512
	// A ring ends when it has carried nothing for between one and two of these.
	defaultIdle = 5 * time.Second

	// A sender gets an allowance for so many datagrams, and so asks again, while its ring
	// is being set up, and while it cannot have one.
	AskSoon, askLater = 16, 1024
)

// Table has the direct rings of a node.
type Table struct {
	Limit int
	Idle  time.Duration

	// mu guards the rest, and all rings and parties. It comes after an inbox's lock,
	// and is held during system calls, none of which blocks.
	mu      sync.Mutex
	parties map[uint16]*Party
	rings   map[*ring]struct{}
	timer   *time.Timer // runs while there are rings

	opened, sent, read, dropped uint64
}

// NewTable returns one with no rings.
func NewTable() *Table {
	return &Table{Limit: maxNodeRings, Idle: defaultIdle, parties: map[uint16]*Party{}, rings: map[*ring]struct{}{}}
}

// Party is a session as the direct rings see it.
type Party struct {
	table  *Table
	port   uint16
	shared *shm.Socket
	bell   shm.Bell
	// in and out are keyed by the other end's port. An ended ring stays in in until it is retired.
	in, out map[uint16]*ring
	// asked has the ports for which it has had an allowance before.
	asked map[uint16]bool
	// receives means that in is not empty, and permitted that a sender may have a permit.
	receives, permitted atomic.Bool
}

type ring struct {
	mapping
	from uint16
	slot uint8
	// sender is nil once the ring has ended.
	sender, receiver *Party
	// forSender holds the sender's descriptors until the receiver has accepted.
	forSender []int
	// These are the ring's words as they were last seen.
	head, sent, read uint64
}

func (t *Table) Join(port uint16, s *shm.Socket, b shm.Bell) *Party {
	p := &Party{table: t, port: port, shared: s, bell: b, in: map[uint16]*ring{}, out: map[uint16]*ring{}, asked: map[uint16]bool{}}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.parties[port] = p
	return p
}

// Leave comes before the port is free for another.
func (p *Party) Leave() {
	t := p.table
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.parties[p.port] == p {
		delete(t.parties, p.port)
	}
	for _, r := range p.out {
		r.end()
	}
	for _, r := range p.in {
		t.free(r)
	}
}

// eachIncoming calls f with the table's lock.
func (p *Party) eachIncoming(f func(*ring)) {
	if !p.receives.Load() {
		return
	}
	p.table.mu.Lock()
	defer p.table.mu.Unlock()
	for _, r := range p.in {
		f(r)
	}
}

// EndIncoming ends the rings to the party, whose terms have changed.
func (p *Party) EndIncoming() { p.eachIncoming((*ring).end) }

// RevokePermits sends the party's senders through the node, where they meet its congestion.
func (p *Party) RevokePermits() {
	if p.permitted.Load() {
		p.permitted.Store(false)
		p.eachIncoming((*ring).revoke)
	}
}

// Unread returns how many bytes wait in the party's rings.
func (p *Party) Unread() (bytes int) {
	p.eachIncoming(func(r *ring) { bytes += r.unread() })
	return bytes
}

func (r *ring) answer() uint32 { return r.receiver.shared.Slots[r.slot].Load() }

// retired reports whether the receiver has read the ring to its end, or has dropped it.
func (r *ring) retired() bool { return r.answer() == shm.SlotRetired(r.ID) }

func (r *ring) notice(port uint16, event shm.DirectEvent) shm.DirectNotice {
	return shm.DirectNotice{ID: r.ID, Port: port, Event: event, Slot: r.slot}
}

func (r *ring) unread() int {
	if r.retired() {
		return 0
	}
	tail := r.Shared.Tail.Load()
	return int(min(r.Shared.Head.Load()&^shm.DirectClosed-tail, shm.DirectRingSize))
}

func (r *ring) revoke() {
	if r.sender != nil {
		r.sender.shared.Revocations.Add(1)
	}
}

func (r *ring) end() {
	if r.sender == nil {
		return
	}
	r.Shared.Head.Or(shm.DirectClosed)
	r.revoke()
	r.sender.bell.Notify(r.notice(r.receiver.port, shm.DirectEnded))
	r.receiver.bell.Notify(r.notice(r.from, shm.DirectEnded))
	delete(r.sender.out, r.receiver.port)
	delete(r.sender.asked, r.receiver.port)
	shm.CloseAll(r.forSender)
	r.sender, r.forSender = nil, nil
}

func (t *Table) free(r *ring) {
	r.end()
	t.count(r)
	t.dropped += r.sent - min(r.read, r.sent)
	delete(t.rings, r)
	delete(r.receiver.in, r.from)
	r.receiver.receives.Store(len(r.receiver.in) > 0)
	r.unmap()
	if len(t.rings) == 0 {
		t.timer.Stop()
	}
}

func (t *Table) count(r *ring) {
	read := max(atomic.LoadUint64(&r.Shared.Read), r.read)
	sent := max(atomic.LoadUint64(&r.Shared.Sent), r.sent)
	t.sent += sent - r.sent
	t.read += read - r.read
	r.sent, r.read = sent, read
}

func (t *Table) AddCounters(counters map[string]uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for r := range t.rings {
		t.count(r)
	}
	counters["attach_direct_opened"], counters["attach_direct_sent"] = t.opened, t.sent
	counters["send_queued"] += t.sent
	counters["recv_queued"] += t.sent
	counters["recv_delivered"] += t.read
	counters["recv_drop_unread"] += t.dropped
}

// Expire ends the rings that are idle, and frees those that are retired. It returns how many are left.
func (t *Table) Expire() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	for r := range t.rings {
		last := r.head
		r.head = r.Shared.Head.Load()
		if r.head == last {
			r.end()
		}
		if r.retired() {
			t.free(r)
		}
	}
	if len(t.rings) > 0 {
		t.timer.Reset(t.Idle)
	}
	return len(t.rings)
}

// Offer follows the admission of a datagram for a port of the same node. It takes one
// step towards a permit, and returns the allowance cut down to when the sender should ask
// again. bypass gives the receiver's read buffer, and whether it may be bypassed now.
func (p *Party) Offer(port uint16, size, allowance int, bypass func() (readBuffer int, now bool)) (int, shm.Permit) {
	if size > shm.MaxDirectPayload || port == p.port {
		return allowance, shm.Permit{}
	}
	receiver := p.table.find(port)
	if receiver == nil {
		return allowance, shm.Permit{}
	}
	// From here on, congestion revokes what this grants.
	receiver.permitted.Store(true)
	readBuffer, now := bypass()
	// Rings hold less than half of a read buffer, so they alone keep no port congested.
	granted, hopeful := p.approach(receiver, min((readBuffer-1)/2/shm.DirectRingSize, shm.MaxSocketRings))
	if !now || !hopeful {
		return min(allowance, askLater*shm.Cost(size)), shm.Permit{}
	}
	granted.Largest = uint32(min(allowance-shm.Cost(0), shm.MaxDirectPayload))
	return min(allowance, AskSoon*shm.Cost(size)), granted
}

func (t *Table) find(port uint16) *Party {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.parties[port]
}

// approach advances the ring to a receiver that may have so many. It reports
// whether there is a permit or will soon be one.
func (p *Party) approach(receiver *Party, allowed int) (_ shm.Permit, hopeful bool) {
	t := p.table
	t.mu.Lock()
	defer t.mu.Unlock()
	var declined bool
	for _, r := range receiver.in {
		if r.retired() {
			declined = declined || r.sender == p
			t.free(r)
		}
	}
	r := receiver.in[p.port]
	switch {
	case declined || t.parties[receiver.port] != receiver:
		return shm.Permit{}, false
	case r == nil && (len(receiver.in) >= allowed || len(p.out) >= shm.MaxSocketRings || len(t.rings) >= t.Limit):
		return shm.Permit{}, false
	case r == nil && !p.asked[receiver.port]:
		p.asked[receiver.port] = true
		return shm.Permit{}, true
	case r == nil:
		return shm.Permit{}, t.open(p, receiver)
	case len(receiver.in) > allowed || r.unread() > shm.DirectRingSize/2:
		return shm.Permit{}, false
	case r.sender != p: // the receiver has yet to finish with the last ring from this port
	case r.forSender == nil:
		return shm.Permit{ID: r.ID, After: receiver.shared.RecvHead.Load()}, true
	case r.answer() == shm.SlotAccepted(r.ID):
		sent := p.bell.Notify(r.notice(receiver.port, shm.OfferToSender), r.forSender...)
		if sent {
			shm.CloseAll(r.forSender)
			r.forSender = nil
		}
	}
	return shm.Permit{}, true
}

// open offers a new ring to its receiver. Without one, the node carries the datagrams.
func (t *Table) open(sender, receiver *Party) (opened bool) {
	bells, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(bells[0])
	memory, fd, err := arena.Create("gords-direct", shm.DirectSize)
	if err != nil {
		_ = unix.Close(bells[1])
		return false
	}
	t.opened++
	r := &ring{
		mapping: mapping{uint32(t.opened%(1<<31-1)) + 1, memory, shm.Overlay[shm.Direct](memory)},
		from:    sender.port, slot: receiver.freeSlot(), sender: sender, receiver: receiver,
		forSender: []int{fd, bells[1]}, head: 1<<64 - 1,
	}
	if len(t.rings) == 0 {
		t.timer = time.AfterFunc(t.Idle, func() { t.Expire() })
	}
	t.rings[r], sender.out[receiver.port], receiver.in[sender.port] = struct{}{}, r, r
	receiver.receives.Store(true)
	opened = receiver.bell.Notify(r.notice(sender.port, shm.OfferToReceiver), fd, bells[0])
	if !opened {
		t.free(r)
	}
	return opened
}

func (p *Party) freeSlot() uint8 {
	var used uint32
	for _, r := range p.in {
		used |= 1 << r.slot
	}
	return uint8(bits.TrailingZeros32(^used))
}
