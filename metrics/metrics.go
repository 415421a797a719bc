// Package metrics adds the state of a program's RDS nodes to its Prometheus registry:
//
//	prometheus.MustRegister(new(metrics.Collector))
//
// The metrics are those of rdsd --metrics, and docs/monitoring.md lists them. The one to
// alert on is rds_findings. No other package of gords links the Prometheus client.
package metrics

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/gords/gords/internal/exporter"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/rds"
)

// scrapeTimeout keeps an rdsd that stops in mid-answer from failing the program's whole scrape.
const scrapeTimeout = 3 * time.Second

// Collector is a [prometheus.Collector] for all nodes that run in this process at the
// time of a scrape, and for each rdsd that the process has attached a socket to. An rdsd
// is shown whole, with the sockets of other programs, and with rds_node_up 0 while it is away.
//
// The zero value is ready. Register one for each registry, before or after [rds.Listen],
// and do not change or copy it afterwards.
type Collector struct {
	// Detail is how many sockets, and how many connections, get series of their own,
	// those in trouble first. All of them are in the sums of their node.
	Detail int
	// ExpiryWarning is how long before its end a certificate is a finding. The default is 14 days.
	ExpiryWarning time.Duration

	exporter exporter.Exporter
}

// Describe sends nothing, since the nodes name their own counters.
func (*Collector) Describe(chan<- *prometheus.Desc) {}

// Collect reads the nodes anew. It is safe for concurrent use.
func (c *Collector) Collect(out chan<- prometheus.Metric) {
	metrics, _ := c.exporter.Scrape(c.Detail, c.gather) // gather does not fail
	metrics.Collect(out)
}

func (c *Collector) gather() (*report.Report, error) {
	ctx, cancel := context.WithTimeout(context.Background(), scrapeTimeout)
	defer cancel()
	r := report.New(report.Query{ExpiryWarning: c.ExpiryWarning})
	r.AddOwn(rds.Nodes())
	r.AddAttached(ctx)
	r.Diagnose()
	return r, nil
}
