//go:build linux && !gords_portable

package scenario

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/rds"
)

// socket is what scenarios need of either stack.
type socket interface {
	send(ctx context.Context, to netip.AddrPort, data []byte, wait bool) error
	// receive returns a datagram whose data is valid until the next receive.
	receive(ctx context.Context) (datagram, error)
	// offer sends a datagram with a use-once key for region.
	offer(ctx context.Context, to netip.AddrPort, data, region []byte) (cookie uint64, err error)
	unregister(cookie uint64) error
	// transfer reads or writes the region that request offers, replies with
	// the request's data, and waits for the completion.
	transfer(ctx context.Context, request datagram, write bool, local [][]byte) error
}

type datagram struct {
	from   netip.AddrPort
	data   []byte
	cookie uint64
}

// sameAddr ignores zones, which one stack gives by name and the other by number.
func sameAddr(a, b netip.AddrPort) bool {
	return a.Port() == b.Port() && a.Addr().WithZone("") == b.Addr().WithZone("")
}

type gordsSocket struct {
	*rds.Socket
	buffer []byte
}

func rdsAddr(addr netip.AddrPort) rds.Addr { return rds.Addr{IP: addr.Addr(), Port: addr.Port()} }

func (s *gordsSocket) send(ctx context.Context, to netip.AddrPort, data []byte, wait bool) error {
	m := rds.Message{Addr: rdsAddr(to), Data: data}
	if !wait {
		m.Flags = rds.DontWait
	}
	return s.SendMsg(ctx, &m)
}

func (s *gordsSocket) receive(ctx context.Context) (datagram, error) {
	m := rds.Message{Data: s.buffer}
	err := s.RecvMsg(ctx, &m)
	return datagram{m.Addr.AddrPort(), s.buffer[:m.N], uint64(m.Cookie)}, err
}

func (s *gordsSocket) offer(ctx context.Context, to netip.AddrPort, data, region []byte) (uint64, error) {
	m := rds.Message{
		Addr: rdsAddr(to), Data: data,
		Map: &rds.Region{Data: region, Access: rds.RemoteRead | rds.RemoteWrite, UseOnce: true},
	}
	err := s.SendMsg(ctx, &m)
	return uint64(m.Cookie), err
}

func (s *gordsSocket) unregister(cookie uint64) error { return s.Unregister(rds.Cookie(cookie)) }

func (s *gordsSocket) transfer(ctx context.Context, request datagram, write bool, local [][]byte) error {
	op := rds.RDMA{Op: rds.RemoteRead, Cookie: rds.Cookie(request.cookie), Local: local}
	if write {
		op.Op = rds.RemoteWrite
	}
	err := s.SendMsg(ctx, &rds.Message{Addr: rdsAddr(request.from), Data: request.data, RDMA: &op, Flags: rds.Notify, Token: request.cookie})
	if err != nil {
		return err
	}
	done, err := s.RecvNotification(ctx, 0)
	if err != nil {
		return err
	}
	if done.Token != request.cookie {
		return fmt.Errorf("notification for token %#x, want %#x", done.Token, request.cookie)
	}
	return done.Err
}

type kernelSocket struct {
	*afrds.Socket
	buffer []byte
	early  []datagram // arrived while transfer waited for its completion
}

func (s *kernelSocket) send(ctx context.Context, to netip.AddrPort, data []byte, wait bool) error {
	return s.Send(ctx, &afrds.Message{Addr: to, Data: data, DontWait: !wait})
}

func (s *kernelSocket) receive(ctx context.Context) (datagram, error) {
	if len(s.early) > 0 {
		d := s.early[0]
		s.early = s.early[1:]
		return d, nil
	}
	m := afrds.Message{Data: s.buffer}
	err := s.Recv(ctx, &m)
	if err == nil && m.Kind != afrds.KindDatagram {
		err = fmt.Errorf("unexpected completions %v", m.Completions)
	}
	return datagram{m.Addr, s.buffer[:m.N], uint64(m.Cookie)}, err
}

func (s *kernelSocket) offer(ctx context.Context, to netip.AddrPort, data, region []byte) (uint64, error) {
	m := afrds.Message{Addr: to, Data: data, Map: region, MapFlags: afrds.UseOnce}
	err := s.Send(ctx, &m)
	return uint64(m.Cookie), err
}

func (s *kernelSocket) unregister(cookie uint64) error { return s.FreeMR(afrds.Cookie(cookie), 0) }

func (s *kernelSocket) transfer(ctx context.Context, request datagram, write bool, local [][]byte) error {
	op := afrds.RDMA{Cookie: afrds.Cookie(request.cookie), Local: local, Flags: afrds.Notify | afrds.Fence, Token: request.cookie}
	if write {
		op.Flags |= afrds.Write
	}
	if err := s.Send(ctx, &afrds.Message{Addr: request.from, Data: request.data, RDMA: &op}); err != nil {
		return err
	}
	for {
		m := afrds.Message{Data: s.buffer}
		if err := s.Recv(ctx, &m); err != nil {
			return err
		}
		if m.Kind == afrds.KindDatagram {
			s.early = append(s.early, datagram{m.Addr, bytes.Clone(s.buffer[:m.N]), uint64(m.Cookie)})
			continue
		}
		if want := (afrds.Completion{Token: request.cookie}); len(m.Completions) != 1 || m.Completions[0] != want {
			return fmt.Errorf("completions %v, want %v", m.Completions, want)
		}
		return nil
	}
}
