package rds

import (
	"crypto"
	"crypto/tls"
	"crypto/x509"
	"net/netip"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/gords/gords/internal/syserr"
)

// nodeTLS is the TLS settings that a node's new links use. It is nil with TLS off.
type nodeTLS struct{ current atomic.Pointer[tls.Config] }

func newNodeTLS(config *tls.Config) *nodeTLS {
	if config == nil {
		return nil
	}
	t := new(nodeTLS)
	t.current.Store(config.Clone())
	return t
}

// SetTLS replaces [Config.TLS], to renew the certificate or change the
// authorities. Links that are up stay as they are, and new ones use config. If it
// fails, the old settings stay. It cannot turn TLS on or off.
func (n *Node) SetTLS(config *tls.Config) error {
	var err error
	if n.tls == nil || config == nil {
		err = syserr.Errorf(syscall.EINVAL, "TLS cannot be turned on or off while a node runs; start it anew")
	} else if err = checkTLS(config, n.config.certifiedIP(n.IP())); err == nil {
		n.tls.current.Store(config.Clone())
	}
	return opError("set TLS", Addr{IP: n.IP()}, Addr{}, err)
}

// expiresAt returns when the node's certificate ends, or sooner one that vouches
// for it. It is the zero time if there is none, or if callbacks supply it.
func (t *nodeTLS) expiresAt() time.Time {
	if t == nil {
		return time.Time{}
	}
	config := t.current.Load()
	if config.GetCertificate != nil {
		return time.Time{}
	}
	shown, _ := parseChain(&config.Certificates[0]) // checkTLS has parsed it
	options := x509.VerifyOptions{Roots: config.RootCAs, Intermediates: x509.NewCertPool(), CurrentTime: time.Now()}
	for _, certificate := range shown[1:] {
		options.Intermediates.AddCert(certificate)
	}
	chains, err := shown[0].Verify(options)
	if err != nil { // an authority has expired, or peers trust another than this node does
		options.CurrentTime = shown[0].NotBefore
		if chains, err = shown[0].Verify(options); err != nil {
			chains = [][]*x509.Certificate{shown}
		}
	}
	var ends []time.Time
	for _, chain := range chains {
		ends = append(ends, slices.MinFunc(chain, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) }).NotAfter)
	}
	return slices.MaxFunc(ends, time.Time.Compare)
}

// certifiedIP returns the address that the certificate of a node on ip must name. It is the
// zero value if peers may know the node by another, or by a name.
func (c *Config) certifiedIP(ip netip.Addr) netip.Addr {
	if c.VerifyPeer != nil || ip.IsUnspecified() {
		return netip.Addr{}
	}
	return ip
}

func checkTLS(t *tls.Config, ip netip.Addr) error {
	var problem string
	switch none := x509.NewCertPool(); {
	case t.RootCAs == nil || t.RootCAs.Equal(none) || t.ClientCAs.Equal(none):
		problem = "Config.TLS trusts no authority; put the one that signs your nodes' certificates in RootCAs"
	case t.InsecureSkipVerify || t.GetConfigForClient != nil || t.MaxVersion != 0 && t.MaxVersion < tls.VersionTLS13:
		problem = "Config.TLS could weaken the check of peers; clear InsecureSkipVerify, GetConfigForClient and MaxVersion"
	case (t.GetCertificate == nil) != (t.GetClientCertificate == nil):
		problem = "Config.TLS would renew the links of one direction only; set both GetCertificate and GetClientCertificate, or neither"
	case len(t.Certificates) == 0 && t.GetCertificate != nil:
		return nil
	case len(t.Certificates) != 1 || len(t.Certificates[0].Certificate) == 0:
		problem = "Config.TLS needs this node's certificate; put exactly one in Certificates, or set GetCertificate and GetClientCertificate"
	default:
		return checkCertificate(&t.Certificates[0], ip)
	}
	return syserr.New(syscall.EINVAL, problem)
}

func parseChain(c *tls.Certificate) ([]*x509.Certificate, error) {
	chain := make([]*x509.Certificate, len(c.Certificate))
	for i, der := range c.Certificate {
		var err error
		if chain[i], err = x509.ParseCertificate(der); err != nil {
			return nil, err
		}
	}
	return chain, nil
}

func holdsKey(private crypto.PrivateKey, leaf *x509.Certificate) bool {
	signer, isSigner := private.(crypto.Signer)
	public, canCompare := leaf.PublicKey.(interface{ Equal(crypto.PublicKey) bool })
	return isSigner && canCompare && public.Equal(signer.Public())
}

// checkCertificate finds at once what every peer would refuse later.
func checkCertificate(c *tls.Certificate, ip netip.Addr) error {
	chain, err := parseChain(c)
	if err != nil {
		return syserr.Errorf(syscall.EINVAL, "the TLS certificate is damaged (%v); load it with tls.LoadX509KeyPair", err)
	}
	leaf := chain[0]
	usable := func(usage x509.ExtKeyUsage) bool {
		return len(leaf.ExtKeyUsage) == 0 || slices.Contains(leaf.ExtKeyUsage, usage) || slices.Contains(leaf.ExtKeyUsage, x509.ExtKeyUsageAny)
	}
	switch ip, now := ip.WithZone(""), time.Now(); {
	case !holdsKey(c.PrivateKey, leaf):
		return syserr.Errorf(syscall.EINVAL, "the TLS certificate lacks its own private key; load both with tls.LoadX509KeyPair")
	case ip.IsValid() && leaf.VerifyHostname(ip.String()) != nil:
		return syserr.Errorf(syscall.EINVAL, "the TLS certificate names the addresses %v; issue one with subjectAltName=IP:%v", leaf.IPAddresses, ip)
	case now.Before(leaf.NotBefore) || now.After(leaf.NotAfter):
		return syserr.Errorf(syscall.EINVAL, "the TLS certificate is valid only from %s to %s; renew it, or set the clock",
			leaf.NotBefore.Format(time.RFC3339), leaf.NotAfter.Format(time.RFC3339))
	case !usable(x509.ExtKeyUsageServerAuth) || !usable(x509.ExtKeyUsageClientAuth):
		return syserr.Errorf(syscall.EINVAL,
			"the TLS certificate cannot serve both ends of a link; issue one with extendedKeyUsage=serverAuth,clientAuth")
	}
	return nil
}
