package endpoint

import (
	"crypto/x509"
	"net/netip"

	"github.com/gords/gords/internal/core/address"
)

// Peer is what a node knows of another. The public PeerState documents the fields.
type Peer struct {
	Addr        address.Socket
	Up          bool
	Err         error
	LinkIP      netip.Addr
	Certificate *x509.Certificate
}
