package rds

import (
	"net/netip"
	"slices"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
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
	switch {
	case c.TLS == nil && len(c.Plaintext) > 0:
		return endpoint.Errorf(syscall.EINVAL, "Config.Plaintext lists exceptions to TLS, which is off; set Config.TLS, or leave the list empty")
	case c.TLS == nil:
		return nil
	case c.Transport == TransportRDMA:
		return endpoint.Errorf(syscall.EINVAL,
			"TLS runs only over TCP, and RDMA is demanded; choose the transport auto, and list RDMA peers in Config.Plaintext")
	}
	return checkTLS(c.TLS, ip)
}
