package cli

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/gords/gords/rds"
)

// maxPEM is far above any real bundle, and ends the reading of a device.
const maxPEM = 4 << 20

// tlsFiles holds the paths that the flags name: all three, or none.
type tlsFiles struct{ certificate, key, authority string }

func tlsFlags(c *Command, config *rds.Config) {
	f := &c.tls
	Text(c, &f.certificate, "tls-cert", "turn on mutual TLS, with the certificate in this PEM `FILE`, which names the node's IP address")
	Text(c, &f.key, "tls-key", "PEM `FILE` with the private key of that certificate")
	Text(c, &f.authority, "tls-ca", "PEM `FILE` with the authorities that sign the certificates of peers")
	prefixes(c, &config.Plaintext, "plaintext", "with TLS on, the networks that may use plain text or RDMA")
	c.afterParse = append(c.afterParse, func() (err error) {
		switch {
		case *f == tlsFiles{} && len(config.Plaintext) > 0:
			err = errors.New("--plaintext lists exceptions to TLS, which is off; add --tls-cert, --tls-key and --tls-ca")
		case *f == tlsFiles{}:
		case f.certificate == "" || f.key == "" || f.authority == "":
			err = errors.New("TLS needs three files; give all of --tls-cert, --tls-key and --tls-ca")
		default:
			config.TLS, err = c.LoadTLS()
		}
		return err
	})
}

// LoadTLS reads the files that the TLS flags name, as they are now.
func (c *Command) LoadTLS() (*tls.Config, error) {
	f := c.tls
	certificatePEM, _, certificateErr := readPEM("--tls-cert", f.certificate)
	keyPEM, _, keyErr := readPEM("--tls-key", f.key)
	_, authorities, authorityErr := readPEM("--tls-ca", f.authority)
	if err := cmp.Or(certificateErr, keyErr, authorityErr); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certificatePEM, keyPEM)
	if err != nil {
		return nil, fmt.Errorf("cannot use --tls-cert %s with --tls-key %s (%w); give a certificate and its own key, in PEM and without a passphrase",
			f.certificate, f.key, err)
	}
	if len(authorities) == 0 {
		return nil, fmt.Errorf("--tls-ca %s holds no certificate in PEM; give the file of the authority that signs your nodes' certificates", f.authority)
	}
	roots := x509.NewCertPool()
	for _, authority := range authorities {
		roots.AddCert(authority)
	}
	return &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: roots}, nil
}

// readPEM returns a file's text and the certificates in it. It refuses a file with
// any damaged block, which the standard library would pass over.
func readPEM(flag, path string) (text []byte, certificates []*x509.Certificate, err error) {
	file, err := os.Open(path)
	if err == nil {
		defer file.Close()
		text, err = io.ReadAll(io.LimitReader(transform.NewReader(file, unicode.BOMOverride(transform.Nop)), maxPEM))
	}
	if err != nil {
		return nil, nil, fmt.Errorf("%s: %w; name a file that this user may read", flag, err)
	}
	if len(text) == maxPEM {
		return nil, nil, fmt.Errorf("%s %s is larger than %d MiB; name a PEM file", flag, path, maxPEM>>20)
	}
	// In files that were joined, a block may follow a byte-order mark or an unended line.
	text = []byte(strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "\n", "-----BEGIN ", "\n-----BEGIN ").Replace(string(text)))

	blocks := 0
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		if blocks++; block.Type == "CERTIFICATE" {
			certificate, err := x509.ParseCertificate(block.Bytes)
			if err != nil {
				return nil, nil, fmt.Errorf("%s %s: block %d is damaged (%w); copy the file anew", flag, path, blocks, err)
			}
			certificates = append(certificates, certificate)
		}
	}
	if begun := max(bytes.Count(text, []byte("-BEGIN ")), bytes.Count(text, []byte("-END "))); begun != blocks {
		return nil, nil, fmt.Errorf("%s %s: only %d of its %d PEM blocks are whole; copy the file anew", flag, path, blocks, begun)
	}
	return text, certificates, nil
}
