package report

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"time"
)

const (
	// recentDrop is how long a refusal, or a drop that nothing waits for, stays a finding.
	recentDrop = 10 * time.Minute
	// stalledAfter is how long a datagram may wait on a link that is up.
	stalledAfter = 3 * time.Second
	// A port's refusals matter while they go on: for refusingFor, and until refusingWithin ago.
	refusingFor, refusingWithin = time.Second, 10 * time.Second
	// DefaultExpiryWarning is how long before its end a certificate is a finding.
	DefaultExpiryWarning = 14 * 24 * time.Hour
)

// Finding is a conclusion that an operator would draw from the tables.
type Finding struct {
	// Kind is one of [FindingKinds].
	Kind string `json:"kind"`
	Node string `json:"node"`
	PID  int    `json:"pid,omitempty"`
	Text string `json:"text"`
	// Lasted is for how long it has held, if the node tells.
	Lasted time.Duration `json:"-"`

	// subject tells apart the findings of one kind and node.
	subject string
	// over means that it is history, although others of its kind are not.
	over bool
}

// FindingID stays the same from one report to the next.
type FindingID struct{ kind, node, subject string }

func (f *Finding) ID() FindingID { return FindingID{f.Kind, f.Node, f.subject} }

// IsHistory reports whether nothing on this host waits because of f.
func (f *Finding) IsHistory() bool {
	return f.over || f.Kind == "dropped" || f.Kind == "refused" || f.Kind == "gave-up" || f.Kind == "route-down"
}

// FindingKinds puts causes before their symptoms.
var FindingKinds = []string{
	"frozen", "stopped", "not-reading", "no-socket", "pool-full", "certificate", "mtu", "refused", "down", "held-back", "stalled",
	"route-down", "gave-up", "dropped", "unreadable",
}

// Diagnose fills in the findings, once all nodes have been added.
func (r *Report) Diagnose() {
	var found []Finding
	about := func(f Finding) func(kind, text string) {
		return func(kind, text string) {
			f.Kind, f.Text = kind, text
			if kind != "" {
				found = append(found, f)
			}
		}
	}
	_, peersDown := r.PeerCounts()
	for i := range r.Nodes {
		n := &r.Nodes[i]
		add := about(Finding{Node: n.Name, PID: n.PID})
		add(n.Diagnose())
		add(n.diagnoseCertificate(r.Time, cmp.Or(r.Query.ExpiryWarning, DefaultExpiryWarning)))
		add(n.diagnoseUnreachable(peersDown[n.Name]))
	}
	for i := range r.Sockets {
		s := &r.Sockets[i]
		f := Finding{Node: s.Node, PID: s.PID, subject: netip.AddrPortFrom(s.Local, s.Port).String()}
		if !s.Stopped {
			f.Lasted = s.CongestedFor
		}
		about(f)(s.diagnose())
	}
	for _, p := range slices.Backward(r.RefusedPorts) {
		if since := r.Time.Sub(p.RefusedAt); since <= recentDrop {
			over := since > refusingWithin || p.RefusedAt.Sub(p.FirstAt) < refusingFor
			about(Finding{Node: p.Node, subject: fmt.Sprint(p.addr(), p.Outgoing), over: over})("no-socket", p.describe(since))
		}
	}
	taken := map[string]int{}
	for _, p := range r.Pools { // the classes of a node share one limit
		before := taken[p.Node]
		taken[p.Node] += p.InUse
		if before < p.Limit && p.Limit <= taken[p.Node] {
			about(Finding{Node: p.Node})("pool-full", fmt.Sprintf(
				"%v uses all %d regions that it may; rds-info -m shows who holds them", p.Local, p.Limit))
		}
	}
	for _, refusal := range r.Refusals {
		if since := r.Time.Sub(refusal.RefusedAt); since <= recentDrop {
			about(Finding{Node: refusal.Node})("refused", fmt.Sprintf("%v refused a link of %v %s ago (%d in all): %s",
				refusal.Local, refusal.Peer, Duration(since), refusal.Count, refusal.Reason))
		}
	}
	for _, c := range r.Bundles() {
		add := about(Finding{Node: c.Node, subject: c.name()})
		add(c.diagnoseTraffic())
		add(c.diagnoseLink(r.Time))
		add(c.diagnoseMTU())
		found = append(found, c.diagnoseRoutes(r.Time)...)
	}
	slices.SortStableFunc(found, func(a, b Finding) int {
		return slices.Index(FindingKinds, a.Kind) - slices.Index(FindingKinds, b.Kind)
	})
	r.Findings = found
}

func (p *RefusedPort) addr() netip.AddrPort {
	if p.Outgoing {
		return netip.AddrPortFrom(p.Peer, p.Port)
	}
	return netip.AddrPortFrom(p.Local, p.Port)
}

func (p *RefusedPort) describe(since time.Duration) string {
	whose := fmt.Sprintf(", the last from %v", p.Peer)
	if p.Outgoing {
		whose = fmt.Sprintf(" that %v sent, the last", p.Local)
	}
	return fmt.Sprintf("%v refused %s%s %s ago: no socket was bound to it, or its socket was connected elsewhere",
		p.addr(), Count(int(p.Count), "datagram"), whose, Duration(since))
}

func (n *Node) diagnoseCertificate(now time.Time, warning time.Duration) (kind, text string) {
	left := n.TLSExpiresAt.Sub(now)
	if n.TLSExpiresAt.IsZero() || left > warning {
		return "", ""
	}
	when := "expires in " + Duration(left)
	switch day := 24 * time.Hour; {
	case left <= 0:
		when = "has expired, so that no new link comes up"
	case left >= 2*day:
		when = "expires in " + Count(int(left.Round(day)/day), "day")
	}
	remedy := "call Node.SetTLS, or restart the program"
	if n.Kind == Daemon {
		remedy = "send rdsd SIGHUP"
	}
	return "certificate", fmt.Sprintf("the certificate of node %s, or an authority above it, %s (%s); renew it and %s",
		n.Name, when, n.TLSExpiresAt.UTC().Format(time.RFC3339), remedy)
}

func (n *Node) diagnoseUnreachable(peersDown int) (kind, text string) {
	failed := n.Counters["send_fail_unreachable"]
	if failed == 0 || peersDown == 0 {
		return "", ""
	}
	return "gave-up", fmt.Sprintf("node %s has %s down, and has given up %s for such peers since it started; their senders "+
		"were told, and rds-info -P names the peers", n.Name, Count(peersDown, "peer"), Count(int(failed), "datagram"))
}

func (c *Connection) diagnoseMTU() (kind, text string) {
	if c.Link.ReducedMSS == 0 {
		return "", ""
	}
	return "mtu", fmt.Sprintf("%s runs on segments of %d bytes, because larger ones were lost; give both hosts an MTU "+
		"that every switch and tunnel between them carries", c.name(), c.Link.ReducedMSS)
}

// Diagnose says why a node did not answer, if it did not.
func (n *Node) Diagnose() (kind, text string) {
	switch {
	case n.Status == Running:
		return "", ""
	case n.Status == Frozen && n.Stopped:
		return "frozen", fmt.Sprintf("node %s is frozen: %s is stopped; kill -CONT %d resumes it",
			n.Name, n.describe(n.PID), n.PID)
	case n.Status == Frozen:
		return "frozen", fmt.Sprintf("node %s is frozen: %s does not answer; it is in a debugger, in a frozen "+
			"cgroup or starved of CPU", n.Name, n.describe(n.PID))
	case n.Status == Denied && n.UID < 0:
		return "unreadable", fmt.Sprintf("node %s of %s, whose user is from outside this user namespace, does not admit "+
			"this user; join the group that rdsd --group names", n.Name, n.describe(n.PID))
	case n.Status == Denied:
		return "unreadable", fmt.Sprintf("node %s of %s does not admit this user; run rds-info as uid %d or root, "+
			"or join the group that rdsd --group names", n.Name, n.describe(n.PID), n.UID)
	default:
		return "unreadable", fmt.Sprintf("node %s could not be read: %s", n.Name, n.Error)
	}
}

func (s *Socket) Troubled() bool { return s.Congested || s.Stopped || s.WaitingSenders > 0 }

func (s *Socket) diagnose() (kind, text string) {
	addr := netip.AddrPortFrom(s.Local, s.Port)
	switch {
	case s.Stopped && s.Port != 0:
		return "stopped", fmt.Sprintf("%s is stopped, and %v has %d bytes unread; kill -CONT %d resumes it",
			s.describe(s.PID), addr, s.Unread, s.PID)
	case s.Congested:
		text = fmt.Sprintf("%s is not reading %v, or too slowly: %d bytes are unread", s.describe(s.PID), addr, s.Unread)
		if s.Node != Kernel { // which does not tell
			text += ", and it has held back senders for " + Duration(s.CongestedFor)
		}
		if s.WaitingSenders > 0 {
			text += "; " + Count(s.WaitingSenders, "sender") + " asked for buffer space"
		}
		return "not-reading", text
	case s.WaitingSenders > 0:
		return "not-reading", fmt.Sprintf("%s reads %v too slowly: %d bytes are unread, and %s asked for buffer space",
			s.describe(s.PID), addr, s.Unread, Count(s.WaitingSenders, "sender"))
	}
	return "", ""
}

func (c *Connection) name() string {
	if c.TOS != 0 {
		return fmt.Sprintf("%v -> %v (TOS %d)", c.Local, c.PeerName(), c.TOS)
	}
	return fmt.Sprintf("%v -> %v", c.Local, c.PeerName())
}

func (c *Connection) Troubled() bool {
	return len(c.CongestedPorts) > 0 || c.AwaitingGrants > 0 || c.OldestAge >= stalledAfter || c.isCutOff()
}

func (c *Connection) diagnoseTraffic() (kind, text string) {
	switch {
	case len(c.CongestedPorts) > 0:
		return "held-back", fmt.Sprintf("%s: the peer is not reading port %s; rds-info there names the process",
			c.name(), PortList(c.CongestedPorts))
	case c.State == "up" && c.AwaitingGrants > 0:
		return "held-back", fmt.Sprintf("%s: the peer has yet to grant buffer space to %s of sockets; rds-info there names the process",
			c.name(), Count(c.AwaitingGrants, "pair"))
	case c.State == "up" && c.OldestAge >= stalledAfter:
		return "stalled", fmt.Sprintf("%s is up, but its oldest datagram has waited %s (%s waiting); the link is "+
			"slow or loses packets, or the peer is frozen", c.name(), Duration(c.OldestAge), Count(c.Unacknowledged, "datagram"))
	}
	return "", ""
}

func (c *Bundle) diagnoseLink(now time.Time) (kind, text string) {
	since := now.Sub(c.DroppedAt)
	drop := fmt.Sprintf("dropped %s ago: %s", Duration(since), cmp.Or(c.DropReason, "reason unknown"))
	switch {
	case c.isCutOff():
		text = c.name() + " is down"
		if c.PathsUp > 0 {
			text += fmt.Sprintf(" on %d of %d paths", len(c.Paths)-c.PathsUp, len(c.Paths))
		}
		text += " with " + Count(c.Unacknowledged, "datagram") + " waiting"
		if c.BlockedSenders > 0 {
			text += " and " + Count(c.BlockedSenders, "sender") + " blocked"
		}
		if !c.DroppedAt.IsZero() {
			text += "; it " + drop
		}
		if c.ConnectError != "" {
			text += fmt.Sprintf("; after %s: %s", Count(c.Attempts, "attempt"), c.ConnectError)
		}
		if c.Client {
			text += "; it is a client, so only it can dial"
		}
		if c.Node == Kernel {
			text += "; the kernel keeps no reason, but rds-info --trace shows its attempts"
		}
		return "down", text
	case c.DroppedAt.IsZero() || since > recentDrop || c.PeerStopped:
		return "", ""
	case c.PathsUp > 0 && c.PathsUp < len(c.Paths):
		return "dropped", fmt.Sprintf("%s %s; %d of its %d paths are up", c.name(), drop, c.PathsUp, len(c.Paths))
	case c.PeerDown:
		return "dropped", fmt.Sprintf("%s %s; the peer is down, and nothing waits for it", c.name(), drop)
	case c.State == "up":
		return "dropped", fmt.Sprintf("%s %s; it is up again on %s", c.name(), drop, c.Transport)
	default:
		return "dropped", fmt.Sprintf("%s %s; nothing waits for it", c.name(), drop)
	}
}

// TroubleFirst is an order for sockets or connections.
func TroubleFirst(a, b interface{ Troubled() bool }) int {
	switch {
	case a.Troubled() == b.Troubled():
		return 0
	case a.Troubled():
		return -1
	}
	return 1
}
