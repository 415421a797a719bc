package peer

import (
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/gords/gords/internal/core/snapshot"
	"github.com/gords/gords/internal/core/wire"
)

// Which of a peer's routes work, when each is probed, and which one a path is to take.
// Nothing in this file does I/O or takes a lock, and it is handed the time.

const (
	// firstProbeDelay spares a short connection its probes, and bounds how fast a peer
	// can have this node dial by changing its list.
	firstProbeDelay = 500 * time.Millisecond
	// A route that works and carries nothing is probed once in spareInterval, or in
	// suspectInterval while a link or a dial gets no answer.
	spareInterval, suspectInterval = time.Minute, time.Second
	// probePatience, and twice what another route has needed to answer, is how long a
	// suspected route may keep a probe waiting.
	probePatience = 250 * time.Millisecond
	// The pause between probes of a route that is down grows to maxDownPause or, if it
	// has never worked, to maxUnreachablePause.
	maxDownPause, maxUnreachablePause = 10 * time.Second, 10 * time.Minute
	// withdrawnMemory is how long operators are shown a route whose address is gone.
	withdrawnMemory = time.Hour
)

var (
	errNoAnswer  = errors.New("it does not answer, while another route does")
	errWithdrawn = errors.New("the peer has lost the address, or its card's carrier")
	errNoCarrier = errors.New("this host has lost the address, or its card's carrier")
)

// routeState is that of a route.
//
//	untried ──▶ up ◀──┐  a probe or a link is answered
//	   │        │     │
//	   └──────▶ down ─┘  a probe fails, or either host says so
type routeState uint8

const (
	routeUntried routeState = iota
	routeUp
	routeDown
)

// route is the way to one of a peer's addresses.
type route struct {
	remote netip.Addr
	listed bool // in the peer's last list
	state  routeState
	// source is where it last worked from. It is the zero value until the peer has
	// proved there who it is.
	source source

	err      error
	failedAt time.Duration
	// checkedAt is when the state was last found out, and dueAt when the next probe is.
	checkedAt, dueAt time.Duration
	probe            *probe        // in progress
	took             time.Duration // the last that was answered
}

// source is an address of this host, and its interface if that is known.
type source struct {
	ip   netip.Addr
	card int
}

// probe is a dial that only finds out whether a route works. One that its route no
// longer points to runs to its end, and is not heeded.
type probe struct{ began time.Duration }

func (r *route) proved() bool { return r.source.ip.IsValid() }

// hurry has a new probe made at once. One in progress may be waiting to send a lost packet again.
func (r *route) hurry(now time.Duration) { r.probe, r.dueAt = nil, now }

// doubt has r probed at once if it is taken to be up.
func (r *route) doubt(now time.Duration) {
	if r.state == routeUp {
		r.dueAt = now
	}
}

// succeed takes note that the peer has been heard on r.
func (r *route) succeed(from source, now time.Duration) {
	r.probe = nil
	r.state, r.source, r.err = routeUp, from, nil
	r.checkedAt, r.dueAt = now, now+spareInterval
}

// fail takes note that r does not work. The first cause is kept, since it says most.
func (r *route) fail(err error, now time.Duration) {
	r.probe = nil
	if r.state != routeDown {
		r.state, r.err, r.failedAt = routeDown, err, now
	}
	pause := min(max((now-r.failedAt)/4, probePatience), maxDownPause)
	if !r.proved() {
		pause = min(max((now-r.failedAt)*3, time.Second), maxUnreachablePause)
	}
	r.checkedAt, r.dueAt = now, now+pause
}

// routeTable is a peer's routes. The first goes to the address by which it is known.
type routeTable struct {
	list []*route
	// suspected means that a link or a dial gets no answer.
	suspected bool
}

func newRouteTable(first netip.Addr) routeTable { return routeTable{list: []*route{{remote: first}}} }

func (t *routeTable) first() *route { return t.list[0] }

// find returns the route to an address, or nil.
func (t *routeTable) find(remote netip.Addr) *route {
	for _, r := range t.list {
		if r.remote == remote {
			return r
		}
	}
	return nil
}

// learn takes a list of addresses at which the peer may be dialled.
func (t *routeTable) learn(addresses []netip.Addr, now time.Duration) {
	for _, r := range t.list {
		before := r.listed
		r.listed = slices.Contains(addresses, r.remote)
		if before && !r.listed {
			r.fail(errWithdrawn, now)
		} else if r.listed && !before && r.state == routeDown {
			r.dueAt = now + firstProbeDelay
		}
	}
	for _, ip := range addresses {
		if t.find(ip) == nil {
			t.list = append(t.list, &route{remote: ip, listed: true, dueAt: now + firstProbeDelay})
		}
	}
	t.prune(now)
}

func (t *routeTable) withdrawn(r *route) bool { return !r.listed && r != t.first() }

// prune forgets the withdrawn routes that are of no interest, or for which there is no room.
func (t *routeTable) prune(now time.Duration) {
	crowded := len(t.list) > 1+wire.MaxAddresses
	t.list = slices.DeleteFunc(t.list, func(r *route) bool {
		return t.withdrawn(r) && (crowded || !r.proved() || now-r.failedAt > withdrawnMemory)
	})
}

// clear forgets all that the peer has told.
func (t *routeTable) clear() {
	t.list = slices.Delete(t.list, 1, len(t.list))
	t.first().listed = false
}

// hasSpare reports whether a further route has worked, or has yet to be tried.
func (t *routeTable) hasSpare() bool {
	return slices.ContainsFunc(t.list[1:], func(r *route) bool { return r.proved() || r.state == routeUntried })
}

// hasOther reports whether a route besides r is not known to be down.
func (t *routeTable) hasOther(r *route) bool {
	return slices.ContainsFunc(t.list, func(other *route) bool { return other != r && other.state != routeDown })
}

// suspect says whether a link or a dial gets no answer. When that begins, all routes are probed.
func (t *routeTable) suspect(on bool, now time.Duration) {
	if on && !t.suspected {
		for _, r := range t.list {
			r.hurry(now)
		}
	}
	t.suspected = on
}

// isDue reports whether r is to be probed now.
func (t *routeTable) isDue(r *route, now time.Duration) bool {
	again := t.suspected && r.state == routeUp && now-r.checkedAt >= suspectInterval
	return r.probe == nil && !t.withdrawn(r) && (again || now >= r.dueAt)
}

// overdue returns the routes that keep a probe waiting although another has answered.
// If none answers, it is the peer that is slow or stopped, and nothing would be gained.
func (t *routeTable) overdue(now time.Duration) (late []*route) {
	answered := slices.IndexFunc(t.list, func(r *route) bool { return r.state == routeUp && r.probe == nil })
	if !t.suspected || answered < 0 {
		return nil
	}
	for _, r := range t.list {
		if r.state == routeUp && r.probe != nil && now-r.probe.began >= probePatience+2*t.list[answered].took {
			late = append(late, r)
		}
	}
	return late
}

// pick returns the route for the path with that number. Paths are dealt out over those
// that are up, and over this host's cards before any card gets a second.
func (t *routeTable) pick(index uint8) *route {
	if len(t.list) == 1 {
		return t.first()
	}
	var own, shared []*route
	for _, r := range t.list {
		switch {
		case r.state != routeUp || t.withdrawn(r):
		case slices.ContainsFunc(own, func(other *route) bool { return other.source.card == r.source.card }):
			shared = append(shared, r)
		default:
			own = append(own, r)
		}
	}
	if up := slices.Concat(own, shared); len(up) > 0 {
		return up[int(index)%len(up)]
	}
	return t.first()
}

// states describes the routes to a path whose link goes to inUse.
func (t *routeTable) states(inUse netip.Addr, now time.Duration) (states []snapshot.RouteState) {
	if len(t.list) == 1 {
		return nil
	}
	for _, r := range t.list {
		s := snapshot.RouteState{Local: r.source.ip, Remote: r.remote, InUse: r.remote == inUse, Error: errorText(r.err)}
		switch {
		case r.state == routeUntried:
			s.State = "untried"
		case r.state == routeUp:
			s.State = "up"
		case r.proved():
			s.State, s.FailedAt = "down", time.Now().Add(r.failedAt-now)
		default:
			s.State = "unreachable"
		}
		states = append(states, s)
	}
	return states
}
