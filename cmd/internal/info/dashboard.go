//go:build linux && !gords_portable

package info

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/report"
)

// panel is a part of the live screen: a title, and lines of which the first
// matter most.
type panel struct {
	title string
	lines []string
}

// dashboard is the live screen.
func (v *view) dashboard(width, height int) []string {
	return v.arrange(width, height,
		panel{"Nodes:", v.nodeRates(width)}, panel{"Peers:", v.peerRates(width)}, panel{"Sockets:", v.fullestSockets(width)},
		panel{"Counters:", v.movingCounters()})
}

// overview is what a terminal gets if no section is chosen.
func (v *view) overview() []string {
	const otherRows = 4 // the first line, the last two and the shell's prompt
	nodes := v.nodeGrid(true)
	peers := v.peerGrid(slices.SortedStableFunc(slices.Values(v.Bundles()), func(a, b report.Bundle) int { return report.TroubleFirst(&a, &b) }))
	lines := v.arrange(v.Width, max(v.Height-otherRows, 1),
		panel{"Nodes:", nodes.within(v.Width, "Kind", "Down", "Sockets", "Peers").lines()},
		panel{"Peers:", peers.within(v.Width, "Version", "Stack", "RTT", "Tos", "CongPorts", "Oldest", "LocalAddr").lines()},
		panel{"Sockets:", v.fullestSockets(v.Width)})
	heading := v.census()
	if versions := slices.Collect(maps.Keys(v.nodesByVersion())); len(versions) == 1 {
		heading += "; " + control.Printable(versions[0])
	} else if len(versions) > 1 {
		heading += fmt.Sprintf("; %d versions of gords", len(versions))
	}
	return slices.Concat(cli.Wrap([]string{heading}, v.Width)[:1], lines, []string{"", cli.OwnNames("For all tables, use rds-info -v; for each one's flag, rds-info --help.")})
}

// arrange shares height lines among the findings and the panels, with trouble and traffic
// at the top of each. A size of 0 has no limit. The lines are safe for a terminal.
func (v *view) arrange(width, height int, panels ...panel) []string {
	const overhead = 2 // an empty line and the title
	lines := v.findingsPanel(width, height)
	// A panel needs room for its heading and one row, or it gives way to those above.
	for height > 0 && len(panels) > 0 && len(lines)+(overhead+2)*len(panels) > height {
		panels = panels[:len(panels)-1]
	}
	shares, room := make([]int, len(panels)), height-len(lines)-overhead*len(panels)
	for grown := true; grown; {
		grown = false
		for i, p := range panels {
			if shares[i] < len(p.lines) && (room > 0 || height == 0) {
				shares[i], room, grown = shares[i]+1, room-1, true
			}
		}
	}
	for i, p := range panels {
		if cut := len(p.lines) - shares[i]; cut > 0 {
			p.title += fmt.Sprintf(" (%d more do not fit)", cut)
		}
		lines = append(lines, "", p.title)
		for _, line := range p.lines[:shares[i]] {
			lines = append(lines, control.Printable(line))
		}
	}
	return lines
}

// findingsPanel takes up to two thirds of the screen, since it matters most.
func (v *view) findingsPanel(width, height int) []string {
	const perKind = 3
	findings := briefFindings(v.Findings, perKind)
	if height > 0 {
		findings = fitFindings(v.Findings, perKind, width, max(2*height/3-2, 2))
	}
	lines := []string{"", findingsTitle}
	for _, line := range cli.Wrap(findings, width) {
		lines = append(lines, control.Printable(line))
	}
	return lines
}

// rate is 0 for a value that went back, as it does when a node restarts.
func (v *view) rate(now, before uint64) float64 {
	elapsed := v.Time.Sub(v.earlier.Time).Seconds()
	if now <= before || elapsed <= 0 {
		return 0
	}
	return float64(now-before) / elapsed
}

// counterRates returns the rates of the nodes that answered both times.
func (v *view) counterRates() map[string]map[string]float64 {
	before := map[string]report.Node{}
	for _, n := range v.earlier.Nodes {
		before[n.Name] = n
	}
	rates := map[string]map[string]float64{}
	for _, n := range v.Nodes {
		if old := before[n.Name]; old.Counters != nil && old.PID == n.PID {
			rates[n.Name] = map[string]float64{}
			for name, value := range n.Counters {
				rates[n.Name][name] = v.rate(value, old.Counters[name])
			}
		}
	}
	return rates
}

func (v *view) nodeRates(width int) []string {
	shown := []struct{ heading, counter string }{
		{"Tx/s", "send_queued"}, {"Rx/s", "recv_queued"}, {"TxB/s", "copy_from_user"}, {"RxB/s", "copy_to_user"},
		{"RdmaB/s", "send_rdma_bytes"}, {"Resets/s", "conn_reset"},
	}
	g := grid{columns: []column{{"Node", left}, {"Status", -len(report.Running)}, {"Pid", right}, {"Regions", right}}}
	for _, s := range shown {
		g.columns = append(g.columns, column{s.heading, max(len(s.heading), rateWidth)})
	}
	g.columns = append(g.columns, column{"Comm", 0})
	regions := map[string]int{}
	for _, p := range v.Pools {
		regions[p.Node] += p.InUse
	}
	rates := v.counterRates()
	for _, n := range v.Nodes {
		row := []string{n.Name, string(n.Status), number(n.PID), number(regions[n.Name])}
		for _, s := range shown {
			row = append(row, scaled(rates[n.Name][s.counter]))
		}
		g.add(append(row, word(n.Comm))...)
	}
	return g.within(width, "Regions", "Comm", "Resets/s", "RdmaB/s", "Pid", "RxB/s", "TxB/s").lines()
}

// peerRates counts frames, of which a large datagram or an RDMA operation takes several.
func (v *view) peerRates(width int) []string {
	before := map[report.ConnectionID]*report.Connection{}
	for _, c := range v.earlier.Bundles() {
		before[c.ID()] = &c.Connection
	}
	type row struct {
		*report.Connection
		tx, rx float64
	}
	connections := v.Bundles()
	rows := make([]row, len(connections))
	for i := range connections {
		c := &connections[i].Connection
		old := before[c.ID()]
		if old == nil || old.State != "up" || !old.ConnectedAt.Equal(c.ConnectedAt) {
			old = c // sequence numbers may jump with a new link
		}
		rows[i] = row{c, v.rate(c.NextSend, old.NextSend), v.rate(c.NextRecv, old.NextRecv)}
	}
	slices.SortStableFunc(rows, func(a, b row) int {
		return cmp.Or(report.TroubleFirst(&a, &b), cmp.Compare(b.tx+b.rx, a.tx+a.rx))
	})
	g := grid{columns: []column{
		{"LocalAddr", left}, {"RemoteAddr", left}, {"Tos", right}, {"State", -len("connecting")}, {"Trans", -len("tcp+tls")},
		{"TxFr/s", rateWidth}, {"RxFr/s", rateWidth}, {"RTT", rateWidth}, {"Unacked", right}, {"Oldest", len("59m59s")}, {"CongPorts", 0},
	}}
	for _, c := range rows {
		g.add(c.Local.String(), c.PeerName(), number(c.TOS), word(c.State), transport(c.Connection), scaled(c.tx), scaled(c.rx),
			measured(c.RoundTrip), number(c.Unacknowledged), measured(c.OldestAge), report.PortList(c.CongestedPorts))
	}
	return g.within(width, "CongPorts", "RTT", "Oldest", "Tos", "Trans", "LocalAddr", "Unacked").lines()
}

func (v *view) fullestSockets(width int) []string {
	sockets := slices.DeleteFunc(slices.Clone(v.Sockets), func(s report.Socket) bool { return s.Port == 0 })
	slices.SortStableFunc(sockets, func(a, b report.Socket) int {
		return cmp.Or(report.TroubleFirst(&a, &b), cmp.Compare(b.Unread, a.Unread))
	})
	g := grid{columns: []column{
		{"Socket", left}, {"Unread", 8}, {"RcvBuf", 8}, {"Unacked", 8}, {"SndBuf", 8}, {"Cong", right}, {"Pid", right}, {"Comm", 0},
	}}
	for _, s := range sockets {
		g.add(netip.AddrPortFrom(s.Local, s.Port).String(), number(s.Unread), number(s.ReadBuffer),
			number(s.Unacknowledged), number(s.WriteBuffer), congestion(&s), number(s.PID), word(s.Comm))
	}
	return g.within(width, "SndBuf", "RcvBuf", "Comm", "Unacked").lines()
}

// movingCounters leaves out the counters that stand still.
func (v *view) movingCounters() []string {
	sums := map[string]float64{}
	for _, rates := range v.counterRates() {
		for name, rate := range rates {
			sums[name] += rate
		}
	}
	totals := v.totals()
	g := grid{columns: []column{{"CounterName", -32}, {"Value", 16}, {"Rate/s", 8}}}
	for _, name := range slices.Sorted(maps.Keys(sums)) {
		if sums[name] > 0 {
			g.add(name, number(totals[name]), scaled(sums[name]))
		}
	}
	return g.lines()
}

// rateWidth fits any result of scaled, so that columns do not jump about.
const rateWidth = 6

func scaled(rate float64) string {
	if rate < 999.5 {
		return fmt.Sprintf("%.0f", rate)
	}
	const units = "kMGTPE"
	unit := 0
	for rate /= 1000; rate >= 999.95 && unit < len(units)-1; rate /= 1000 {
		unit++
	}
	return fmt.Sprintf("%.1f%c", rate, units[unit])
}
