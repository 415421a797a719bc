package sim

import (
	"context"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/sendq"
)

// The ways to send and to receive. As in the public package, a fast path comes
// first and leaves what it cannot do to the general call.

// sender sends some of out, and returns how many.
type sender func(ctx context.Context, p port, out []endpoint.Outgoing) (int, error)

var senders = []sender{sendSingly, sendBatch, sendPlain, sendRun}

func sendSingly(ctx context.Context, p port, out []endpoint.Outgoing) (int, error) {
	if err := p.Send(ctx, out[0]); err != nil {
		return 0, err
	}
	return 1, nil
}

func sendBatch(ctx context.Context, p port, out []endpoint.Outgoing) (int, error) {
	return p.SendBatch(ctx, out)
}

func isPlain(m *endpoint.Outgoing) bool {
	return m.Flags&(endpoint.Notify|endpoint.Borrow) == 0 && m.Transfer == nil && m.More == nil && m.Expiry.IsZero()
}

func sendPlain(ctx context.Context, p port, out []endpoint.Outgoing) (int, error) {
	if isPlain(&out[0]) && p.SendPlain(out[0].To.AddrPort(), out[0].To.ID, out[0].Data) {
		return 1, nil
	}
	return sendSingly(ctx, p, out)
}

func sendRun(ctx context.Context, p port, out []endpoint.Outgoing) (int, error) {
	sent := 0
	p.SendRun(out[0].To, len(out[0].Data), func(run *sendq.Run) {
		for sent < len(out) && isPlain(&out[sent]) && out[sent].To == out[0].To && run.Add(out[sent].Data) {
			sent++
		}
	})
	if sent > 0 {
		return sent, nil
	}
	return sendSingly(ctx, p, out)
}

// receiver fills some of batch, and returns how many.
type receiver func(ctx context.Context, p port, batch []endpoint.Incoming, flags endpoint.Flags) (int, error)

var receivers = []receiver{receiveSingly, receiveBatch, receivePlain, receiveRuns}

func receiveSingly(ctx context.Context, p port, batch []endpoint.Incoming, flags endpoint.Flags) (n int, err error) {
	if batch[0].Receipt, err = p.Recv(ctx, batch[0].Payload, flags); err != nil {
		return 0, err
	}
	return 1, nil
}

func receiveBatch(ctx context.Context, p port, batch []endpoint.Incoming, flags endpoint.Flags) (int, error) {
	return p.RecvBatch(ctx, batch, flags)
}

func receivePlain(ctx context.Context, p port, batch []endpoint.Incoming, flags endpoint.Flags) (int, error) {
	if in := &batch[0]; flags&endpoint.Peek == 0 {
		from, id, size := p.RecvPlain(in.Data)
		in.From, in.Size = address.Socket{IP: from.Addr(), Port: from.Port(), ID: id}, size
		if size >= 0 {
			in.N = min(in.Size, len(in.Data))
			return 1, nil
		}
	}
	return receiveSingly(ctx, p, batch, flags)
}

func receiveRuns(ctx context.Context, p port, batch []endpoint.Incoming, flags endpoint.Flags) (int, error) {
	got := 0
	if flags&endpoint.Peek == 0 {
		p.RecvRuns(func(run *inbox.Arrived) {
			for ; got < len(batch) && run.Size() >= 0; got++ {
				in := &batch[got]
				in.From, in.Size = run.From, run.Size()
				in.N = run.Take(in.Data)
			}
		})
	}
	if got > 0 {
		return got, nil
	}
	return p.RecvBatch(ctx, batch, flags)
}
