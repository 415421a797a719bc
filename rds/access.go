package rds

import (
	"net/netip"
	"slices"
	"syscall"

	"github.com/gords/gords/internal/syserr"
)

func (c *Config) validateAccess(ip netip.Addr) error {
	for _, prefix := range slices.Concat(c.Allow, c.Plaintext) {
		if !prefix.IsValid() || prefix.Addr().Is4In6() {
			return syserr.Errorf(syscall.EINVAL,
				"Config.Allow (--allow) or Config.Plaintext (--plaintext) holds the prefix %q; write it like 10.0.0.0/8", prefix)
		}
	}
	switch {
	case c.TLS == nil && len(c.Plaintext) > 0:
		return syserr.Errorf(syscall.EINVAL,
			"Config.Plaintext (--plaintext) lists exceptions to TLS, which is off; set Config.TLS (--tls-cert), or leave the list empty")
	case c.TLS == nil && c.VerifyPeer != nil:
		return syserr.Errorf(syscall.EINVAL,
			"Config.VerifyPeer (--tls-names) judges certificates, and TLS is off; set Config.TLS (--tls-cert)")
	case c.TLS == nil:
		return nil
	case c.Transport == TransportRDMA:
		return syserr.Errorf(syscall.EINVAL,
			"TLS runs only over TCP, and RDMA is demanded; choose the transport auto, and list RDMA peers in Config.Plaintext (--plaintext)")
	}
	return checkTLS(c.TLS, c.certifiedIP(ip))
}
