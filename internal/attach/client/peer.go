//go:build linux && !gords_portable

package client

import (
	"context"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
)

// Peer implements [endpoint.Port].
func (p *Port) Peer(ctx context.Context, of address.Socket, redial bool) (endpoint.Peer, error) {
	w, r := patience{ctx: ctx, deadline: &noDeadline}, request{Call: shm.Call{Op: shm.OpPeer, To: p.pack(of)}}
	if redial {
		r.Value = shm.PeerRedial
	}
	err := p.attached(w, nil, func(a *attachment) error { return a.call(w, &r) })
	if !r.answered {
		return endpoint.Peer{}, err
	}
	return r.peer.Unpack(p.zone())
}
