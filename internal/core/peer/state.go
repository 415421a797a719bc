package peer

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/snapshot"
)

// States describes all paths, in order, and changes nothing. The lister may be nil.
func (t *Table) States(list snapshot.Lister) (states []snapshot.ConnectionState) {
	t.each(func(p *Peer) {
		for _, s := range p.slots {
			for _, m := range s.members {
				// Leave out a second stream that was tried in vain, and the like.
				status := m.Status()
				if s.key.Index == 0 && m == s.members[0] || status.Protocol != nil || status.HasFlows || m.linked() {
					states = append(states, s.state(m, &status, list))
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

func (s *slot) state(m *member, status *path.Status, list snapshot.Lister) snapshot.ConnectionState {
	p, c := s.peer, m.Snapshot(list)
	c.Attempts, c.AttemptedAt, c.ConnectError = s.attempts, s.attemptedAt, errorText(s.connectError)
	c.DropReason, c.PeerStopped = errorText(status.DropReason), errors.Is(status.DropReason, path.ErrPeerStopped)
	c.PeerDown, c.Client, c.AsClient = p.absence.Down, p.isClient(), p.asClient
	var inUse netip.Addr
	if c.State == "up" {
		inUse = m.on.remote
	}
	c.Routes = p.routes.states(inUse, p.env.Now())
	if s.awaitsBase() && !s.linked() {
		c.ConnectError = errorText(p.find(s.baseKey()).connectError)
	}
	var agreed ext.Agreement
	if status.Protocol != nil {
		terms := status.Protocol.Terms()
		c.Stack, agreed = terms.Stack, terms.Agreement
		c.Transport, c.TransportReason = p.table.networks[status.Transport].Name, s.transportReason(status.Transport, c.TransportReason)
	}
	switch {
	case c.State == "up":
		c.Features, c.Revision = featureNames(agreed), agreed.Revision
		if agreed.Version != 0 {
			c.Version = agreed.Version.String()
		}
	case status.State == path.Unproven || s.awaitsBase() && s.wanted() || slices.ContainsFunc(s.dialers, (*dialer).needed):
		c.State = "connecting"
	}
	return c
}

func featureNames(agreed ext.Agreement) []string {
	if agreed.Features&ext.FeatureReliable == 0 {
		return nil
	}
	if agreed.Features&ext.FeatureRDMA == 0 {
		return []string{"reliable"}
	}
	return []string{"reliable", "rdma"}
}

// transportReason says why the transport of that rank is not the best, or that it is.
// The path may know a reason.
func (s *slot) transportReason(rank int, ofPath string) string {
	t := s.peer.table
	best := t.networks[0]
	switch _, local := best.state(); {
	case !t.networks[rank].Streams:
		return "both ends have an RDMA device"
	case t.config.demandsTLS(s.peer.addr):
		return errOnlyTLS.Error()
	case rank == 0:
		return errTurnedOff.Error()
	case local != nil:
		return local.Error()
	case s.dialers[0].err != nil:
		return best.title() + " to the peer failed: " + s.dialers[0].err.Error()
	}
	return cmp.Or(ofPath, best.title()+" has not come up yet")
}
