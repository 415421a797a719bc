package call

import (
	"bytes"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"go.uber.org/zap"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/sessiontest"
	"github.com/gords/gords/test/testcert"
	"github.com/gords/gords/test/testnet"
)

func TestHandlersFollowTheCallersCertificate(t *testing.T) {
	t.Parallel()
	ca, ips, held := testcert.New(t), testnet.Addrs(t, 3), newGate()
	secure := ca.Config(ips[0])
	node := sessiontest.NodeAt(t, ips[0], rds.Config{TLS: secure})
	client := start(t, node, 0, Config{})
	server := start(t, sessiontest.NodeAt(t, ips[1], rds.Config{TLS: ca.Config(ips[1])}), 0, Config{
		Handler: func(ctx context.Context, method string, _ []byte) ([]byte, error) {
			return held.handle(ctx, method, Certificate(ctx).Raw)
		},
	})
	show := func(template *x509.Certificate) {
		template.Subject = secure.Certificates[0].Leaf.Subject
		config := ca.Config()
		config.Certificates[0] = ca.Sign(template)
		must(t, node.SetTLS(config))
		must(t, node.Reset(ips[1], 0))
		testnet.WaitFor(t, "handlers to see the new certificate", func() bool {
			seen, _ := client.Call(sessiontest.Context(t), server.Addr(), "echo", nil)
			return bytes.Equal(seen, config.Certificates[0].Leaf.Raw)
		})
	}

	result := begin(sessiontest.Context(t), client, server.Addr(), "")
	<-held.entered
	show(testcert.Template(ips[0]))
	select {
	case held.open <- struct{}{}:
	case err := <-result:
		t.Fatalf("a renewal has ended a call: %v", err)
	}
	must(t, <-result)

	result = begin(sessiontest.Context(t), client, server.Addr(), "")
	ctx := <-held.entered
	first := Certificate(ctx)
	show(testcert.Template(ips[0], ips[2]))
	wantMayHaveRun(t, <-result, syscall.ECONNRESET)
	if !Certificate(ctx).Equal(first) {
		t.Error("a call has passed to a holder of other names")
	}
}

func TestServerMayComeBackWithAnotherCertificate(t *testing.T) {
	t.Parallel()
	ca, ips := testcert.New(t), testnet.Addrs(t, 2)
	client, to := start(t, sessiontest.NodeAt(t, ips[0], rds.Config{TLS: ca.Config(ips[0])}), 0, Config{}), rds.Addr{IP: ips[1], Port: 4000}
	for range 10 {
		socket, err := (&rds.Config{TLS: ca.Config(to.IP)}).Listen(to.String())
		must(t, err)
		server := New(socket, Config{Handler: echo})
		wantEcho(t, client, to, 1)
		must(t, server.Shutdown(sessiontest.Context(t)))
		wantError(t, <-begin(sessiontest.Context(t), client, to, ""), ErrNotRun, syscall.ECONNREFUSED)
	}
}

func TestRefusedNamesAreNotBlamedOnTheAddress(t *testing.T) {
	t.Parallel()
	ca, ips := testcert.New(t), testnet.Addrs(t, 2)
	refuse := func(netip.Addr, *x509.Certificate) error { return errors.New("not a cache") }
	client := start(t, sessiontest.NodeAt(t, ips[0], rds.Config{TLS: ca.Config(ips[0]), VerifyPeer: refuse, Logger: zap.NewNop()}), 0, Config{})
	server := start(t, sessiontest.NodeAt(t, ips[1], rds.Config{TLS: ca.Config(ips[1]), Logger: zap.NewNop()}), 0, Config{})
	err := <-begin(sessiontest.Context(t), client, server.Addr(), "")
	if !strings.HasSuffix(fmt.Sprint(err), "--tls-names refuses it: not a cache") {
		t.Errorf("got %v", err)
	}
}
