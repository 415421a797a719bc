//go:build linux && !gords_portable

package tcp

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/hostaddr"
)

// linkShared is what the links of a node have in common.
type linkShared struct {
	spare  sparePipe
	incast incast
}

func (s *linkShared) release() { s.spare.close() }

// listenAt listens on address, whose IP address bound spells with a numbered zone.
func listenAt(options net.ListenConfig, address netip.AddrPort, bound netip.Addr) (net.Listener, error) {
	// Such an address cannot be bound otherwise, and will work in a moment.
	if bound.Is6() && hostaddr.StateOf(address.Addr()) == hostaddr.Tentative {
		options.Control = func(_, _ string, raw syscall.RawConn) error {
			return raw.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_FREEBIND, 1) })
		}
	}
	if bound.IsUnspecified() {
		return listenEverywhere(options, address.Port())
	}
	return options.Listen(context.Background(), "tcp", netip.AddrPortFrom(bound, address.Port()).String())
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

// prepareDial asks for segments of mss bytes, unless that is 0, and returns what it got.
func prepareDial(fd uintptr, mss int) int {
	// Streams to different peers may then share a source port, which binding
	// the source address would otherwise prevent.
	_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
	if mss == 0 {
		return 0
	}
	if err := unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_MAXSEG, mss); err != nil {
		return 0
	}
	return mss
}
