//go:build linux && !gords_portable

package ib

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/verbs"
)

// Dial opens a link. If the peer refused it, the error matches ECONNREFUSED when
// nothing listens there, and otherwise the errno of the peer's own error. That
// is EAGAIN for an error with none and for every refusal by a kernel.
func (s *service) Dial(ctx context.Context, route transport.Route, tos uint8) (transport.Link, error) {
	if s.ctx.Err() != nil {
		return nil, net.ErrClosed
	}
	open := s.domain.hold()
	if !open {
		return nil, net.ErrClosed
	}
	defer func() { _ = s.domain.release() }()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(s.ctx, func() { cancel(net.ErrClosed) })()

	peer := route.Remote.Addr().Unmap()
	local, origin, err := s.source(route.Local, peer)
	if err != nil {
		return nil, err
	}
	endpoint, err := origin.Resolve(ctx, rdmaPort(peer, s.linkPort(route.Remote.Port())), tos)
	if err != nil {
		return nil, fmt.Errorf("find a route on %s from %v to %v: %w", s.domain.attributes.Name, local, peer, err)
	}
	path := s.describe(endpoint.Route())
	l := s.newLink(endpoint, peer, tos)
	err = s.connect(ctx, l, route)
	if err != nil {
		_ = l.Close()
		return nil, fmt.Errorf("connect %s: %w", path, err)
	}
	return l, nil
}

func (s *service) describe(route verbs.Route) string {
	return fmt.Sprintf("%s port %d (GID %v) to %v", s.domain.attributes.Name, route.Port, route.LocalGID, route.Remote)
}

func (s *service) connect(ctx context.Context, l *link, route transport.Route) error {
	err := l.setUp(s.size)
	if err != nil {
		return err
	}
	request := hello{from: l.local, to: l.peer, version: newestVersion, minors: knownMinors, tos: l.tos, credits: len(l.recv.slots)}
	request.byToken = route.ByToken
	if own := s.linkPort(s.config.ListenPort); own != s.linkPort(route.Remote.Port()) {
		request.linkPort = own
	}
	data, err := l.endpoint.Connect(ctx, request.encode())
	if rejected, ok := errors.AsType[*verbs.RejectError](err); ok {
		return parseRefusal(rejected)
	}
	if err != nil {
		return err
	}
	reply, err := parseHello(data, l.local.Is4())
	if err != nil {
		return err
	}
	version, err := reply.chosenVersion()
	if err != nil {
		return err
	}
	if reply.credits == 0 {
		err = l.extend()
	}
	l.start(version, reply.credits)
	return err
}

// answer accepts or refuses a request.
func (s *service) answer(endpoint verbs.Endpoint, data []byte) {
	route := endpoint.Route()
	l := s.newLink(endpoint, route.Remote.Addr(), 0)
	refuse := func(err error) {
		_ = endpoint.Reject(encodeRefusal(err))
		_ = l.Close()
	}
	fail := func(err error) {
		if s.ctx.Err() == nil {
			s.handler.Failed(l.peer, fmt.Errorf("accept on %s: %w", s.describe(route), err))
		}
	}

	request, reply, err := judge(data, l.local, l.peer)
	if err != nil {
		s.counters.add(badRequests, 1)
		refuse(err)
		fail(err)
		return
	}
	l.tos = request.tos
	from := transport.Route{Local: l.local, Remote: netip.AddrPortFrom(l.peer, request.linkPort), ByToken: request.byToken}
	err = s.handler.Admit(from, l.tos)
	if err != nil {
		s.counters.add(refusedRequests, 1)
		refuse(err)
		return
	}
	err = l.setUp(s.size)
	if request.credits > 0 {
		reply.credits = len(l.recv.slots)
	} else if err == nil {
		err = l.extend()
	}
	if err != nil {
		refuse(err)
		fail(err)
		return
	}
	ctx, cancel := context.WithTimeout(s.ctx, acceptTimeout)
	defer cancel()
	err = endpoint.Accept(ctx, reply.encode())
	if err != nil {
		refuse(err)
		fail(err)
		return
	}
	l.start(reply.version, request.credits)
	s.handler.Accept(l)
}

// judge reads the private data of a request that came from peer.
func judge(data []byte, local, peer netip.Addr) (request, reply hello, err error) {
	request, err = parseHello(data, local.Is4())
	if err != nil {
		return request, reply, err
	}
	if request.from != peer.WithZone("") || request.to != local.WithZone("") {
		return request, reply, fmt.Errorf("a request from %v claims to go from %v to %v: %w", peer, request.from, request.to, unix.EPROTO)
	}
	reply = hello{from: local, to: peer, minors: knownMinors, tos: request.tos}
	reply.version, err = request.commonVersion()
	return request, reply, err
}
