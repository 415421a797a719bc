package sim

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
)

const (
	peerTimeout = 10 * time.Second
	// drainTime allows for a link that is dead on one side, then a handshake
	// with a process that is gone, and then some dialling.
	drainTime = 3 * peerTimeout
)

// world is one run: hosts, their programs and the checker's records.
type world struct {
	*history
	seed      uint64
	scheduler scheduler
	// whole says that nodes are whole engines, and not the parts that a loop drives.
	whole   bool
	network *network
	// counters sums those of the processes that have ended.
	counters map[string]uint64

	// mu guards all else here and what it points to. The driver and the
	// programs hold it, except while they block or call the engine for long.
	mu       sync.Mutex
	clock    stamp
	pending  int // calls that must return once the faults stop
	hosts    []*host
	services []uint8
	// multipath says that nodes may use several paths, and expiring that datagrams may expire.
	multipath, expiring bool
	floods, bulk        int // how many more floods and bulk transfers there may be
	focus               []*socket
	flows               []*flow
	messages            []*message
	labels              map[label]*message
	regions             []*region
	targets             []*region // those for reads and writes
	words               []*word
	aliases             map[address.Node]alias // nil unless there may be clients
	rogue               netip.Addr             // of a peer that keeps to no rules, if there is one
}

func newWorld(h *history, seed uint64, whole bool, counters map[string]uint64) *world {
	w := &world{history: h, seed: seed, scheduler: newLoop(seed), whole: whole, counters: counters, labels: map[label]*message{}}
	if whole {
		w.scheduler = newGoroutines()
	}
	return w
}

func (w *world) now() stamp {
	w.clock++
	return w.clock
}

func hostAddr(i int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + i)}) }

func (w *world) addHost() *host {
	h := &host{addr: hostAddr(len(w.hosts)), unboundUntil: [...]stamp{forever, forever, forever}}
	w.hosts = append(w.hosts, h)
	return h
}

func (w *world) hostAt(addr netip.Addr) *host { return w.hosts[addr.As4()[3]-1] }

// generator returns the one for a step. Each has its own, so that a step that
// goes differently on a second run does not change the choices of all later ones.
func (w *world) generator(step int) *rand.Rand { return rand.New(rand.NewPCG(w.seed, uint64(step))) }

// run plays the seed. It must be called in a bubble.
func (w *world) run() {
	w.mu.Lock()
	defer w.mu.Unlock()
	r := w.generator(0)
	steps := w.populate(r)
	menu := chooseActions(r)
	for step := 1; step <= steps && !w.failed(); step++ {
		r := w.generator(step)
		oneOf(r, menu...)(w, r)
		// Mostly the calls of one step end before the next, but some race.
		switch r.IntN(6) {
		case 0:
		case 1:
			w.unlocked(w.scheduler.yield)
		default:
			w.settle()
		}
	}
	if !w.failed() {
		w.drain(w.generator(steps + 1))
	}
	w.shutDown()
}

// populate returns how many steps to take. Under a loop, many small runs find more
// than few large ones.
func (w *world) populate(r *rand.Rand) (steps int) {
	hosts, steps, floodOdds, plain := oneOf(r, 2, 2, 3), 30+r.IntN(100), 16, false
	if w.services = []uint8{0}; w.whole {
		hosts, steps, floodOdds, plain = oneOf(r, 3, 3, 3, 4, 5, 3+r.IntN(8)), 50+r.IntN(250), 4, r.IntN(3) == 0
		w.services, w.multipath = oneOf(r, w.services, []uint8{0, 0, 1, 2}), r.IntN(3) == 0
	}
	buffers := oneOf(r, []int{500, 4 << 10, 64 << 10}, []int{8 << 10, 256 << 10})
	if r.IntN(floodOdds) == 0 {
		w.floods, buffers = 2, []int{48 << 10, 256 << 10, 1 << 20}
	}
	w.network = newNetwork(w.history, w.scheduler, w.seed, buffers)
	w.network.fragility, w.network.pinLimit = oneOf(r, 0, 0, 10, 50), oneOf(r, 96<<10, math.MaxInt)
	w.network.slowDevices = !w.whole && r.IntN(4) == 0
	w.expiring, w.bulk = r.IntN(2) == 0, 2
	devices := r.IntN(3) == 0
	for range hosts {
		h := w.addHost()
		h.plain, h.hasDevice = plain && r.IntN(3) == 0, devices && r.IntN(4) > 0
	}
	if !plain && r.IntN(3) == 0 {
		w.addHost()
		w.addClients(r)
	}
	wildcards := r.IntN(3) == 0
	for _, h := range w.hosts {
		h.wildcard = wildcards && h.client == nil && r.IntN(4) > 0
		for range 3 {
			h.destinations = append(h.destinations, address.Socket{IP: oneOf(r, w.hosts...).addr, Port: uint16(firstPort + r.IntN(portCount))})
		}
		if h.client != nil {
			h.destinations[0].IP = w.hosts[0].addr
		}
		w.boot(r, h)
	}
	return steps
}

func (w *world) openSockets() (open []*socket) {
	for _, h := range w.hosts {
		if h.process == nil {
			continue
		}
		for _, s := range h.process.sockets {
			if s != nil && !s.closing {
				open = append(open, s)
			}
		}
	}
	return open
}

// runUntil lets the network work until a condition holds or the time is up, and reports which it was.
func (w *world) runUntil(limit time.Duration, condition func() bool) (holds bool) {
	w.unlocked(func() {
		holds = w.network.run(limit, func() bool {
			w.mu.Lock()
			defer w.mu.Unlock()
			return condition()
		})
	})
	return holds
}

// await runs the network until all calls have returned, and reports whether they did.
func (w *world) await(what string, limit time.Duration) bool {
	done := w.runUntil(limit, func() bool { return w.pending == 0 })
	if !done {
		w.failf("drain: %d calls were still blocked after %v of waiting for %s", w.pending, limit, what)
		w.logStates()
	}
	return done
}

func (w *world) logStates() {
	for _, h := range w.hosts {
		if h.process == nil {
			continue
		}
		state := h.process.node.State(false)
		for _, s := range state.Sockets {
			w.logf("%v has %+v", h.addr, s)
		}
		for _, c := range state.Connections {
			w.logf("%v has path %d with TOS %d to %v, %s (%s on %s), with %d unacknowledged, %d awaiting grants and ports %v congested; %q, %q",
				h.addr, c.Path, c.TOS, c.Peer, c.State, c.Stack, c.Transport, c.Unacknowledged, c.AwaitingGrants, c.CongestedPorts, c.DropReason, c.ConnectError)
		}
	}
}

// drain stops the faults, has everyone read, and holds the outcome to the promise.
func (w *world) drain(r *rand.Rand) {
	w.logf("the faults stop")
	w.network.heal()
	limit := drainTime
	if w.aliases != nil {
		limit += clientPatience
	}
	for _, h := range w.hosts {
		h.deviceGone.Store(false)
		if h.plain {
			limit = drainTime + keepAlive // there are no heartbeats
		}
	}
	if w.checkBesideFaultyPeers(r, limit); w.failed() {
		w.logStates()
		return
	}
	for _, h := range w.hosts {
		for h.stopping {
			w.pass(100 * time.Millisecond)
		}
		if h.process == nil {
			w.boot(r, h)
		}
	}
	open := w.openSockets()
	for _, s := range open {
		w.keepReceiving(r, s)
		if w.keepListening(s); s.connected {
			w.disconnect(s)
		}
	}
	if !w.await("sends", limit) {
		return
	}
	// One more datagram shows that no flow has been left stuck.
	for _, s := range open {
		for _, f := range s.flows {
			if m := w.newMessage(r, s, f.to, 0, nil); m != nil {
				w.send(s, []*message{m}, 0, sendSingly)
			}
		}
	}
	if !w.await("one more send on each flow", limit) {
		return
	}
	for _, s := range open {
		w.flush(s, 0)
	}
	if !w.await("acknowledgements", limit) {
		return
	}
	w.passLastWork()
	if !w.pingBack(r, limit) {
		return
	}
	for _, f := range w.flows {
		w.checkFlow(f)
	}
	for _, s := range open {
		w.checkLastNews(s)
	}
	for _, h := range w.hosts {
		w.checkDrained(h.process)
	}
	if w.failed() {
		w.logStates()
	}
}

// passLastWork allows for what no call waits for.
func (w *world) passLastWork() {
	if w.pass(50 * time.Millisecond); w.network.slowDevices {
		w.pass(slowCommand)
	}
}

// pingBack has each socket ping the hosts that have sent to it. Nothing is
// congested any more, so each ping must be answered.
func (w *world) pingBack(r *rand.Rand, limit time.Duration) bool {
	pongs, pings := map[*socket]int{}, map[*socket][]*message{}
	for _, s := range w.openSockets() {
		pongs[s] = s.pongs
		w.expect(s.port.Set(endpoint.ReadBuffer, 4<<20)) // or one answer would hold back the next
		for _, h := range w.hosts {
			ping := address.Socket{IP: h.addr, Port: wire.PingPort}
			if slices.ContainsFunc(w.flows, func(f *flow) bool { return f.goesTo(s) && f.from.process.host == h }) && w.reaches(s, ping) {
				m := w.newMessage(r, s, ping, 0, nil)
				m.notify = true
				w.send(s, []*message{m}, 0, sendSingly)
				pings[s] = append(pings[s], m)
			}
		}
		w.settle()
		w.flush(s, 0)
	}
	if !w.await("pings", limit) {
		return false
	}
	w.passLastWork()
	for s, before := range pongs {
		answerable := count(pings[s], func(m *message) bool { return m.status == endpoint.Delivered && !m.flow.plain() })
		if s.pongs-before < answerable {
			w.failf("drain: %v got %d answers to %d pings", s.addr, s.pongs-before, answerable)
		}
	}
	return true
}

func (w *world) shutDown() {
	w.network.heal()
	for _, h := range w.hosts {
		if h.process != nil {
			w.stop(h)
		}
	}
	if w.await("the nodes to stop", drainTime) {
		w.network.checkClosed()
		w.checkMemory()
	}
}

func (w *world) someDestination(r *rand.Rand, s *socket) address.Socket {
	if r.IntN(10) > 0 {
		return oneOf(r, s.process.host.destinations...)
	}
	return address.Socket{IP: oneOf(r, w.hosts...).addr, Port: oneOf[uint16](r, wire.PingPort, firstPort, firstPort+portCount)}
}

// sendSome sends count datagrams.
func (w *world) sendSome(r *rand.Rand, s *socket, count int, wait patience, next func() *message) {
	var messages []*message
	simple := r.IntN(2) == 0 // fit for the fast paths
	for range count {
		if m := next(); m != nil {
			if simple && m.op == nil {
				m.notify, m.gathered = false, false
			}
			if w.expiring && r.IntN(4) == 0 {
				m.lifetime = someLifetime(r)
			}
			messages = append(messages, m)
		}
	}
	w.send(s, messages, wait, oneOf(r, senders...))
}

func (w *world) receiveSome(r *rand.Rand, s *socket) {
	wait, flags := oneOf(r, -1, patience(1+spread(r, int(time.Second)))), oneOf(r, 0, 0, 0, endpoint.Peek)
	sizes := make([]int, oneOf(r, 1, 1, 2, 8))
	for i := range sizes {
		sizes[i] = oneOf(r, wire.MaxPayload, wire.MaxPayload, spread(r, 1<<16))
	}
	way := oneOf(r, receivers...)
	w.start(s, func() { _ = w.receive(s, way, wait, flags, sizes...) }) // it has checked the error
}
