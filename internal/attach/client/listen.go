//go:build linux && !gords_portable

package client

import (
	"bufio"
	"io"
	"math/bits"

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
	conn := a.bell.NewReader()
	defer conn.Close()
	for messages := bufio.NewReaderSize(conn, 256); a.farewell.Load() == nil; {
		err := a.hear(messages, conn)
		if err != nil {
			return
		}
		a.serveOperation()
		for announced := a.shared.Announced.Swap(0); announced != 0; announced &= announced - 1 {
			a.port.wake(shm.Topic(bits.TrailingZeros64(announced)))
		}
	}
}

// hear reads one message and acts on it. The node writes each in one piece.
func (a *attachment) hear(messages *bufio.Reader, conn *shm.Reader) error {
	mark, err := messages.ReadByte()
	switch mark {
	case shm.FarewellMark:
		farewell := new(shm.Reply)
		_, err = io.ReadFull(messages, shm.BytesOf(farewell))
		if err == nil {
			a.farewell.Store(farewell)
		}
	case shm.DirectMark:
		var n shm.DirectNotice
		_, err = io.ReadFull(messages, shm.BytesOf(&n))
		if err == nil {
			a.hearDirect(n, conn)
		}
	case shm.ClosingMark:
		a.regionsEnded.Store(true)
		a.port.wake(shm.TopicPort)
	case shm.StoppingMark:
		a.setDown()
	case shm.BacklogMark:
		a.backlog.Store(new(conn.File()))
	case shm.NoticesMark:
		a.lastNotices = conn.File()
	}
	return err
}

// hearDirect acts on a notice of a direct ring. One that it cannot use is never written to.
func (a *attachment) hearDirect(n shm.DirectNotice, conn *shm.Reader) {
	p, other := a.port, a.addr.Node().Socket(n.Port)
	defer p.wake(shm.TopicDatagram) // a receiver that sleeps has to ask a new ring for strokes
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	switch n.Event {
	case shm.OfferToReceiver:
		a.incoming.Accept(n.ID, other, &a.shared.Slots[n.Slot%shm.MaxSocketRings], conn.Descriptors())
	case shm.OfferToSender:
		a.destinations.to(new(shm.Pack(other))).setDirect(direct.NewSender(n.ID, conn.Descriptors()))
	case shm.DirectEnded:
		if r := a.destinations.each[shm.Pack(other)]; r != nil && r.direct != nil && r.direct.ID == n.ID {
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
	accepted := slot.Stage.CompareAndSwap(shm.Posted, shm.Accepted)
	if accepted {
		slot.Outcome = uint8(a.port.lender.Execute(&op))
		slot.Old = op.Old
	}
	slot.Stage.Store(shm.Answered)
	a.bell.Ring()
}
