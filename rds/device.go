//go:build linux && !gords_portable

package rds

import (
	"net/netip"
	"sync/atomic"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/rds/ib"
)

// provider stands in for this host's devices in the tests of this package.
var provider verbs.Provider

func (c *Config) rdma(place netip.AddrPort, distrust *atomic.Pointer[string]) transport.Opener {
	settings := ib.Config{
		Addr: place.Addr(), Port: c.Port, ListenPort: place.Port(), DialOnly: isClient(place),
		SendSlots: c.RDMASendSlots, RecvSlots: c.RDMARecvSlots, Logger: c.Logger, Distrust: distrust, Provider: provider,
	}
	return func(h transport.Handler) (transport.Transport, error) { return ib.Listen(settings, h) }
}
