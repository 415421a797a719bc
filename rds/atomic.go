package rds

import (
	"context"

	"github.com/gords/gords/internal/core/endpoint"
)

// FetchAdd adds delta to a 64-bit word of a region that the socket at to has
// registered with [RemoteAtomic], and returns what the word held before. The offset
// must be a multiple of 8, and the word is in the owner's byte order.
//
// The owner's node applies it exactly once, after all that this socket has sent
// there before, and with the processor's own instructions: it is atomic with all
// other such calls, whichever their transport, and with sync/atomic in the owner.
// The owner gets no datagram, and a use-once key is not spent.
//
// It waits until ctx or the write deadline ends. After that error, or one that
// matches [ErrPeerRestarted], the operation may or may not have been applied.
// With a kernel, the error matches EOPNOTSUPP.
func (s *Socket) FetchAdd(ctx context.Context, to Addr, c Cookie, offset, delta uint64) (old uint64, err error) {
	return s.atomic(ctx, endpoint.Atomic{To: to.socket(), Cookie: c, Offset: offset, Operand: delta})
}

// CompareSwap is like [Socket.FetchAdd], but stores swap if the word holds compare.
// It has done so if old equals compare.
func (s *Socket) CompareSwap(ctx context.Context, to Addr, c Cookie, offset, compare, swap uint64) (old uint64, err error) {
	return s.atomic(ctx, endpoint.Atomic{To: to.socket(), Cookie: c, Offset: offset, Operand: swap, Compare: compare, Swap: true})
}

func (s *Socket) atomic(ctx context.Context, a endpoint.Atomic) (uint64, error) {
	old, status, err := s.port.Atomic(ctx, a)
	if err == nil {
		err = statusError(status)
	}
	if err != nil {
		return 0, s.fail("write", addrFrom(a.To), err)
	}
	return old, nil
}
