package tcp

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/hostaddr"
)

// interfaceCheck is how often a link-local listener looks at its interface.
const interfaceCheck = 500 * time.Millisecond

// numberZone returns ip with the present index of its interface as the zone.
func numberZone(ip netip.Addr) (netip.Addr, error) {
	if ip.Zone() == "" {
		return ip, nil
	}
	index, _, err := hostaddr.Interface(ip.Zone())
	return ip.WithZone(strconv.Itoa(int(index))), err
}

// openSocket listens on address, and returns it as [numberZone] spells it.
func openSocket(address netip.AddrPort) (*net.TCPListener, netip.Addr, error) {
	bound, err := numberZone(address.Addr())
	if err != nil {
		return nil, bound, err
	}
	if hostaddr.IsBroadcast(bound) {
		return nil, bound, fmt.Errorf("%w: %v is the broadcast address of its network; choose the host's own, which `ip address` lists after inet",
			syscall.EADDRNOTAVAIL, bound)
	}
	options := net.ListenConfig{KeepAliveConfig: keepAlive}
	options.SetMultipathTCP(false)
	// Such an address cannot be bound otherwise, and will work in a moment.
	if bound.Is6() && hostaddr.StateOf(address.Addr()) == hostaddr.Tentative {
		options.Control = func(_, _ string, raw syscall.RawConn) error {
			return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_FREEBIND, 1) })
		}
	}
	socket, err := options.Listen(context.Background(), "tcp", netip.AddrPortFrom(bound, address.Port()).String())
	if err != nil {
		return nil, bound, explainListen(address, err)
	}
	return socket.(*net.TCPListener), bound, nil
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
		if now, err := numberZone(ip); err == nil && now != bound && hostaddr.StateOf(ip) >= hostaddr.Tentative {
			l.handler.Lost(fmt.Errorf("the interface %s was made anew", ip.Zone()))
			return
		}
	}
}
