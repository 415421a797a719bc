package cli_test

import (
	"crypto/x509"
	"net/netip"
	"net/url"
	"strings"
	"testing"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
)

func TestTLSNames(t *testing.T) {
	cert, key, ca := testcert.New(t).Files()
	parse := func(args ...string) (config rds.Config, ok bool) {
		var output strings.Builder
		c := cli.New("test", "", &output, &output)
		cli.NodeFlags(c, &config)
		_, ok = c.Parse(args)
		return config, ok
	}
	withTLS := func(names string) (rds.Config, bool) {
		return parse("--tls-cert", cert, "--tls-key", key, "--tls-ca", ca, "--tls-names", names)
	}
	config, ok := withTLS("*.Cache.example.org., spiffe://example.org/web/*")
	if !ok {
		t.Fatal("good names were refused")
	}
	for name, want := range map[string]bool{
		"a.cache.example.org": true, "A.CACHE.example.org": true, "spiffe://example.org/web/1": true,
		"a.b.cache.example.org": false, "cache.example.org": false, "a.cache.example.org.example.com": false,
		"spiffe://example.org/web/1/2": false, "spiffe://example.com/web/1": false,
	} {
		certificate := &x509.Certificate{DNSNames: []string{name}}
		if uri, _ := url.Parse(name); uri.Scheme != "" {
			certificate = &x509.Certificate{URIs: []*url.URL{uri}}
		}
		if err := config.VerifyPeer(netip.Addr{}, certificate); (err == nil) != want {
			t.Errorf("%s: got %v", name, err)
		}
	}
	for _, bad := range []string{"", "a,,b", "[", "10.0.0.1"} {
		if _, ok := withTLS(bad); ok {
			t.Errorf("%q was accepted", bad)
		}
	}
	if _, ok := parse("--tls-names", "a"); ok {
		t.Error("names were accepted with TLS off")
	}
}
