//go:build linux && !gords_portable

package info

import (
	"cmp"
	"net/http"
	"regexp"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gords/gords/internal/control"
)

func (r *Report) metricsHandler(detail int) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(exporter{r, detail}) // it describes nothing, so nothing can clash
	// A node that repeats a row loses that series, and not everybody's scrape.
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}

// exporter is an unchecked collector, since the nodes name their own counters.
type exporter struct {
	*Report
	detail int
}

func (exporter) Describe(chan<- *prometheus.Desc) {}

// series sends metrics that share their labels.
type series struct {
	out    chan<- prometheus.Metric
	labels prometheus.Labels
}

func labelled(out chan<- prometheus.Metric, pairs ...string) series {
	s := series{out, prometheus.Labels{}}
	for i := 0; i < len(pairs); i += 2 {
		s.labels[pairs[i]] = control.Printable(pairs[i+1])
	}
	return s
}

func (s series) send(kind prometheus.ValueType, name, help string, value float64) {
	if metric, err := prometheus.NewConstMetric(prometheus.NewDesc("rds_"+name, help, nil, s.labels), kind, value); err == nil {
		s.out <- metric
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

func (e exporter) Collect(out chan<- prometheus.Metric) {
	labelled(out).gauge("nodes", "Nodes found, the kernel's RDS among them.", float64(len(e.Nodes)))
	findings := map[string]int{}
	for _, f := range e.Findings {
		findings[f.Kind]++
	}
	for _, kind := range findingKinds {
		labelled(out, "kind", kind).gauge("findings", "Findings of rds-info --why.", float64(findings[kind]))
	}
	connections := e.bundles()
	e.exportSums(out, connections)
	e.exportDetail(out, connections)
	for i := range e.Pools {
		e.Pools[i].export(out)
	}
	// The nodes come last, so that in a clash of names their counters lose.
	for i := range e.Nodes {
		e.Nodes[i].export(out, e.detail > 0)
	}
}

// exportDetail prefers the sockets and connections that are in trouble.
func (e exporter) exportDetail(out chan<- prometheus.Metric, connections []bundle) {
	connections = slices.DeleteFunc(connections, func(c bundle) bool { return c.Client }) // each would make new series
	sockets := slices.Clone(e.Sockets)
	slices.SortStableFunc(sockets, func(a, b Socket) int { return trueFirst(a.troubled(), b.troubled()) })
	slices.SortStableFunc(connections, func(a, b bundle) int {
		return cmp.Or(trueFirst(a.troubled(), b.troubled()), trueFirst(a.State == "up", b.State == "up"))
	})
	for i := range min(len(sockets), e.detail) {
		sockets[i].export(out)
	}
	for i := range min(len(connections), e.detail) {
		connections[i].export(out)
	}
}

// nodeSums is what a node's sockets and connections add up to.
type nodeSums struct {
	sockets, congested, unread, unacknowledgedBytes       int
	connections, up, rdma, congestedPorts, unacknowledged int
	waitingSenders, awaitingGrants, clients               int
	oldest                                                time.Duration
}

func (e exporter) exportSums(out chan<- prometheus.Metric, connections []bundle) {
	sums := map[string]nodeSums{}
	for i := range e.Sockets {
		k := &e.Sockets[i]
		n := sums[k.Node]
		n.sockets, n.congested = n.sockets+1, n.congested+oneIf(k.Congested)
		n.unread, n.unacknowledgedBytes = n.unread+k.Unread, n.unacknowledgedBytes+k.Unacknowledged
		n.waitingSenders += k.WaitingSenders
		sums[k.Node] = n
	}
	for i := range connections {
		c := &connections[i]
		n, up := sums[c.Node], c.State == "up"
		n.connections, n.up, n.rdma = n.connections+1, n.up+oneIf(up), n.rdma+oneIf(up && c.Transport == "rdma")
		n.congestedPorts, n.unacknowledged = n.congestedPorts+len(c.CongestedPorts), n.unacknowledged+c.Unacknowledged
		n.oldest, n.awaitingGrants = max(n.oldest, c.OldestAge), n.awaitingGrants+c.AwaitingGrants
		n.clients += oneIf(c.Client)
		sums[c.Node] = n
	}
	_, peersDown := e.peerCounts()
	for _, node := range e.Nodes {
		if node.Status != Running {
			continue
		}
		n, s := sums[node.Name], labelled(out, "node", node.Name)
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

// export names the process only on request, since each restart makes a new series.
func (n *Node) export(out chan<- prometheus.Metric, withProcess bool) {
	labels := []string{"node", n.Name, "kind", n.Kind, "status", string(n.Status)}
	if withProcess {
		labels = append(labels, "pid", number(n.PID), "comm", n.Comm)
	}
	labelled(out, labels...).gauge("node_info", "The node's process and status.", 1)
	s := labelled(out, "node", n.Name)
	s.flag("node_up", "Whether the node answered.", n.Status == Running)
	if n.Status == Running && n.Kind != Kernel {
		s.flag("node_rdma", "Whether the node has an RDMA device.", n.RDMAError == "")
	}
	if !n.TLSExpiresAt.IsZero() {
		s.gauge("node_tls_expiry_timestamp_seconds", "When its certificate, or an authority above it, expires.", float64(n.TLSExpiresAt.Unix()))
	}
	for name, value := range n.Counters {
		if counterName.MatchString(name) {
			s.counter(name, cmp.Or(counterHelp[name], "The counter "+name+" of rds-info -c."), value)
		}
	}
}

func (k *Socket) export(out chan<- prometheus.Metric) {
	if k.Port == 0 {
		return // the kernel's unbound sockets have no identity
	}
	s := labelled(out, "node", k.Node, "local", k.Local.String(), "port", number(k.Port), "pid", number(k.PID), "comm", k.Comm)
	s.flag("socket_congested", "Whether the port holds back its senders.", k.Congested)
	s.gauge("socket_congested_seconds", "For how long it has done so.", k.CongestedFor.Seconds())
	s.gauge("socket_waiting_senders", "Senders that have asked for buffer space and not got it yet.", float64(k.WaitingSenders))
	s.flag("socket_stopped", "Whether the socket's process is stopped.", k.Stopped)
	s.gauge("socket_unread_bytes", "What counts against the read buffer.", float64(k.Unread))
	s.gauge("socket_read_buffer_bytes", "The size of the read buffer.", float64(k.ReadBuffer))
	s.gauge("socket_unacknowledged_bytes", "What counts against the write buffer.", float64(k.Unacknowledged))
	s.gauge("socket_write_buffer_bytes", "The size of the write buffer.", float64(k.WriteBuffer))
}

func (c *bundle) export(out chan<- prometheus.Metric) {
	s := labelled(out, "node", c.Node, "local", c.Local.String(), "peer", c.peerName(), "tos", number(c.TOS))
	s.flag("connection_up", "Whether a link carries the connection.", c.State == "up")
	s.flag("connection_rdma", "Whether its link, or its last one, is on RDMA.", c.Transport == "rdma")
	s.gauge("connection_next_send", "The next sequence number to send; it jumps at a restart.", float64(c.NextSend))
	s.gauge("connection_next_recv", "The next sequence number expected; it jumps at a restart.", float64(c.NextRecv))
	s.gauge("connection_unacknowledged_datagrams", "Datagrams that wait to leave or to be acknowledged.", float64(c.Unacknowledged))
	if c.Node == Kernel {
		return // it tells no more
	}
	s.gauge("connection_oldest_unacknowledged_seconds", "How long the oldest datagram has waited.", c.OldestAge.Seconds())
	s.gauge("connection_round_trip_seconds", "The last round trip that was measured.", c.RoundTrip.Seconds())
	s.gauge("connection_congested_ports", "Ports of the peer that hold back senders.", float64(len(c.CongestedPorts)))
	s.gauge("connection_awaiting_grants", "Pairs of sockets that have asked the peer for buffer space.", float64(c.AwaitingGrants))
	s.gauge("connection_paths", "Its paths.", float64(len(c.paths)))
	s.gauge("connection_paths_up", "Those that a link carries.", float64(c.up))
	s.flag("connection_peer_down", "Whether the peer has stopped, refuses links or is silent.", c.PeerDown)
	if !c.DroppedAt.IsZero() {
		s.gauge("connection_last_drop_timestamp_seconds", "When its last link ended.", float64(c.DroppedAt.UnixMilli())/1000)
	}
}

func (p *Pool) export(out chan<- prometheus.Metric) {
	s := labelled(out, "node", p.Node, "class", p.Class)
	s.gauge("pool_limit_regions", "The limit, which a node's classes share.", float64(p.Limit))
	s.gauge("pool_in_use_regions", "Regions that are registered.", float64(p.InUse))
	s.gauge("pool_dirty_regions", "Regions that wait for a flush.", float64(p.Dirty))
	s.gauge("pool_peak_regions", "The most regions in use at once.", float64(p.Peak))
	s.gauge("pool_bytes", "The size of the regions in use or dirty.", float64(p.Bytes))
	s.counter("pool_flushes", "Flushes of dirty regions.", p.Flushes)
	s.counter("pool_exhausted", "Registrations refused at the limit.", p.Exhausted)
}
