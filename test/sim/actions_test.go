package sim

import (
	"math/rand/v2"
	"net"
	"slices"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
)

// action is one step of the driver.
type action func(*world, *rand.Rand)

// actions lists them with their weights. A seed leaves out about half of the
// optional ones, so that the others meet each other often, and so that one
// fault does not always excuse or repair what another did.
var actions = []struct {
	weight   int
	optional bool
	do       action
}{
	{30, false, onSocket(sendDatagrams)},
	{8, false, onSocket((*world).receiveSome)},
	{4, false, onSocket(func(w *world, r *rand.Rand, s *socket) { w.flush(s, max(0, somePatience(r))) })},
	{3, false, onSocket(flood)},
	{40, false, func(w *world, r *rand.Rand) { w.network.pump(r) }},
	{10, false, func(w *world, r *rand.Rand) { w.pass(time.Duration(spread(r, 3000)) * time.Microsecond) }},
	{8, false, func(w *world, r *rand.Rand) { w.sleep(time.Duration(spread(r, 3000)) * time.Microsecond) }},
	{8, false, repair},
	{2, false, onSocket(func(w *world, _ *rand.Rand, s *socket) { w.checkNoneOverdue(s) })},

	{20, true, onSocket(useMemory)},
	{8, true, onSocket(useWord)},
	{3, true, onSocket(sendBesideBulk)},
	{2, true, onSocket(fillSendBuffer)},
	{2, true, onSocket(cancelSome)},
	{2, true, onSocket(func(w *world, _ *rand.Rand, s *socket) { w.close(s) })},
	{1, true, onSocket(resizeReadBuffer)},
	{1, true, onSocket(connect)},
	{8, true, cut},
	{2, true, stall},
	{1, true, isolate},
	{1, true, onHost(reset)},
	{1, true, onHost(func(w *world, _ *rand.Rand, h *host) { w.stop(h) })},
	{1, true, onHost(func(w *world, r *rand.Rand, h *host) { w.kill(h, r.IntN(2) == 0) })},
	{2, true, onHost(removeDevice)},
	{3, true, onHost(move)},
	{3, true, failCard},
	{2, true, wait},
}

func chooseActions(r *rand.Rand) (menu []action) {
	for _, a := range actions {
		if !a.optional || r.IntN(2) == 0 {
			menu = append(menu, slices.Repeat([]action{a.do}, a.weight)...)
		}
	}
	return menu
}

func onSocket(do func(*world, *rand.Rand, *socket)) action {
	return func(w *world, r *rand.Rand) {
		if open := w.openSockets(); len(open) > 0 {
			do(w, r, w.prefer(r, open))
		}
	}
}

// prefer picks a socket, and often one that is in focus.
func (w *world) prefer(r *rand.Rand, open []*socket) *socket {
	if i := r.IntN(5); i < len(w.focus) && !w.focus[i].closing {
		return w.focus[i]
	}
	return oneOf(r, open...)
}

func onHost(do func(*world, *rand.Rand, *host)) action {
	return func(w *world, r *rand.Rand) {
		if h := oneOf(r, w.hosts...); h.process != nil {
			do(w, r, h)
		}
	}
}

// pass lets time go by with the network at work.
func (w *world) pass(d time.Duration) { w.unlocked(func() { w.network.run(d, never) }) }

// trickle carries some bytes, and gives the nodes time to read them.
func (w *world) trickle(r *rand.Rand) {
	w.settle()
	w.network.pump(r)
	w.sleep(time.Millisecond)
}

func sendDatagrams(w *world, r *rand.Rand, s *socket) {
	to := w.someDestination(r, s)
	w.sendSome(r, s, 1+spread(r, 12), somePatience(r), func() *message {
		if r.IntN(8) == 0 {
			to = w.someDestination(r, s)
		}
		size := spread(r, 2<<10)
		if r.IntN(16) == 0 {
			size = oneOf(r, 8192, 16<<10-r.IntN(3)+1, r.IntN(80<<10))
		}
		return w.newMessage(r, s, to, size, nil)
	})
}

// flood sends a socket that is not reading more than its hard limit, before its
// congestion map can come back.
func flood(w *world, r *rand.Rand, s *socket) {
	idle := slices.DeleteFunc(w.reachable(s, w.openSockets()), func(t *socket) bool { return t.receiving || t.process == s.process })
	if w.floods == 0 || s.writeBuffer < 8<<20 || len(idle) == 0 {
		return
	}
	w.floods--
	target := oneOf(r, idle...)
	w.expect(target.port.Set(endpoint.ReadBuffer, 1<<10))
	s.process.host.destinations[0] = target.addr
	// What follows should meet the flood.
	w.focus = []*socket{s, target}
	g, total, excess := w.register(r, target), 0, oneOf(r, 700<<10, 2<<20)
	stalled := r.IntN(4) > 0               // or the map would soon have the sender ask for grants
	operates := !stalled || r.IntN(4) == 0 // a read would wait for the stall to end
	if stalled {
		w.sendSome(r, s, 1, 0, func() *message { return w.newMessage(r, s, target.addr, 0, nil) })
		w.pass(10 * time.Millisecond)
		w.network.stallAll(target.addr.IP, s.addr.IP, 200*time.Millisecond)
	}
	w.sendSome(r, s, 64, 0, func() *message {
		if operates && total > 2*wire.MaxPayload && g.used < len(g.buf) && r.IntN(4) == 0 {
			return w.newMessage(r, s, target.addr, spread(r, 256), newOperation(r, g))
		}
		if total > 2*wire.MaxPayload+excess {
			return w.newMessage(r, s, oneOf(r, target.addr, w.someDestination(r, s)), spread(r, 256), nil)
		}
		size := oneOf(r, spread(r, 256), r.IntN(256<<10), r.IntN(256<<10), wire.MaxPayload>>r.IntN(8))
		total += size
		return w.newMessage(r, s, target.addr, size, nil)
	})
	if r.IntN(3) == 0 {
		return
	}
	// Go on from the moment of overflow, with the rest of the flood on its way.
	for round := 0; round < 200 && target.unread() < 2*wire.MaxPayload+2<<10; round++ {
		w.trickle(r)
	}
	for range r.IntN(4) {
		w.network.pump(r)
		w.settle()
		switch r.IntN(5) {
		case 0:
			w.cancel(w.flowTo(s, target.addr))
		case 1:
			cut(w, r)
		default:
			w.keepReceiving(r, target)
		}
	}
}

func useMemory(w *world, r *rand.Rand, s *socket) {
	if len(w.targets) == 0 || r.IntN(3) == 0 {
		w.register(r, s)
		return
	}
	g := w.targets[len(w.targets)-1-spread(r, min(len(w.targets), 6))]
	if g.used == len(g.buf) && r.IntN(4) > 0 {
		w.register(r, s)
		return
	}
	if r.IntN(8) == 0 {
		if !g.owner.closing {
			w.free(g)
		}
		return
	}
	if !w.reaches(s, g.owner.addr) {
		return
	}
	w.sendSome(r, s, 1+spread(r, 4), somePatience(r), func() *message {
		return w.newMessage(r, s, g.owner.addr, spread(r, 256), newOperation(r, g))
	})
	if r.IntN(3) > 0 {
		return
	}
	w.interrupt(r, s, g)
}

// interrupt cuts a link, or has one side take its memory back, while the data of an
// operation is likely to be moving.
func (w *world) interrupt(r *rand.Rand, s *socket, g *region) {
	if r.IntN(4) == 0 { // the operation goes through, and no word of it comes back
		w.network.cutAll(g.owner.addr.IP, s.addr.IP)
		return
	}
	for range r.IntN(12) {
		w.trickle(r)
	}
	switch choice := r.IntN(3); {
	case choice == 0:
		cut(w, r)
	case choice == 1:
		w.cancel(w.flowTo(s, g.owner.addr))
	case !g.owner.closing:
		w.free(g)
	}
}

func useWord(w *world, r *rand.Rand, s *socket) {
	if len(w.words) == 0 || r.IntN(8) == 0 {
		w.lendWord(s)
		return
	}
	word := w.words[len(w.words)-1-spread(r, min(len(w.words), 3))]
	if !w.reaches(s, word.owner.addr) {
		return
	}
	for range min(1+spread(r, 4), maxAtomics-len(word.operations)) {
		w.applyAtomic(w.newAtomic(r, s, word), max(0, somePatience(r)))
	}
	if s.findFlow(w.nameOf(s, word.owner.addr)) != nil && r.IntN(4) == 0 {
		w.interrupt(r, s, word.region)
	}
}

// sendBesideBulk sends lone small datagrams beside large ones to the same host, for
// which those and RDMA operations are cut into pieces.
func sendBesideBulk(w *world, r *rand.Rand, s *socket) {
	to := w.someDestination(r, s)
	beside := address.Socket{IP: to.IP, Port: firstPort + (to.Port-firstPort+1)%portCount}
	if s.writeBuffer < 8<<20 || w.bulk == 0 {
		return
	}
	w.bulk--
	w.focus = []*socket{s}
	for range 3 {
		w.sendSome(r, s, 1, 0, func() *message { return w.newMessage(r, s, to, 64<<10+r.IntN(100<<10), nil) })
		w.sendSome(r, s, 1, 0, func() *message { return w.newMessage(r, s, beside, spread(r, 256), nil) })
		w.trickle(r)
	}
}

// fillSendBuffer offers all of a small one to each port of a host, which may be dead.
func fillSendBuffer(w *world, r *rand.Rand, s *socket) {
	h := oneOf(r, w.hosts...)
	for port := uint16(firstPort); port <= firstPort+portCount && s.writeBuffer <= 2<<10; port++ {
		w.sendSome(r, s, 2, -1, func() *message {
			return w.newMessage(r, s, address.Socket{IP: h.addr, Port: port}, s.writeBuffer-r.IntN(256), nil)
		})
	}
}

func cancelSome(w *world, r *rand.Rand, _ *socket) {
	if len(w.messages) == 0 {
		return
	}
	if f := w.messages[len(w.messages)-1-spread(r, len(w.messages))].flow; !f.from.closing {
		w.cancel(f)
	}
}

func resizeReadBuffer(w *world, r *rand.Rand, s *socket) {
	size := 1 + spread(r, 4<<20)
	w.logf("%v sets its read buffer to %d", s.addr, size)
	w.expect(s.port.Set(endpoint.ReadBuffer, int64(size)))
}

// connect has a socket refuse all sources but one, or undoes that.
func connect(w *world, r *rand.Rand, s *socket) {
	if s.connected {
		w.disconnect(s)
		return
	}
	peer := w.someDestination(r, s)
	w.logf("%v connects to %v", s.addr, peer)
	s.connected, *s.unboundUntil() = true, forever
	w.expect(s.port.Connect(peer))
}

func (w *world) disconnect(s *socket) {
	w.logf("%v disconnects", s.addr)
	w.expect(s.port.Connect(address.Socket{}))
	s.connected, *s.unboundUntil() = false, w.now()
}

// repair brings back something that is missing from a host.
func repair(w *world, r *rand.Rand) {
	h, slot := oneOf(r, w.hosts...), r.IntN(portCount)
	h.deviceGone.Store(false)
	switch {
	case h.stopping:
		w.pass(20 * time.Millisecond)
	case h.process == nil:
		w.boot(r, h)
	case h.process.sockets[slot] == nil:
		w.bind(r, h.process, slot)
	case r.IntN(4) == 0 && !h.process.sockets[slot].closing:
		w.keepReceiving(r, h.process.sockets[slot])
	}
}

func cut(w *world, r *rand.Rand) {
	w.network.strike(r, func(e *end) { e.fuse = r.IntN(e.inFlight() + 1 + spread(r, 200)) })
}

func someOutage(r *rand.Rand) time.Duration {
	return oneOf(r, 5*time.Millisecond, 500*time.Millisecond, peerTimeout/2, 3*peerTimeout)
}

func stall(w *world, r *rand.Rand) {
	w.network.strike(r, func(e *end) {
		d := someOutage(r)
		w.logf("link %v>%v stalls for %v", e.station.addr, e.other.station.addr, d)
		e.stalledUntil = w.network.until(d)
	})
}

func isolate(w *world, r *rand.Rand) {
	h, d := oneOf(r, w.hosts...), someOutage(r)
	w.logf("%v is cut off for %v", h.addr, d)
	w.network.isolate(h.addr, d)
}

func reset(w *world, r *rand.Rand, h *host) {
	peer, tos := oneOf(r, h.destinations...).IP, oneOf(r, w.services...)
	w.logf("%v resets its link to %v with TOS %d", h.addr, peer, tos)
	w.expect(h.process.node.Reset(peer, tos), syscall.ENOTCONN, net.ErrClosed)
}

func removeDevice(w *world, r *rand.Rand, h *host) {
	h.deviceGone.Store(true)
	if s := w.network.unplug(stationName{h.addr, true}, r.IntN(2) == 0); s != nil {
		w.logf("%v loses its device", h.addr)
		s.handler.Lost(errNoDevice)
	}
}

// wait lets enough time pass for backoffs, heartbeats and timeouts.
func wait(w *world, r *rand.Rand) {
	if w.whole && r.IntN(32) == 0 {
		outlast(w, oneOf(r, w.hosts...))
		return
	}
	w.pass(oneOf(r, 50*time.Millisecond, 1200*time.Millisecond, 1200*time.Millisecond, 4*time.Second, peerTimeout+3*time.Second))
}

// outlast cuts a host off for so long that idle connections are forgotten, which
// to the other end is a restart.
func outlast(w *world, h *host) {
	const outage = 63 * peerTimeout
	w.logf("%v is cut off for %v", h.addr, outage)
	w.network.isolate(h.addr, outage)
	for _, h := range w.hosts {
		h.forgetful = true
	}
	w.pass(outage)
}
