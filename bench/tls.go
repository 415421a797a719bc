package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"time"
)

// makeCertificate gives the job one self-signed certificate for both its addresses.
func (j *job) makeCertificate() error {
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		return err
	}
	template := &x509.Certificate{
		NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{j.Server.AsSlice(), j.Server.Next().AsSlice()},
		ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	certificate, certificateErr := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, keyErr := x509.MarshalPKCS8PrivateKey(private)
	j.PEM = append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}),
		pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	return errors.Join(certificateErr, keyErr)
}

// tlsConfig is for mutual TLS 1.3, in either role.
func (j job) tlsConfig() (*tls.Config, error) {
	pair, err := tls.X509KeyPair(j.PEM, j.PEM)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(j.PEM)
	return &tls.Config{
		Certificates: []tls.Certificate{pair}, RootCAs: roots, ClientCAs: roots, ClientAuth: tls.RequireAndVerifyClientCert,
		ServerName: j.Server.String(), MinVersion: tls.VersionTLS13, DynamicRecordSizingDisabled: true,
	}, err
}
