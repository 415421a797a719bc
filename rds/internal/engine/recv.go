package engine

import (
	"context"
	"net/netip"
	"syscall"
	"time"

	"github.com/gords/gords/mr"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/wire"
)

// arrival is a datagram in a port's queue.
type arrival struct {
	span
	conn    *conn // nil if it came from this node
	seq     uint64
	cookie  mr.Cookie
	arrived int64
	runEnd  uint32 // where the frames behind it in its block end, if it heads a run
	port    uint16
}

// loan is the buffer of a blocked receiver, into which a link may read a large
// datagram directly.
type loan struct {
	buf  []byte
	link *link // the one that is filling it
	// receipt describes the datagram once done is set.
	receipt endpoint.Receipt
	done    bool
}

// Recv implements [endpoint.Port].
func (p *Port) Recv(ctx context.Context, into endpoint.Payload, flags endpoint.Flags) (r endpoint.Receipt, err error) {
	n := p.node
	n.mu.Lock()
	lent, err := p.awaitArrival(ctx, into.Data, flags, &r)
	if err == nil && !lent {
		p.take(&into, flags, &r)
	}
	n.unlock()
	return r, err
}

// RecvBatch implements [endpoint.Port].
func (p *Port) RecvBatch(ctx context.Context, batch []endpoint.Incoming, flags endpoint.Flags) (int, error) {
	if len(batch) == 0 {
		return 0, nil
	}
	if flags&endpoint.Peek != 0 {
		batch = batch[:1]
	}
	p.node.mu.Lock()
	defer p.node.unlock()
	lent, err := p.awaitArrival(ctx, batch[0].Data, flags, &batch[0].Receipt)
	if err != nil {
		return 0, err
	}
	filled := pick(lent, 1, 0)
	for ; filled < len(batch) && p.arrivals.Len() > 0; filled++ {
		p.take(&batch[filled].Payload, flags, &batch[filled].Receipt)
	}
	return filled, nil
}

// awaitArrival returns when the queue has a datagram or, if lent is set, one is
// in buf and r. It unlocks.
func (p *Port) awaitArrival(ctx context.Context, buf []byte, flags endpoint.Flags, r *endpoint.Receipt) (lent bool, err error) {
	n := p.node
	n.receives++
	if flags&^(endpoint.DontWait|endpoint.Peek) != 0 {
		return false, endpoint.Errorf(syscall.EOPNOTSUPP, "a receive takes no flags but DontWait and Peek")
	}
	for polled := false; ; polled = true {
		if err := p.interrupted(ctx, &p.readDeadline); err != nil {
			p.passOn()
			return false, err
		}
		switch {
		case p.arrivals.Len() > 0:
			return false, nil
		case flags&endpoint.DontWait != 0 && polled:
			return false, endpoint.ErrEmpty
		case flags&endpoint.DontWait != 0:
			n.pollOnce(func() bool { return p.arrivals.Len() > 0 })
		case flags&endpoint.Peek != 0 || len(buf) <= maxPacked || p.loan != nil:
			n.wait(ctx, &p.readers, nil)
		case p.waitLending(ctx, buf, r):
			p.passOn()
			return true, nil
		}
	}
}

// waitLending waits with buf on loan, and reports whether it was filled. It unlocks.
func (p *Port) waitLending(ctx context.Context, buf []byte, r *endpoint.Receipt) bool {
	w := p.node.newWaiter()
	defer p.node.freeWaiter(w)
	w.loan.buf = buf
	p.loan = &w.loan
	p.node.wait(ctx, &p.readers, w)
	if w.loan.link != nil {
		w.loan.link.returnLoan()
	}
	done := w.loan.done
	*r, w.loan, p.loan = w.loan.receipt, loan{}, nil
	return done
}

// passOn wakes another receiver if a datagram is left for it.
func (p *Port) passOn() {
	if len(p.readers.waiting) > 0 && p.arrivals.Len() > 0 {
		p.node.wakeOne(&p.readers)
	}
}

// take copies out the oldest datagram. It unlocks.
func (p *Port) take(into *endpoint.Payload, flags endpoint.Flags, r *endpoint.Receipt) {
	n := p.node
	a := p.arrivals.At(0)
	p.describe(a, r)
	data := a.span
	if flags&endpoint.Peek != 0 {
		data.block.refs++
	} else {
		p.dequeue()
		n.count(recvDelivered)
	}
	p.afterTaking()
	if data.len() > maxPacked {
		n.unlock()
		r.N = into.Scatter(data.bytes())
		n.mu.Lock()
	} else {
		r.N = into.Scatter(data.bytes())
	}
	data.block.release()
	n.counters.add(copyToUser, r.N)
}

func (p *Port) afterTaking() {
	if p.node.congestion.Len() > 0 {
		p.updateCongestion()
	}
	p.passOn()
}

func (p *Port) describe(a *arrival, r *endpoint.Receipt) {
	r.From = netip.AddrPortFrom(p.node.source(a), a.port)
	r.Size, r.Cookie, r.Arrived = a.len(), a.cookie, a.arrived
}

func (n *Node) source(a *arrival) netip.Addr {
	if a.conn == nil {
		return n.config.Addr
	}
	return a.conn.peer
}

func (p *Port) accepts(from netip.Addr, port uint16) bool {
	return !p.closing && (!p.peer.IsValid() || p.peer == netip.AddrPortFrom(from, port))
}

// takes reports whether p, which may be nil, takes a datagram, and counts it if not.
func (n *Node) takes(p *Port, from netip.Addr, port uint16) bool {
	if p != nil && p.accepts(from, port) {
		return true
	}
	n.count(pick(p != nil && p.closing, recvDropDeadSock, recvDropNoSock))
	return false
}

// overflowing reports whether the port has reached its hard limit.
func (p *Port) overflowing() bool { return p.unread >= 2*p.readBuffer+2*wire.MaxPayload }

func (p *Port) queue(a arrival) {
	n := p.node
	if p.timestamps {
		a.arrived = time.Now().UnixNano()
	}
	*p.arrivals.Push() = a
	p.arrived++
	p.unread += overhead + a.len()
	n.count(recvQueued)
	n.counters.add(recvBytesAdded, a.len())
	if p.unread > p.readBuffer {
		p.updateCongestion()
	}
	if p.proxy != nil {
		p.proxy.refill()
	}
	if len(p.readers.waiting) > 0 {
		n.wakeOne(&p.readers)
	}
}

// completeLoan delivers the datagram that is in the loaned buffer.
func (p *Port) completeLoan(a arrival) {
	n := p.node
	if p.timestamps {
		a.arrived = time.Now().UnixNano()
	}
	p.describe(&a, &p.loan.receipt)
	p.loan.receipt.N, p.loan.done = a.len(), true
	n.count(recvQueued)
	n.count(recvDelivered)
	for _, bytes := range [...]counter{recvBytesAdded, recvBytesFreed, copyToUser} {
		n.counters.add(bytes, a.len())
	}
	n.wakeAll(&p.readers)
}

func (p *Port) dequeue() span {
	a := p.arrivals.At(0)
	data := a.span
	if a.advance() {
		data.block.refs++
	} else {
		p.arrivals.Pop()
	}
	p.unread -= overhead + data.len()
	p.node.counters.add(recvBytesFreed, data.len())
	return data
}

// updateCongestion brings the port's bit, and the links that it has paused, in
// line with its queue.
func (p *Port) updateCongestion() {
	n := p.node
	if p.proxy != nil {
		p.proxy.settle()
	}
	if len(p.paused) > 0 && p.unread <= p.readBuffer {
		for _, l := range p.paused {
			l.setPaused(false)
		}
		p.paused = nil
	}
	if !n.congestion.Update(p.number, p.unread, p.readBuffer) {
		return
	}
	p.congestedAt = n.now()
	n.mapVersion++
	n.revokeCredit()
	n.stalled.Wake(&n.congestion, (*flow).resume)
	for _, l := range n.links {
		l.conn.schedule()
	}
}
