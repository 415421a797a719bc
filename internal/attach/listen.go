package attach

import (
	"math/bits"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/memory/arena"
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
		if heard.bytes = append(heard.bytes, data...); fds != nil {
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
			if r := new(reply); copy(bytesOf(r), rest[1:]) == len(bytesOf(r)) {
				a.farewell.Store(r)
			}
			return
		case directMark:
			var n directNotice
			if copy(bytesOf(&n), rest[1:]) < len(bytesOf(&n)) {
				return
			}
			rest = rest[len(bytesOf(&n)):]
			if other := netip.AddrPortFrom(a.addr.Addr(), n.port); n.event == directEnded {
				a.endDirect(n.id, other)
			} else {
				a.acceptDirect(n, other, in.next())
			}
			a.port.wake(awaitDatagram)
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

// acceptDirect takes over the descriptors. A ring that it cannot use is never written to.
func (a *attachment) acceptDirect(n directNotice, other netip.AddrPort, fds []int) {
	slot := &a.shared.slots[n.slot%maxSocketRings]
	var memory []byte
	if len(fds) == 2 && fds[1] >= 0 {
		memory, _ = arena.Map(fds[0])
	}
	if len(memory) < directSharedSize {
		if closeAll(fds); n.event == offerToReceiver {
			slot.Store(slotRetired(n.id))
		}
		return
	}
	_ = unix.Close(fds[0])
	p := a.port
	if n.event == offerToSender {
		p.sendMu.Lock()
		defer p.sendMu.Unlock()
		a.routes.to(new(packAddress(other))).setDirect(newDirectOut(n.id, memory, fds[1]))
		return
	}
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	a.incoming.add(other, n.id, slot, memory, fds[1], func() { p.wake(awaitDatagram) })
}

func (a *attachment) endDirect(id uint32, other netip.AddrPort) {
	p := a.port
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	if r := a.routes.each[packAddress(other)]; r != nil && r.direct != nil && r.direct.id == id {
		r.setDirect(nil)
	}
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	a.incoming.seal(id)
}

// releaseDirect is for the attachment's last user.
func (a *attachment) releaseDirect() {
	for _, r := range a.routes.each {
		r.setDirect(nil)
	}
	a.incoming.keepOnly(address{})
}
