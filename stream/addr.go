package stream

import (
	"cmp"
	"crypto/x509"
	"math/rand/v2"
	"net"
	"net/netip"

	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/rds"
)

// Servers tell their connections apart by the remote address, and many streams come from
// one socket. So the side that accepts gives each a port, which both ends then show as
// that of the side that dialled. It is the socket's own, unless another stream has that.

// takePort is called with mu held. Where nearly all are taken, streams share one.
func (e *Endpoint) takePort(remote netip.AddrPort) uint16 {
	const firstFree, tries = 1024, 64
	for i := 0; i < tries && e.ports[remote] > 0; i++ {
		remote = netip.AddrPortFrom(remote.Addr(), uint16(firstFree+rand.IntN(1<<16-firstFree)))
	}
	e.ports[remote]++
	return remote.Port()
}

func (c *conn) freePort() {
	if !c.accepted {
		return
	}
	e, remote := c.endpoint, c.remote().AddrPort()
	e.mu.Lock()
	defer e.mu.Unlock()
	e.ports[remote]--
	if e.ports[remote] == 0 {
		delete(e.ports, remote)
	}
}

func (c *conn) local() rds.Addr {
	addr := c.endpoint.Addr()
	if c.accepted {
		return addr
	}
	if addr.IP.IsUnspecified() {
		source, _ := hostaddr.Source(c.session.Remote().IP)
		addr.IP = cmp.Or(source, addr.IP)
	}
	return rds.Addr{IP: addr.IP, Port: cmp.Or(uint16(c.port.Load()), addr.Port)}
}

func (c *conn) remote() rds.Addr {
	if c.accepted {
		return rds.Addr{IP: c.session.Remote().IP, Port: uint16(c.port.Load())}
	}
	return c.session.Remote()
}

func (c *conn) LocalAddr() net.Addr  { return c.local() }
func (c *conn) RemoteAddr() net.Addr { return c.remote() }

// Certificate returns the verified certificate of the node that dialled an accepted
// stream. It is nil without TLS, for a stream from the listener's own node, and for any
// other connection. Do not change it.
func Certificate(c net.Conn) *x509.Certificate {
	if wrapped, ok := c.(tcpConn); ok {
		c = wrapped.conn
	}
	if c, ok := c.(*conn); ok && c.accepted {
		return c.session.Certificate()
	}
	return nil
}

// TCPConn returns a stream whose addresses are of type [*net.TCPAddr], for programs
// that insist on that. Any other connection is returned as it is.
func TCPConn(c net.Conn) net.Conn {
	if c, ok := c.(*conn); ok {
		return tcpConn{c}
	}
	return c
}

// TCPListener is [TCPConn] for a listener and the streams that it accepts.
func TCPListener(l net.Listener) net.Listener {
	if l, ok := l.(*listener); ok {
		return tcpListener{l}
	}
	return l
}

type tcpConn struct{ *conn }

func (c tcpConn) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(c.local().AddrPort()) }
func (c tcpConn) RemoteAddr() net.Addr { return net.TCPAddrFromAddrPort(c.remote().AddrPort()) }

type tcpListener struct{ *listener }

func (l tcpListener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.endpoint.Addr().AddrPort()) }

func (l tcpListener) Accept() (net.Conn, error) {
	c, err := l.listener.Accept()
	return TCPConn(c), err
}
