package info

import (
	"context"
	"errors"
	"net"
	"net/http"
	"regexp"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gords/gords/internal/control"
)

const (
	// maxScrapes bounds the memory and the control connections that scrapers can take.
	maxScrapes    = 4
	scrapeTimeout = 30 * time.Second
)

// ServeMetrics answers requests for /metrics, each from a new report, until ctx
// ends. It closes the listener.
func ServeMetrics(ctx context.Context, listener net.Listener, q Query) error {
	scrapes := make(chan struct{}, maxScrapes)
	mux := http.NewServeMux()
	mux.Handle("GET /{$}", http.RedirectHandler("/metrics", http.StatusFound))
	mux.HandleFunc("GET /metrics", func(w http.ResponseWriter, request *http.Request) {
		select {
		case scrapes <- struct{}{}:
			defer func() { <-scrapes }()
		default:
			http.Error(w, "too many scrapes at once; try again", http.StatusServiceUnavailable)
			return
		}
		report, err := Collect(request.Context(), q)
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		report.metricsHandler().ServeHTTP(w, request)
	})
	server := &http.Server{
		Handler: mux, ReadTimeout: scrapeTimeout, WriteTimeout: scrapeTimeout, IdleTimeout: 5 * time.Minute,
		MaxHeaderBytes: 16 << 10,
	}
	defer server.Close()
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}

func (r *Report) metricsHandler() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(exporter{r}) // it describes nothing, so nothing can clash
	// A node that repeats a row loses that series, and not everybody's scrape.
	return promhttp.HandlerFor(registry, promhttp.HandlerOpts{ErrorHandling: promhttp.ContinueOnError})
}

// exporter is an unchecked collector, since the nodes name their own counters.
type exporter struct{ *Report }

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

func (s series) flag(name, help string, set bool) {
	value := 0.0
	if set {
		value = 1
	}
	s.gauge(name, help, value)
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
	for i := range e.Sockets {
		e.Sockets[i].export(out)
	}
	for i := range e.Connections {
		e.Connections[i].export(out)
	}
	for i := range e.Pools {
		e.Pools[i].export(out)
	}
	// The nodes come last, so that in a clash of names their counters lose.
	for i := range e.Nodes {
		e.Nodes[i].export(out)
	}
}

func (n *Node) export(out chan<- prometheus.Metric) {
	labelled(out, "node", n.Name, "kind", n.Kind, "status", string(n.Status), "pid", number(n.PID), "comm", n.Comm).
		gauge("node_info", "The node's process and status.", 1)
	s := labelled(out, "node", n.Name)
	s.flag("node_up", "Whether the node answered.", n.Status == Running)
	if n.Status == Running && n.Kind != Kernel {
		s.flag("node_rdma", "Whether the node has an RDMA device.", n.RDMAError == "")
	}
	for name, value := range n.Counters {
		if counterName.MatchString(name) {
			s.counter(name, "The counter "+name+" of rds-info -c.", value)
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
	s.flag("socket_stopped", "Whether the socket's process is stopped.", k.Stopped)
	s.gauge("socket_unread_bytes", "What counts against the read buffer.", float64(k.Unread))
	s.gauge("socket_read_buffer_bytes", "The size of the read buffer.", float64(k.ReadBuffer))
	s.gauge("socket_unacknowledged_bytes", "What counts against the write buffer.", float64(k.Unacknowledged))
	s.gauge("socket_write_buffer_bytes", "The size of the write buffer.", float64(k.WriteBuffer))
}

func (c *Connection) export(out chan<- prometheus.Metric) {
	s := labelled(out, "node", c.Node, "local", c.Local.String(), "peer", c.Peer.String(), "tos", number(c.TOS))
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
