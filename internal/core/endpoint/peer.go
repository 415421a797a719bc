package endpoint

import (
	"crypto/sha256"
	"crypto/x509"
	"fmt"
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

// Holder is a digest of the names in a certificate. The key is left out, so that it
// outlives a renewal.
type Holder [sha256.Size]byte

// HolderOf returns the zero value if there is no certificate.
func HolderOf(leaf *x509.Certificate) Holder {
	if leaf == nil {
		return Holder{}
	}
	return sha256.Sum256(fmt.Appendf(nil, "%q %q %q %q %q", leaf.RawSubject, leaf.DNSNames, leaf.IPAddresses, leaf.URIs, leaf.EmailAddresses))
}
