package cli

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/gords/gords/rds"
)

// maxPEM is far above any real bundle, and ends the reading of a device.
const maxPEM = 4 << 20

func tlsFlags(c *Command, config *rds.Config) {
	var certificate, key, authority string
	c.StringVar(&certificate, "tls-cert", "", "turn on mutual TLS, with the certificate in this PEM `FILE`, which names the node's IP address")
	c.StringVar(&key, "tls-key", "", "PEM `FILE` with the private key of that certificate")
	c.StringVar(&authority, "tls-ca", "", "PEM `FILE` with the authorities that sign the certificates of peers")
	c.Var(prefixesValue{&config.Plaintext}, "plaintext", "with TLS on, the networks that may use plain text or RDMA")
	c.afterParse = append(c.afterParse, func() (err error) {
		switch {
		case certificate+key+authority == "" && len(config.Plaintext) > 0:
			err = errors.New("--plaintext lists exceptions to TLS, which is off; add --tls-cert, --tls-key and --tls-ca")
		case certificate+key+authority == "":
		case certificate == "" || key == "" || authority == "":
			err = errors.New("TLS needs three files; give all of --tls-cert, --tls-key and --tls-ca")
		default:
			config.TLS, err = loadTLS(certificate, key, authority)
		}
		return err
	})
}

func loadTLS(certificate, key, authority string) (*tls.Config, error) {
	certificatePEM, certificateErr := readPEM("--tls-cert", certificate)
	keyPEM, keyErr := readPEM("--tls-key", key)
	authorityPEM, authorityErr := readPEM("--tls-ca", authority)
	if err := cmp.Or(certificateErr, keyErr, authorityErr); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(certificatePEM, keyPEM)
	if err != nil {
		return nil, fmt.Errorf("cannot use --tls-cert %s with --tls-key %s (%w); give a certificate and its own key, in PEM and without a passphrase",
			certificate, key, err)
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(authorityPEM) {
		return nil, fmt.Errorf("--tls-ca %s holds no certificate in PEM; give the file of the authority that signs your nodes' certificates", authority)
	}
	return &tls.Config{Certificates: []tls.Certificate{pair}, RootCAs: roots}, nil
}

func readPEM(flag, path string) (data []byte, err error) {
	file, err := os.Open(path)
	if err == nil {
		defer file.Close()
		data, err = io.ReadAll(io.LimitReader(file, maxPEM))
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w; name a file that this user may read", flag, err)
	}
	return data, nil
}
