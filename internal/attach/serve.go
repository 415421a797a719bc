package attach

import (
	"context"
	"errors"
	"math"
	"net/netip"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/mr"
)

// serveCall answers the call at the front of the ring, unless it was taken back.
// An error ends the session.
func (s *session) serveCall(body []byte) error {
	if len(body) < callSize {
		return errCorrupt
	}
	c, rest := *overlay[call](body), body[callSize:]
	if c.places > endpoint.MaxSegments || len(rest) < int(c.places)*placeSize || c.op == 0 || c.op > opClose {
		return errCorrupt
	}
	stages := c.number << stageBits
	wanted := s.shared.call.CompareAndSwap(stages|posted, stages|accepted)
	var err error
	if wanted {
		answer := &s.shared.reply
		answer.value, answer.listed, answer.permit = 0, 0, permit{}
		err = s.carryOut(&c, rest, answer)
		answer.setError(err)
		answer.topic, answer.events = s.deferredOn, s.deferredAt
	}
	if errors.Is(err, errClientGone) {
		return err
	}
	s.in.skip(body)
	s.in.publish()
	if wanted {
		s.shared.call.Store(stages | answered)
	}
	s.announce(awaitReply)
	s.announce(awaitRoom)
	if wanted && c.op == opClose {
		return errClosed
	}
	return nil
}

func (s *session) carryOut(c *call, rest []byte, answer *reply) (err error) {
	s.buffers = s.buffers[:0]
	for _, p := range view[place](rest)[:c.places] {
		buf, err := s.arenas.resolve(p)
		if err != nil {
			return err
		}
		s.buffers = append(s.buffers, buf)
	}
	port, to := s.port, c.to.unpack(s.zone)

	switch c.op {
	case opAdmit:
		// Read first, so that a revocation which overtakes the grant voids it.
		revocations := s.shared.revocations.Load()
		size := int(min(c.value, math.MaxInt64))
		allowance, err := s.proxy.Admit(to, size, c.flags&endpoint.DontWait)
		if err == nil && to.Addr() == port.Addr().Addr() {
			allowance, answer.permit = s.party.offer(to.Port(), size, allowance, func() (int, bool) { return s.proxy.Bypass(to) })
		}
		answer.value = uint64(revocations)<<32 | uint64(allowance)
		return err
	case opSend, opCheckSend:
		return s.send(c, to, rest[len(s.buffers)*placeSize:])
	case opNotification:
		return s.listNotifications(answer)
	case opFlush:
		return s.flush(c, answer)
	case opCancel:
		return s.cancel(c, to)
	case opConnect:
		defer s.party.endIncoming()
		return port.Connect(to)
	case opSet:
		return s.set(c.option, int64(c.value))
	case opShareArena:
		fd, err := s.nextDescriptor()
		if err != nil {
			return err
		}
		return s.arenas.add(c.value, fd)
	case opRegister, opRegisterForeign:
		cookie, err := s.register(c, to)
		answer.value = uint64(cookie)
		return err
	case opNeedsDeviceKey:
		if port.NeedsDeviceKey(to) {
			answer.value = 1
		}
		return nil
	case opUnregister:
		return port.Unregister(c.cookie)
	case opFlushRegions:
		return port.FlushRegions()
	case opWatch:
		return s.proxy.Watch(to.Addr())
	default:
		return s.close(time.Duration(c.value), answer)
	}
}

func (s *session) send(c *call, to netip.AddrPort, payload []byte) error {
	if c.traits&atomicOp != 0 && c.op == opSend {
		withdraw, err := s.proxy.StartAtomic(endpoint.Atomic{
			To: to, Cookie: c.remote, Offset: c.offset, Operand: c.operand, Compare: c.compare, Swap: c.traits&swaps != 0,
		}, c.value)
		if err == nil {
			s.atomics[c.value] = withdraw
		}
		return err
	}
	m := endpoint.Outgoing{
		Payload: endpoint.Payload{Data: payload}, To: to, Flags: c.flags, Token: c.value, Cookie: c.cookie, Transfer: s.transferOf(c),
	}
	if c.expiry != 0 {
		m.Expiry = time.Unix(0, c.expiry)
	}
	switch {
	case c.op == opSend:
		return s.port.Send(context.Background(), m)
	case m.Transfer == nil:
		return errCorrupt
	}
	return s.proxy.CheckSend(&m)
}

func (s *session) register(c *call, to netip.AddrPort) (cookie mr.Cookie, err error) {
	port, once := s.port, c.traits&useOnce != 0
	port.SetKeeper(s.keeper)
	switch {
	case c.op == opRegister && len(s.buffers) != 1:
		return 0, errCorrupt
	case c.op == opRegister:
		cookie, err = port.Register(s.buffers[0], c.access, once)
	case to.IsValid() && port.NeedsDeviceKey(to):
		return 0, endpoint.ErrNoRDMA
	default:
		cookie, err = port.RegisterForeign(uintptr(c.offset), int(min(c.value, math.MaxInt64)), c.access, once)
	}
	s.spent.registered.Store(c.number)
	return cookie, err
}

func (s *session) cancel(c *call, to netip.AddrPort) error {
	if c.traits&atomicOp == 0 {
		return s.port.Cancel(to)
	}
	if withdraw := s.atomics[c.value]; withdraw != nil {
		withdraw()
	}
	return nil
}

func (s *session) set(option endpoint.Option, value int64) error {
	switch port := s.port; option {
	case endpoint.Owner:
		port.SetPID(int(value))
	case endpoint.CheckRegion:
		if !s.server.node.Regions().Owns(port.Addr().Port(), mr.Cookie(value)) {
			return mr.ErrUnknownKey
		}
	case endpoint.ReadBuffer, endpoint.Timestamps:
		defer s.party.endIncoming()
		fallthrough
	default:
		return s.proxy.Set(option, value)
	}
	return nil
}

func (s *session) transferOf(c *call) *endpoint.Transfer {
	if c.traits&hasTransfer == 0 {
		return nil
	}
	s.transfer = endpoint.Transfer{
		Op: c.access, Cookie: c.remote, Offset: c.offset, Local: s.buffers,
		NoFence: c.traits&noFence != 0, Silent: c.traits&silent != 0,
	}
	return &s.transfer
}

// listNotifications fails with ErrEmpty once it has listed the last.
func (s *session) listNotifications(answer *reply) error {
	for i := range answer.entries {
		n, err := s.proxy.NextNotification()
		if err != nil {
			return err
		}
		delete(s.atomics, n.Token)
		answer.entries[i], answer.listed = entryOf(n), uint16(i+1)
	}
	return nil
}

// flush lists the failures so far, whether or not the flush has finished.
func (s *session) flush(c *call, answer *reply) error {
	err := s.proxy.Flush(uint32(c.value), uint32(c.offset))
	all := s.proxy.TakeFailures(answer.addFailures)
	if !all { // the client comes back at once
		s.deferredOn, s.deferredAt = awaitEvent, s.shared.events[awaitEvent].Load()-1
		return endpoint.ErrFull
	}
	return err
}
