package inbox

import (
	"net/netip"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/buffer"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

// head returns the oldest arrival, if it may be read.
func (in *Inbox) head() *arrival {
	if in.arrivals.Len() == 0 {
		return nil
	}
	if a := in.arrivals.At(0); a.gate == nil || a.gate.open {
		return a
	}
	return nil
}

// Readable reports whether a receive would find a datagram.
func (in *Inbox) Readable() bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.head() != nil
}

// advance moves a on to the next datagram of its run, and reports whether there is one.
func (a *arrival) advance() bool {
	if a.End >= a.runEnd {
		return false
	}
	a.Start = a.End + overhead
	a.End = a.Start + uint32(wire.PayloadLen(a.Block.Data[a.End:]))
	a.seq++
	return true
}

func (in *Inbox) describe(a *arrival, r *endpoint.Receipt, size int) {
	r.From, r.Size, r.Cookie, r.Arrived = in.name(a.from, a.port), size, a.cookie, a.arrived
}

func (in *Inbox) dequeue() buffer.Span {
	a := in.arrivals.At(0)
	data := a.Span
	if a.advance() {
		data.Block.Hold()
	} else {
		in.arrivals.Pop()
	}
	in.unread -= overhead + data.Len()
	in.tally.freed += data.Len()
	return data
}

// Take copies out the oldest datagram, and reports whether there is one. If not,
// and post is set, it may post the buffer, and the caller must then call Unpost.
func (in *Inbox) Take(into *endpoint.Payload, peek, post bool, r *endpoint.Receipt) (taken, posted bool) {
	in.mu.Lock()
	a := in.head()
	if a == nil {
		posted = post && len(into.Data) > buffer.MaxPacked && in.post(into.Data)
		in.mu.Unlock()
		return false, posted
	}
	in.describe(a, r, a.Len())
	data := a.Span
	in.tally.copied += min(data.Len(), into.Len())
	if peek {
		data.Block.Hold()
	} else {
		in.dequeue()
		in.tally.delivered++
	}
	in.afterTaking()
	in.mu.Unlock()
	r.N = into.Scatter(data.Bytes())
	data.Block.Release()
	return true, false
}

// Lend is Take for a datagram that has a block to itself, which it returns in place of a
// copy. If the oldest is no such one, it returns the zero span.
func (in *Inbox) Lend(r *endpoint.Receipt) buffer.Span {
	in.mu.Lock()
	defer in.mu.Unlock()
	a := in.head()
	if a == nil || a.Len() <= buffer.MaxPacked {
		return buffer.Span{}
	}
	in.describe(a, r, a.Len())
	data := in.dequeue()
	in.tally.delivered++
	in.afterTaking()
	return data
}

func (in *Inbox) afterTaking() {
	if in.limiting || in.Congested() {
		in.consumed = true
		in.review()
	}
	if (in.Readers.Busy() || in.posted.Buf != nil || in.standingBy) && in.arrivals.Len() > 0 {
		in.wakeReceiver()
	}
}

// wakeReceiver disturbs the poster, whose buffer a link may be filling, only if nobody else waits.
func (in *Inbox) wakeReceiver() {
	switch {
	case in.Readers.Busy():
	case in.posted.Buf != nil:
		in.Poster.WakeAll()
	case in.standingBy:
		in.standingBy = false
		in.standby.WakeAll()
	}
	in.Readers.WakeOne()
}

// StandBy returns a ticket for the next datagram that no other receiver waits for.
func (in *Inbox) StandBy() wait.Ticket {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.standingBy = true
	return in.standby.Ticket()
}

// PassOn is for a receiver that gives up, and may have been woken for a datagram.
func (in *Inbox) PassOn() {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.arrivals.Len() > 0 {
		in.wakeReceiver()
	}
}

// plainHead is head, if a receive can take that with no decision.
func (in *Inbox) plainHead() *arrival {
	if a := in.head(); a != nil && a.Len() <= buffer.MaxPacked && a.cookie == 0 && a.arrived == 0 {
		return a
	}
	return nil
}

// TakePlain is Take for a small datagram that has no cookie or timestamp. If
// there is none, the size is negative.
func (in *Inbox) TakePlain(buf []byte) (from netip.AddrPort, id address.ID, size int) {
	in.mu.Lock()
	a := in.plainHead()
	if a == nil {
		in.mu.Unlock()
		return from, 0, -1
	}
	source := a.from.Addr.NameFor(in.local)
	from, id, size = netip.AddrPortFrom(source.IP, a.port), source.ID, a.Len()
	stored := copy(buf, a.Bytes())
	in.tookPlain(a, !a.advance(), 1, size, stored)
	in.mu.Unlock()
	return from, id, size
}

// Arrived is datagrams from one source at the front of the queue. Only one that
// is alone has a cookie or a time.
type Arrived struct {
	From   address.Socket
	Cookie mr.Cookie
	Time   int64

	data                 []byte
	start, end           int // of the next payload; start is past end if there is none
	count, bytes, stored int
}

// Size returns that of the next datagram, or a negative number if there is none.
func (r *Arrived) Size() int { return r.end - r.start }

// Take copies as much of the next datagram as fits to buf, and returns how much.
func (r *Arrived) Take(buf []byte) int {
	n := copy(buf, r.data[r.start:r.end])
	r.count++
	r.bytes += r.end - r.start
	r.stored += n
	r.start = r.end + overhead
	if r.end < len(r.data) {
		r.end = r.start + wire.PayloadLen(r.data[r.end:])
	}
	return n
}

// TakeRuns is TakePlain for many datagrams. It calls take, with the inbox locked,
// for one source after another until take leaves a datagram. It reports whether
// the queue holds more.
func (in *Inbox) TakeRuns(take func(*Arrived)) bool {
	in.mu.Lock()
	defer in.mu.Unlock()
	for a := in.plainHead(); a != nil; a = in.plainHead() {
		r := in.offer(a, take)
		exhausted := r.Size() < 0
		in.tookPlain(a, exhausted, r.count, r.bytes, r.stored)
		if !exhausted {
			break
		}
	}
	return in.arrivals.Len() > 0
}

// offer shows take the datagrams of a, and moves a past those that it took.
func (in *Inbox) offer(a *arrival, take func(*Arrived)) *Arrived {
	r := &in.taking
	*r = Arrived{
		From: in.name(a.from, a.port), Cookie: a.cookie, Time: a.arrived,
		data: a.Block.Data[:max(a.End, a.runEnd)], start: int(a.Start), end: int(a.End),
	}
	take(r)
	r.data = nil
	a.Start, a.End, a.seq = uint32(r.start), uint32(r.end), a.seq+uint64(r.count)
	return r
}

// tookPlain accounts for datagrams that were taken from the oldest arrival.
func (in *Inbox) tookPlain(a *arrival, exhausted bool, count, bytes, stored int) {
	if exhausted {
		a.Block.Release()
		in.arrivals.Pop()
	}
	in.unread -= count*overhead + bytes
	in.tally.delivered += count
	in.tally.freed += bytes
	in.tally.copied += stored
	in.afterTaking()
}

// Posted is the buffer of a blocked receiver, into which a link may read a large
// datagram directly.
type Posted struct {
	Lease lease.Lease
	Buf   []byte // nil while none is posted

	claimed, filled bool
	receipt         endpoint.Receipt
}

func (in *Inbox) post(buf []byte) bool {
	p := &in.posted
	if p.Buf != nil || in.closed {
		return false
	}
	p.Buf, p.claimed, p.filled = buf, false, false
	p.Lease.Renew()
	return true
}

// Claim returns the posted buffer, which h then holds, if it suits a datagram that is on its way.
func (in *Inbox) Claim(h lease.Holder, from *Source, port uint16, size int) *Posted {
	in.mu.Lock()
	defer in.mu.Unlock()
	p := &in.posted
	if len(p.Buf) < size || p.claimed || in.arrivals.Len() > 0 || in.closed || !in.takesFrom(from, port) || in.cannotAnswer(from) {
		return nil
	}
	p.claimed = p.Lease.Hold(h)
	if !p.claimed {
		return nil
	}
	return p
}

func (in *Inbox) completePosted(a *arrival, size int) {
	p := &in.posted
	in.describe(a, &p.receipt, size)
	p.receipt.N, p.filled = size, true
	t := &in.tally
	t.queued, t.delivered, t.added, t.freed, t.copied = t.queued+1, t.delivered+1, t.added+size, t.freed+size, t.copied+size
	in.Poster.WakeAll()
}

// Unpost takes the buffer back, and reports whether a datagram is in it.
func (in *Inbox) Unpost(r *endpoint.Receipt) bool {
	p := &in.posted
	p.Lease.Revoke()
	in.mu.Lock()
	defer in.mu.Unlock()
	p.Buf = nil
	if in.closed {
		in.publish()
	}
	if p.filled && in.standingBy && in.arrivals.Len() > 0 { // they woke only the poster
		in.wakeReceiver()
	}
	*r = p.receipt
	return p.filled
}

// Posting reports whether a buffer is posted, and whether a link is filling it.
func (in *Inbox) Posting() (posted, held bool) {
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.posted.Buf != nil, in.posted.Lease.Held()
}
