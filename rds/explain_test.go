package rds_test

import (
	"context"
	"errors"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func TestFlushThatTimesOutSaysWhatItWaitsFor(t *testing.T) {
	socketSuite(t, func(t *testing.T, start hosts) {
		s, dead := start(1)[0].socket(), nowhere(t)
		must(t, s.SetLinger(0))
		send(t, s, dead, nil)
		check := func(what string, ctx context.Context, deadline error) {
			var err error
			testnet.WaitFor(t, "the reason with "+what, func() bool {
				err = s.Flush(ctx)
				wantError(t, err, deadline)
				return strings.Contains(err.Error(), "still waiting for "+dead.String()+": the peer's node is down")
			})
			if !os.IsTimeout(err) || errors.Is(err, syscall.ECONNREFUSED) {
				t.Errorf("with %s, %v is no timeout, or looks like a failed datagram", what, err)
			}
		}
		ended, cancel := context.WithTimeout(t.Context(), 0)
		defer cancel()
		check("a context", ended, context.DeadlineExceeded)
		must(t, s.SetWriteDeadline(time.Now()))
		check("a deadline", patient(t), os.ErrDeadlineExceeded)
	})
}

func TestRefusalOfAClientOnTheSameAddressNamesTLS(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	owner := embeddedHost(t, ip, &rds.Config{TLS: testcert.New(t).Config(ip)})
	conn := dialFromOwnAddress(t, owner)
	_, err := conn.Write(make([]byte, 48))
	must(t, err)
	owner.awaitRefusal(ip, "plain text")
}

func TestAbandonedTLSHandshakeIsNotBlamedOnAKernel(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	owner := embeddedHost(t, ip, &rds.Config{TLS: testcert.New(t).Config(ip)})
	conn := dialFromOwnAddress(t, owner)
	_, err := conn.Write([]byte{22, 3, 1}) // the start of a ClientHello
	must(t, err)
	must(t, conn.Close())
	owner.awaitRefusal(ip, "did not finish this dial")
}

// dialFromOwnAddress connects to a node's link port as a client on its host would.
func dialFromOwnAddress(t *testing.T, h *host) net.Conn {
	ip := h.socket().Addr().IP.AsSlice()
	conn, err := net.DialTCP("tcp", &net.TCPAddr{IP: ip}, &net.TCPAddr{IP: ip, Port: rds.DefaultPort})
	must(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}
