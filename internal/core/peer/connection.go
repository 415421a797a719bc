package peer

import (
	"cmp"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/stats"
)

// maxServices is how many types of service a peer may use besides 0.
const maxServices = 16

// connection is the getting of links for one key. It has one path or, since a
// kernel numbers the frames of each transport apart, one for each of those.
type connection struct {
	peer    *Peer
	key     path.Key
	members []*member
	dialers []dialer // by rank

	// spreads says that its last link allows for further paths beside it.
	spreads bool
	// summoned means that the peer has knocked, the first time without a link at knockedAt.
	summoned  bool
	knockedAt time.Duration
	// restoring means that its link broke, and it is not known yet whether the peer lives.
	restoring bool
	// awaitsBase means that it dials no stream until its base has found out who the peer is.
	awaitsBase bool

	attempts     int
	attemptedAt  time.Time
	connectError error
}

// member is a path, as its peer last saw it.
type member struct {
	*path.Path
	status path.Status
	// successor is a link that waits for the present one to close.
	successor    *path.Greeting
	endedAt      time.Duration // of the last link
	restartsSeen uint32        // the peer's, when the path last met it
}

func (m *member) linked() bool { return m.status.State != path.Down || m.successor != nil }

func (c *connection) linked() bool { return slices.ContainsFunc(c.members, (*member).linked) }

// best returns the path that is up on the best transport, or nil.
func (c *connection) best() (best *member) {
	for _, m := range c.members {
		if m.status.State == path.Up && (best == nil || m.status.Transport < best.status.Transport) {
			best = m
		}
	}
	return best
}

func (p *Peer) find(key path.Key) *connection {
	for _, c := range p.connections {
		if c.key == key {
			return c
		}
	}
	return nil
}

// connect returns the connection for a key, which it creates if need be.
func (p *Peer) connect(key path.Key) (*connection, error) {
	if c := p.find(key); c != nil {
		return c, nil
	}
	if err := p.checkLimits(key); err != nil {
		return nil, err
	}
	c := &connection{peer: p, key: key, dialers: make([]dialer, len(p.table.networks))}
	for rank, w := range p.table.networks {
		c.dialers[rank] = dialer{connection: c, network: w}
	}
	c.addMember()
	p.connections = append(p.connections, c)
	return c, nil
}

// checkLimits counts a new connection, unless there may be none.
func (p *Peer) checkLimits(key path.Key) error {
	if key.Index != 0 { // it counts with the first of its type of service
		_, err := p.connect(path.Key{TOS: key.TOS})
		return err
	}
	services, t := 0, p.table
	for _, c := range p.connections {
		if c.key.TOS != 0 && c.key.Index == 0 {
			services++
		}
	}
	if key.TOS != 0 && services >= maxServices {
		p.env.Counters.Inc(stats.ConnDropServiceLimit)
		return endpoint.Errorf(syscall.EMFILE, "%v has its limit of %d types of service besides 0; use fewer", p.addr, maxServices)
	}
	if int(t.connections.Add(1)) > t.config.MaxPeers {
		t.connections.Add(-1)
		p.env.Counters.Inc(stats.ConnDropPeerLimit)
		return endpoint.Errorf(syscall.EMFILE, "the node has its limit of %d connections; raise Config.MaxPeers", t.config.MaxPeers)
	}
	return nil
}

func (c *connection) addMember() *member {
	p := c.peer
	m := &member{Path: path.New(p.env, p, p.addr, c.key, p.incarnation)}
	m.SetAbsence(p.absence)
	c.members = append(c.members, m)
	return m
}

// kernelMember returns the path that a kernel has on a transport, or nil.
func (c *connection) kernelMember(rank int) *member {
	for _, m := range c.members {
		if s := &m.status; s.Dialect.Known() && !s.Dialect.Controls && s.Transport == rank {
			return m
		}
	}
	return nil
}

// memberFor returns the path that takes a link.
func (c *connection) memberFor(g *path.Greeting) *member {
	if g.Dialect.Controls {
		return c.members[0]
	}
	if m := c.kernelMember(g.Transport); m != nil {
		return m
	}
	for _, m := range c.members {
		if d := &m.status.Dialect; !d.Known() || d.Controls {
			return m
		}
	}
	return c.addMember()
}

// baseKey returns that of the connection that finds out for c who the peer is: a
// kernel has one stream for all types of service, and only gords names its paths.
func (c *connection) baseKey() path.Key {
	if c.key.Index != 0 {
		return path.Key{TOS: c.key.TOS}
	}
	return path.Key{}
}

// awaited reports whether another connection needs c to have a link.
func (c *connection) awaited() bool {
	return slices.ContainsFunc(c.peer.connections, func(other *connection) bool {
		return other.awaitsBase && other.baseKey() == c.key && !other.linked() && (other.wanted() || other.awaited())
	})
}

// wanted reports whether we have a reason of our own to want a link.
func (c *connection) wanted() bool {
	p := c.peer
	return slices.ContainsFunc(c.members, func(m *member) bool { return m.status.Wanted }) ||
		c.restoring && !p.absence.Down || c == p.connections[0] && p.presence.IsWatched() && (c.linked() || !p.linked())
}

func (c *connection) linkEnded(m *member) {
	s := &m.status
	m.endedAt = c.peer.env.Now()
	if d := &c.dialers[s.Transport]; s.Useful {
		c.restoring = s.Dialect.Controls && !errors.Is(s.DropReason, path.ErrPeerStopped)
		d.hurry()
		for rank := range c.dialers {
			c.dialers[rank].knocked = false
		}
	}
}

func (p *Peer) addFlow(f *path.Flow) error {
	f.Route.Index = uint8(p.flows % p.table.config.Paths)
	c, err := p.connect(path.Key{TOS: f.Route.TOS})
	if err != nil {
		return err
	}
	p.flows++
	p.route(f, c.members[0]).Add(f)
	return nil
}

// route returns the path on which a flow should be, given where it is.
func (p *Peer) route(f *path.Flow, present *member) *path.Path {
	c := p.find(path.Key{TOS: f.Route.TOS})
	if !p.isKernel() {
		if c.spreads {
			c, _ = p.connect(f.Route) // its first is there, so no limit applies
		}
		return c.members[0].Path
	}
	m := c.best()
	if m == nil && c.awaitsBase {
		m = p.find(path.Key{}).best()
	}
	if m == nil && present.Index != 0 {
		m = c.members[0]
	}
	return cmp.Or(m, present).Path
}

// reroute moves the flows that are on another path than they should be, as far as
// they have nothing in flight.
func (p *Peer) reroute() {
	if len(p.connections) == 1 && len(p.connections[0].members) == 1 && p.table.config.Paths == 1 {
		return
	}
	for m := range p.members() {
		m.Reroute(func(f *path.Flow) *path.Path { return p.route(f, m) })
	}
}
