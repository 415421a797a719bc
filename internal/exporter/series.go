package exporter

import (
	"cmp"
	"fmt"
	"regexp"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/report"
)

// scrape turns one report into metrics.
type scrape struct {
	*report.Report
	clients map[string]bool // the names of those nodes
	metrics Metrics
	// A registry fails the whole scrape for a series that comes twice, or a name
	// with two meanings. These keep out the later one.
	sent map[[2]string]bool
	help map[string]string
}

// label returns what stands for a node in the label "node".
func (sc *scrape) label(node string) string {
	if sc.clients[node] {
		return clientsLabel
	}
	return node
}

// series sends metrics that share their labels.
type series struct {
	scrape *scrape
	labels prometheus.Labels
	key    string // of the labels
}

func (sc *scrape) labelled(pairs ...string) series {
	labels := prometheus.Labels{}
	for i := 0; i < len(pairs); i += 2 {
		labels[pairs[i]] = control.Printable(pairs[i+1])
	}
	return series{sc, labels, fmt.Sprintf("%q", labels)}
}

func (s series) send(kind prometheus.ValueType, name, help string, value float64) {
	sc, id := s.scrape, [2]string{name, s.key}
	if sc.sent[id] || cmp.Or(sc.help[name], help) != help {
		return
	}
	sc.sent[id], sc.help[name] = true, help
	if metric, err := prometheus.NewConstMetric(prometheus.NewDesc("rds_"+name, help, nil, s.labels), kind, value); err == nil {
		sc.metrics = append(sc.metrics, metric)
	}
}

func (s series) gauge(name, help string, value float64) {
	s.send(prometheus.GaugeValue, name, help, value)
}

func (s series) counter(name, help string, value uint64) {
	s.send(prometheus.CounterValue, name+"_total", help, float64(value))
}

func (s series) flag(name, help string, set bool) { s.gauge(name, help, float64(oneIf(set))) }

func oneIf(b bool) int {
	if b {
		return 1
	}
	return 0
}

var counterName = regexp.MustCompile(`^[a-z][a-z0-9_]{0,63}$`)

func (sc *scrape) findings() {
	counts := map[string]int{}
	for _, f := range sc.Findings {
		counts[f.Kind]++
	}
	for _, kind := range report.FindingKinds {
		sc.labelled("kind", kind).gauge("findings", "Findings of rds-info --why.", float64(counts[kind]))
	}
}

// nodeSums is what a node's sockets and connections add up to.
type nodeSums struct {
	sockets, congested, unread, unacknowledgedBytes       int
	connections, up, rdma, congestedPorts, unacknowledged int
	waitingSenders, awaitingGrants, clients               int
	oldest                                                time.Duration
}

func (sc *scrape) sums(nodes []report.Node, connections []report.Bundle) {
	sums := map[string]nodeSums{}
	for i := range sc.Sockets {
		k := &sc.Sockets[i]
		n := sums[sc.label(k.Node)]
		n.sockets, n.congested = n.sockets+1, n.congested+oneIf(k.Congested)
		n.unread, n.unacknowledgedBytes = n.unread+k.Unread, n.unacknowledgedBytes+k.Unacknowledged
		n.waitingSenders += k.WaitingSenders
		sums[sc.label(k.Node)] = n
	}
	for i := range connections {
		c := &connections[i]
		n, up := sums[sc.label(c.Node)], c.State == "up"
		n.connections, n.up, n.rdma = n.connections+1, n.up+oneIf(up), n.rdma+oneIf(up && c.Transport == "rdma")
		n.congestedPorts, n.unacknowledged = n.congestedPorts+len(c.CongestedPorts), n.unacknowledged+c.Unacknowledged
		n.oldest, n.awaitingGrants = max(n.oldest, c.OldestAge), n.awaitingGrants+c.AwaitingGrants
		n.clients += oneIf(c.Client)
		sums[sc.label(c.Node)] = n
	}
	_, peersDown := sc.PeerCounts()
	for client := range sc.clients {
		peersDown[clientsLabel] += peersDown[client]
	}
	for _, node := range nodes {
		if node.Status != report.Running {
			continue
		}
		n, s := sums[node.Name], sc.labelled("node", node.Name)
		s.gauge("node_sockets", "Its sockets.", float64(n.sockets))
		s.gauge("node_congested_sockets", "Those that hold back their senders.", float64(n.congested))
		s.gauge("node_unread_bytes", "What counts against all its read buffers.", float64(n.unread))
		s.gauge("node_unacknowledged_bytes", "What counts against all its write buffers.", float64(n.unacknowledgedBytes))
		s.gauge("node_connections", "Its connections.", float64(n.connections))
		s.gauge("node_connections_up", "Those that a link carries.", float64(n.up))
		s.gauge("node_connections_rdma", "Those that an RDMA link carries.", float64(n.rdma))
		s.gauge("node_connections_client", "Those whose peer is a client.", float64(n.clients))
		s.gauge("node_congested_peer_ports", "Ports of its peers that hold back senders.", float64(n.congestedPorts))
		s.gauge("node_unacknowledged_datagrams", "Datagrams that wait to leave or to be acknowledged.", float64(n.unacknowledged))
		s.gauge("node_oldest_unacknowledged_seconds", "How long the oldest of them has waited.", n.oldest.Seconds())
		s.gauge("node_peers_down", "Its peers that have stopped, refuse links or are silent.", float64(peersDown[node.Name]))
		s.gauge("node_waiting_senders", "Senders that wait for buffer space in its sockets.", float64(n.waitingSenders))
		s.gauge("node_awaiting_grants", "Pairs of sockets that wait for buffer space at its peers.", float64(n.awaitingGrants))
	}
}

// node names the process only on request, since each restart makes a new series.
func (sc *scrape) node(n *report.Node, withProcess bool) {
	labels := []string{"node", n.Name, "kind", n.Kind, "status", string(n.Status), "version", n.Version}
	if withProcess {
		labels = append(labels, "pid", fmt.Sprint(n.PID), "comm", n.Comm)
	}
	sc.labelled(labels...).gauge("node_info", "The node's process and status.", 1)
	s := sc.labelled("node", n.Name)
	s.flag("node_up", "Whether the node answered.", n.Status == report.Running)
	if n.Status == report.Running && n.Kind != report.Kernel {
		s.flag("node_rdma", "Whether the node has an RDMA device.", n.RDMAError == "")
	}
	if !n.TLSExpiresAt.IsZero() {
		s.gauge("node_tls_expiry_timestamp_seconds", "When its certificate, or an authority above it, expires.", float64(n.TLSExpiresAt.Unix()))
	}
	for name, value := range n.Counters {
		if counterName.MatchString(name) {
			s.counter(name, cmp.Or(report.CounterHelp[name], "The counter "+name+" of rds-info -c."), value)
		}
	}
}

func (sc *scrape) socket(k *report.Socket) {
	s := sc.labelled("node", sc.label(k.Node), "local", k.Local.String(), "port", fmt.Sprint(k.Port), "pid", fmt.Sprint(k.PID), "comm", k.Comm)
	s.flag("socket_congested", "Whether the port holds back its senders.", k.Congested)
	s.gauge("socket_congested_seconds", "For how long it has done so.", k.CongestedFor.Seconds())
	s.gauge("socket_waiting_senders", "Senders that have asked for buffer space and not got it yet.", float64(k.WaitingSenders))
	s.flag("socket_stopped", "Whether the socket's process is stopped.", k.Stopped)
	s.gauge("socket_unread_bytes", "What counts against the read buffer.", float64(k.Unread))
	s.gauge("socket_read_buffer_bytes", "The size of the read buffer.", float64(k.ReadBuffer))
	s.gauge("socket_unacknowledged_bytes", "What counts against the write buffer.", float64(k.Unacknowledged))
	s.gauge("socket_write_buffer_bytes", "The size of the write buffer.", float64(k.WriteBuffer))
}

func (sc *scrape) connection(c *report.Bundle) {
	s := sc.labelled("node", sc.label(c.Node), "local", c.Local.String(), "peer", c.PeerName(), "tos", fmt.Sprint(c.TOS))
	s.flag("connection_up", "Whether a link carries the connection.", c.State == "up")
	s.flag("connection_rdma", "Whether its link, or its last one, is on RDMA.", c.Transport == "rdma")
	s.gauge("connection_next_send", "The next sequence number to send; it jumps at a restart.", float64(c.NextSend))
	s.gauge("connection_next_recv", "The next sequence number expected; it jumps at a restart.", float64(c.NextRecv))
	s.gauge("connection_unacknowledged_datagrams", "Datagrams that wait to leave or to be acknowledged.", float64(c.Unacknowledged))
	if c.Node == report.Kernel {
		return // it tells no more
	}
	s.gauge("connection_oldest_unacknowledged_seconds", "How long the oldest datagram has waited.", c.OldestAge.Seconds())
	s.gauge("connection_round_trip_seconds", "The last round trip that was measured.", c.RoundTrip.Seconds())
	s.gauge("connection_congested_ports", "Ports of the peer that hold back senders.", float64(len(c.CongestedPorts)))
	s.gauge("connection_awaiting_grants", "Pairs of sockets that have asked the peer for buffer space.", float64(c.AwaitingGrants))
	s.gauge("connection_paths", "Its paths.", float64(len(c.Paths)))
	s.gauge("connection_paths_up", "Those that a link carries.", float64(c.PathsUp))
	s.flag("connection_peer_down", "Whether the peer has stopped, refuses links or is silent.", c.PeerDown)
	if !c.DroppedAt.IsZero() {
		s.gauge("connection_last_drop_timestamp_seconds", "When its last link ended.", float64(c.DroppedAt.UnixMilli())/1000)
	}
}

func (sc *scrape) pool(p *report.Pool) {
	s := sc.labelled("node", p.Node, "class", p.Class)
	s.gauge("pool_limit_regions", "The limit, which a node's classes share.", float64(p.Limit))
	s.gauge("pool_in_use_regions", "Regions that are registered.", float64(p.InUse))
	s.gauge("pool_dirty_regions", "Regions that wait for a flush.", float64(p.Dirty))
	s.gauge("pool_peak_regions", "The most regions in use at once.", float64(p.Peak))
	s.gauge("pool_bytes", "The size of the regions in use or dirty.", float64(p.Bytes))
	s.counter("pool_flushes", "Flushes of dirty regions.", p.Flushes)
	s.counter("pool_exhausted", "Registrations refused at the limit.", p.Exhausted)
}
