//go:build linux && !gords_portable

package client

import (
	"context"
	"net/netip"
	"slices"

	"github.com/gords/gords/internal/attach/direct"
	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
)

// returnBytes is how much of the ring a busy receiver holds back at most.
const returnBytes = 16 << 10

// Recv implements [endpoint.Port].
func (p *Port) Recv(ctx context.Context, into endpoint.Payload, flags endpoint.Flags) (endpoint.Receipt, error) {
	batch := [1]endpoint.Incoming{{Payload: into}}
	_, err := p.RecvBatch(ctx, batch[:], flags)
	return batch[0].Receipt, err
}

// RecvBatch implements [endpoint.Port]. What is in a ring has been
// acknowledged, so it is handed over even when the node has gone.
func (p *Port) RecvBatch(ctx context.Context, batch []endpoint.Incoming, flags endpoint.Flags) (n int, err error) {
	if flags&^(endpoint.DontWait|endpoint.Peek|endpoint.Standby|endpoint.Following) != 0 {
		return 0, endpoint.ErrRecvFlags
	}
	w, hasTurn := p.forReads(ctx).pastDown(), false
	w.standsBy = flags&endpoint.Standby != 0
	for again := true; again; again = n == 0 && err == nil && len(batch) > 0 {
		var a *attachment
		a, err = p.enter()
		if err != nil {
			break
		}
		// The node lowers this after it has filled the ring, so it is read before.
		backlog := a.shared.Backlog.Load() != 0
		err = p.interrupted(w)
		if err == nil {
			n, err = p.take(batch, flags)
		}
		switch {
		case n > 0 || err != nil || len(batch) == 0:
		case flags&endpoint.DontWait != 0:
			if !backlog || !a.awaitBriefly(shm.TopicDatagram, a.hasArrival) {
				err = endpoint.ErrEmpty
			}
		case !hasTurn && !w.standsBy:
			err = p.receiving.take(a, w)
			hasTurn = err == nil
		default:
			err = a.await(w, shm.TopicDatagram, func() bool { return a.hasArrival() || a.down.Load() && p.hasEnding(a) })
		}
		a.leave()
	}
	if hasTurn {
		p.receiving.give()
	}
	return n, err
}

// Readable implements [endpoint.Port].
func (p *Port) Readable() bool {
	a, err := p.enter()
	if err != nil {
		return false
	}
	defer a.leave()
	return a.hasArrival()
}

func (a *attachment) hasOwnArrival() bool {
	return a.shared.RecvHead.Load() != a.shared.RecvTail.Load() || a.backlog.Load() != nil
}

func (a *attachment) hasArrival() bool {
	found := a.hasOwnArrival()
	if !found {
		a.withDirectRings(func(c *direct.Receivers) { found = c.HasArrival() })
	}
	return found
}

// withDirectRings calls f with recvMu, if there are any.
func (a *attachment) withDirectRings(f func(*direct.Receivers)) {
	if a.incoming.Some.Load() {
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
		a.in.GoOnWith(*backlog)
		a.shared.RecvHead.Store(a.in.Look()) // the node has finished with it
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
	case flags&endpoint.Following == 0: // a peek takes the error too, as with Linux
		p.unread = slices.Delete(p.unread, 0, 1)
		a.leave()
	}
	return 0, endpoint.ErrRestarted
}

// take is called with recvMu.
func (a *attachment) take(batch []endpoint.Incoming, peek bool) (n int, err error) {
	before := a.in.Position
	for n < len(batch) {
		m := &batch[n]
		if r, data, own := a.incoming.Choose(&a.in); r != nil {
			m.Receipt = endpoint.Receipt{From: r.From, N: m.Scatter(data), Size: len(data)}
			n++
			if peek {
				break
			}
			a.incoming.Skip(r, len(data))
			continue
		} else if !own {
			break
		}
		k, record, ringErr := a.in.Peek()
		spent, header, data := shm.SplitArrival(k, record)
		if header == nil {
			if n == 0 && (k != 0 || ringErr != nil) {
				err = a.corrupt()
			}
			break
		}
		a.port.spend(spent)
		if a.in.Position >= a.vetUntil || header.From == a.vetted {
			m.Receipt = endpoint.Receipt{
				From: header.From.Unpack(a.port.zone()), N: m.Scatter(data), Size: len(data), Cookie: header.Cookie, Arrived: header.Arrived,
			}
			n++
			if peek {
				break
			}
		}
		a.skip(record, len(data))
	}
	if a.in.Position != before {
		a.account()
	}
	return n, err
}

// skip passes a record of the socket's own ring, with a datagram of that size.
func (a *attachment) skip(record []byte, size int) {
	a.in.Skip(record)
	a.taken += shm.Tally(size)
	a.incoming.Pass()
}

func (p *Port) spend(spent []shm.Spending) {
	for _, s := range spent {
		p.lender.EndSpent(s.Cookie, s.Call)
	}
}

// endSpent ends the regions that unread datagrams have spent.
func (p *Port) endSpent(a *attachment) {
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	rest := a.in
	rest.GoOnWith(nil)
	if backlog := a.backlog.Load(); backlog != nil {
		rest.GoOnWith(*backlog)
	}
	for _, unread := range []*shm.Consumer{&a.in, &rest} {
		for k, record := range unread.Records() {
			spent, _, _ := shm.SplitArrival(k, record)
			p.spend(spent)
		}
	}
}

// account tells the node what has been read. Room in the ring goes back in larger
// pieces, and whenever the ring may be empty. It is called with recvMu.
func (a *attachment) account() {
	a.shared.Taken.Store(a.taken)
	mark := a.shared.Mark.Load()
	due := shm.Passed(mark, a.taken)
	if due || a.in.CaughtUp() || a.in.Position-a.in.Published >= returnBytes {
		a.in.Publish()
	}
	if !due {
		return
	}
	reached := a.shared.Mark.CompareAndSwap(mark, shm.MarkReached)
	if reached {
		a.rouse()
	}
}

// reportReading has the node look at what is unread. A ring that outlasts a larger
// read buffer can be all that keeps the port congested.
func (a *attachment) reportReading() {
	a.shared.Mark.Store(shm.MarkReached)
	a.rouse()
}

// RecvPlain takes a datagram that is waiting and has no cookie or timestamp. If
// there is none, the size is negative, and Recv knows what to do.
func (p *Port) RecvPlain(buf []byte) (from netip.AddrPort, id address.ID, size int) {
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	if len(p.unread) == 0 || p.readDeadline.Passed() {
		return from, 0, -1
	}
	a := p.unread[0]
	a.incoming.KeepDistance()
	if r, data, own := a.incoming.Choose(&a.in); r != nil {
		copy(buf, data)
		a.incoming.Skip(r, len(data))
		return netip.AddrPortFrom(r.From.IP, r.From.Port), r.From.ID, len(data)
	} else if !own {
		return from, 0, -1
	}
	k, body, _ := a.in.Peek()
	if k != shm.KindDatagram || len(body) < shm.ArrivalSize || a.in.Position < a.vetUntil {
		return from, 0, -1
	}
	header := shm.Overlay[shm.Arrival](body)
	if header.Cookie != 0 || header.Arrived != 0 {
		return from, 0, -1
	}
	if header.From != p.source.packed {
		p.source = bothForms{header.From.Unpack(p.zone()), header.From}
	}
	copy(buf, body[shm.ArrivalSize:])
	a.skip(body, len(body)-shm.ArrivalSize)
	a.account()
	source := &p.source.addr
	return netip.AddrPortFrom(source.IP, source.Port), source.ID, len(body) - shm.ArrivalSize
}
