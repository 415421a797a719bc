//go:build linux && !gords_portable

package emulate

import (
	"context"
	"errors"
	"math"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/rds"
)

const (
	// sizeofAtomicArgs is that of struct rds_atomic_args.
	sizeofAtomicArgs = 72
	wordSize         = 8
)

// atomicOp is an atomic operation of the program. A port waits for the result of
// each, so they are all carried out by backlogs.
type atomicOp struct {
	cookie rds.Cookie
	offset uint64
	// An addition has value and noCarry, and a swap all but noCarry.
	swap                           bool
	value, noCarry                 uint64
	compare, compareMask, swapMask uint64
	// silent says that no datagram follows.
	silent bool
	// token is that of the operation which takes the old value.
	token uint64
}

func parseAtomic(kind int32, args []byte) *atomicOp {
	operand := func(i int) uint64 { return native.Uint64(args[24+i*wordSize:]) }
	a := &atomicOp{cookie: rds.Cookie(native.Uint64(args)), offset: native.Uint64(args[16:])}
	switch kind {
	case cmsgFetchAdd:
		a.value = operand(0)
	case cmsgMaskedFetchAdd:
		a.value, a.noCarry = operand(0), operand(1)
	case cmsgCompareSwap:
		a.swap, a.compare, a.value, a.compareMask, a.swapMask = true, operand(0), operand(1), math.MaxUint64, math.MaxUint64
	case cmsgMaskedCompareSwap:
		a.swap, a.compare, a.value, a.compareMask, a.swapMask = true, operand(0), operand(1), operand(2), operand(3)
	}
	return a
}

// result returns what the operation makes of a word.
func (a *atomicOp) result(old uint64) uint64 {
	switch {
	case !a.swap: // the top bit of each field is added apart, so that no carry leaves it
		return (old&^a.noCarry + a.value&^a.noCarry) ^ (old^a.value)&a.noCarry
	case (old^a.compare)&a.compareMask != 0:
		return old
	}
	return old&^a.swapMask | a.value&a.swapMask
}

// apply returns the old value. A masked operation guesses it until a swap succeeds.
func (a *atomicOp) apply(ctx context.Context, port *rds.Socket, to rds.Addr) (uint64, error) {
	switch {
	case !a.swap && a.noCarry == 0:
		return port.FetchAdd(ctx, to, a.cookie, a.offset, a.value)
	case a.swap && a.compareMask&a.swapMask == math.MaxUint64:
		return port.CompareSwap(ctx, to, a.cookie, a.offset, a.compare, a.value)
	}
	for guess := a.compare; ; {
		old, err := port.CompareSwap(ctx, to, a.cookie, a.offset, guess, a.result(guess))
		if err != nil || old == guess || a.result(old) == old {
			return old, err
		}
		guess = old
	}
}

// prepareAtomic comes after the message's read or write, if it has one.
func (s *socket) prepareAtomic(c *call, kind int32, args []byte, m *outgoing) error {
	local, flags := native.Uint64(args[8:]), afrds.Flags(native.Uint64(args[56:]))
	if local%wordSize != 0 {
		return unix.EFAULT
	}
	op := &operation{token: native.Uint64(args[64:]), notify: flags&afrds.Notify != 0}
	if err := op.receiveInto(c, wordSize, spanOf(local, wordSize)); err != nil {
		return err
	}
	m.atomic = parseAtomic(kind, args)
	m.atomic.silent = flags&afrds.Silent != 0 && len(m.Data) == 0 && (m.RDMA == nil || m.RDMA.Silent)
	m.atomic.token = s.addOperation(op)
	return nil
}

// postponeAtomic keeps Linux's order: read or write, atomic, datagram.
func (s *socket) postponeAtomic(m *outgoing) {
	if m.RDMA != nil {
		s.postponeTransfer(m)
	}
	s.postpone(&outgoing{Message: rds.Message{Addr: m.Addr, Data: m.Data}, atomic: m.atomic}, false)
}

// runAtomic reports whether the message's datagram is to follow. It is called
// without the lock.
func (s *socket) runAtomic(ctx context.Context, b *backlog, m *outgoing) bool {
	b.sending.Lock()
	old, err := m.atomic.apply(ctx, s.port, m.Addr)
	b.sending.Unlock()

	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case err == nil:
		native.PutUint64(s.operations[m.atomic.token].local, old)
	case ctx.Err() != nil:
		err = context.Cause(ctx)
	case errors.Is(err, unix.EOPNOTSUPP):
		s.emulator.remark(s.emulator.log.Info, err.Error())
	}
	s.complete(m.atomic.token, m.Addr, err)
	s.wake()
	return err == nil && !m.atomic.silent
}
