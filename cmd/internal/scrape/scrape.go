//go:build linux && !gords_portable

// Package scrape serves the --metrics of rdsd and rds-info over HTTP.
package scrape

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/gords/gords/internal/exporter"
	"github.com/gords/gords/internal/report"
)

const (
	// maxScrapes bounds the memory and the control connections that scrapers can
	// take, and maxScrapers the descriptors.
	maxScrapes    = 4
	maxScrapers   = 64
	scrapeTimeout = 30 * time.Second
)

// Listen opens the address that --metrics names.
func Listen(address string) (net.Listener, error) {
	const advice = "--metrics needs a free local address, such as 127.0.0.1:9385"
	if address = strings.TrimSpace(address); address == "" { // Listen would take that for all addresses
		return nil, errors.New(advice)
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", advice, err)
	}
	return listener, nil
}

// Serve answers requests for /metrics, each from a new report, until ctx
// ends. Up to detail sockets, and as many connections, get series of their own.
// It closes the listener.
func Serve(ctx context.Context, listener net.Listener, detail int, collect func(context.Context) (*report.Report, error)) error {
	var series exporter.Exporter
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
		metrics, err := series.Scrape(detail, func() (*report.Report, error) { return collect(request.Context()) })
		if err != nil {
			http.Error(w, err.Error(), http.StatusInternalServerError)
			return
		}
		registry := prometheus.NewRegistry()
		registry.MustRegister(metrics) // it describes nothing, so nothing can clash
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, request)
	})
	var open atomic.Int32
	server := &http.Server{
		Handler: mux, ReadTimeout: scrapeTimeout, WriteTimeout: scrapeTimeout, IdleTimeout: 5 * time.Minute,
		MaxHeaderBytes: 16 << 10,
		ConnState: func(conn net.Conn, state http.ConnState) {
			if state == http.StateClosed {
				open.Add(-1)
			} else if state == http.StateNew && open.Add(1) > maxScrapers {
				conn.Close()
			}
		},
	}
	defer server.Close()
	defer context.AfterFunc(ctx, func() { server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
