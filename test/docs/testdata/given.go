// This file has the packages and names that a snippet of the manual may use
// without declaring them.
package snippets

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/zap"

	"github.com/gords/gords/call"
	"github.com/gords/gords/metrics"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/stream"
)

var (
	ctx context.Context
	err error
	t   *testing.T

	node                        *rds.Node
	s, socket, other            *rds.Socket
	peer, server, client, owner rds.Addr
	m, message, reply           rds.Message
	cookie, keys, values        rds.Cookie

	buf, data, header, body, request, block, words, beat, key, caPEM []byte

	page     [][]byte
	id       string
	token    uint64
	notFound uint32
	mutual   *tls.Config
	nameAt   map[netip.Addr]string
	registry *prometheus.Registry

	clientsAt func(netip.Addr, rds.NodeID) []rds.Addr
	forget    func(rds.Addr)
)

// This module does not depend on gRPC, so these have the shape of its two
// functions. The module in test/services calls the real ones.
type dialOption interface{ apply() }

var (
	credentials dialOption
	grpc        struct {
		NewClient         func(string, ...dialOption) (io.Closer, error)
		WithContextDialer func(func(context.Context, string) (net.Conn, error)) dialOption
	}
)
