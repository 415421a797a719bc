package sendq

import (
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// Owner is the socket behind a flow.
type Owner interface {
	// Settled is called once for each entry, which is reused afterwards. It must
	// not call the queue.
	Settled(e *Entry, status endpoint.Status)
}

// Ticket is what goes with a send besides its bytes.
type Ticket struct {
	// Epoch, Tick, Notify, Token and Loan are for the owner.
	Epoch, Tick uint32
	Notify      bool
	Token       uint64
	Loan        *arena.Loan
	// Result is set for an atomic operation, whose frame is a control frame.
	Result *Result
	// Batch is set for a silent operation with many targets.
	Batch  *Batch
	Cookie mr.Cookie
	// Borrowed, unless it is nil, stands in for the end of the payload in the frame, which is not filled in.
	Borrowed []byte
	// Expiry, unless it is zero, is when the entry fails if it has not left.
	Expiry time.Duration
}

// Result is an atomic operation and its outcome.
type Result struct {
	Atomic endpoint.Atomic
	Old    uint64
	// Done is called by the owner, unless that notifies.
	Done func(endpoint.Status)
}

// Entry is one datagram, or a run of small, plain ones that lie end to end.
type Entry struct {
	buffer.Span
	Ticket
	Frames int
	Op     *Operation
	// Lease is that of Borrowed and of the operation's memory. The queue only passes it on.
	Lease *lease.Lease

	flow       *Flow // nil for a frame of the node's own
	prev, next *Entry
	// generation counts the uses of this memory, which voids older references.
	generation uint32
	seq        uint64 // of the last frame, or 0 while the entry has not left
	lastLen    int    // of the last frame
	own        Own
	ask        bool // an acknowledgement is wanted at once
	sealed     bool // the run must not grow
	expiryID   uint64
	// decided means that only the device's hold on its memory keeps it from its fate.
	decided bool
	fate    endpoint.Status
}

// Flow is the unsettled datagrams from one port to another, oldest first. The
// zero value, with its exported fields set, is ready to join a queue.
type Flow struct {
	Owner    Owner
	From, To uint16

	packer buffer.Packer
	// next is the first entry that has not left. While the flow is deferred, those
	// behind it may have.
	head, tail, next *Entry
	frames           int
	// lastSeq is the last number that it took, and lastQueued the last of a datagram.
	lastSeq, lastQueued uint64
	// lastOwnerWrite is that of the last piece that the owner was asked to write.
	lastOwnerWrite uint64
	guess          uint64 // at the number after the tail's
	index          int    // in Queue.flows
	// before and after are its neighbours in the round, if it waits for its turn.
	before, after *Flow
	deficit       int
	// blocked means that it waits for something that other flows use too.
	blocked, deferred bool
	grant
}

// Frames returns how many datagrams are unsettled.
func (f *Flow) Frames() int { return f.frames }

// Idle reports whether f holds nothing, and needs no grant for more.
func (f *Flow) Idle() bool { return f.head == nil && !f.limited }

// Oldest returns the ticket of the oldest, or nil.
func (f *Flow) Oldest() *Ticket {
	if f.head == nil {
		return nil
	}
	return &f.head.Ticket
}

// Find returns the entry that has a block to itself, or nil if that is settled.
func (f *Flow) Find(b *buffer.Block) *Entry {
	e := f.tail
	for e != nil && e.Block != b {
		e = e.prev
	}
	return e
}

// Alloc returns room for a frame.
func (f *Flow) Alloc(size int) buffer.Span { return f.packer.Alloc(size) }

// Shrink lets go of the memory that an empty flow keeps for its next datagram.
func (f *Flow) Shrink() { f.packer.Release() }

// List calls visit for each unsettled datagram while it reports true. The number
// is 0 for one that has not left.
func (f *Flow) List(visit func(seq uint64, size int) bool) {
	for e := f.head; e != nil; e = e.next {
		for i, frames := e.Frames-1, e.Bytes(); i >= 0; i-- {
			size := wire.PayloadLen(frames)
			frames = frames[wire.HeaderLen+size:]
			if !visit(e.seq-min(e.seq, uint64(i)), size) {
				return
			}
		}
	}
}

func (f *Flow) insert(e, before *Entry) {
	e.flow, e.next = f, before
	if before == nil {
		e.prev, f.tail = f.tail, e
	} else {
		e.prev, before.prev = before.prev, e
	}
	if e.prev == nil {
		f.head = e
	} else {
		e.prev.next = e
	}
}

func (f *Flow) unlink(e *Entry) {
	if e.prev == nil {
		f.head = e.next
	} else {
		e.prev.next = e.next
	}
	if e.next == nil {
		f.tail = e.prev
	} else {
		e.next.prev = e.prev
	}
}

// relocate gives an entry that leaves a queue new memory, since that queue's void
// references to the old are read under another lock than the next queue's.
func (f *Flow) relocate(e *Entry) *Entry {
	moved := new(*e)
	f.insert(moved, e)
	f.unlink(e)
	if f.next == e {
		f.next = moved
	}
	*e = Entry{generation: e.generation + 1}
	return moved
}

// Run lays plain frames into a flow's memory.
type Run struct {
	room   []byte
	used   int
	last   int // where the last frame starts
	frames int
	// seq is a guess at the first number, which spares a lone flow a second pass.
	seq   uint64
	ports wire.Ports
}

// Add queues one datagram, and reports whether there was room.
func (r *Run) Add(payload []byte) bool {
	frame := r.room[r.used:]
	if size := wire.HeaderLen + len(payload); size > len(frame) || size > buffer.MaxPacked {
		return false
	}
	wire.PutPlain((*[wire.HeaderLen]byte)(frame), r.seq+uint64(r.frames), len(payload), r.ports)
	r.frames++
	r.last = r.used
	r.used += wire.HeaderLen + copy(frame[wire.HeaderLen:], payload)
	return true
}

// Size returns the number of frames and their bytes.
func (r *Run) Size() (frames, bytes int) { return r.frames, r.used }

// OpenRun readies r for at most limit bytes of frames, of which the first has the given size.
func (q *Queue) OpenRun(f *Flow, r *Run, first, limit int) {
	room := f.packer.Room(first)
	if f.tail == nil || f.tail.seq != 0 {
		f.guess = q.lastSeq + 1
	}
	r.room, r.used, r.frames = room[:min(len(room), limit)], 0, 0
	r.seq, r.ports = f.guess, wire.MakePorts(f.From, f.To)
}

// CloseRun queues what was added to r, which is not nothing.
func (q *Queue) CloseRun(f *Flow, r *Run, epoch, tick uint32) {
	e := f.tail
	if e != nil && e.seq == 0 && !e.sealed && e.Epoch == epoch && f.packer.Extend(&e.Span, r.used) {
		e.Frames += r.frames
		f.frames += r.frames
	} else {
		e = q.newEntry(f.packer.Take(r.used), r.frames)
		e.Epoch, e.Tick = epoch, tick
		q.append(f, e)
	}
	e.lastLen, f.guess = r.used-r.last, r.seq+uint64(r.frames)
}

// Push queues one frame, whose header lacks only its number. The operation may be nil.
func (q *Queue) Push(f *Flow, frame buffer.Span, t Ticket, op *endpoint.Transfer) {
	e := q.newEntry(frame, 1)
	e.Ticket, e.sealed = t, true
	if op != nil {
		e.Op = q.newOperation(op, t.Batch)
	}
	if op != nil || t.Borrowed != nil {
		e.Lease = q.spareLeases.get()
	}
	q.append(f, e)
	q.watchExpiry(e)
}

func (q *Queue) append(f *Flow, e *Entry) {
	f.insert(e, nil)
	f.frames += e.Frames
	q.entries++
	if f.next == nil {
		f.next = e
	}
	q.activate(f)
}

func (q *Queue) newEntry(frames buffer.Span, count int) *Entry {
	e := q.spareEntries.get()
	e.Span, e.Frames, e.lastLen = frames, count, frames.Len()
	return e
}

func (q *Queue) recycle(e *Entry) {
	e.Block.Release()
	if e.Op != nil {
		q.recycleOperation(e.Op)
	}
	if e.Lease != nil {
		q.spareLeases.put(e.Lease)
	}
	*e = Entry{generation: e.generation + 1}
	q.spareEntries.put(e)
}

// split gives the first frames of a run an entry of their own.
func (q *Queue) split(e *Entry, frames int) *Entry {
	size, lastLen := 0, 0
	for range frames {
		lastLen = wire.HeaderLen + wire.PayloadLen(e.Bytes()[size:])
		size += lastLen
	}
	e.Block.Hold()
	front := q.newEntry(buffer.Span{Block: e.Block, Start: e.Start, End: e.Start + uint32(size)}, frames)
	e.Start, e.Frames = front.End, e.Frames-frames
	front.Ticket, front.lastLen, front.seq = e.Ticket, lastLen, e.seq-uint64(e.Frames)
	e.flow.insert(front, e)
	q.entries++
	return front
}

// settle gives an entry its fate, unless it has one.
func (q *Queue) settle(e *Entry, status endpoint.Status) {
	f := e.flow
	if !e.decided {
		e.decided, e.fate = true, status
		q.unwatchExpiry(e)
		q.stopFragments(e, true)
	}
	if f.next == e {
		f.next = e.next
		q.activate(f)
	} else if f.next != nil && (f.next.Op != nil || f.next.Result != nil) { // it may have waited for e
		q.activate(f)
	}
	if e.Op == nil || e.Op.onDevice == 0 {
		f.unlink(e)
		f.frames -= e.Frames
		q.entries--
		f.Owner.Settled(e, e.fate)
		q.recycle(e)
	}
}

// spares keeps what has been used, so that steady sending allocates nothing.
type spares[T any] struct{ list []*T }

func (s *spares[T]) get() *T {
	last := len(s.list) - 1
	if last < 0 {
		return new(T)
	}
	x := s.list[last]
	s.list = s.list[:last]
	return x
}

func (s *spares[T]) put(x *T) { s.list = append(s.list, x) }
