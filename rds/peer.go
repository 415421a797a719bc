package rds

import (
	"context"
	"crypto/x509"
	"net/netip"
)

// PeerState is what a socket's node knows of another node. A peer that it has not met,
// has forgotten or is just dialling is neither up nor down.
type PeerState struct {
	// Addr is the address that was asked about, in the form that a receive returns.
	Addr Addr
	// Up means that the peer's latest event is [PeerUp]. The socket's own node is always up.
	Up bool
	// Err says why the peer is down, and is nil if it is not. It matches ECONNREFUSED if
	// the peer has stopped, or either side refuses the other, and ETIMEDOUT if it is silent.
	// For one that was never reached and has no route, it matches ENETUNREACH or EHOSTUNREACH.
	Err error
	// LinkIP is where the peer is now: the far address of its link, or of its last one.
	// It differs from Addr.IP once a client has moved, or another route has taken over.
	LinkIP netip.Addr
	// Certificate is the one that the peer showed on that link, and that this node has
	// verified. It is nil without TLS, and for the socket's own node. Do not change it.
	Certificate *x509.Certificate
}

// Peer returns the state of the node that has the given socket, and sends nothing. It
// waits only for rdsd, if the socket is attached, and no longer than ctx lasts.
func (s *Socket) Peer(ctx context.Context, addr Addr) (PeerState, error) {
	return s.peer(ctx, addr, false)
}

// Redial is [Socket.Peer] for a program that is about to send, and wants to know soon
// whether a peer is back. If the peer is down, the node's next dial comes at once.
//
// A peer that had stopped, refused or no route is then no longer down until that dial fails.
// The socket's peer monitor tells the outcome, even if it is the same as before. A peer
// that was silent stays down until it is heard.
func (s *Socket) Redial(ctx context.Context, addr Addr) (PeerState, error) {
	return s.peer(ctx, addr, true)
}

func (s *Socket) peer(ctx context.Context, addr Addr, redial bool) (PeerState, error) {
	p, err := s.port.Peer(ctx, addr.socket(), redial)
	if err != nil {
		return PeerState{}, s.fail("peer", addr, err)
	}
	return PeerState{Addr: addrFrom(p.Addr), Up: p.Up, Err: p.Err, LinkIP: p.LinkIP, Certificate: p.Certificate}, nil
}

// Attached reports whether the socket's node is in another process, such as rdsd.
func (s *Socket) Attached() bool { return s.attached != nil }
