package sim

import (
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/test/enginetest"
)

const (
	firstPort = 4000
	portCount = 3
	forever   = stamp(math.MaxInt)
)

// The releases that a process may be of. Nil is this one.
var (
	reliableOffers = []*ext.Offer{
		nil, nil, nil, nil, nil,
		{Version: 0x0300, Revision: 2, Features: ext.FeatureReliable},
		{Version: 0x0302, Revision: 3, Features: ext.FeatureReliable | ext.FeatureRDMA | 1<<9},
	}
	plainOffers = []*ext.Offer{{}, {}, {Version: 0x0301, Revision: 2}}
)

// host is an address, on which processes come and go.
type host struct {
	addr netip.Addr
	// plain means that some of its processes speak only Linux's protocol.
	plain        bool
	hasDevice    bool
	wildcard     bool
	client       *client // nil unless it is one
	paths        int     // of its next process
	deviceGone   atomic.Bool
	destinations []address.Socket

	process  *process // nil while none runs
	stopping bool
	// forgetful means that enough time has passed for it to forget a peer.
	forgetful bool
	// restartedAt is when its peers last had reason to think it new, and
	// unboundUntil when each port last had no socket that took all sources.
	restartedAt  stamp
	unboundUntil [portCount]stamp
	// limitedUntil is when it last had a process that does not replay RDMA operations.
	limitedUntil stamp
}

// process is one life of a node.
type process struct {
	host     *host
	node     node
	bootedAt stamp
	// emulates says that it does RDMA operations which no device can, takes them
	// through resets, and knows atomics.
	emulates bool
	greets   bool // it has one incarnation for all its paths to a peer
	spreads  bool // it uses several paths
	sockets  [portCount]*socket
	// calls counts the calls that have not returned, and closes those of Close.
	calls, closes int
	// met is when a connection was last known to have reached a peer's process.
	met   map[connection]stamp
	tally tally
}

type connection struct {
	peer *process
	tos  uint8
}

// tally is what a process was told, which its counters must agree with.
type tally struct {
	accepted, failed, read, discarded uint64
	// abandoned is the atomic operations that were given up, perhaps before they were queued.
	abandoned uint64
}

func (w *world) boot(r *rand.Rand, h *host) {
	offer := oneOf(r, reliableOffers...)
	if h.plain && r.IntN(4) > 0 {
		offer = oneOf(r, plainOffers...)
	}
	if w.aliases != nil {
		offer = nil
	}
	// A kernel that is told of several paths dials them all, which its stand-in does not.
	if w.multipath && !slices.ContainsFunc(w.hosts, func(other *host) bool { return (h.plain || other.plain) && other.addr.Less(h.addr) }) {
		h.paths = 1 + r.IntN(wire.MaxPaths)
	}
	w.launch(r, h, offer)
	for slot := range portCount {
		if r.IntN(8) > 0 {
			w.bind(r, h.process, slot)
		}
	}
}

func (w *world) launch(r *rand.Rand, h *host, offer *ext.Offer) {
	config := enginetest.Config{
		Addr: h.addr, TCP: w.network.tcp(h.addr), Logger: w.logger,
		PeerTimeout: peerTimeout, Spin: -1, Seed: 1 | r.Uint64(), Offer: offer, Paths: h.paths,
		Client: h.client != nil && h.client.dialOnly, Wildcard: h.wildcard, WatchHost: w.network.watcher(h.addr),
	}
	if config.Client || config.Wildcard {
		w.network.useBothCards(h.addr)
	}
	if h.hasDevice {
		config.RDMA = func(handler transport.Handler) (transport.Transport, error) {
			if h.deviceGone.Load() {
				return nil, errNoDevice
			}
			return w.network.open(stationName{h.addr, true}, handler), nil
		}
	}
	w.logf("%v boots with offer %v, device %v, %d paths", h.addr, config.Offer, h.hasDevice, h.paths)
	node := w.scheduler.newNode(r, w.network, config)
	h.process = &process{host: h, node: node, bootedAt: w.now(), met: map[connection]stamp{}}
	p := h.process
	p.emulates, p.spreads = offer == nil || offer.Features&ext.FeatureRDMA != 0, h.paths > 1
	p.greets = offer == nil || offer.Features&ext.FeatureReliable != 0
	if !p.emulates {
		h.limitedUntil = forever
	}
	if h.restartedAt != 0 {
		h.restartedAt = w.now()
	}
	w.expect(node.Start())
}

// stop ends a host's process as a program should: it closes the sockets, which
// linger, and then the node.
func (w *world) stop(h *host) {
	p := h.process
	w.logf("%v stops", h.addr)
	for _, s := range p.sockets {
		if s != nil && !s.closing {
			w.close(s)
		}
	}
	w.bury(p, true)
}

// kill ends a host's process without a word.
func (w *world) kill(h *host, peersTold bool) {
	p := h.process
	w.logf("%v is killed; peers told: %v", h.addr, peersTold)
	// What has already crossed can still be read, and the sockets must close
	// before it is, or the checker would not know what they held.
	w.settle()
	w.network.unplug(stationName{h.addr, false}, peersTold)
	w.network.unplug(stationName{h.addr, true}, peersTold)
	w.settle()
	for _, s := range p.sockets {
		if s != nil && !s.closing {
			w.abandon(s)
			s.killed = true
		}
	}
	w.bury(p, false)
	w.settle()
}

func (w *world) bury(p *process, graceful bool) {
	h := p.host
	h.process, h.stopping, h.restartedAt = nil, true, forever
	w.spawn(&w.pending, func() {
		if graceful {
			w.join(&p.closes)
		}
		w.unlocked(p.node.Close)
		w.join(&p.calls)
		state := p.node.State(false)
		w.logf("%v has ended, and counted %v", h.addr, nonZero(state.Counters))
		w.sleep(10 * time.Millisecond) // a kernel tells our processes apart by numbers that come from the clock
		for _, s := range p.sockets {
			if s != nil {
				w.released(s)
			}
		}
		w.checkRemains(p, state, graceful)
		h.stopping, h.limitedUntil = false, min(h.limitedUntil, w.now())
	})
}

// open binds a socket with the default settings.
func (w *world) open(p *process, slot int, tos uint8) *socket {
	port, err := p.node.bind(uint16(firstPort + slot))
	if err != nil {
		panic(err)
	}
	w.expect(port.Set(endpoint.TOS, int64(tos)))
	s := &socket{process: p, port: port, addr: address.Socket{IP: p.host.addr, Port: uint16(firstPort + slot)}, tos: tos, writeBuffer: 8 << 20}
	p.sockets[slot], p.host.unboundUntil[slot] = s, w.now()
	return s
}

// bind is open with random settings and habits.
func (w *world) bind(r *rand.Rand, p *process, slot int) {
	s := w.open(p, slot, oneOf(r, w.services...))
	s.monitors, s.writeBuffer = r.IntN(2) == 0, oneOf(r, 2<<10, 64<<10, 8<<20, 8<<20)
	readBuffer, linger := oneOf(r, 1, 1<<10, 64<<10, 4<<20), oneOf(r, 0, time.Millisecond, 3*time.Second)
	w.logf("%v binds with TOS %d, buffers of %d to read and %d to write", s.addr, s.tos, readBuffer, s.writeBuffer)
	w.expect(s.port.Set(endpoint.ReadBuffer, int64(readBuffer)))
	w.expect(s.port.Set(endpoint.WriteBuffer, int64(s.writeBuffer)))
	w.expect(s.port.Set(endpoint.Linger, int64(linger)))
	if s.monitors {
		w.expect(s.port.Set(endpoint.CongestionMonitor, 1))
	}
	if r.IntN(3) == 0 {
		w.watch(s)
	}
	if r.IntN(2) == 0 {
		w.keepReceiving(r, s)
	}
	if r.IntN(4) > 0 {
		w.keepListening(s)
	}
}

// abandon accounts for the datagrams that a socket is about to discard. Nothing
// may run between it and the close.
func (w *world) abandon(s *socket) {
	s.closing, *s.unboundUntil() = true, forever
	call := w.now()
	for _, d := range s.process.node.State(true).Datagrams {
		if d.Queue != "receive" || d.Port != s.addr.Port {
			continue
		}
		if s.receivers > 0 && !w.network.slowDevices { // which keep a datagram from being read
			w.failf("drain: a receiver sleeps on %v, which holds a datagram", s.addr)
		}
		s.process.tally.discarded++
		if m := w.identify(s, address.Socket{IP: d.Remote.Addr(), Port: d.Remote.Port(), ID: d.PeerID}, d.Size); m != nil {
			w.logf("%v discards %v", s.addr, m)
			w.arrived(m, s, call)
		}
	}
}

func (w *world) close(s *socket) {
	w.settle()
	w.logf("%v closes", s.addr)
	w.abandon(s)
	p := s.process
	p.closes++
	w.pending++
	w.spawn(&p.calls, func() {
		var failures []endpoint.Failure
		var err error
		w.unlocked(func() { failures, err = s.port.Close() })
		w.logf("%v has closed: %v", s.addr, err)
		w.expect(err)
		// Sends and notifications that the close cut short must be on record first.
		w.join(&s.calls)
		w.reported(s, failures)
		w.settled(s, forever)
		w.released(s)
		p.sockets[slices.Index(p.sockets[:], s)] = nil
		p.closes--
		w.pending--
	})
	w.settle()
}

// settle waits until all else is blocked. No time passes.
func (w *world) settle() { w.unlocked(w.scheduler.settle) }

// sleep lets time go by, in which nothing crosses the network.
func (w *world) sleep(d time.Duration) { w.unlocked(func() { w.scheduler.sleep(d) }) }
