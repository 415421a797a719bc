package rds

import (
	"context"

	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/sendq"
)

// A socket of a node in this process first offers each datagram to the engine's
// fast path, which takes those that need no decision. The rest, and all that
// would block or fail, go through endpoint.Port.

func (m *Message) sendsPlain() bool {
	return m.Flags&^(DontWait|Hold) == 0 && len(m.More) == 0 && m.Cookie == 0 && m.Map == nil && m.RDMA == nil && m.Expiry.IsZero()
}

func (m *Message) receivesPlain() bool { return m.Flags&^DontWait == 0 && len(m.More) == 0 }

// sendPlain queues some messages from the front of batch, and returns how many.
func (s *Socket) sendPlain(ctx context.Context, batch []Message) (sent int) {
	if s.embedded == nil || !batch[0].sendsPlain() || ctx.Err() != nil {
		return 0
	}
	to := batch[0].Addr
	s.embedded.SendRun(to.socket(), len(batch[0].Data), func(run *sendq.Run) {
		i := 0
		for i < len(batch) && batch[i].Addr == to && batch[i].sendsPlain() && run.Add(batch[i].Data) {
			i++
		}
		sent = i
	})
	return sent
}

// recvPlain fills messages of batch from the given one on. It returns the next
// to fill, and whether datagrams are left.
func (s *Socket) recvPlain(batch []Message, next int) (filled int, more bool) {
	filled = next
	more = s.embedded.RecvRuns(func(run *inbox.Arrived) {
		from, i := run.From.AddrPort(), filled
		for ; i < len(batch) && len(batch[i].More) == 0 && run.Size() >= 0; i++ {
			m, size := &batch[i], run.Size()
			m.receivedPlain(from, run.From.ID, run.Take(m.Data), size)
		}
		filled = i
	})
	return filled, more
}
