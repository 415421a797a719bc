//go:build linux && !gords_portable

package info

import (
	"bufio"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"strings"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/report"
)

// Section is one part of the output.
type Section struct {
	Flag, Shorthand, Usage string

	title string
	lines func(*view) []string
}

// The queues of [rds.DatagramState].
const receiveQueue, sendQueue, retransmitQueue = "receive", "send", "retransmit"

// maxListed is the most datagrams that a node lists for each of them.
const maxListed = 10000

// Sections lists the sections in the order of output. Those of the C tool come
// first, and the findings last, where they stay on the screen. A flag may
// select several.
var Sections = []Section{
	{"ib", "I", "RDMA links", "RDS IB Connections:", (*view).ibConnections},
	{"tcp", "T", "TCP links", "TCP Connections:", (*view).tcpConnections},
	{"counters", "c", "counters, summed over the nodes", "Counters:", (*view).counters},
	{"sockets", "k", "sockets and their processes", "RDS Sockets:", (*view).sockets},
	{"connections", "n", "connections", "RDS Connections:", (*view).connections},
	{"paths", "p", "when the link of each path came and went, and why", "RDS Paths:", (*view).paths},
	{"recv-queue", "r", "datagrams that wait to be read", "Receive Message Queue:", queue(receiveQueue)},
	{"send-queue", "s", "datagrams that wait to leave", "Send Message Queue:", queue(sendQueue)},
	{"retransmit-queue", "t", "datagrams that wait to be acknowledged", "Retransmit Message Queue:", queue(retransmitQueue)},
	{"memory", "m", "memory regions and their pools", regionsTitle, (*view).regions},
	{"memory", "", "", "Region Pools:", (*view).pools},
	{"peers", "P", "each peer's transport, version, delays and last drop", "Peers:", (*view).peers},
	{"peers", "", "", "Refused Peers:", (*view).refusals},
	{"why", "", "the nodes, who stopped reading, and why links dropped", "Nodes:", (*view).nodes},
	{"why", "", "", "Versions:", (*view).versions},
	{"why", "", "", findingsTitle, (*view).findings},
}

const regionsTitle, findingsTitle = "Memory Regions:", "Findings:"

// Options says what to show of a report.
type Options struct {
	// Flags holds the flags of the wanted sections. Empty means all sections
	// but the list of regions, which may be long.
	Flags []string
	// IPv6 includes such rows in the C tool's sections, in wider columns.
	IPv6    bool
	Verbose bool
	// Width and Height are those of the terminal, or 0 if the output goes elsewhere.
	Width, Height int
}

// WantsOverview reports whether one screen takes the place of all sections.
func (o *Options) WantsOverview() bool { return o.Width > 0 && len(o.Flags) == 0 && !o.Verbose }

// Wrap breaks the lines of text that the terminal would break within a word.
func (o *Options) Wrap(text string) string {
	return strings.Join(cli.Wrap(strings.Split(text, "\n"), o.Width), "\n")
}

func (o *Options) shows(flags ...string) bool {
	return len(o.Flags) == 0 || slices.ContainsFunc(flags, func(f string) bool { return slices.Contains(o.Flags, f) })
}

// NeedsDatagrams reports whether one of the queues is to be shown.
func (o *Options) NeedsDatagrams() bool {
	return o.shows("recv-queue", "send-queue", "retransmit-queue")
}

// NeedsRegions reports whether the regions are to be listed.
func (o *Options) NeedsRegions() bool { return slices.Contains(o.Flags, "memory") }

// view is a report on its way to the screen.
type view struct {
	*report.Report
	Options
	// earlier is the report to compute rates against, if any.
	earlier *report.Report
	hidden  int // rows left out for lack of Options.IPv6
}

// lines returns the chosen sections, safe for a terminal.
func (v *view) lines() []string {
	var lines []string
	for _, s := range Sections {
		if v.shows(s.Flag) && (s.title != regionsTitle || v.NeedsRegions()) {
			lines = append(lines, "", s.title)
			for _, line := range s.lines(v) {
				// A line of the paths starts with our own text, perhaps a tab.
				if rest, indented := strings.CutPrefix(line, "\t"); indented && s.Flag == "paths" {
					lines = append(lines, "\t"+control.Printable(rest))
				} else {
					lines = append(lines, control.Printable(line))
				}
			}
		}
	}
	return lines
}

// notice heads the full output, for those who read it through a pager.
func (v *view) notice() []string {
	first := slices.IndexFunc(v.Findings, func(f report.Finding) bool { return !f.IsHistory() })
	if first < 0 || len(v.Flags) > 0 {
		return nil
	}
	return []string{"", "Attention (" + report.Count(len(v.Findings), "finding") + " at the end):",
		control.Printable(briefFindings(v.Findings[first:first+1], 1)[0])}
}

// fits reports whether a row with this address belongs in a section of the C tool.
func (v *view) fits(addr netip.Addr) bool {
	if addr.Is6() && !v.IPv6 {
		v.hidden++
		return false
	}
	return true
}

// asShown returns the local address of a row. A wildcard has both families, so the
// columns for IPv4 show it too, unless the row is about a peer on IPv6.
func (v *view) asShown(local, peer netip.Addr) netip.Addr {
	if local.IsUnspecified() && !v.IPv6 && !peer.Is6() {
		return netip.IPv4Unspecified()
	}
	return local
}

func (v *view) addressWidth() int {
	if v.IPv6 {
		return 37
	}
	return 15
}

// WriteTables prints the chosen sections. It returns warnings about what they
// lack, which belong on standard error.
func WriteTables(w io.Writer, r *report.Report, o Options) (warnings []string, err error) {
	v := view{Report: r, Options: o}
	out := bufio.NewWriterSize(w, 64<<10)
	var lines []string
	if o.WantsOverview() {
		lines = v.overview()
	} else {
		lines = append(v.notice(), v.lines()...)
	}
	for _, line := range cli.Wrap(lines, o.Width) {
		_, _ = out.WriteString(line + "\n") // Flush reports the first error
	}
	if v.hidden > 0 {
		warnings = append(warnings, report.Count(v.hidden, "row")+" with IPv6 addresses left out; -a shows them")
	}
	listed := map[[2]string]int{}
	for _, d := range r.Datagrams {
		queue := [2]string{d.Node, d.Queue}
		listed[queue]++
		if listed[queue] == maxListed && d.Node != report.Kernel && o.shows(queueFlags[d.Queue]) {
			warnings = append(warnings, fmt.Sprintf("node %s lists only the first %d datagrams of its %s queue", d.Node, maxListed, control.Printable(d.Queue)))
		}
	}
	for _, n := range r.Nodes {
		if _, text := n.Diagnose(); text != "" && !o.shows("why") {
			warnings = append(warnings, control.Printable(text))
		}
	}
	return warnings, out.Flush()
}
