package engine

import (
	"context"
	"net"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
)

// Peer implements [endpoint.Port].
func (p *Port) Peer(_ context.Context, of address.Socket, redial bool) (endpoint.Peer, error) {
	n := p.node
	of, err := p.destination(of)
	switch {
	case p.closed():
		return endpoint.Peer{}, net.ErrClosed
	case err != nil:
		return endpoint.Peer{}, err
	case p.isOwn(of.Node()):
		return endpoint.Peer{Addr: of, Up: true, LinkIP: of.IP}, nil
	case redial:
		n.peers.Redial(p.narrowed(), of.Node(), &p.inbox.Monitor)
	}
	state := n.peers.Describe(p.narrowed(), of.Node())
	state.Addr = of
	return state, nil
}
