package rds

import (
	"crypto/tls"
	"crypto/x509"
	"net/netip"
	"slices"
	"syscall"
	"time"

	"github.com/gords/gords/rds/internal/endpoint"
)

// access is the part of a [Config] that says whom a node talks to.
type access struct {
	allow, plaintext []netip.Prefix
	tls              bool
}

func (c *Config) access() access {
	if c == nil {
		return access{}
	}
	return access{slices.Clone(c.Allow), slices.Clone(c.Plaintext), c.TLS != nil}
}

// checkShared keeps a socket that asks for access control off a running node
// that would not apply it.
func (a access) checkShared(node access) error {
	if len(a.allow) > 0 && !slices.Equal(a.allow, node.allow) || a.tls && (!node.tls || !slices.Equal(a.plaintext, node.plaintext)) {
		return endpoint.Errorf(syscall.EADDRINUSE, "the address has a node already, whose Allow, TLS or Plaintext may differ; "+
			"set them where that node is started, and leave them out here")
	}
	return nil
}

func (c *Config) validateAccess(ip netip.Addr) error {
	for _, prefix := range slices.Concat(c.Allow, c.Plaintext) {
		if !prefix.IsValid() || prefix.Addr().Is4In6() {
			return endpoint.Errorf(syscall.EINVAL, "Config.Allow or Config.Plaintext holds the prefix %q; write it like 10.0.0.0/8", prefix)
		}
	}
	var problem string
	switch t := c.TLS; {
	case t == nil && len(c.Plaintext) > 0:
		problem = "Config.Plaintext lists exceptions to TLS, which is off; set Config.TLS, or leave the list empty"
	case t == nil:
	case c.Transport == TransportRDMA:
		problem = "TLS runs only over TCP, and RDMA is demanded; choose the transport auto, and list RDMA peers in Config.Plaintext"
	case t.RootCAs == nil:
		problem = "Config.TLS trusts no authority; put the one that signs your nodes' certificates in RootCAs"
	case t.InsecureSkipVerify || t.GetConfigForClient != nil || t.MaxVersion != 0 && t.MaxVersion < tls.VersionTLS13:
		problem = "Config.TLS could weaken the check of peers; clear InsecureSkipVerify, GetConfigForClient and MaxVersion"
	case len(t.Certificates) == 0 && t.GetCertificate != nil && t.GetClientCertificate != nil:
	case len(t.Certificates) != 1 || len(t.Certificates[0].Certificate) == 0:
		problem = "Config.TLS needs this node's certificate; put exactly one in Certificates, or set GetCertificate and GetClientCertificate"
	default:
		return checkCertificate(t.Certificates[0].Certificate[0], ip)
	}
	if problem != "" {
		return endpoint.Errorf(syscall.EINVAL, "%s", problem)
	}
	return nil
}

// checkCertificate finds at once what every peer would refuse later.
func checkCertificate(der []byte, ip netip.Addr) error {
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		return endpoint.Errorf(syscall.EINVAL, "the TLS certificate is damaged (%v); load it with tls.LoadX509KeyPair", err)
	}
	usable := func(usage x509.ExtKeyUsage) bool {
		return len(leaf.ExtKeyUsage) == 0 || slices.Contains(leaf.ExtKeyUsage, usage) || slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageAny)
	}
	switch ip, now := ip.WithZone(""), time.Now(); {
	case leaf.VerifyHostname(ip.String()) != nil:
		return endpoint.Errorf(syscall.EINVAL, "the TLS certificate names the addresses %v; issue one with subjectAltName=IP:%v", leaf.IPAddresses, ip)
	case now.Before(leaf.NotBefore) || now.After(leaf.NotAfter):
		return endpoint.Errorf(syscall.EINVAL, "the TLS certificate is valid only from %s to %s; renew it, or set the clock",
			leaf.NotBefore.Format(time.RFC3339), leaf.NotAfter.Format(time.RFC3339))
	case !usable(x509.ExtKeyUsageServerAuth) || !usable(x509.ExtKeyUsageClientAuth):
		return endpoint.Errorf(syscall.EINVAL,
			"the TLS certificate cannot serve both ends of a link; issue one with extendedKeyUsage=serverAuth,clientAuth")
	}
	return nil
}
