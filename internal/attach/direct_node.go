package attach

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/memory/arena"
)

const (
	maxNodeRings = 512
	// A ring ends when it has carried nothing for between one and two of these.
	directIdle = 5 * time.Second

	// A sender gets an allowance for so many datagrams, and so asks again, while its ring
	// is being set up, and while it cannot have one.
	askSoon, askLater = 16, 1024
)

// directTable has the direct rings of a node.
type directTable struct {
	limit int
	idle  time.Duration

	// mu guards the rest, and all rings and parties. It comes after an inbox's lock,
	// and is held during system calls, none of which blocks.
	mu      sync.Mutex
	parties map[uint16]*party
	rings   map[*directRing]struct{}
	timer   *time.Timer // runs while there are rings

	opened, sent, read, dropped uint64
}

// newDirectTable returns one with no rings.
func newDirectTable() *directTable {
	return &directTable{limit: maxNodeRings, idle: directIdle, parties: map[uint16]*party{}, rings: map[*directRing]struct{}{}}
}

// party is a session as the direct rings see it.
type party struct {
	table  *directTable
	port   uint16
	shared *shared
	bell   bell
	// in and out are keyed by the other end's port. An ended ring stays in in until it is retired.
	in, out map[uint16]*directRing
	// asked has the ports for which it has had an allowance before.
	asked map[uint16]bool
	// receives means that in is not empty, and permitted that a sender may have a permit.
	receives, permitted atomic.Bool
}

type directRing struct {
	mapping
	from uint16
	slot uint8
	// sender is nil once the ring has ended.
	sender, receiver *party
	// forSender holds the sender's descriptors until the receiver has accepted.
	forSender []int
	// These are the ring's words as they were last seen.
	head, sent, read uint64
}

func (t *directTable) join(port uint16, s *shared, b bell) *party {
	p := &party{table: t, port: port, shared: s, bell: b, in: map[uint16]*directRing{}, out: map[uint16]*directRing{}, asked: map[uint16]bool{}}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.parties[port] = p
	return p
}

// leave comes before the port is free for another.
func (p *party) leave() {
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
func (p *party) eachIncoming(f func(*directRing)) {
	if !p.receives.Load() {
		return
	}
	p.table.mu.Lock()
	defer p.table.mu.Unlock()
	for _, r := range p.in {
		f(r)
	}
}

// endIncoming ends the rings to the party, whose terms have changed.
func (p *party) endIncoming() { p.eachIncoming((*directRing).end) }

// revokePermits sends the party's senders through the node, where they meet its congestion.
func (p *party) revokePermits() {
	if p.permitted.Load() {
		p.permitted.Store(false)
		p.eachIncoming((*directRing).revoke)
	}
}

// unread returns how many bytes wait in the party's rings.
func (p *party) unread() (bytes int) {
	p.eachIncoming(func(r *directRing) { bytes += r.unread() })
	return bytes
}

func (r *directRing) answer() uint32 { return r.receiver.shared.slots[r.slot].Load() }

// retired reports whether the receiver has read the ring to its end, or has dropped it.
func (r *directRing) retired() bool { return r.answer() == slotRetired(r.id) }

func (r *directRing) notice(port uint16, event directEvent) directNotice {
	return directNotice{id: r.id, port: port, event: event, slot: r.slot}
}

func (r *directRing) unread() int {
	if r.retired() {
		return 0
	}
	tail := r.shared.tail.Load()
	return int(min(r.shared.head.Load()&^directClosed-tail, directSize))
}

func (r *directRing) revoke() {
	if r.sender != nil {
		r.sender.shared.revocations.Add(1)
	}
}

func (r *directRing) end() {
	if r.sender == nil {
		return
	}
	r.shared.head.Or(directClosed)
	r.revoke()
	r.sender.bell.notify(r.notice(r.receiver.port, directEnded))
	r.receiver.bell.notify(r.notice(r.from, directEnded))
	delete(r.sender.out, r.receiver.port)
	delete(r.sender.asked, r.receiver.port)
	closeAll(r.forSender)
	r.sender, r.forSender = nil, nil
}

func (t *directTable) free(r *directRing) {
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

func (t *directTable) count(r *directRing) {
	read := max(atomic.LoadUint64(&r.shared.read), r.read)
	sent := max(atomic.LoadUint64(&r.shared.sent), r.sent)
	t.sent += sent - r.sent
	t.read += read - r.read
	r.sent, r.read = sent, read
}

func (t *directTable) addCounters(counters map[string]uint64) {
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

// expire ends the rings that are idle, and frees those that are retired. It returns how many are left.
func (t *directTable) expire() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	for r := range t.rings {
		last := r.head
		r.head = r.shared.head.Load()
		if r.head == last {
			r.end()
		}
		if r.retired() {
			t.free(r)
		}
	}
	if len(t.rings) > 0 {
		t.timer.Reset(t.idle)
	}
	return len(t.rings)
}

// offer follows the admission of a datagram for a port of the same node. It takes one
// step towards a permit, and returns the allowance cut down to when the sender should ask
// again. bypass gives the receiver's read buffer, and whether it may be bypassed now.
func (p *party) offer(port uint16, size, allowance int, bypass func() (readBuffer int, now bool)) (int, permit) {
	if size > maxDirectPayload || port == p.port {
		return allowance, permit{}
	}
	receiver := p.table.find(port)
	if receiver == nil {
		return allowance, permit{}
	}
	// From here on, congestion revokes what this grants.
	receiver.permitted.Store(true)
	readBuffer, now := bypass()
	// Rings hold less than half of a read buffer, so they alone keep no port congested.
	granted, hopeful := p.approach(receiver, min((readBuffer-1)/2/directSize, maxSocketRings))
	if !now || !hopeful {
		return min(allowance, askLater*cost(size)), permit{}
	}
	granted.largest = uint32(min(allowance-cost(0), maxDirectPayload))
	return min(allowance, askSoon*cost(size)), granted
}

func (t *directTable) find(port uint16) *party {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.parties[port]
}

// approach advances the ring to a receiver that may have so many. It reports
// whether there is a permit or will soon be one.
func (p *party) approach(receiver *party, allowed int) (_ permit, hopeful bool) {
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
		return permit{}, false
	case r == nil && (len(receiver.in) >= allowed || len(p.out) >= maxSocketRings || len(t.rings) >= t.limit):
		return permit{}, false
	case r == nil && !p.asked[receiver.port]:
		p.asked[receiver.port] = true
		return permit{}, true
	case r == nil:
		return permit{}, t.open(p, receiver)
	case len(receiver.in) > allowed || r.unread() > directSize/2:
		return permit{}, false
	case r.sender != p: // the receiver has yet to finish with the last ring from this port
	case r.forSender == nil:
		return permit{id: r.id, after: receiver.shared.recvHead.Load()}, true
	case r.answer() == slotAccepted(r.id):
		sent := p.bell.notify(r.notice(receiver.port, offerToSender), r.forSender...)
		if sent {
			closeAll(r.forSender)
			r.forSender = nil
		}
	}
	return permit{}, true
}

// open offers a new ring to its receiver. Without one, the node carries the datagrams.
func (t *directTable) open(sender, receiver *party) (opened bool) {
	bells, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(bells[0])
	memory, fd, err := arena.Create("gords-direct", directSharedSize)
	if err != nil {
		_ = unix.Close(bells[1])
		return false
	}
	t.opened++
	r := &directRing{
		mapping: mapping{uint32(t.opened%(1<<31-1)) + 1, memory, overlay[directShared](memory)},
		from:    sender.port, slot: receiver.freeSlot(), sender: sender, receiver: receiver,
		forSender: []int{fd, bells[1]}, head: 1<<64 - 1,
	}
	if len(t.rings) == 0 {
		t.timer = time.AfterFunc(t.idle, func() { t.expire() })
	}
	t.rings[r], sender.out[receiver.port], receiver.in[sender.port] = struct{}{}, r, r
	receiver.receives.Store(true)
	opened = receiver.bell.notify(r.notice(sender.port, offerToReceiver), fd, bells[0])
	if !opened {
		t.free(r)
	}
	return opened
}

func (p *party) freeSlot() uint8 {
	var used uint32
	for _, r := range p.in {
		used |= 1 << r.slot
	}
	return uint8(bits.TrailingZeros32(^used))
}
