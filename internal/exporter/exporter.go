// Package exporter turns reports into Prometheus metrics, for package metrics and the
// commands alike. It keeps the number of series bounded: all sockets and connections
// are in their node's sums, and only some have series of their own.
package exporter

import (
	"fmt"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gords/gords/internal/report"
)

// Metrics is the result of a scrape. As a collector it describes nothing, since the
// nodes name their own counters.
type Metrics []prometheus.Metric

func (Metrics) Describe(chan<- *prometheus.Desc) {}

func (m Metrics) Collect(out chan<- prometheus.Metric) {
	for _, metric := range m {
		out <- metric
	}
}

// Exporter remembers what must last from one scrape to the next. The zero value is ready.
type Exporter struct {
	// mu is held while a report is gathered too, so that reports come in order.
	mu                              sync.Mutex
	clients                         clients
	processes, sockets, connections quota
}

// Scrape returns the metrics of the report that gather makes. Up to detail sockets, and
// as many connections, get series of their own. Detail is the same in each call.
func (e *Exporter) Scrape(detail int, gather func() (*report.Report, error)) (Metrics, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	r, err := gather()
	if err != nil {
		return nil, err
	}
	sc := &scrape{Report: r, clients: map[string]bool{}, sent: map[[2]string]bool{}, help: map[string]string{}}
	for _, n := range sc.Nodes {
		if n.Kind == report.Client {
			sc.clients[n.Name] = true
		}
	}
	nodes, pools := e.clients.merge(sc)
	connections := sc.Bundles()

	sc.labelled().gauge("nodes", "Nodes found, the kernel's RDS among them.", float64(len(sc.Nodes)))
	sc.findings()
	sc.sums(nodes, connections)
	e.addDetail(sc, detail, connections)
	for i := range pools {
		sc.pool(&pools[i])
	}
	// The nodes come last, so that in a clash of names their counters lose.
	process := func(n *report.Node) candidate { return candidate{id: fmt.Sprint(n.Name, " ", n.PID)} }
	named := choose(&e.processes, sc.Time, detail, nodes, process)
	for i := range nodes {
		n := &nodes[i]
		sc.node(n, n.Kind != report.Client && slices.Contains(named, n))
	}
	return sc.metrics, nil
}

func (e *Exporter) addDetail(sc *scrape, detail int, connections []report.Bundle) {
	// The kernel's unbound sockets have no identity.
	sockets := slices.DeleteFunc(slices.Clone(sc.Sockets), func(k report.Socket) bool { return k.Port == 0 })
	socket := func(k *report.Socket) candidate {
		return candidate{fmt.Sprintln(sc.label(k.Node), k.Local, k.Port, k.PID, k.Comm), k.Troubled()}
	}
	for _, k := range choose(&e.sockets, sc.Time, detail, sockets, socket) {
		sc.socket(k)
	}

	// A client has another name each time that it comes.
	connections = slices.DeleteFunc(connections, func(c report.Bundle) bool { return c.Client })
	slices.SortStableFunc(connections, func(a, b report.Bundle) int { return oneIf(b.State == "up") - oneIf(a.State == "up") })
	connection := func(c *report.Bundle) candidate {
		return candidate{fmt.Sprintln(sc.label(c.Node), c.Local, c.PeerName(), c.TOS), c.Troubled()}
	}
	for _, c := range choose(&e.connections, sc.Time, detail, connections, connection) {
		sc.connection(c)
	}
}
