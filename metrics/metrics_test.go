package metrics_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/goleak"

	"github.com/gords/gords/metrics"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// scraper returns a function that reports whether a scrape of a new registry has a line.
func scraper(t *testing.T, c *metrics.Collector) (has func(format string, args ...any) bool) {
	registry := prometheus.NewPedanticRegistry()
	registry.MustRegister(c)
	return func(format string, args ...any) bool {
		response := httptest.NewRecorder()
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
		if response.Code != http.StatusOK {
			t.Fatalf("status %d: %s", response.Code, response.Body)
		}
		return strings.Contains(response.Body.String(), fmt.Sprintf(format, args...))
	}
}

func TestNodesThatStartLaterAreShownWithTheirFindings(t *testing.T) {
	has := scraper(t, new(metrics.Collector))
	server, err := rds.Listen("127.0.0.1:4000@0")
	check(t, err)
	defer server.Close()
	client, err := rds.Listen(":0")
	check(t, err)
	defer client.Close()
	check(t, server.SetReadBuffer(4096))
	if !has(`rds_findings{kind="not-reading"} 0`) || !has(`rds_node_sockets{node="127.0.0.1:%d"} 1`, server.Addr().Node.LinkPort()) {
		t.Error("the idle server is not shown as such")
	}

	_, err = client.WriteTo(make([]byte, 32<<10), server.Addr())
	check(t, err)
	testnet.WaitFor(t, "the finding", func() bool { return has(`rds_findings{kind="not-reading"} 1`) })
	if !has(`rds_send_queued_total{node="clients"} 1`) {
		t.Error("the client's datagram is not counted")
	}
	if has("rds_socket_") || !scraper(t, &metrics.Collector{Detail: 1})(`port="4000"} 1`) {
		t.Error("the full socket must have series of its own with Detail, and only then")
	}
}
