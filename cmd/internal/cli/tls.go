package cli

import (
	"bytes"
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"

	"github.com/gords/gords/rds"
)

// tlsFiles holds the paths that the flags name: all three, or none.
type tlsFiles struct{ certificate, key, authority string }

func tlsFlags(c *Command, config *rds.Config) {
	f := &c.tls
	Text(c, &f.certificate, "tls-cert", "turn on mutual TLS, with the certificate in this PEM `FILE`, which names the node's IP address")
	Text(c, &f.key, "tls-key", "PEM `FILE` with the private key of that certificate")
	Text(c, &f.authority, "tls-ca", "PEM `FILE` with the authorities that sign the certificates of peers")
	namesFlag(c, config)
	prefixes(c, &config.Plaintext, "plaintext", "with TLS on, the networks that may use plain text or RDMA")
	c.afterParse = append(c.afterParse, func() (err error) {
		switch {
		case *f == tlsFiles{} && len(config.Plaintext) > 0:
			err = errors.New("--plaintext lists exceptions to TLS, which is off; add --tls-cert, --tls-key and --tls-ca")
		case *f == tlsFiles{} && config.VerifyPeer != nil:
			err = errors.New("--tls-names judges certificates, and TLS is off; add --tls-cert, --tls-key and --tls-ca")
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
	certificate, certificateErr := readPEM("--tls-cert", f.certificate)
	key, keyErr := readPEM("--tls-key", f.key)
	authority, authorityErr := readPEM("--tls-ca", f.authority)
	if err := cmp.Or(certificateErr, keyErr, authorityErr); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certificate.text, key.text)
	if err != nil {
		return nil, fmt.Errorf("cannot use --tls-cert %s with --tls-key %s (%w); give a certificate and its own key, in PEM and without a passphrase",
			f.certificate, f.key, err)
	}
	if len(authority.certificates) == 0 {
		return nil, fmt.Errorf("--tls-ca %s holds no certificate in PEM; give the file of the authority that signs your nodes' certificates", f.authority)
	}
	roots := x509.NewCertPool()
	for _, certificate := range authority.certificates {
		roots.AddCert(certificate)
	}
	// One file may serve several flags, but each of its blocks must serve some.
	for _, file := range []*pemFile{certificate, key, authority} {
		for i, block := range file.blocks {
			if isKey(block) && !bytes.Equal(block.Bytes, key.firstKey()) {
				return nil, fmt.Errorf("%s: block %d is a private key other than the node's; remove it", file.name, i+1)
			}
			if block.Type == certificateType && !certificate.holds(block) && !authority.holds(block) {
				return nil, fmt.Errorf("%s: block %d is a certificate that would go unused; move it to the file of --tls-cert or --tls-ca", file.name, i+1)
			}
		}
	}
	return &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: roots}, nil
}
