//go:build linux && !gords_portable

package info

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/mr"
)

// This file has the sections that the C rds-info lacks. Their columns fit their
// contents, and free text comes last.

func (v *view) regions() []string {
	g := grid{columns: []column{
		{"LocalAddr", right}, {"R_Key", right}, {"Port", right}, {"Pid", right}, {"Size", right},
		{"Rights", right}, {"UseOnce", right}, {"State", right}, {"Age", right},
	}}
	rights := [...]string{0: "--", mr.RemoteRead: "r-", mr.RemoteWrite: "-w", mr.RemoteRead | mr.RemoteWrite: "rw"}
	for i := range v.Regions {
		r := &v.Regions[i]
		g.add(r.Local.String(), fmt.Sprintf("0x%08x", r.Key), number(r.Port), number(r.PID), number(r.Size),
			rights[r.Access&(mr.RemoteRead|mr.RemoteWrite)], yesNo(r.UseOnce), word(r.State), report.Duration(r.Age))
	}
	return g.lines()
}

func (v *view) pools() []string {
	g := grid{columns: []column{
		{"LocalAddr", right}, {"Class", right}, {"Limit", right}, {"InUse", right}, {"Dirty", right},
		{"Peak", right}, {"Bytes", right}, {"Flushes", right}, {"Exhausted", right},
	}}
	for _, p := range v.Pools {
		g.add(p.Local.String(), word(p.Class), number(p.Limit), number(p.InUse), number(p.Dirty),
			number(p.Peak), number(p.Bytes), number(p.Flushes), number(p.Exhausted))
	}
	return g.lines()
}

func (v *view) peerGrid(connections []report.Bundle) *grid {
	g := grid{columns: []column{
		{"LocalAddr", left}, {"RemoteAddr", left}, {"Tos", right}, {"State", left}, {"Trans", left}, {"Stack", left},
		{"Version", left}, {"RTT", right}, {"Unacked", right}, {"Oldest", right}, {"CongPorts", left},
	}}
	for i := range connections {
		c := &connections[i]
		g.add(c.Local.String(), c.PeerName(), number(c.TOS), word(c.State), transport(&c.Connection), word(c.Stack),
			word(c.Version), measured(c.RoundTrip), number(c.Unacknowledged), measured(c.OldestAge), report.PortList(c.CongestedPorts))
	}
	return &g
}

// peers gives each connection a row, and below it the lines that have something to say.
func (v *view) peers() []string {
	connections := v.Bundles()
	rows := v.peerGrid(connections).lines()
	// That a node has no device is said for its first peer alone.
	noDevice, said := map[string]string{}, map[string]bool{}
	for _, n := range v.Nodes {
		noDevice[n.Name] = n.RDMAError
	}
	lines := []string{rows[0]}
	detail := func(label, text string) {
		if text != "" {
			lines = append(lines, fmt.Sprintf("    %-13s %s", label+":", text))
		}
	}
	for i, row := range rows[1:] {
		c := &connections[i]
		lines = append(lines, row)
		if c.Client {
			detail("client", "the peer is one, and is never dialled")
		} else if c.AsClient {
			detail("client", "this node is one to the peer")
		}
		if c.PeerDown {
			detail("peer", "down")
		}
		if len(c.Paths) > 1 {
			detail("paths", fmt.Sprintf("%d of %d up", c.PathsUp, len(c.Paths)))
		}
		for _, r := range c.AllRoutes() {
			detail("route", report.DescribeRoute(&r, v.Time))
		}
		if c.AwaitingGrants > 0 {
			detail("grants", "awaited by "+report.Count(c.AwaitingGrants, "pair")+" of sockets")
		}
		own := c.TransportReason != "" && c.TransportReason == noDevice[c.Node]
		if !own || !said[c.Node] {
			detail("transport", c.TransportReason)
		}
		said[c.Node] = said[c.Node] || own
		detail("features", strings.Join(c.Features, ", "))
		if c.Revision > 0 {
			detail("revision", number(c.Revision))
		}
		if !c.DroppedAt.IsZero() {
			detail("last drop", report.Duration(v.Time.Sub(c.DroppedAt))+" ago: "+c.DropReason)
		}
		detail("last attempt", c.ConnectError)
	}
	return lines
}

func transport(c *report.Connection) string {
	if c.Link.TLS {
		return c.Transport + "+tls"
	}
	return word(c.Transport)
}

func (v *view) refusals() []string {
	g := grid{columns: []column{{"LocalAddr", left}, {"RemoteAddr", left}, {"Links", right}, {"Ago", right}, {"Reason", 0}}}
	for _, r := range v.Refusals {
		g.add(r.Local.String(), r.Peer.String(), number(r.Count), report.Duration(v.Time.Sub(r.RefusedAt)), r.Reason)
	}
	return g.lines()
}

func (v *view) nodes() []string { return v.nodeGrid(false).lines() }

// nodeGrid says of RDMA only yes or no, if it is to be brief.
func (v *view) nodeGrid(brief bool) *grid {
	g := grid{columns: []column{
		{"Node", left}, {"Kind", left}, {"Status", left}, {"Pid", right}, {"Comm", left},
		{"Sockets", right}, {"Peers", right}, {"Down", right}, {"RDMA", 0},
	}}
	sockets := map[string]int{}
	for i := range v.Sockets {
		sockets[v.Sockets[i].Node]++
	}
	peers, down := v.PeerCounts()
	for _, n := range v.Nodes {
		pid, counts, rdma := number(n.PID), []string{number(sockets[n.Name]), number(peers[n.Name]), number(down[n.Name])}, "-"
		switch {
		case n.Kind == report.Kernel:
			pid, counts[2] = "-", "-"
		case n.Status != report.Running:
			counts = []string{"-", "-", "-"}
		case brief:
			rdma = yesNo(n.RDMAError == "")
		case n.RDMAKeysError != "":
			rdma = "yes, with keys in software: " + n.RDMAKeysError
		case n.RDMAError == "":
			rdma = "yes"
		case v.Verbose:
			rdma = "no: " + n.RDMAError
		default:
			cause, _, _ := strings.Cut(n.RDMAError, "; ") // the remedy that follows is long
			rdma = "no: " + cause
		}
		g.add(n.Name, n.Kind, string(n.Status), pid, word(n.Comm), counts[0], counts[1], counts[2], rdma)
	}
	if brief {
		g.columns[len(g.columns)-1].width = left
	}
	return &g
}

// versions has a line for each version of gords that runs.
func (v *view) versions() (lines []string) {
	nodes := v.nodesByVersion()
	for _, version := range slices.Sorted(maps.Keys(nodes)) {
		line := version + " on " + nodes[version][0]
		if others := len(nodes[version]) - 1; others > 0 {
			line += " and " + report.Count(others, "other node")
		}
		lines = append(lines, line)
	}
	return lines
}

func (v *view) nodesByVersion() map[string][]string {
	nodes := map[string][]string{}
	for _, n := range v.Nodes {
		if n.Kind != report.Kernel && n.Status == report.Running {
			version := "gords " + cmp.Or(n.Version, "of an unknown version")
			nodes[version] = append(nodes[version], n.Name)
		}
	}
	return nodes
}

func (v *view) findings() []string {
	const perKind, otherRows = 10, 3 // the title, a warning and the shell's prompt
	switch {
	case v.Verbose:
		return briefFindings(v.Findings, math.MaxInt)
	case len(v.Flags) == 0: // they end a long output, and the first must not scroll away
		return fitFindings(v.Findings, perKind, cli.ScreenWidth, cli.ScreenHeight-otherRows)
	}
	return briefFindings(v.Findings, perKind)
}
