// Package testcert makes certificates for tests.
package testcert

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// Authority signs the certificates of one test's nodes.
type Authority struct {
	tb   testing.TB
	root tls.Certificate
}

// New returns an authority that has nothing in common with any other.
func New(tb testing.TB) *Authority {
	a := &Authority{tb: tb}
	template := Template()
	template.IsCA, template.BasicConstraintsValid, template.KeyUsage = true, true, x509.KeyUsageCertSign
	a.root = a.Sign(template)
	return a
}

// Template describes a certificate that is good for nodes on the addresses.
func Template(addrs ...netip.Addr) *x509.Certificate {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: rand.Text()}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	for _, addr := range addrs {
		template.IPAddresses = append(template.IPAddresses, addr.AsSlice())
	}
	return template
}

// Sign issues a certificate, with a new key.
func (a *Authority) Sign(template *x509.Certificate) tls.Certificate {
	public, private, err := ed25519.GenerateKey(nil)
	a.must(err)
	signer := a.root
	if signer.Leaf == nil {
		signer = tls.Certificate{Leaf: template, PrivateKey: private}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, signer.Leaf, public, signer.PrivateKey)
	a.must(err)
	leaf, err := x509.ParseCertificate(der)
	a.must(err)
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private, Leaf: leaf}
}

// Config returns good settings for nodes on the addresses.
func (a *Authority) Config(addrs ...netip.Addr) *tls.Config {
	roots := x509.NewCertPool()
	roots.AddCert(a.root.Leaf)
	return &tls.Config{RootCAs: roots, Certificates: []tls.Certificate{a.Sign(Template(addrs...))}}
}

// Files is Config as the paths of PEM files.
func (a *Authority) Files(addrs ...netip.Addr) (certificate, key, authority string) {
	issued, dir := a.Sign(Template(addrs...)), a.tb.TempDir()
	write := func(name, kind string, der []byte) string {
		path := filepath.Join(dir, name)
		a.must(os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	keyDER, err := x509.MarshalPKCS8PrivateKey(issued.PrivateKey)
	a.must(err)
	return write("node.crt", "CERTIFICATE", issued.Leaf.Raw), write("node.key", "PRIVATE KEY", keyDER),
		write("ca.crt", "CERTIFICATE", a.root.Leaf.Raw)
}

func (a *Authority) must(err error) {
	a.tb.Helper()
	if err != nil {
		a.tb.Fatal(err)
	}
}
