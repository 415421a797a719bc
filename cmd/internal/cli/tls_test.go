package cli_test

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/gords/gords/cmd/internal/cli"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testcert"
)

func TestTLSFlagsLoadFilesOrSayWhatIsWrong(t *testing.T) {
	authority, ip := testcert.New(t), netip.MustParseAddr("192.0.2.1")
	cert, key, ca := authority.Files(ip)
	otherCert, otherKey, _ := authority.Files(ip)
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
	for name, edit := range map[string]func(string) string{
		"CRLF":    func(text string) string { return strings.ReplaceAll(text, "\n", "\r\n") },
		"CR":      func(text string) string { return strings.ReplaceAll(text, "\n", "\r") },
		"BOM":     func(text string) string { return "\ufeff" + text },
		"joined":  func(text string) string { return "\ufeff" + strings.TrimSpace(text) + "\ufeff" + text },
		"remarks": func(text string) string { return "Bag Attributes\n\n" + text + "\n# end\n" },
		"UTF-16": func(text string) string {
			encoded, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
			return encoded
		},
	} {
		got, complaint := parse(files(edited(t, cert, edit), edited(t, key, edit), edited(t, ca, edit)))
		if complaint != "" || !got.TLS.RootCAs.Equal(config.TLS.RootCAs) || !got.TLS.Certificates[0].Leaf.Equal(config.TLS.Certificates[0].Leaf) {
			t.Errorf("%s: other settings, or %q", name, complaint)
		}
	}
	cutShort := func(text string) string { return text + text[:100] }
	garbled := func(text string) string { return text + strings.Replace(text, "\nMI", "\nAA", 1) }
	read := func(path string) string {
		text, _ := os.ReadFile(path) // the flags have read it
		return string(text)
	}
	with := func(path, more string) string {
		return edited(t, path, func(text string) string { return text + more })
	}
	as := func(kind string) string { return strings.ReplaceAll(read(ca), "CERTIFICATE", kind) }
	both := with(cert, as("EC PARAMETERS")+read(key))
	if _, complaint := parse(files(both, both, ca)); complaint != "" {
		t.Errorf("one file with certificate and key gave %q", complaint)
	}
	for want, args := range map[string][]string{
		"--tls-cert: it is empty":     files("", "", ""),
		"--tls-ca: it is empty":       files(cert, key, " "),
		"an entry is empty":           append(files(cert, key, ca), "--plaintext", ""),
		"only 1 of its 2":             files(cert, key, edited(t, ca, cutShort)),
		"block 2 is damaged":          files(edited(t, cert, garbled), key, ca),
		"openssl x509 -in":            files(cert, key, with(ca, as("TRUSTED CERTIFICATE"))),
		"revocation":                  files(cert, key, with(ca, as("X509 CRL"))),
		`kind "PKCS7"`:                files(with(cert, as("PKCS7")), key, ca),
		`kind "PUBLIC KEY"`:           files(cert, with(key, as("PUBLIC KEY")), ca),
		"other than the node's":       files(cert, with(key, read(otherKey)), ca),
		"would go unused":             files(cert, with(key, read(otherCert)), ca),
		"binary data":                 files(cert, key, with(ca, strings.Join(strings.Split(read(ca), ""), "\x00"))),
		"larger than 4 MiB":           files(cert, key, "/dev/zero"),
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

// edited returns the path of a changed copy of a file.
func edited(t *testing.T, path string, edit func(string) string) string {
	text, err := os.ReadFile(path)
	if path = filepath.Join(t.TempDir(), "edited"); err == nil {
		err = os.WriteFile(path, []byte(edit(string(text))), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
	return path
}
