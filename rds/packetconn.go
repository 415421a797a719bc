package rds

import (
	"context"
	"net"
	"net/netip"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/syserr"
)

// ReadFrom takes the next datagram and returns its source, an [Addr]. If p is
// too short, it returns the part that fits and an error that matches EMSGSIZE.
func (s *Socket) ReadFrom(p []byte) (int, net.Addr, error) {
	n, from, err := s.read(p)
	if !from.IP.IsValid() {
		return n, nil, err
	}
	return n, s.box(from), err
}

// Read is [Socket.ReadFrom] without the source.
func (s *Socket) Read(p []byte) (int, error) {
	n, _, err := s.read(p)
	return n, err
}

func (s *Socket) read(p []byte) (int, Addr, error) {
	source, node, size := s.port.RecvPlain(p)
	if size < 0 {
		r, err := s.port.Recv(context.Background(), endpoint.Payload{Data: p}, 0)
		if err != nil {
			return 0, Addr{}, s.fail("read", Addr{}, err)
		}
		source, node, size = r.From.AddrPort(), r.From.ID, r.Size
	}
	if size > len(p) {
		from := Addr{source.Addr(), source.Port(), node}
		return len(p), from, s.fail("read", from, syserr.Errorf(syscall.EMSGSIZE,
			"a datagram of %d bytes was cut to %d; read into a larger buffer, or measure first with Peek", size, len(p)))
	}
	return size, Addr{source.Addr(), source.Port(), node}, nil
}

// WriteTo sends p as one datagram, as [Socket.SendMsg] does. The address is an
// [Addr] or a [*net.UDPAddr].
func (s *Socket) WriteTo(p []byte, addr net.Addr) (int, error) {
	to, err := toAddr(addr)
	if err != nil {
		return 0, s.fail("write", Addr{}, err)
	}
	return s.write(p, to)
}

// Write sends p as one datagram to the connected peer.
func (s *Socket) Write(p []byte) (int, error) { return s.write(p, Addr{}) }

func (s *Socket) write(p []byte, to Addr) (int, error) {
	sent := s.port.SendPlain(netip.AddrPortFrom(to.IP, to.Port), to.Node, p)
	if sent {
		return len(p), nil
	}
	out := endpoint.Outgoing{Payload: endpoint.Payload{Data: p}, To: to.socket()}
	if err := s.port.Send(context.Background(), out); err != nil {
		return 0, s.fail("write", to, err)
	}
	return len(p), nil
}

const sourceSlots = 256

// boxedAddr is an address and the interface value that holds it.
type boxedAddr struct {
	addr  Addr
	boxed net.Addr
}

// box converts addr to an interface without allocating, if it was seen lately.
func (s *Socket) box(addr Addr) net.Addr {
	ip := addr.IP.As16()
	slot := &s.sources[(int(ip[15])+7*int(ip[14])+31*int(addr.Port))%sourceSlots]
	known := slot.Load()
	if known == nil || known.addr != addr {
		known = &boxedAddr{addr, addr}
		slot.Store(known)
	}
	return known.boxed
}
