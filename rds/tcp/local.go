package tcp

import (
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/gords/gords/internal/hostaddr"
)

// interfaceCheck is how often a link-local listener looks at its interface.
const interfaceCheck = 500 * time.Millisecond

// openSocket listens on address, and returns it as [hostaddr.NumberZone] spells it.
func openSocket(address netip.AddrPort) (*net.TCPListener, netip.Addr, error) {
	bound, err := hostaddr.NumberZone(address.Addr())
	if err != nil {
		return nil, bound, err
	}
	if hostaddr.IsBroadcast(bound) {
		return nil, bound, fmt.Errorf("%w: %v is the broadcast address of its network; choose the host's own, which `ip address` lists after inet",
			syscall.EADDRNOTAVAIL, bound)
	}
	options := net.ListenConfig{KeepAliveConfig: keepAlive}
	options.SetMultipathTCP(false)
	socket, err := listenAt(options, address, bound)
	if err != nil {
		return nil, bound, explainListen(address, err)
	}
	return socket.(*net.TCPListener), bound, nil
}

// FreePort returns a port on which nothing listened at ip a moment ago.
func FreePort(ip netip.Addr) (uint16, error) {
	socket, _, err := openSocket(netip.AddrPortFrom(ip, 0))
	if err != nil {
		return 0, err
	}
	return socket.Addr().(*net.TCPAddr).AddrPort().Port(), socket.Close()
}

// watchInterface tells the engine when a link-local address is back on a new
// interface of the same name, since sockets stay bound to the old one's index.
func (l *listener) watchInterface(bound netip.Addr) {
	ip := l.config.Addr
	for tick := time.Tick(interfaceCheck); ; {
		select {
		case <-l.closing:
			return
		case <-tick:
		}
		if now, err := hostaddr.NumberZone(ip); err == nil && now != bound && hostaddr.StateOf(ip) >= hostaddr.Tentative {
			l.handler.Lost(fmt.Errorf("the interface %s was made anew", ip.Zone()))
			return
		}
	}
}

// spell returns one end of a stream in the form that the node knows it by.
func (l *listener) spell(end net.Addr) netip.AddrPort {
	known, _ := end.(*net.TCPAddr) // macOS may not know, if the stream has been reset
	address := known.AddrPort()
	ip := address.Addr().Unmap()
	if zone := l.config.Addr.Zone(); zone != "" && ip.IsLinkLocalUnicast() {
		return netip.AddrPortFrom(ip.WithZone(zone), address.Port())
	}
	return netip.AddrPortFrom(hostaddr.Canonical(ip), address.Port())
}

func (l *link) Peer() netip.Addr      { return l.remote.Addr() }
func (l *link) Local() netip.AddrPort { return l.local }
