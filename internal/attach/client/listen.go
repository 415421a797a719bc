package client

import (
	"math/bits"
	"net/netip"

	"github.com/gords/gords/internal/attach/direct"
	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/lease"
)

// listen reads the connection until it ends or the node says farewell.
func (a *attachment) listen() {
	defer close(a.hungUp)
	defer a.leave()
	defer a.setDown()
	var heard inbound
	defer heard.close()
	for reader := a.bell.NewReader(); a.farewell.Load() == nil; {
		data, fds := reader.Read()
		if len(data) == 0 {
			return
		}
		a.serveOperation()
		heard.bytes = append(heard.bytes, data...)
		if fds != nil {
			heard.descriptors = append(heard.descriptors, fds)
		}
		a.interpret(&heard)
		for announced := a.shared.Announced.Swap(0); announced != 0; announced &= announced - 1 {
			a.port.wake(shm.Topic(bits.TrailingZeros64(announced)))
		}
	}
}

// inbound is what has come from the node and is not a whole message yet.
type inbound struct {
	bytes []byte
	// descriptors has those of each message that came with any.
	descriptors [][]int
}

func (in *inbound) close() {
	for _, fds := range in.descriptors {
		shm.CloseAll(fds)
	}
}

// next returns the descriptors of the message at hand. It is -1 if they were lost.
func (in *inbound) next() []int {
	if len(in.descriptors) == 0 {
		return []int{-1}
	}
	fds := in.descriptors[0]
	in.descriptors = in.descriptors[1:]
	return fds
}

func (a *attachment) interpret(in *inbound) {
	rest := in.bytes
	defer func() { in.bytes = append(in.bytes[:0], rest...) }()
	for ; len(rest) > 0; rest = rest[1:] {
		switch rest[0] {
		case shm.FarewellMark:
			if r := new(shm.Reply); len(rest) > len(shm.BytesOf(r)) {
				copy(shm.BytesOf(r), rest[1:])
				a.farewell.Store(r)
			}
			return
		case shm.DirectMark:
			var n shm.DirectNotice
			if len(rest) <= len(shm.BytesOf(&n)) {
				return
			}
			rest = rest[copy(shm.BytesOf(&n), rest[1:]):]
			a.hearDirect(n, in)
		case shm.ClosingMark:
			a.regionsEnded.Store(true)
			a.port.wake(shm.TopicPort)
		case shm.StoppingMark:
			a.setDown()
		case shm.BacklogMark:
			a.backlog.Store(new(shm.ReadFile(in.next())))
		case shm.NoticesMark:
			a.lastNotices = shm.ReadFile(in.next())
		}
	}
}

// hearDirect acts on a notice of a direct ring. One that it cannot use is never written to.
func (a *attachment) hearDirect(n shm.DirectNotice, in *inbound) {
	p, other := a.port, netip.AddrPortFrom(a.addr.Addr(), n.Port)
	defer p.wake(shm.TopicDatagram) // a receiver that sleeps has to ask a new ring for strokes
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	switch n.Event {
	case shm.OfferToReceiver:
		a.incoming.Accept(n.ID, other, &a.shared.Slots[n.Slot%shm.MaxSocketRings], in.next())
	case shm.OfferToSender:
		a.routes.to(new(shm.Pack(other))).setDirect(direct.NewSender(n.ID, in.next()))
	case shm.DirectEnded:
		if r := a.routes.each[shm.Pack(other)]; r != nil && r.direct != nil && r.direct.ID == n.ID {
			r.setDirect(nil)
		}
		a.incoming.Seal(n.ID)
	}
}

// serveOperation carries out the node's operation, if there is one.
func (a *attachment) serveOperation() {
	slot := &a.shared.Operation
	if stage := slot.Stage.Load(); stage != shm.Posted && stage != shm.Withdrawn {
		return
	}
	op := lease.Operation{
		Kind: slot.Kind, Cookie: slot.Cookie, Offset: slot.Offset, Data: a.shared.OperationData[:min(slot.Size, wire.MaxPayload)],
		Operand: slot.Operand, Compare: slot.Compare, Swap: slot.Swap != 0,
	}
	if slot.Stage.CompareAndSwap(shm.Posted, shm.Accepted) {
		slot.Outcome = uint8(a.port.lender.Execute(&op))
		slot.Old = op.Old
	}
	slot.Stage.Store(shm.Answered)
	a.bell.Ring()
}
