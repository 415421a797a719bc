package transport

import (
	"context"
	"net/netip"
	"slices"
)

// Pending is an accepted link that has yet to show whether it uses TLS. Until
// then it can only be written to, in plain text, and closed.
type Pending interface {
	Link
	// Handshake blocks until the peer is admitted, and returns the link to use
	// from then on. If it fails, the caller closes the pending one.
	Handshake(ctx context.Context) (Link, error)
	// Plain stands in for Handshake, for a peer that needs no TLS and says nothing.
	Plain() Link
}

// Securer is a transport that has TLS on.
type Securer interface {
	// DialTLS is Dial with TLS, even to a peer that may use plain text.
	DialTLS(ctx context.Context, route Route) (Link, error)
}

// Listed reports whether one of the prefixes holds peer, whatever its zone.
func Listed(prefixes []netip.Prefix, peer netip.Addr) bool {
	return slices.ContainsFunc(prefixes, func(p netip.Prefix) bool { return p.Contains(peer.WithZone("")) })
}
