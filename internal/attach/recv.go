package attach

import (
	"context"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
)

// returnBytes is how much of the ring a busy receiver holds back at most.
const returnBytes = 16 << 10

// Following is a flag for a receive that adds to a batch, and whose error is not
// passed on. It leaves [ErrRestarted] to the next.
const Following endpoint.Flags = 1 << 31

// Recv implements [endpoint.Port].
func (p *Port) Recv(ctx context.Context, into endpoint.Payload, flags endpoint.Flags) (endpoint.Receipt, error) {
	batch := [1]endpoint.Incoming{{Payload: into}}
	_, err := p.RecvBatch(ctx, batch[:], flags)
	return batch[0].Receipt, err
}

// RecvBatch implements [endpoint.Port]. What is in a ring has been
// acknowledged, so it is handed over even when the node has gone.
func (p *Port) RecvBatch(ctx context.Context, batch []endpoint.Incoming, flags endpoint.Flags) (n int, err error) {
	if flags&^(endpoint.DontWait|endpoint.Peek|Following) != 0 {
		return 0, endpoint.Errorf(syscall.EOPNOTSUPP, "a receive takes no flags but DontWait and Peek")
	}
	w, hasTurn := p.reading(ctx).pastDown(), false
	for again := true; again; again = n == 0 && err == nil && len(batch) > 0 {
		var a *attachment
		if a, err = p.enter(); err != nil {
			break
		}
		// The node lowers this after it has filled the ring, so it is read before.
		backlog := a.shared.backlog.Load() != 0
		if err = p.interrupted(w); err == nil {
			n, err = p.take(batch, flags)
		}
		switch {
		case n > 0 || err != nil || len(batch) == 0:
		case flags&endpoint.DontWait != 0:
			if !backlog || !a.awaitBriefly(awaitDatagram, a.hasArrival) {
				err = endpoint.ErrEmpty
			}
		case !hasTurn:
			err = p.receiving.take(a, w)
			hasTurn = err == nil
		default:
			err = a.await(w, awaitDatagram, func() bool { return a.hasArrival() || a.down.Load() && p.hasEnding(a) })
		}
		a.leave()
	}
	if hasTurn {
		p.receiving.give()
	}
	return n, err
}

func (a *attachment) hasOwnArrival() bool {
	return a.shared.recvHead.Load() != a.shared.recvTail.Load() || a.backlog.Load() != nil
}

func (a *attachment) hasArrival() bool {
	if own := a.hasOwnArrival(); own || !a.incoming.some.Load() {
		return own
	}
	a.port.recvMu.Lock()
	defer a.port.recvMu.Unlock()
	return a.incoming.hasArrival()
}

// hasEnding reports whether a receive need wait on a, which is down, no longer.
func (p *Port) hasEnding(a *attachment) bool {
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	return p.superseded(a) || len(p.unread) > 0 && p.unread[0].settled.Load()
}

// take fills batch from the oldest ring, or tells what has ended it.
func (p *Port) take(batch []endpoint.Incoming, flags endpoint.Flags) (n int, err error) {
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	if len(p.unread) == 0 {
		if refusal := p.refusal.Load(); refusal != nil {
			return 0, *refusal
		}
		return 0, nil
	}
	a := p.unread[0]
	down, settled, backlog := a.down.Load(), a.settled.Load(), a.backlog.Load()
	n, err = a.take(batch, flags&endpoint.Peek != 0)
	if n == 0 && err == nil && backlog != nil && len(batch) > 0 {
		a.in = a.after(*backlog)
		a.shared.recvHead.Store(a.in.seen) // the node has finished with it
		a.backlog.Store(nil)
		n, err = a.take(batch, flags&endpoint.Peek != 0)
	}
	switch {
	case n > 0 || err != nil || !down || len(batch) == 0:
		return n, err
	case !p.options.Reattach || a.expelled():
		return 0, a.reason()
	case !settled:
		return 0, nil
	case flags&(endpoint.Peek|Following) == 0:
		p.unread = slices.Delete(p.unread, 0, 1)
		a.leave()
	}
	return 0, ErrRestarted
}

// take is called with recvMu.
func (a *attachment) take(batch []endpoint.Incoming, peek bool) (n int, err error) {
	before := a.in.position
	for n < len(batch) {
		m := &batch[n]
		if r, record, own := a.chooseRing(); r != nil {
			data := record[directHeaderSize:]
			m.Receipt = endpoint.Receipt{From: r.from.addr, N: m.Scatter(data), Size: len(data)}
			if n++; peek {
				break
			}
			a.incoming.skip(r, record)
			continue
		} else if !own {
			break
		}
		k, record, ringErr := a.in.peek()
		body := a.port.spend(k, record)
		if len(body) < arrivalSize {
			if n == 0 && (k != 0 || ringErr != nil) {
				err = a.corrupt()
			}
			break
		}
		header, data := overlay[arrival](body), body[arrivalSize:]
		if a.in.position >= a.vetUntil || header.from == a.vetted {
			m.Receipt = endpoint.Receipt{
				From: header.from.unpack(a.port.zone()), N: m.Scatter(data), Size: len(data), Cookie: header.cookie, Arrived: header.arrived,
			}
			if n++; peek {
				break
			}
		}
		a.skip(record, len(data))
	}
	if a.in.position != before {
		a.account()
	}
	return n, err
}

// after returns a consumer of records that go on from the end of the ring.
func (a *attachment) after(records []byte) consumer {
	start := a.shared.recvHead.Load()
	end := new(atomic.Uint64)
	end.Store(start + uint64(len(records)))
	return consumer{cursor{data: records, own: &a.shared.recvTail, peer: end, position: start, seen: end.Load()}}
}

// skip passes a record of the socket's own ring, with a datagram of that size.
func (a *attachment) skip(record []byte, size int) {
	a.in.skip(record)
	a.taken += tally(size)
	a.incoming.pass()
}

// spend ends the regions that a record says are spent, and returns its datagram,
// or nil if it has none.
func (p *Port) spend(k kind, record []byte) []byte {
	if k == kindDatagram {
		return record
	}
	for k == kindSpending && len(record) >= spendingSize {
		spent := *overlay[spending](record)
		record = record[spendingSize:]
		if spent.cookie == 0 {
			return record
		}
		p.lender.EndSpent(spent.cookie, spent.call)
	}
	return nil
}

// endSpent ends the regions that unread datagrams have spent.
func (p *Port) endSpent(a *attachment) {
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	for k, record := range a.in.records() {
		p.spend(k, record)
	}
	if backlog := a.backlog.Load(); backlog != nil {
		rest := a.after(*backlog)
		for k, record := range rest.records() {
			p.spend(k, record)
		}
	}
}

// account tells the node what has been read. Room in the ring goes back in larger
// pieces, and whenever the ring may be empty. It is called with recvMu.
func (a *attachment) account() {
	a.shared.taken.Store(a.taken)
	mark := a.shared.mark.Load()
	due := passed(mark, a.taken)
	if due || a.in.position == a.in.seen || a.in.position-a.in.published >= returnBytes {
		a.in.publish()
	}
	if due && a.shared.mark.CompareAndSwap(mark, markReached) {
		a.rouse()
	}
}

// reportReading has the node look at what is unread. A ring that outlasts a larger
// read buffer can be all that keeps the port congested.
func (a *attachment) reportReading() {
	a.shared.mark.Store(markReached)
	a.rouse()
}

// RecvPlain takes a datagram that is waiting and has no cookie or timestamp. If
// there is none, the size is negative, and Recv knows what to do.
func (p *Port) RecvPlain(buf []byte) (from netip.AddrPort, size int) {
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	if len(p.unread) == 0 || p.readDeadline.Passed() {
		return from, -1
	}
	a := p.unread[0]
	a.incoming.keepDistance()
	if r, record, own := a.chooseRing(); r != nil {
		copy(buf, record[directHeaderSize:])
		a.incoming.skip(r, record)
		return r.from.addr, len(record) - directHeaderSize
	} else if !own {
		return from, -1
	}
	k, body, _ := a.in.peek()
	if k != kindDatagram || len(body) < arrivalSize || a.in.position < a.vetUntil {
		return from, -1
	}
	header := overlay[arrival](body)
	if header.cookie != 0 || header.arrived != 0 {
		return from, -1
	}
	if header.from != p.source.packed {
		p.source = bothForms{header.from.unpack(p.zone()), header.from}
	}
	copy(buf, body[arrivalSize:])
	a.skip(body, len(body)-arrivalSize)
	a.account()
	return p.source.addr, len(body) - arrivalSize
}
