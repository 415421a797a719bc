package peer

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/syserr"
)

// maxServices is how many types of service a peer may use besides 0.
const maxServices = 16

// slot gets the links for one key. It has a path for each sequence space of the peer's
// protocol, and a dialer for each transport.
type slot struct {
	peer    *Peer
	key     path.Key
	members []*member
	dialers []*dialer // by rank

	course   course
	onStream bool // its last link was one
	// restoring means that its link broke, and it is not known yet whether the peer lives.
	restoring bool
	// knockedAt is when the peer first knocked since there was a link, or 0.
	knockedAt time.Duration
	// strays counts the dials that have reached another node since then.
	strays int

	attempts     int
	attemptedAt  time.Time
	connectError error
}

// member is a path, as its peer last saw it.
type member struct {
	*path.Path
	status  path.Status
	process process   // that the path has met
	on      linkRoute // of its link, or of the last
	// successor is a link that waits for the present one to close.
	successor    *path.Greeting
	endedAt      time.Duration // of the last link
	restartsSeen uint32        // the peer's, when the path last met it
}

func (m *member) linked() bool { return m.status.State != path.Down || m.successor != nil }

// describe is for protocols. The member may be nil.
func (m *member) describe() protocol.PathState {
	if m == nil {
		return protocol.PathState{}
	}
	return protocol.PathState{
		Path: m.Path, Linked: m.linked(), Live: m.status.State == path.Up || m.successor != nil,
		InFlight: m.status.InFlight, Answered: m.status.Answered, Proofs: m.status.Proofs, EndedAt: m.endedAt,
	}
}

func (s *slot) linked() bool { return slices.ContainsFunc(s.members, (*member).linked) }

// best returns the path that is up on the best transport, or nil. So may s be.
func (s *slot) best() (best *member) {
	if s == nil {
		return nil
	}
	for _, m := range s.members {
		if m.status.State == path.Up && (best == nil || m.status.Transport < best.status.Transport) {
			best = m
		}
	}
	return best
}

func (p *Peer) find(key path.Key) *slot {
	for _, s := range p.slots {
		if s.key == key {
			return s
		}
	}
	return nil
}

// open returns the slot for a key, which it creates if need be.
func (p *Peer) open(key path.Key) (*slot, error) {
	if s := p.find(key); s != nil {
		return s, nil
	}
	var err error
	if key.Index == 0 {
		err = p.addConnection(key.TOS)
	} else {
		_, err = p.open(path.Key{TOS: key.TOS})
	}
	if err != nil {
		return nil, err
	}
	s := &slot{peer: p, key: key}
	for _, w := range p.table.networks {
		s.dialers = append(s.dialers, &dialer{slot: s, network: w})
	}
	s.addMember()
	p.slots = append(p.slots, s)
	return s, nil
}

// addConnection counts one, unless a limit forbids that.
func (p *Peer) addConnection(tos uint8) error {
	services, t := 0, p.table
	for _, s := range p.slots {
		if s.key.TOS != 0 && s.key.Index == 0 {
			services++
		}
	}
	if tos != 0 && services >= maxServices {
		p.env.Counters.Inc(stats.ConnDropServiceLimit)
		return syserr.Errorf(syscall.EMFILE, "%v has its limit of %d types of service besides 0; use fewer", p.addr, maxServices)
	}
	err := p.checkShare()
	if err != nil {
		return err
	}
	connections := t.connections.Add(1)
	if int(connections) > t.config.MaxPeers {
		t.connections.Add(-1)
		p.env.Counters.Inc(stats.ConnDropPeerLimit)
		return syserr.Errorf(syscall.EMFILE, "the node has its limit of %d connections; raise Config.MaxPeers (--max-peers)", t.config.MaxPeers)
	}
	p.addToShare(1)
	return nil
}

func (s *slot) addMember() *member {
	p := s.peer
	m := &member{Path: path.New(p.env, p, p.presence.Addr, s.key, p.incarnation)}
	m.SetAbsence(p.absence)
	s.members = append(s.members, m)
	return m
}

// memberOn returns the path that a stack has had for the links of a transport, or nil.
func (s *slot) memberOn(peering protocol.Peering, stack string, rank int) *member {
	for _, m := range s.members {
		if stack != "" && m.process.stack == stack && peering.SequenceSpace(m.status.Transport) == peering.SequenceSpace(rank) {
			return m
		}
	}
	return nil
}

// takeMember returns the path that takes a link, which it adds if need be.
func (s *slot) takeMember(g *path.Greeting) *member {
	stack := processOf(g.Protocol).stack
	if m := s.memberOn(g.Protocol, stack, g.Transport); m != nil {
		return m
	}
	if i := slices.IndexFunc(s.members, func(m *member) bool { return m.process.stack != stack }); i >= 0 {
		return s.members[i]
	}
	return s.addMember()
}

// baseKey returns that of the slot that finds out for s who the peer is. Not every
// protocol has streams for further paths, or for each type of service.
func (s *slot) baseKey() path.Key {
	if s.key.Index != 0 {
		return path.Key{TOS: s.key.TOS}
	}
	return path.Key{}
}

func (s *slot) awaitsBase() bool {
	return slices.ContainsFunc(s.dialers, func(d *dialer) bool { return d.state == awaitingBase })
}

// awaited reports whether another slot needs s to have a link.
func (s *slot) awaited() bool {
	return s.key.Index == 0 && slices.ContainsFunc(s.peer.slots, func(other *slot) bool {
		return other.baseKey() == s.key && other.awaitsBase() && !other.linked() && (other.wanted() || other.awaited())
	})
}

// wanted reports whether we have a reason of our own to want a link.
func (s *slot) wanted() bool {
	p := s.peer
	hopeful := !p.absence.Down || p.asClient && !p.absence.Gone // the peer may have replies that it cannot bring
	// A kernel takes each dial of a client for the node at its address, so curiosity is no reason.
	watched := p.presence.IsWatched() && !errors.Is(p.lossReason, errNoClients)
	return slices.ContainsFunc(s.members, func(m *member) bool { return m.Status().Wanted }) ||
		s.restoring && hopeful || s == p.slots[0] && watched && (s.linked() || !p.linked())
}

func (s *slot) linkEnded(m *member) {
	m.endedAt = s.peer.env.Now()
	useful := m.status.Useful || errors.Is(m.status.DropReason, errRouteDown)
	if useful || s.peer.asClient {
		// Only a process that has a name can be found alive or restarted.
		s.restoring = m.process.incarnation != 0 && !errors.Is(m.status.DropReason, path.ErrPeerStopped)
	}
	if !useful {
		return
	}
	s.dialers[m.status.Transport].hurry()
	for _, d := range s.dialers {
		d.pause = 0
	}
}

func (s *slot) stopDials() {
	for _, d := range s.dialers {
		d.abort()
	}
}

func (p *Peer) addFlow(f *path.Flow) error {
	f.Assigned.Index = uint8(p.flows % p.table.config.Paths)
	first := path.Key{TOS: f.Assigned.TOS}
	if p.isClient() { // only it can open paths
		first = p.slots[0].key
	}
	s, err := p.open(first)
	if err != nil {
		return err
	}
	p.flows++
	p.pathFor(f, s.members[0]).Add(f)
	return nil
}

// pathFor returns the path on which a flow should be, given where it is, and opens its slot.
func (p *Peer) pathFor(f *path.Flow, present *member) *path.Path {
	if p.isClient() {
		return p.pathToClient(f, present)
	}
	s := p.find(path.Key{TOS: f.Assigned.TOS})
	best, base := s.best(), p.find(path.Key{}).best()
	switch p.peering.Choose(protocol.Choices{
		OnStream: s.onStream, OwnUp: best != nil, BaseUp: base != nil && s.awaitsBase(), OnFurtherPath: present.Index != 0,
	}) {
	case protocol.Best:
		return best.Path
	case protocol.Base:
		return base.Path
	case protocol.Stay:
		return present.Path
	case protocol.Assigned:
		s, _ = p.open(f.Assigned) // its first is there, so no limit applies
	case protocol.First:
	}
	return s.members[0].Path
}

// reroute moves the flows that are on another path than they should be, as far as
// they have nothing in flight.
func (p *Peer) reroute() {
	if len(p.slots) == 1 && len(p.slots[0].members) == 1 && p.table.config.Paths == 1 {
		return
	}
	for m := range p.members() {
		m.Reroute(func(f *path.Flow) *path.Path { return p.pathFor(f, m) })
	}
}

// view implements [protocol.Peer], with the peer's lock held.
type view struct{ *Peer }

func (v view) IsHigher() bool { return v.isHigher() }

func (v view) Now() time.Duration { return v.env.Now() }

func (v view) MetAt() time.Duration { return v.metAt }

func (v view) Open(index uint8) { _, _ = v.open(path.Key{Index: index}) } // the first is there, so no limit applies

func (v view) Stream(index uint8) protocol.PathState {
	s := v.find(path.Key{Index: index})
	if s == nil {
		return protocol.PathState{}
	}
	return s.memberOn(v.peering, v.process.stack, v.table.streamRank()).describe()
}
