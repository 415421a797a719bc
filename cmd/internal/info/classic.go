//go:build linux && !gords_portable

package info

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/gords/gords/internal/report"
)

// This file has the sections of the C rds-info, whose headings and widths
// scripts rely on.

func (v *view) ibConnections() []string {
	w := v.addressWidth()
	g := grid{columns: []column{
		{"LocalAddr", w}, {"RemoteAddr", w}, {"Tos", 4}, {"SL", 3}, {"LocalDev", 32}, {"RemoteDev", 32},
		{"SrcQPNo", 10}, {"DstQPNo", 10}, {"", 0},
	}}
	for _, c := range v.IBConnections {
		if !v.fits(c.Local) {
			continue
		}
		details := ""
		if v.Verbose {
			details = fmt.Sprintf(" send_wr=%d, recv_wr=%d, send_sge=%d, rdma_mr_max=%d, rdma_mr_size=%d, cache_allocs=%d",
				c.SendSlots, c.RecvSlots, c.SendSGEs, c.MaxRegions, c.RegionPages, c.CachedBuffers)
		}
		g.add(c.Local.String(), c.Peer.String(), number(c.TOS), number(c.ServiceLevel),
			c.LocalGID.String(), c.RemoteGID.String(), number(c.LocalQP), number(c.RemoteQP), details)
	}
	return g.lines()
}

func (v *view) tcpConnections() []string {
	w := v.addressWidth()
	g := grid{columns: []column{
		{"LocalAddr", w}, {"LPort", 5}, {"RemoteAddr", w}, {"RPort", 5},
		{"HdrRemain", 10}, {"DataRemain", 10}, {"SentNxt", 10}, {"ExpectUna", 10}, {"SeenUna", 10},
	}}
	for _, c := range v.TCPConnections {
		if v.fits(c.Local) {
			g.add(c.Local.String(), number(c.LocalPort), c.Remote.Addr().String(), number(c.Remote.Port()),
				number(c.HeaderRemain), number(c.DataRemain), number(c.SentNext), number(c.ExpectedUna), number(c.SeenUna))
		}
	}
	return g.lines()
}

func (v *view) counters() []string {
	if v.earlier != nil {
		return v.movingCounters()
	}
	totals := v.totals()
	g := grid{columns: []column{{"CounterName", 32}, {"Value", 16}, {"", 0}}}
	for _, name := range slices.Sorted(maps.Keys(totals)) {
		help := ""
		if v.Verbose && report.CounterHelp[name] != "" {
			help = " " + report.CounterHelp[name]
		}
		g.add(name, number(totals[name]), help)
	}
	return g.lines()
}

func (v *view) totals() map[string]uint64 {
	totals := map[string]uint64{}
	for _, n := range v.Nodes {
		for name, value := range n.Counters {
			totals[name] += value
		}
	}
	return totals
}

func (v *view) sockets() []string {
	w := v.addressWidth()
	g := grid{columns: []column{
		{"BoundAddr", w}, {"BPort", 5}, {"ConnAddr", w}, {"CPort", 5}, {"SndBuf", 10}, {"RcvBuf", 10},
		{"Inode", 8}, {"Cong", 8}, {"Pid", 10}, {"Comm", 16},
	}}
	for _, s := range v.Sockets {
		if s.Node != report.Kernel { // whose :: is an unbound socket for IPv6
			s.Local = v.asShown(s.Local, s.Remote.Addr())
		}
		if !v.fits(s.Local) {
			continue
		}
		unconnected := netip.IPv4Unspecified()
		if s.Local.Is6() {
			unconnected = netip.IPv6Unspecified()
		}
		g.add(s.Local.String(), number(s.Port), cmp.Or(s.Remote.Addr(), unconnected).String(), number(s.Remote.Port()),
			number(s.WriteBuffer), number(s.ReadBuffer), number(s.Inode), congestion(&s), number(s.PID), word(s.Comm))
	}
	return g.lines()
}

// congestion is -1 where it cannot be known: the kernel does not tell, and its
// ports stay congested from a full buffer down to half of one.
func congestion(s *report.Socket) string {
	switch {
	case s.Congested:
		return "1"
	case s.Node == report.Kernel && s.Unread >= s.ReadBuffer/2:
		return "-1"
	default:
		return "0"
	}
}

func (v *view) connections() []string {
	w := v.addressWidth()
	g := grid{columns: []column{{"LocalAddr", w}, {"RemoteAddr", w}, {"Tos", 4}, {"NextTX", 16}, {"NextRX", 16}, {"Flgs", 4}}}
	for _, c := range v.Bundles() {
		c.Local = v.asShown(c.Local, c.Peer)
		if v.fits(c.Local) {
			g.add(c.Local.String(), c.Peer.String(), number(c.TOS), number(c.NextSend), number(c.NextRecv), flags(&c.Connection))
		}
	}
	return g.lines()
}

func flags(c *report.Connection) string {
	flags := []byte("scCE")
	for i, set := range []bool{c.Sending, c.State == "connecting", c.State == "up", c.State != "up" && c.ConnectError != ""} {
		if !set {
			flags[i] = '-'
		}
	}
	return string(flags)
}

func (v *view) paths() []string {
	w := v.addressWidth()
	var lines []string
	for _, c := range v.Bundles() {
		c.Local = v.asShown(c.Local, c.Peer)
		if !v.fits(c.Local) {
			continue
		}
		head := grid{columns: []column{{"LocalAddr", w}, {"RemoteAddr", w}, {"Tos", 4}, {"Trans", 7}}}
		head.add(c.Local.String(), c.Peer.String(), number(c.TOS), word(c.Transport))
		path := grid{columns: []column{
			{"P", -4}, {"Connected@", -24}, {"Attempt@", -24}, {"Reset@", -24}, {"Attempts", -10}, {"RDS", -6},
			{"Down(Secs)", -11}, {"Reason", 0},
		}}
		for _, p := range c.Paths {
			path.add(number(p.Path), moment(p.ConnectedAt), moment(p.AttemptedAt), moment(p.DroppedAt), number(p.Attempts), flags(p),
				number(int64(downtime(p, v.Time).Seconds())), cmp.Or(p.DropReason, p.ConnectError, "---"))
		}
		for _, line := range head.lines() {
			lines = append(lines, "\t"+line)
		}
		lines = append(append(append(lines, ""), path.lines()...), "")
	}
	return lines
}

func moment(t time.Time) string {
	if t.IsZero() {
		return "---"
	}
	return t.Local().Format("01/02/06 15:04:05 MST")
}

// downtime is the length of the present outage, or else of the last one.
func downtime(c *report.Connection, now time.Time) time.Duration {
	if c.DroppedAt.IsZero() {
		return 0
	}
	if c.State == "up" {
		now = c.ConnectedAt
	}
	return max(now.Sub(c.DroppedAt), 0)
}

func queue(name string) func(*view) []string {
	return func(v *view) []string {
		w := v.addressWidth()
		g := grid{columns: []column{
			{"LocalAddr", w}, {"LPort", 5}, {"RemoteAddr", w}, {"RPort", 5}, {"Tos", 4}, {"Seq", 16}, {"Bytes", 10},
		}}
		for _, d := range v.Datagrams {
			d.Local = v.asShown(d.Local, d.Remote.Addr())
			if d.Queue == name && v.fits(d.Local) {
				g.add(d.Local.String(), number(d.Port), d.Remote.Addr().String(), number(d.Remote.Port()),
					number(d.TOS), number(d.Seq), number(d.Size))
			}
		}
		return g.lines()
	}
}
