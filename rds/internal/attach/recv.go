package attach

import (
	"context"
	"net/netip"
	"syscall"

	"github.com/gords/gords/rds/internal/endpoint"
)

// returnBytes is how much of the ring a busy receiver holds back at most.
const returnBytes = 16 << 10

// Recv implements [endpoint.Port].
func (p *Port) Recv(ctx context.Context, into endpoint.Payload, flags endpoint.Flags) (endpoint.Receipt, error) {
	batch := [1]endpoint.Incoming{{Payload: into}}
	_, err := p.RecvBatch(ctx, batch[:], flags)
	return batch[0].Receipt, err
}

// RecvBatch implements [endpoint.Port]. What is in the ring has been
// acknowledged, so it is handed over even when the node has gone.
func (p *Port) RecvBatch(ctx context.Context, batch []endpoint.Incoming, flags endpoint.Flags) (int, error) {
	if flags&^(endpoint.DontWait|endpoint.Peek) != 0 {
		return 0, endpoint.Errorf(syscall.EOPNOTSUPP, "a receive takes no flags but DontWait and Peek")
	}
	if err := p.enter(); err != nil || len(batch) == 0 {
		return 0, err
	}
	defer p.leave()
	w := p.reading(ctx)
	for {
		if err := p.interrupted(w); err != nil {
			return 0, err
		}
		// The node lowers this after it has filled the ring, so it is read before.
		backlog := p.shared.backlog.Load() != 0
		if n, err := p.take(batch, flags&endpoint.Peek != 0); n > 0 || err != nil {
			return n, err
		}
		switch {
		case flags&endpoint.DontWait == 0 || p.hungUp.Load():
			if err := p.await(w, awaitDatagram, p.hasArrival); err != nil {
				return 0, err
			}
		case !backlog || !p.awaitBriefly(awaitDatagram, p.hasArrival):
			return 0, endpoint.ErrEmpty
		}
	}
}

func (p *Port) hasArrival() bool { return p.shared.recvHead.Load() != p.shared.recvTail.Load() }

func (p *Port) take(batch []endpoint.Incoming, peek bool) (n int, err error) {
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	before := p.in.position
	for n < len(batch) {
		k, body, ringErr := p.in.peek()
		if k != kindDatagram || len(body) < arrivalSize {
			if n == 0 && (k != 0 || ringErr != nil) {
				err = p.corrupt()
			}
			break
		}
		a, data, m := overlay[arrival](body), body[arrivalSize:], &batch[n]
		m.Receipt = endpoint.Receipt{
			From: a.from.unpack(p.zone()), N: m.Scatter(data), Size: len(data), Cookie: a.cookie, Arrived: a.arrived,
		}
		if n++; peek {
			break
		}
		p.in.skip(body)
		p.taken += tally(len(data))
	}
	if p.in.position != before {
		p.account()
	}
	return n, err
}

// account tells the node what has been read. Room in the ring goes back in larger
// pieces, and whenever the ring may be empty. It is called with recvMu.
func (p *Port) account() {
	p.shared.taken.Store(p.taken)
	mark := p.shared.mark.Load()
	due := passed(mark, p.taken)
	if due || p.in.position == p.in.seen || p.in.position-p.in.published >= returnBytes {
		p.in.publish()
	}
	if due && p.shared.mark.CompareAndSwap(mark, markReached) {
		p.rouse()
	}
}

// RecvPlain takes a datagram that is waiting and has no cookie or timestamp. If
// there is none, the size is negative, and Recv knows what to do.
func (p *Port) RecvPlain(buf []byte) (from netip.AddrPort, size int) {
	size = -1
	p.recvMu.Lock()
	if !p.closed.Load() && !p.readDeadline.passed.Load() {
		if k, body, _ := p.in.peek(); k == kindDatagram && len(body) >= arrivalSize {
			if a := overlay[arrival](body); a.cookie == 0 && a.arrived == 0 {
				if a.from != p.source.packed {
					p.source.packed, p.source.addr = a.from, a.from.unpack(p.zone())
				}
				from, size = p.source.addr, len(body)-arrivalSize
				copy(buf, body[arrivalSize:])
				p.in.skip(body)
				p.taken += tally(size)
				p.account()
			}
		}
	}
	p.recvMu.Unlock()
	return from, size
}

// RecvNotification implements [endpoint.Port].
func (p *Port) RecvNotification(ctx context.Context, flags endpoint.Flags) (n endpoint.Notification, err error) {
	if err := p.enter(); err != nil {
		return n, err
	}
	defer p.leave()
	w, r := p.reading(ctx), request{call: call{op: opNotification}}
	news := func() bool { return p.quietAt.Load() != uint64(p.shared.events.Load())+1 }
	for {
		if err := p.stopped(w); err != nil {
			return n, err
		}
		if events := p.shared.events.Load(); news() {
			err = p.exchange(w, &r, func(answer *reply, err error) {
				if err != nil {
					p.quietAt.Store(uint64(events) + 1)
					return
				}
				n.Peer, n.Token = answer.peer.unpack(p.zone()), answer.value
				n.Status, n.Uncongested = answer.status, answer.uncongested != 0
			})
			if !wouldWait(err) {
				return n, err
			}
		}
		if flags&endpoint.DontWait != 0 {
			return n, endpoint.ErrEmpty
		}
		if err := p.await(w, awaitEvent, news); err != nil {
			return n, err
		}
	}
}
