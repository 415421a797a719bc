package engine

import (
	"sort"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/sequence"
	"github.com/gords/gords/rds/internal/wire"
)

// maxOwn bounds the pongs that a peer can make us keep.
const maxOwn = 4096

// outbound is the sending half of a connection.
type outbound struct {
	// queue holds all that is unacknowledged, in sequence. The first sent
	// entries have been handed to the present link.
	queue  sequence.Ring[entry]
	sent   int
	own    int // entries that are not datagrams of a port
	piled  int // bytes queued since the last write
	packer packer
	// extra counts the datagrams that runs hold beyond one each, and sentExtra
	// those in the sent entries. No runs form before the tick singlyUntil.
	extra, sentExtra int
	singlyUntil      ticks

	lastSeq     uint64
	seqAtTick   uint64
	lastStarted uint64 // the highest number handed to any link
	acked       uint64
	askFor      uint64 // the highest number whose acknowledgement is awaited

	// parked holds, by port, the datagrams that the peer deferred.
	parked map[uint16]*parking
}

type entryKind uint8

const (
	datagram entryKind = iota
	pong
	linkPing // a probe or a confirmation ping, which is of no use on another link
	resume
)

// entry is a numbered frame.
type entry struct {
	span
	ticket // unless note holds it
	note   *note
	seq    uint64
	at     ticks
	port   uint16
	kind   entryKind
	// verdict takes effect with the acknowledgement that covers the entry.
	verdict sequence.Reason
	started bool // it was handed to a link
	// A run has extra frames before the last, which has the number seq and is lastLen long.
	extra, lastLen uint16
}

// owner returns the flow of a datagram whose fate is open, or nil.
func (e *entry) owner() *flow {
	if e.note != nil {
		return e.note.flow
	}
	return e.flow
}

// void reports whether e is a datagram that is no longer to be sent.
func (e *entry) void() bool { return e.kind == datagram && e.owner() == nil }

// parking is what one port deferred. The peer goes on deferring until it gets a
// resume, which we send once nothing up to barrier is in the queue any more.
type parking struct {
	entries []entry
	barrier uint64
}

func (c *conn) append(frame span, port uint16) *entry {
	c.lastSeq++
	c.piled += frame.len()
	e := c.queue.Push()
	e.span, e.seq, e.at, e.port = frame, c.lastSeq, c.node.clock, port
	return e
}

// appendOwn queues an empty frame of the stack's own.
func (c *conn) appendOwn(kind entryKind, h wire.Header) {
	e := c.append(c.packer.alloc(wire.HeaderLen), h.DstPort)
	e.kind, h.Seq = kind, e.seq
	h.Put(e.bytes())
	c.own++
}

// requeue gives a datagram that no peer has queued a new number.
func (c *conn) requeue(old *entry) {
	// A copy, because a link may still be writing the old frame.
	e := c.append(c.packer.alloc(old.len()), old.port)
	copy(e.bytes(), old.bytes())
	old.block.release()
	e.ticket, e.note, e.at = old.ticket, old.note, old.at
	wire.SetSeq(e.bytes(), e.seq)
	wire.SetAck(e.bytes(), 0)
	wire.SetFlags(e.bytes(), 0)
}

func (c *conn) askAck() {
	if c.askFor != c.lastSeq {
		c.askFor = c.lastSeq
		c.schedule()
	}
}

// settle gives a datagram its fate, unless it has one.
func (c *conn) settle(e *entry, status endpoint.Status) {
	if e.note != nil {
		c.settleNote(e.note, status)
	} else if f := e.flow; f != nil {
		if e.redeem(); status != endpoint.Delivered {
			f.port.report(f, status, false, 0)
		}
	}
}

// discard frees an entry that has left the queue.
func (c *conn) discard(e *entry) {
	e.block.release()
	if e.kind != datagram {
		c.own--
	} else if e.note != nil {
		e.note.queued = false
		c.node.recycle(e.note)
	}
}

// markVerdict notes the peer's verdict on the entries from first to last.
func (c *conn) markVerdict(first, last uint64, reason sequence.Reason) {
	c.split()
	c.singlyUntil = c.node.clock + 2 // verdicts come in flocks, and splitting for each is slow
	i := sort.Search(c.queue.Len(), func(i int) bool { return c.queue.At(i).seq >= first })
	for ; i < c.queue.Len() && c.queue.At(i).seq <= last && c.queue.At(i).started; i++ {
		c.queue.At(i).verdict = reason
	}
}

func (e *entry) fate() endpoint.Status {
	switch e.verdict {
	case 0:
		return endpoint.Delivered
	case sequence.RemoteError:
		return endpoint.RemoteError
	default:
		return endpoint.Refused
	}
}

// acknowledge releases the entries up to ack.
func (c *conn) acknowledge(ack uint64) {
	c.acked = max(c.acked, ack)
	c.release(ack)
	c.unpark()
}

func (c *conn) release(ack uint64) {
	for c.queue.Len() > 0 {
		e := c.queue.At(0)
		if e.seq > ack || !e.started {
			break
		}
		switch {
		case e.verdict == sequence.Deferred && e.kind == datagram:
			c.park(e)
		case e.note != nil && e.note.phase == moving:
			e.note.acked, e.note.outcome = true, e.fate()
			c.discard(e)
		default:
			c.settle(e, e.fate())
			c.discard(e)
		}
		c.pop()
	}
}

func (c *conn) pop() {
	extra := int(c.queue.At(0).extra)
	c.queue.Pop()
	if c.extra -= extra; c.sent > 0 {
		c.sent--
		c.sentExtra -= extra
	}
}

// trim removes void entries from the head, which no acknowledgement may ever cover.
func (c *conn) trim() {
	before := c.sent
	for c.sent > 0 && c.queue.At(0).void() {
		c.discard(c.queue.At(0))
		c.pop()
	}
	if c.sent < before {
		c.unpark()
	}
}

func (c *conn) park(e *entry) {
	c.node.count(sendDeferred)
	p := c.parked[e.port]
	if p == nil {
		if c.parked == nil {
			c.parked = map[uint16]*parking{}
		}
		p = &parking{barrier: c.lastSeq}
		c.parked[e.port] = p
		c.askAck()
	}
	p.entries = append(p.entries, *e)
}

// unpark queues again what can be, and wakes the senders that waited behind it.
// It is due whenever the map changes or the head of the queue moves.
func (c *conn) unpark() {
	if len(c.parked) == 0 {
		return
	}
	for port, p := range c.parked {
		if c.congestion.Congested(port) || c.queue.Len() > 0 && c.queue.At(0).seq <= p.barrier {
			continue
		}
		delete(c.parked, port)
		c.appendOwn(resume, (&wire.Control{Op: wire.OpResume, Port: port}).Header())
		for i := range p.entries {
			c.requeue(&p.entries[i])
		}
		c.askAck()
		c.stalled.Wake(&c.congestion, (*flow).resume)
	}
}

// withdraw fails the datagrams and operations of the flows that match.
func (c *conn) withdraw(match func(*flow) bool, status endpoint.Status) {
	c.split()
	withdrawn := func(e *entry) bool {
		if f := e.owner(); f != nil && match(f) {
			c.settle(e, status)
		}
		return e.void()
	}
	deviceBusy := c.link != nil && c.link.withdrawTransfers(match, status)
	for _, p := range c.parked {
		kept := p.entries[:0]
		for i := range p.entries {
			if e := &p.entries[i]; withdrawn(e) {
				c.discard(e)
			} else {
				kept = append(kept, *e)
			}
		}
		clear(p.entries[len(kept):])
		p.entries = kept
	}
	c.sweep(withdrawn)
	if deviceBusy {
		c.link.drop(errTransferWithdrawn)
	} else if c.link != nil {
		c.unpark()
		c.schedule() // a fence may have gone
	}
}

// sweep visits all entries, and removes those that gone reports true for and
// that the present link has not sent.
func (c *conn) sweep(gone func(*entry) bool) {
	i, removed := 0, false
	c.queue.Filter(func(e *entry) bool {
		if i++; gone(e) && i > c.sent {
			c.discard(e)
			removed = true
			return false
		}
		if removed {
			e.span = c.packer.repack(e.span) // or it would keep its neighbours' memory
		}
		return true
	})
}

// rewind readies the queue for the next link. RDMA operations are not repeated,
// because their keys may be spent.
func (c *conn) rewind() {
	c.split()
	c.sent, c.askFor = 0, c.lastSeq
	c.sweep(func(e *entry) bool {
		if e.started && e.note != nil && e.note.size > 0 {
			c.settle(e, pick(e.verdict == sequence.RemoteError, endpoint.RemoteError, endpoint.Dropped))
		}
		return e.void() || e.kind == linkPing || e.kind == pong && e.started && c.stack == kernel
	})
}

// inFlight reports whether a datagram has left and is not acknowledged.
func (c *conn) inFlight() bool {
	for i := 0; i < c.queue.Len() && c.queue.At(i).started; i++ {
		if c.queue.At(i).owner() != nil {
			return true
		}
	}
	return false
}

// hasDatagrams reports whether any port's datagrams wait here.
func (c *conn) hasDatagrams() bool { return c.queue.Len() > c.own || len(c.parked) > 0 }

// handOver moves the datagrams that no peer can have queued to heir, which may be
// c itself. The others fail as if the peer had restarted.
func (c *conn) handOver(heir *conn) {
	c.split()
	queue, parked := c.queue, c.parked
	c.queue, c.parked, c.sent = sequence.Ring[entry]{}, nil, 0
	move := func(e *entry) {
		// A deferred datagram may speak of data that went to the last process.
		if e.started && e.verdict != sequence.Deferred || e.note != nil && e.note.phase != unstarted {
			c.settle(e, endpoint.PeerRestarted)
		}
		if e.owner() != nil {
			heir.requeue(e)
		} else {
			c.discard(e)
		}
	}
	for _, p := range parked { // older than any in the queue for their port
		for i := range p.entries {
			move(&p.entries[i])
		}
	}
	for i := range queue.Len() {
		move(queue.At(i))
	}
	c.stalled.Wake(&cong.Map{}, (*flow).resume)
	heir.askAck()
}
