package metrics_test

import (
	"net/http"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gords/gords/metrics"
)

func ExampleCollector() {
	prometheus.MustRegister(new(metrics.Collector))
	http.Handle("/metrics", promhttp.Handler())
}
