package cli_test

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/gords/gords/internal/cli"
	"github.com/gords/gords/internal/testcert"
	"github.com/gords/gords/rds"
)

func TestTLSFlagsLoadFilesOrSayWhatIsWrong(t *testing.T) {
	authority, ip := testcert.New(t), netip.MustParseAddr("192.0.2.1")
	cert, key, ca := authority.Files(ip)
	_, otherKey, _ := authority.Files(ip)
	files := func(cert, key, ca string) []string {
		return []string{"--tls-cert", cert, "--tls-key", key, "--tls-ca", ca}
	}
	parse := func(args []string) (config rds.Config, complaint string) {
		var stderr strings.Builder
		c := cli.New("test", "", &stderr, &stderr)
		cli.NodeFlags(c, &config)
		if status, ok := c.Parse(args); ok == (status == 1) {
			t.Errorf("%q: got status %d and ok %v", args, status, ok)
		}
		return config, stderr.String()
	}

	config, complaint := parse(append(files(cert, key, ca), "--plaintext", "10.0.0.0/8"))
	if complaint != "" || config.TLS == nil || config.TLS.RootCAs == nil || len(config.TLS.Certificates) != 1 || len(config.Plaintext) != 1 {
		t.Errorf("good files gave %+v and %q", config, complaint)
	}
	for want, args := range map[string][]string{
		"give all of":                 {"--tls-cert", cert},
		"TLS, which is off":           {"--plaintext", "10.0.0.0/8"},
		"no such file":                files(cert, key+".missing", ca),
		"is a directory":              files(t.TempDir(), key, ca),
		"does not match":              files(cert, otherKey, ca),
		"may have been switched":      files(key, cert, ca),
		"holds no certificate in PEM": files(cert, key, key),
	} {
		if _, complaint := parse(args); !strings.Contains(complaint, want) || !strings.Contains(complaint, "; ") {
			t.Errorf("%q: got %q, want %q and a remedy", args, complaint, want)
		}
	}
}
