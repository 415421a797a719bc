//go:build linux && !gords_portable

package server

import (
	"context"
	"errors"
	"math"
	"time"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/mr"
)

// serveCall answers the call at the front of the ring, unless it was taken back.
// An error ends the session.
func (s *session) serveCall(body []byte) error {
	if len(body) < shm.CallSize {
		return shm.ErrCorrupt
	}
	c, rest := *shm.Overlay[shm.Call](body), body[shm.CallSize:]
	if c.Places > endpoint.MaxSegments || len(rest) < int(c.Places)*shm.PlaceSize || c.Op == 0 || c.Op > shm.OpPeer {
		return shm.ErrCorrupt
	}
	stages := c.Number << shm.StageBits
	wanted := s.shared.Call.CompareAndSwap(stages|shm.Posted, stages|shm.Accepted)
	var err error
	if wanted {
		answer := &s.shared.Reply
		answer.Value, answer.Listed, answer.Permit = 0, 0, shm.Permit{}
		err = s.carryOut(&c, rest, answer)
		answer.SetError(err)
		answer.Topic, answer.Events = s.deferredOn, s.deferredAt
	}
	if errors.Is(err, errClientGone) {
		return err
	}
	s.in.Skip(body)
	s.in.Publish()
	if wanted {
		s.shared.Call.Store(stages | shm.Answered)
	}
	s.announce(shm.TopicReply)
	s.announce(shm.TopicRoom)
	if wanted && c.Op == shm.OpClose {
		return errClosed
	}
	return nil
}

func (s *session) carryOut(c *shm.Call, rest []byte, answer *shm.Reply) (err error) {
	s.buffers = s.buffers[:0]
	for _, p := range shm.View[shm.Place](rest)[:c.Places] {
		buf, err := s.arenas.resolve(p)
		if err != nil {
			return err
		}
		s.buffers = append(s.buffers, buf)
	}
	port, to := s.port, c.To.Unpack(s.zone)

	switch c.Op {
	case shm.OpAdmit:
		// Read first, so that a revocation which overtakes the grant voids it.
		revocations := s.shared.Revocations.Load()
		size := int(min(c.Value, math.MaxInt64))
		allowance, err := s.proxy.Admit(to, size, c.Flags&endpoint.DontWait)
		if err == nil && to.Node() == port.Addr().Node() {
			allowance, answer.Permit = s.party.Offer(to.Port, size, allowance, func() (int, bool) { return s.proxy.Bypass(to) })
		}
		answer.Value = uint64(revocations)<<32 | uint64(allowance)
		return err
	case shm.OpSend, shm.OpCheckSend:
		return s.send(c, to, rest[len(s.buffers)*shm.PlaceSize:])
	case shm.OpNotification:
		return s.listNotifications(answer)
	case shm.OpFlush:
		return s.flush(c, answer)
	case shm.OpCancel:
		return s.cancel(c, to)
	case shm.OpConnect:
		defer s.party.EndIncoming()
		return port.Connect(to)
	case shm.OpSet:
		return s.set(c.Option, int64(c.Value))
	case shm.OpShareArena:
		fd, err := s.nextDescriptor()
		if err != nil {
			return err
		}
		return s.arenas.add(c.Value, fd)
	case shm.OpRegister, shm.OpRegisterForeign:
		cookie, err := s.register(c, to)
		answer.Value = uint64(cookie)
		return err
	case shm.OpNeedsDeviceKey:
		if port.NeedsDeviceKey(to) {
			answer.Value = 1
		}
		return nil
	case shm.OpUnregister:
		return port.Unregister(c.Cookie)
	case shm.OpFlushRegions:
		return port.FlushRegions()
	case shm.OpPeer:
		if c.Value == shm.PeerAwaited {
			return answer.SetPeer(port.Awaited(uint32(c.Offset)))
		}
		peer, err := port.Peer(context.Background(), to, c.Value == shm.PeerRedial)
		if err != nil {
			return err
		}
		return answer.SetPeer(peer)
	case shm.OpWatch:
		return s.proxy.Watch(to.Node())
	default:
		return s.close(time.Duration(c.Value), answer)
	}
}

func (s *session) send(c *shm.Call, to address.Socket, payload []byte) error {
	if c.Traits&shm.Scattered != 0 && c.Op == shm.OpSend {
		s.targets = append(s.targets[:0], shm.View[shm.Target](payload)...) // or the client could change what was checked
		return s.proxy.StartBatch(to, &endpoint.Batch{Op: c.Access, Local: s.buffers, Targets: s.targets}, c.Value)
	}
	if c.Traits&shm.AtomicOp != 0 && c.Op == shm.OpSend {
		withdraw, err := s.proxy.StartAtomic(endpoint.Atomic{
			To: to, Cookie: c.Remote, Offset: c.Offset, Operand: c.Operand, Compare: c.Compare, Swap: c.Traits&shm.Swaps != 0,
		}, c.Value)
		if err == nil {
			s.atomics[c.Value] = withdraw
		}
		return err
	}
	m := endpoint.Outgoing{
		Payload: endpoint.Payload{Data: payload}, To: to, Flags: c.Flags &^ endpoint.Borrow, Token: c.Value, Cookie: c.Cookie, Transfer: s.transferOf(c),
	}
	if c.Expiry != 0 {
		m.Expiry = time.Unix(0, c.Expiry)
	}
	switch {
	case c.Op == shm.OpSend:
		return s.port.Send(context.Background(), m)
	case m.Transfer == nil:
		return shm.ErrCorrupt
	}
	return s.proxy.CheckSend(&m)
}

func (s *session) register(c *shm.Call, to address.Socket) (cookie mr.Cookie, err error) {
	port, once := s.port, c.Traits&shm.UseOnce != 0
	port.SetKeeper(s.keeper)
	switch {
	case c.Op == shm.OpRegister && len(s.buffers) != 1:
		return 0, shm.ErrCorrupt
	case c.Op == shm.OpRegister:
		cookie, err = port.Register(s.buffers[0], c.Access, once)
	case to.IsValid() && port.NeedsDeviceKey(to):
		return 0, endpoint.ErrNoRDMA
	default:
		cookie, err = port.RegisterForeign(uintptr(c.Offset), int(min(c.Value, math.MaxInt64)), c.Access, once)
	}
	s.spent.registered.Store(c.Number)
	return cookie, err
}

func (s *session) cancel(c *shm.Call, to address.Socket) error {
	if c.Traits&shm.Scattered != 0 {
		s.proxy.WithdrawBatch(c.Value)
		return nil
	}
	if c.Traits&shm.AtomicOp == 0 {
		return s.port.Cancel(to)
	}
	if withdraw := s.atomics[c.Value]; withdraw != nil {
		withdraw()
	}
	return nil
}

func (s *session) set(option endpoint.Option, value int64) error {
	switch port := s.port; option {
	case endpoint.Owner:
		port.SetPID(int(value))
	case endpoint.CheckRegion:
		if !port.Owns(mr.Cookie(value)) {
			return mr.ErrUnknownKey
		}
	case endpoint.ReadBuffer, endpoint.Timestamps:
		defer s.party.EndIncoming()
		fallthrough
	default:
		return s.proxy.Set(option, value)
	}
	return nil
}

func (s *session) transferOf(c *shm.Call) *endpoint.Transfer {
	if c.Traits&shm.HasTransfer == 0 {
		return nil
	}
	s.transfer = endpoint.Transfer{
		Op: c.Access, Cookie: c.Remote, Offset: c.Offset, Local: s.buffers,
		NoFence: c.Traits&shm.NoFence != 0, Silent: c.Traits&shm.Silent != 0,
	}
	return &s.transfer
}

// listNotifications fails with ErrEmpty once it has listed the last.
func (s *session) listNotifications(answer *shm.Reply) error {
	for i := range answer.Entries {
		n, err := s.proxy.NextNotification()
		if err != nil {
			return err
		}
		delete(s.atomics, n.Token)
		answer.Entries[i], answer.Listed = s.entryOf(n), uint16(i+1)
	}
	return nil
}

// entryOf adds the incarnation to news of a peer. A client that outlives this node
// compares it with the one that the next node finds.
func (s *session) entryOf(n endpoint.Notification) shm.Entry {
	if n.News != 0 {
		n.Value = s.proxy.Incarnation(n.Peer.Node())
	}
	return shm.EntryOf(n)
}

// flush lists the failures so far, whether or not the flush has finished.
func (s *session) flush(c *shm.Call, answer *shm.Reply) error {
	err := s.proxy.Flush(uint32(c.Value), uint32(c.Offset))
	all := s.proxy.TakeFailures(answer.AddFailures)
	if !all { // the client comes back at once
		s.deferredOn, s.deferredAt = shm.TopicNotification, s.shared.Events[shm.TopicNotification].Load()-1
		return endpoint.ErrFull
	}
	return err
}
