package peer

import (
	"cmp"
	"errors"
	"slices"

	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/snapshot"
)

// States describes all paths, in order. The lister may be nil.
func (t *Table) States(list snapshot.Lister) (states []snapshot.ConnectionState) {
	t.each(func(p *Peer) {
		p.review()
		for _, c := range p.connections {
			for _, m := range c.members {
				// Leave out a second stream that was tried in vain, and the like.
				if s := &m.status; c.key.Index == 0 && m == c.members[0] || s.Dialect.Known() || s.HasFlows || m.linked() {
					states = append(states, c.state(m, list))
				}
			}
		}
	})
	slices.SortFunc(states, func(a, b snapshot.ConnectionState) int {
		return cmp.Or(a.Peer.Compare(b.Peer), cmp.Compare(a.TOS, b.TOS), cmp.Compare(a.Transport, b.Transport), cmp.Compare(a.Path, b.Path))
	})
	return states
}

// Refusals returns the latest, oldest first.
func (t *Table) Refusals() []snapshot.Refusal {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.refusals)
}

// TransportError says why the named transport does not run, or is nil if it does.
func (t *Table) TransportError(name string) error {
	for _, w := range t.networks {
		if w.Name == name {
			_, err := w.state()
			return err
		}
	}
	return errTurnedOff
}

var errTurnedOff = errors.New("RDMA is turned off in the node's configuration")

func errorText(err error) string {
	if err == nil {
		return ""
	}
	return err.Error()
}

func (c *connection) state(m *member, list snapshot.Lister) snapshot.ConnectionState {
	p, status := c.peer, &m.status
	s := m.Snapshot(list)
	s.Attempts, s.AttemptedAt, s.ConnectError = c.attempts, c.attemptedAt, errorText(c.connectError)
	s.DropReason, s.PeerStopped = errorText(status.DropReason), errors.Is(status.DropReason, path.ErrPeerStopped)
	s.PeerDown = p.absence.Down
	if base := p.find(c.baseKey()); c.awaitsBase && !c.linked() {
		s.ConnectError = errorText(base.connectError)
	}
	d := &status.Dialect
	if d.Known() {
		s.Stack, s.Transport, s.TransportReason = d.Stack, p.table.networks[status.Transport].Name, c.transportReason(m, &s)
	}
	switch {
	case s.State == "up":
		s.Features, s.Revision = d.Features(), d.Agreement.Revision
		if version := d.Agreement.Version; version != 0 {
			s.Version = version.String()
		}
	case status.State == path.Unproven || c.awaitsBase && c.wanted() || slices.ContainsFunc(c.dialers, func(d dialer) bool { return d.needed() }):
		s.State = "connecting"
	}
	return s
}

// transportReason says why the link is not on the best transport, or that it is.
func (c *connection) transportReason(m *member, s *snapshot.ConnectionState) string {
	t := c.peer.table
	best := t.networks[0]
	switch _, local := best.state(); {
	case m.status.Dialect.Device:
		return "both ends have an RDMA device"
	case t.config.demandsTLS(c.peer.addr):
		return errOnlyTLS.Error()
	case m.status.Transport == 0:
		return errTurnedOff.Error()
	case local != nil:
		return local.Error()
	case c.dialers[0].err != nil:
		return best.title() + " to the peer failed: " + c.dialers[0].err.Error()
	}
	return cmp.Or(s.TransportReason, best.title()+" has not come up yet")
}
