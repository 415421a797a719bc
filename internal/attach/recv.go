package attach

import (
	"context"
	"net/netip"
	"slices"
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
		a, err = p.enter()
		if err != nil {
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
	found := a.hasOwnArrival()
	if !found {
		a.withDirectRings(func(c *incoming) { found = c.hasArrival() })
	}
	return found
}

// withDirectRings calls f with recvMu, if there are any.
func (a *attachment) withDirectRings(f func(*incoming)) {
	if a.incoming.some.Load() {
		a.port.recvMu.Lock()
		defer a.port.recvMu.Unlock()
		f(&a.incoming)
	}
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
		a.in.goOnWith(*backlog)
		a.shared.recvHead.Store(a.in.look()) // the node has finished with it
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
		if r, data, own := a.incoming.choose(&a.in); r != nil {
			m.Receipt = endpoint.Receipt{From: r.from, N: m.Scatter(data), Size: len(data)}
			n++
			if peek {
				break
			}
			a.incoming.skip(r, len(data))
			continue
		} else if !own {
			break
		}
		k, record, ringErr := a.in.peek()
		spent, header, data := splitArrival(k, record)
		if header == nil {
			if n == 0 && (k != 0 || ringErr != nil) {
				err = a.corrupt()
			}
			break
		}
		a.port.spend(spent)
		if a.in.position >= a.vetUntil || header.from == a.vetted {
			m.Receipt = endpoint.Receipt{
				From: header.from.unpack(a.port.zone()), N: m.Scatter(data), Size: len(data), Cookie: header.cookie, Arrived: header.arrived,
			}
			n++
			if peek {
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

// skip passes a record of the socket's own ring, with a datagram of that size.
func (a *attachment) skip(record []byte, size int) {
	a.in.skip(record)
	a.taken += tally(size)
	a.incoming.pass()
}

func (p *Port) spend(spent []spending) {
	for _, s := range spent {
		p.lender.EndSpent(s.cookie, s.call)
	}
}

// endSpent ends the regions that unread datagrams have spent.
func (p *Port) endSpent(a *attachment) {
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	rest := a.in
	rest.goOnWith(nil)
	if backlog := a.backlog.Load(); backlog != nil {
		rest.goOnWith(*backlog)
	}
	for _, unread := range []*consumer{&a.in, &rest} {
		for k, record := range unread.records() {
			spent, _, _ := splitArrival(k, record)
			p.spend(spent)
		}
	}
}

// account tells the node what has been read. Room in the ring goes back in larger
// pieces, and whenever the ring may be empty. It is called with recvMu.
func (a *attachment) account() {
	a.shared.taken.Store(a.taken)
	mark := a.shared.mark.Load()
	due := passed(mark, a.taken)
	if due || a.in.caughtUp() || a.in.position-a.in.published >= returnBytes {
		a.in.publish()
	}
	if !due {
		return
	}
	reached := a.shared.mark.CompareAndSwap(mark, markReached)
	if reached {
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
	if r, data, own := a.incoming.choose(&a.in); r != nil {
		copy(buf, data)
		a.incoming.skip(r, len(data))
		return r.from, len(data)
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
