package transport

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/gords/gords/internal/core/wire"
)

// The errors of links that access control or a limit stopped.
var (
	// ErrRefused matches when the peer would not have this node.
	ErrRefused = errors.New("the peer refused the link")
	// ErrUntrusted matches when the peer did not prove who it is.
	ErrUntrusted = errors.New("the peer is not trusted")
)

// Rejection is a node's reason for not keeping a link, and the error that its
// peer gets. It is sent before any authentication, so it only explains.
type Rejection uint8

// ParseRejection reports whether the first header of a link is a rejection.
func ParseRejection(h *wire.Header) (Rejection, bool) {
	control := wire.ParseControl(h)
	return Rejection(control.Code), h.Flags == wire.FlagMap && control.Op == wire.OpReject
}

// Frame returns the wire form of r.
func (r Rejection) Frame() []byte {
	return (&wire.Control{Op: wire.OpReject, Code: uint8(r)}).Append(nil)
}

// Unwrap returns [ErrRefused], or what a dial gets a moment later from a node that is stopping.
func (r Rejection) Unwrap() error {
	if r == wire.RejectStopping {
		return syscall.ECONNREFUSED
	}
	return ErrRefused
}

func (r Rejection) Error() string {
	why := fmt.Sprintf(" with code %d; its log says why", uint8(r))
	switch r {
	case wire.RejectNotAllowed:
		why = ", because this address is not in its allow-list"
	case wire.RejectTooManyPeers:
		why = ", because it has its limit of connections; raise its Config.MaxPeers (--max-peers), or use fewer types of service"
	case wire.RejectNeedsTLS:
		why = ", because it demands TLS; set Config.TLS (--tls-cert) here, or list this address in its Config.Plaintext (--plaintext)"
	case wire.RejectHasNoTLS:
		why = ", because it has TLS off; set Config.TLS (--tls-cert) there, or list it in Config.Plaintext (--plaintext) here"
	case wire.RejectAddressInUse:
		why = ", because another node reaches it from the same address, as through NAT; upgrade it, or give each node an address of its own"
	case wire.RejectOtherNode:
		why = ", because it is not the node that has this connection"
	case wire.RejectStopping:
		why = ", because it is stopping"
	}
	return ErrRefused.Error() + why
}
