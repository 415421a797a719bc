package attach

import (
	"math/bits"
	"net/netip"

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
	for reader := a.bell.reader(); a.farewell.Load() == nil; {
		data, fds := reader.read()
		if len(data) == 0 {
			return
		}
		a.serveOperation()
		heard.bytes = append(heard.bytes, data...)
		if fds != nil {
			heard.descriptors = append(heard.descriptors, fds)
		}
		a.interpret(&heard)
		for announced := a.shared.announced.Swap(0); announced != 0; announced &= announced - 1 {
			a.port.wake(topic(bits.TrailingZeros64(announced)))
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
		closeAll(fds)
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
		case farewellMark:
			if r := new(reply); len(rest) > len(bytesOf(r)) {
				copy(bytesOf(r), rest[1:])
				a.farewell.Store(r)
			}
			return
		case directMark:
			var n directNotice
			if len(rest) <= len(bytesOf(&n)) {
				return
			}
			rest = rest[copy(bytesOf(&n), rest[1:]):]
			a.hearDirect(n, in)
		case closingMark:
			a.regionsEnded.Store(true)
			a.port.wake(awaitPort)
		case stoppingMark:
			a.setDown()
		case backlogMark:
			a.backlog.Store(new(readFile(in.next())))
		case noticesMark:
			a.lastNotices = readFile(in.next())
		}
	}
}

// hearDirect acts on a notice of a direct ring. One that it cannot use is never written to.
func (a *attachment) hearDirect(n directNotice, in *inbound) {
	p, other := a.port, netip.AddrPortFrom(a.addr.Addr(), n.port)
	defer p.wake(awaitDatagram) // a receiver that sleeps has to ask a new ring for strokes
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	switch n.event {
	case offerToReceiver:
		a.incoming.accept(n.id, other, &a.shared.slots[n.slot%maxSocketRings], in.next())
	case offerToSender:
		a.routes.to(new(packAddress(other))).setDirect(newDirectOut(n.id, in.next()))
	case directEnded:
		if r := a.routes.each[packAddress(other)]; r != nil && r.direct != nil && r.direct.id == n.id {
			r.setDirect(nil)
		}
		a.incoming.seal(n.id)
	}
}

// serveOperation carries out the node's operation, if there is one.
func (a *attachment) serveOperation() {
	slot := &a.shared.operation
	if stage := slot.stage.Load(); stage != posted && stage != withdrawn {
		return
	}
	op := lease.Operation{
		Kind: slot.kind, Cookie: slot.cookie, Offset: slot.offset, Data: a.shared.operationData[:min(slot.size, wire.MaxPayload)],
		Operand: slot.operand, Compare: slot.compare, Swap: slot.swap != 0,
	}
	if slot.stage.CompareAndSwap(posted, accepted) {
		slot.outcome = uint8(a.port.lender.Execute(&op))
		slot.old = op.Old
	}
	slot.stage.Store(answered)
	a.bell.ring()
}
