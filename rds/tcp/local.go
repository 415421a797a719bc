package tcp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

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
	// Such an address cannot be bound otherwise, and will work in a moment.
	if bound.Is6() && hostaddr.StateOf(address.Addr()) == hostaddr.Tentative {
		options.Control = func(_, _ string, raw syscall.RawConn) error {
			return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_FREEBIND, 1) })
		}
	}
	var socket net.Listener
	if bound.IsUnspecified() {
		socket, err = listenEverywhere(options, address.Port())
	} else {
		socket, err = options.Listen(context.Background(), "tcp", netip.AddrPortFrom(bound, address.Port()).String())
	}
	if err != nil {
		return nil, bound, explainListen(address, err)
	}
	return socket.(*net.TCPListener), bound, nil
}

// listenEverywhere serves both families. Left to itself, package net would settle for
// IPv4 whenever loopback is down, as it is in a new network namespace.
func listenEverywhere(options net.ListenConfig, port uint16) (net.Listener, error) {
	dual := options
	dual.Control = func(_, _ string, raw syscall.RawConn) error {
		var optionErr error
		err := raw.Control(func(fd uintptr) { optionErr = unix.SetsockoptInt(int(fd), unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0) })
		return errors.Join(err, optionErr)
	}
	socket, err := dual.Listen(context.Background(), "tcp6", fmt.Sprint(":", port))
	if errors.Is(err, unix.EAFNOSUPPORT) { // the kernel has no IPv6
		return options.Listen(context.Background(), "tcp4", fmt.Sprint(":", port))
	}
	return socket, err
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
