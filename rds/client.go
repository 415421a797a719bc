package rds

import (
	"maps"
	"net/netip"

	"github.com/gords/gords/internal/logqueue"
)

// A client is a node that takes no links. Its place has the link port 0, and a process
// may have several at one place, since nothing but their settings tells them apart.

func isClient(place netip.AddrPort) bool { return place.Port() == 0 }

// mayBeClient reports whether a socket that is to be bound at addr may be a client's.
// Whoever names a port, or deals with other processes' nodes, expects to be found there.
func (c *Config) mayBeClient(addr Addr) bool {
	only, _ := c.attachOnly() // listen reports the error
	return addr.Port == 0 && addr.Node == 0 && only == "" && !c.Shared && !c.AttachEmbedded
}

// bindClient binds a free port of a client, which it starts if the process has none that
// suits. One on a single address passes its settings on, as a node there would. Any other
// is shared only by sockets that ask for the same. It is called with running.mu.
func (c *Config) bindClient(ip netip.Addr) (*Socket, error) {
	place, settings := netip.AddrPortFrom(ip, 0), c.withDefaults().settings("Logger")
	for n := range running.clients {
		suits := !ip.IsUnspecified() || logqueue.Same(c.Logger, n.config.Logger) && maps.Equal(settings, n.settings)
		if n.place == place && !n.stopping && suits && c.checkSharing(n) == nil {
			return n.bind(Addr{IP: ip}, c)
		}
	}
	return c.startAndBind(place, Addr{IP: ip})
}
