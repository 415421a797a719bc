package engine

import (
	"context"
	"net/netip"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/memory/buffer"
)

// RecvPlain implements [endpoint.Port].
func (p *Port) RecvPlain(buf []byte) (from netip.AddrPort, id address.ID, size int) {
	if p.reads.Passed() {
		return from, 0, -1
	}
	p.node.shards.Receiving()
	return p.inbox.TakePlain(buf)
}

// Readable implements [endpoint.Port].
func (p *Port) Readable() bool { return p.inbox.Readable() }

// RecvRuns is [inbox.Inbox.TakeRuns].
func (p *Port) RecvRuns(take func(*inbox.Arrived)) bool { return p.inbox.TakeRuns(take) }

// Recv implements [endpoint.Port].
func (p *Port) Recv(ctx context.Context, into endpoint.Payload, flags endpoint.Flags) (endpoint.Receipt, error) {
	return p.RecvOrLend(ctx, into, flags, nil)
}

// RecvOrLend is Recv, but unless lent is nil it may store a large datagram's own memory there.
func (p *Port) RecvOrLend(ctx context.Context, into endpoint.Payload, flags endpoint.Flags, lent *buffer.Span) (r endpoint.Receipt, err error) {
	if flags&^(endpoint.DontWait|endpoint.Peek|endpoint.Standby) != 0 {
		return r, endpoint.ErrRecvFlags
	}
	p.node.shards.Receiving()
	in, taken, posted := p.inbox, false, false
	unpost := func() {
		if posted {
			taken, posted = in.Unpost(&r), false
		}
	}
	err = p.await(ctx, &p.reads, flags, never, func(bool) (wait.Ticket, error) {
		asReader, asPoster := in.Readers.Ticket(), in.Poster.Ticket()
		if flags&endpoint.Standby != 0 {
			asReader = in.StandBy()
		}
		unpost()
		if lent != nil {
			*lent = in.Lend(&r)
			taken = lent.Block != nil
		}
		if !taken {
			taken, posted = in.Take(&into, flags&endpoint.Peek != 0, flags == 0 && lent == nil, &r)
		}
		switch {
		case taken:
			return wait.Ticket{}, nil
		case posted:
			return asPoster, endpoint.ErrEmpty
		}
		return asReader, endpoint.ErrEmpty
	})
	unpost()
	if taken {
		return r, nil
	}
	in.PassOn()
	return endpoint.Receipt{}, err
}

// RecvBatch implements [endpoint.Port].
func (p *Port) RecvBatch(ctx context.Context, batch []endpoint.Incoming, flags endpoint.Flags) (filled int, err error) {
	if len(batch) == 0 {
		return 0, nil
	}
	batch[0].Receipt, err = p.Recv(ctx, batch[0].Payload, flags)
	if err != nil {
		return 0, err
	}
	for filled = 1; filled < len(batch) && flags&endpoint.Peek == 0; filled++ {
		taken, _ := p.inbox.Take(&batch[filled].Payload, false, false, &batch[filled].Receipt)
		if !taken {
			break
		}
	}
	return filled, nil
}
