package info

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
)

// Finding is a conclusion that an operator would draw from the tables.
type Finding struct {
	// Kind is one of findingKinds.
	Kind string `json:"kind"`
	Node string `json:"node"`
	PID  int    `json:"pid,omitempty"`
	Text string `json:"text"`
}

// findingKinds puts causes before their symptoms.
var findingKinds = []string{
	"frozen", "stopped", "not-reading", "pool-full", "refused", "down", "held-back", "stalled", "dropped", "unreadable",
}

func (r *Report) diagnose() []Finding {
	var found []Finding
	add := func(node string, pid int, kind, text string) {
		if kind != "" {
			found = append(found, Finding{kind, node, pid, text})
		}
	}
	for i := range r.Nodes {
		n := &r.Nodes[i]
		kind, text := n.diagnose()
		add(n.Name, n.PID, kind, text)
	}
	for i := range r.Sockets {
		s := &r.Sockets[i]
		kind, text := s.diagnose()
		add(s.Node, s.PID, kind, text)
	}
	taken := map[string]int{}
	for _, p := range r.Pools { // the classes of a node share one limit
		before := taken[p.Node]
		if taken[p.Node] += p.InUse; before < p.Limit && p.Limit <= taken[p.Node] {
			add(p.Node, 0, "pool-full", fmt.Sprintf(
				"%v uses all %d regions that it may; rds-info -m shows who holds them", p.Local, p.Limit))
		}
	}
	for _, refusal := range r.Refusals {
		if since := r.Time.Sub(refusal.RefusedAt); since <= recentDrop {
			add(refusal.Node, 0, "refused", fmt.Sprintf("%v refused a link of %v %s ago (%d in all): %s",
				refusal.Local, refusal.Peer, duration(since), refusal.Count, refusal.Reason))
		}
	}
	for i := range r.Connections {
		c := &r.Connections[i]
		kind, text := c.diagnoseTraffic()
		add(c.Node, 0, kind, text)
		kind, text = c.diagnoseLink(r.Time)
		add(c.Node, 0, kind, text)
	}
	slices.SortStableFunc(found, func(a, b Finding) int {
		return slices.Index(findingKinds, a.Kind) - slices.Index(findingKinds, b.Kind)
	})
	return found
}

func (n *Node) diagnose() (kind, text string) {
	switch {
	case n.Status == Running:
		return "", ""
	case n.Status == Frozen && n.Stopped:
		return "frozen", fmt.Sprintf("node %s is frozen: %s is stopped; kill -CONT %d resumes it",
			n.Name, n.describe(n.PID), n.PID)
	case n.Status == Frozen:
		return "frozen", fmt.Sprintf("node %s is frozen: %s does not answer; it is in a debugger, in a frozen "+
			"cgroup or starved of CPU", n.Name, n.describe(n.PID))
	case n.Status == Denied:
		return "unreadable", fmt.Sprintf("node %s of %s does not admit this user; run rds-info as uid %d or root, "+
			"or join the group that rdsd --group names", n.Name, n.describe(n.PID), n.UID)
	default:
		return "unreadable", fmt.Sprintf("node %s could not be read: %s", n.Name, n.Error)
	}
}

func (s *Socket) diagnose() (kind, text string) {
	addr := netip.AddrPortFrom(s.Local, s.Port)
	switch {
	case s.Stopped && s.Port != 0:
		return "stopped", fmt.Sprintf("%s is stopped, and %v has %d bytes unread; kill -CONT %d resumes it",
			s.describe(s.PID), addr, s.Unread, s.PID)
	case s.Congested:
		text = fmt.Sprintf("%s is not reading %v, or too slowly: %d bytes are unread", s.describe(s.PID), addr, s.Unread)
		if s.Node != Kernel { // which does not tell
			text += ", and it has held back senders for " + duration(s.CongestedFor)
		}
		return "not-reading", text
	}
	return "", ""
}

func (c *Connection) name() string {
	if c.TOS != 0 {
		return fmt.Sprintf("%v -> %v (TOS %d)", c.Local, c.Peer, c.TOS)
	}
	return fmt.Sprintf("%v -> %v", c.Local, c.Peer)
}

func (c *Connection) diagnoseTraffic() (kind, text string) {
	switch {
	case len(c.CongestedPorts) > 0:
		return "held-back", fmt.Sprintf("%s: the peer is not reading port %s; rds-info there names the process",
			c.name(), portList(c.CongestedPorts))
	case c.State == "up" && c.OldestAge >= stalledAfter:
		return "stalled", fmt.Sprintf("%s is up, but has acknowledged nothing for %s (%s waiting); the peer is "+
			"frozen or the network loses packets", c.name(), duration(c.OldestAge), count(c.Unacknowledged, "datagram"))
	}
	return "", ""
}

func (c *Connection) diagnoseLink(now time.Time) (kind, text string) {
	since := now.Sub(c.DroppedAt)
	drop := fmt.Sprintf("dropped %s ago: %s", duration(since), cmp.Or(c.DropReason, "reason unknown"))
	switch {
	case c.State != "up" && c.Unacknowledged > 0:
		text = fmt.Sprintf("%s is down with %s waiting", c.name(), count(c.Unacknowledged, "datagram"))
		if !c.DroppedAt.IsZero() {
			text += "; it " + drop
		}
		if c.ConnectError != "" {
			text += fmt.Sprintf("; after %s: %s", count(c.Attempts, "attempt"), c.ConnectError)
		}
		if c.Node == Kernel {
			text += "; the kernel keeps no reason, but rds-info --trace shows its attempts"
		}
		return "down", text
	case c.DroppedAt.IsZero() || since > recentDrop || c.PeerStopped:
		return "", ""
	case c.State == "up":
		return "dropped", fmt.Sprintf("%s %s; it is up again on %s", c.name(), drop, c.Transport)
	default:
		return "dropped", fmt.Sprintf("%s %s; nothing waits for it", c.name(), drop)
	}
}

// briefFindings returns lines for at most perKind findings of each kind, so
// that a thousand peers with one symptom cannot bury its cause.
func briefFindings(findings []Finding, perKind int) []string {
	total, shown := map[string]int{}, map[string]int{}
	for _, f := range findings {
		total[f.Kind]++
	}
	var lines []string
	for _, f := range findings {
		shown[f.Kind]++
		switch n := shown[f.Kind]; {
		case n <= perKind:
			lines = append(lines, fmt.Sprintf("%-11s %s", f.Kind, f.Text))
		case n == total[f.Kind]:
			lines = append(lines, fmt.Sprintf("%-11s and %d more, which rds-info --why -v lists", f.Kind, n-perKind))
		}
	}
	if lines == nil {
		return []string{"none"}
	}
	return lines
}
