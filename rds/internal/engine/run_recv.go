package engine

import (
	"net/netip"

	"github.com/gords/gords/rds/internal/wire"
)

// The fast path of receiving.
//
// Small, plain datagrams that follow each other from one source to one port are
// copied into its queue in one piece, headers and all. Their arrival describes
// the oldest of them, and moves on to the next when that is taken.

// receiveRun queues the plain frames at the front of data that go on where h,
// which the link has just handled, left off. It returns their size.
func (l *link) receiveRun(h *wire.Header, data []byte) int {
	n, c := l.node, l.conn
	first, ports := c.rx.Last()+1, wire.MakePorts(h.SrcPort, h.DstPort)
	if len(data) < overhead || !wire.IsPlain((*[overhead]byte)(data), first, ports) {
		return 0
	}
	p, firstLen := n.port(h.DstPort), overhead+wire.PayloadLen(data)
	if p == nil || firstLen > maxPacked || h.SrcPort == wire.PingPort || l.failedOp >= first || c.deferred.Len() > 0 ||
		p.timestamps || p.unread > 2*p.readBuffer || !p.accepts(c.peer, h.SrcPort) {
		return 0
	}
	room := p.packer.room(firstLen)
	data = data[:min(len(data), len(room))]
	size, next := 0, first
	for rest := data; len(rest) >= overhead && wire.IsPlain((*[overhead]byte)(rest), next, ports); next++ {
		frameLen := overhead + wire.PayloadLen(rest)
		if frameLen > min(len(rest), maxPacked) {
			break
		}
		size, rest = size+frameLen, rest[frameLen:]
	}
	if size == 0 {
		return 0
	}
	copy(room, data[:size])
	run, more := p.packer.take(size), int(next-first-1)
	l.heard = next - 1
	c.rx.Accept(l.heard, false)
	p.unread += size - firstLen
	n.counters.add(recvQueued, more)
	n.counters.add(recvBytesAdded, size-firstLen-more*overhead)
	p.queue(arrival{
		span:   span{run.block, run.start + overhead, run.start + uint32(firstLen)},
		runEnd: run.end, conn: c, seq: first, port: h.SrcPort,
	})
	return size
}

// advance moves a on to the next datagram of its run, and reports whether there is one.
func (a *arrival) advance() bool {
	if a.end >= a.runEnd {
		return false
	}
	a.start = a.end + overhead
	a.end = a.start + uint32(wire.PayloadLen(a.block.data[a.end:]))
	a.seq++
	return true
}

// plainArrival returns the oldest arrival, if a receive can take it with no decision.
func (p *Port) plainArrival() *arrival {
	if p.arrivals.Len() == 0 || p.readDeadline.passed {
		return nil
	}
	if a := p.arrivals.At(0); a.len() <= maxPacked && a.cookie == 0 && a.arrived == 0 {
		return a
	}
	return nil
}

// RecvPlain takes a small datagram that is waiting and has no cookie or
// timestamp. If there is none, the size is negative, and Recv knows what to do.
func (p *Port) RecvPlain(buf []byte) (from netip.AddrPort, size int) {
	n := p.node
	n.mu.Lock()
	a := p.plainArrival()
	if a == nil {
		n.mu.Unlock()
		return from, -1
	}
	from, size = netip.AddrPortFrom(n.source(a), a.port), a.len()
	stored := copy(buf, a.bytes())
	p.tookPlain(a, !a.advance(), 1, size, stored)
	n.unlock()
	return from, size
}

// Arrived is the datagrams from one source at the front of a port's queue.
type Arrived struct {
	From netip.AddrPort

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
	if r.start = r.end + overhead; r.end < len(r.data) {
		r.end = r.start + wire.PayloadLen(r.data[r.end:])
	}
	return n
}

// RecvRuns is RecvPlain for many datagrams. It calls take, with the node locked,
// for one source after another until take leaves a datagram. It reports whether
// the queue holds more.
func (p *Port) RecvRuns(take func(*Arrived)) bool {
	n, r := p.node, &p.taking
	n.mu.Lock()
	defer n.unlock()
	for a := p.plainArrival(); a != nil; a = p.plainArrival() {
		*r = Arrived{
			From: netip.AddrPortFrom(n.source(a), a.port),
			data: a.block.data[:max(a.end, a.runEnd)], start: int(a.start), end: int(a.end),
		}
		take(r)
		r.data = nil
		exhausted := r.Size() < 0
		a.start, a.end, a.seq = uint32(r.start), uint32(r.end), a.seq+uint64(r.count)
		if p.tookPlain(a, exhausted, r.count, r.bytes, r.stored); !exhausted {
			break
		}
	}
	return p.arrivals.Len() > 0
}

// tookPlain accounts for datagrams that were taken from the oldest arrival.
func (p *Port) tookPlain(a *arrival, exhausted bool, count, bytes, stored int) {
	n := p.node
	if exhausted {
		a.block.release()
		p.arrivals.Pop()
	}
	n.receives++
	p.unread -= count*overhead + bytes
	n.counters.add(recvDelivered, count)
	n.counters.add(recvBytesFreed, bytes)
	n.counters.add(copyToUser, stored)
	p.afterTaking()
}
