package sim

import (
	"cmp"
	"context"
	"math"
	"math/bits"
	"math/rand/v2"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/mr"
)

// latency is the time that one round of carrying takes.
const latency = 20 * time.Microsecond

// The sizes of the frames that open a link.
const greetingLen, challengeLen, introductionLen = 8240, 64, 229

// spread returns a number below limit, of which each magnitude is equally likely.
func spread(r *rand.Rand, limit int) int {
	return r.IntN(min(limit, 1<<r.IntN(bits.Len(uint(limit))+1)))
}

func oneOf[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// network joins the stations. Nothing crosses it unless the driver says so.
type network struct {
	history   *history
	scheduler scheduler
	changed   chan struct{}

	// mu is taken under the engine's locks, so handlers are called without it.
	mu        sync.Mutex
	random    *rand.Rand
	stations  map[stationName]*station
	dials     []*dial
	ends      []*end // of links that are open on at least one side
	isolated  map[netip.Addr]time.Time
	outages   map[netip.Addr]outage // of cards
	bothCards map[netip.Addr]bool   // the hosts that use them
	watches   []*hostWatch
	// translated has the addresses that the dials of hosts seem to come from.
	translated map[netip.Addr]netip.Addr
	// buffers are the sizes that links have to choose from, and fragility is
	// the percentage of new links that are cut early.
	buffers   []int
	fragility int
	// pinLimit is the size above which a device starts no transfer, like a real one
	// that is short of locked memory.
	pinLimit int
	// slowDevices says that they may take long to close a link or end a key.
	slowDevices bool
	lastKey     uint32
	// links is when each host had an end of a link to each other.
	links map[[2]netip.Addr][]*period
}

func newNetwork(h *history, s scheduler, seed uint64, buffers []int) *network {
	return &network{
		history: h, scheduler: s, changed: make(chan struct{}, 1), random: rand.New(rand.NewPCG(seed, math.MaxUint64)),
		stations: map[stationName]*station{}, isolated: map[netip.Addr]time.Time{}, buffers: buffers,
		pinLimit: math.MaxInt, links: map[[2]netip.Addr][]*period{}, translated: map[netip.Addr]netip.Addr{},
		outages: map[netip.Addr]outage{}, bothCards: map[netip.Addr]bool{},
	}
}

type stationName struct {
	addr  netip.Addr
	verbs bool
}

// station is a [transport.Transport].
type station struct {
	stationName
	network *network
	handler transport.Handler
	keys    map[uint32]*registration
}

// dial is a request for a link.
type dial struct {
	from *station
	to   netip.Addr
	tos  uint8
	done func(transport.Link, error)
}

func (n *network) open(name stationName, h transport.Handler) *station {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := &station{stationName: name, network: n, handler: h, keys: map[uint32]*registration{}}
	n.stations[name] = s
	kick(n.changed)
	return s
}

func (n *network) tcp(addr netip.Addr) transport.Opener {
	return func(h transport.Handler) (transport.Transport, error) { return n.open(stationName{addr: addr}, h), nil }
}

func (s *station) Dial(ctx context.Context, route transport.Route, tos uint8) (link transport.Link, err error) {
	answered := make(chan struct{}, 1)
	d := &dial{s, route.Remote.Addr(), tos, func(l transport.Link, e error) {
		link, err = l, e
		kick(answered)
	}}
	s.network.request(d)
	if !s.network.scheduler.await(ctx, answered) {
		if s.network.claim(d) {
			return nil, context.Cause(ctx)
		}
		s.network.scheduler.await(context.WithoutCancel(ctx), answered)
	}
	return link, err
}

func (n *network) request(d *dial) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.dials = append(n.dials, d)
	kick(n.changed)
}

// claim reports whether the caller is the one to end d.
func (n *network) claim(d *dial) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	i := slices.Index(n.dials, d)
	if i >= 0 {
		n.dials = slices.Delete(n.dials, i, i+1)
	}
	return i >= 0
}

func (s *station) Registrar() mr.Registrar {
	if s.verbs {
		return s
	}
	return nil
}

func (s *station) Close() error {
	n := s.network
	n.mu.Lock()
	defer n.mu.Unlock()
	if len(s.keys) > 0 {
		n.history.failf("leak: %v closed its device with %d registrations", s.addr, len(s.keys))
	}
	if n.stations[s.stationName] == s {
		delete(n.stations, s.stationName)
	}
	return nil
}

func (n *network) translate(addr, seenAs netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.translated[addr] = seenAs
}

func (n *network) sourceOf(card netip.Addr) netip.Addr { return cmp.Or(n.translated[card], card) }

// connect answers a dial if it can be, and reports whether it did.
func (n *network) connect(d *dial) bool {
	n.mu.Lock()
	card := n.cardFor(d.from, d.to)
	to, alive := n.stations[stationName{cardAddr(d.to, 0), d.from.verbs}], n.stations[d.from.stationName] == d.from
	// A host without a device does not even refuse.
	silent := alive && (n.parted(card, d.to) || to == nil && d.from.verbs)
	source := n.sourceOf(card)
	n.mu.Unlock()
	if silent || !n.claim(d) {
		return false
	}
	var err error
	if to == nil || !alive {
		err = syscall.ECONNREFUSED
	} else if to.verbs {
		err = to.handler.Admit(routeTo(source), d.tos)
	}
	if err != nil {
		d.done(nil, err)
		return true
	}
	near, far := n.link(d, to)
	to.handler.Accept(far)
	d.done(near, nil)
	return true
}

func (n *network) link(d *dial, to *station) (near, far transport.Link) {
	from, tos := d.from, d.tos
	n.mu.Lock()
	defer n.mu.Unlock()
	a, b := n.newEnd(from), n.newEnd(to)
	a.other, b.other = b, a
	a.card, b.card = n.cardFor(from, d.to), d.to
	a.seenAs, b.seenAs = n.sourceOf(a.card), b.card
	for _, e := range []*end{a, b} {
		pair := [2]netip.Addr{e.station.addr, e.other.station.addr}
		n.links[pair] = append(n.links[pair], e.open)
	}
	if from.verbs {
		return verbsEnd{a, tos}, verbsEnd{b, tos}
	}
	return a, b
}

func (n *network) newEnd(s *station) *end {
	e := &end{
		network: n, station: s, changed: make(chan struct{}, 1), fuse: -1, open: &period{from: time.Now()},
		random: rand.New(rand.NewPCG(n.random.Uint64(), 0)), capacity: oneOf(n.random, n.buffers...),
	}
	if n.random.IntN(200) < n.fragility {
		// What follows the greeting matters most.
		greeted := oneOf(n.random, greetingLen, greetingLen+introductionLen, greetingLen+introductionLen+challengeLen)
		e.fuse = oneOf(n.random, spread(n.random, greeted), greeted, greeted+spread(n.random, 1<<10), greeted+spread(n.random, 1<<20))
	}
	n.ends = append(n.ends, e)
	return e
}

// period has no end while until is the zero value.
type period struct{ from, until time.Time }

// hadLink reports whether a host had one to a peer at any time in a period.
func (n *network) hadLink(addr, peer netip.Addr, during period) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.ContainsFunc(n.links[[2]netip.Addr{addr, peer}], func(open *period) bool {
		return !open.from.After(during.until) && (open.until.IsZero() || !open.until.Before(during.from))
	})
}

// pump answers dials and carries bytes, and reports whether anything happened.
// With a generator it does so for some links and in part, and without for all.
func (n *network) pump(r *rand.Rand) (moved bool) {
	n.mu.Lock()
	n.ends = slices.DeleteFunc(n.ends, func(e *end) bool { return e.closed && e.other.closed })
	for _, e := range n.ends {
		limit := math.MaxInt
		if r != nil {
			limit = oneOf(r, 0, 1+spread(r, 1<<16), limit, limit)
		}
		moved = limit > 0 && e.carry(limit) || moved
	}
	dials := slices.Clone(n.dials)
	n.mu.Unlock()

	// The order in which they came depends on Go's scheduler.
	slices.SortStableFunc(dials, func(a, b *dial) int {
		return cmp.Or(a.from.addr.Compare(b.from.addr), a.to.Compare(b.to), cmp.Compare(a.tos, b.tos))
	})
	for _, d := range dials {
		moved = (r == nil || r.IntN(2) == 0) && n.connect(d) || moved
	}
	return moved
}

// run lets the network work until done reports true or the time is up, and
// reports which it was.
func (n *network) run(limit time.Duration, done func() bool) bool {
	end := time.Now().Add(limit)
	for n.scheduler.settle(); !done(); n.scheduler.settle() {
		left := time.Until(end)
		if left <= 0 {
			return false
		}
		if n.pump(nil) {
			n.scheduler.sleep(latency)
		} else {
			n.scheduler.idle(left, n.changed)
		}
	}
	return true
}

func never() bool { return false }

// strike applies a fault to one direction of a link, preferring a busy one.
func (n *network) strike(r *rand.Rand, fault func(*end)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	var target *end
	for try := 0; try < 8 && len(n.ends) > 0 && (target == nil || target.inFlight() == 0); try++ {
		if e := oneOf(r, n.ends...); !e.severed {
			target = e
		}
	}
	if target != nil {
		fault(target)
	}
}

// cutAll cuts the links from one host to another at the next byte.
func (n *network) cutAll(from, to netip.Addr) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, e := range n.ends {
		if e.station.addr == from && e.other.station.addr == to {
			e.fuse = 0
		}
	}
}

// stallAll holds up the links from one host to another.
func (n *network) stallAll(from, to netip.Addr, d time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, e := range n.ends {
		if e.station.addr == from && e.other.station.addr == to {
			e.stalledUntil = n.until(d)
		}
	}
}

// until returns the time d from now, and has the driver look again then.
func (n *network) until(d time.Duration) time.Time {
	n.scheduler.after(d, func() { kick(n.changed) })
	return time.Now().Add(d)
}

func (n *network) isolate(addr netip.Addr, d time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.isolated[addr] = n.until(d)
}

// unplug takes a station off the network, and returns it if there was one. Its
// peers hear of that only if told.
func (n *network) unplug(name stationName, told bool) *station {
	n.mu.Lock()
	defer n.mu.Unlock()
	s := n.stations[name]
	delete(n.stations, name)
	for _, e := range n.ends {
		if e.station == s {
			e.sever(true, told)
		}
	}
	return s
}

// heal ends all faults. Links that are severed stay so.
func (n *network) heal() {
	defer n.tellHosts()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.fragility = 0
	clear(n.isolated)
	clear(n.outages)
	for _, e := range n.ends {
		e.fuse, e.stalledUntil = -1, time.Time{}
	}
}

// checkClosed is for when all nodes have stopped.
func (n *network) checkClosed() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, e := range n.ends {
		if !e.closed {
			n.history.failf("leak: %v left a link to %v open", e.station.addr, e.other.station.addr)
		}
	}
	for name := range n.stations {
		n.history.failf("leak: %v left a transport open", name.addr)
	}
}

func routeTo(peer netip.Addr) transport.Route {
	return transport.Route{Remote: netip.AddrPortFrom(peer, 0)}
}
