//go:build !linux || gords_portable

package tcp

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/syserr"
)

// probePatience is ample for a connection within the host. Windows takes seconds to refuse one.
const probePatience = 100 * time.Millisecond

type linkShared struct{}

func (linkShared) release() {}

func prepareDial(uintptr, int) int { return 0 }

// listenAt listens on address, whose IP address bound spells with a numbered zone.
func listenAt(options net.ListenConfig, address netip.AddrPort, bound netip.Addr) (net.Listener, error) {
	place := netip.AddrPortFrom(bound, address.Port())
	if place.Port() != 0 && overlapsListener(place) {
		return nil, syscall.EADDRINUSE
	}
	return options.Listen(context.Background(), "tcp", place.String()) // net takes :: for both families, or IPv4 if that is all
}

// overlapsListener finds what only Linux refuses. Other systems let a wildcard and one
// address listen on the same port, and the second node would take links of the first.
func overlapsListener(place netip.AddrPort) bool {
	if !place.Addr().IsUnspecified() {
		dialer := net.Dialer{Timeout: probePatience}
		// From its own address, the probe fails at once unless that is this host's.
		conn, err := dialer.DialTCP(context.Background(), "tcp", netip.AddrPortFrom(place.Addr(), 0), place)
		if err == nil {
			conn.Close()
		}
		return err == nil
	}
	locals, _ := hostaddr.List() // without them, it is left to the system
	for _, local := range locals {
		socket, err := net.Listen("tcp", netip.AddrPortFrom(local.IP, place.Port()).String())
		if err == nil {
			socket.Close()
		} else if errors.Is(syserr.Normalize(err), syscall.EADDRINUSE) {
			return true
		}
	}
	return false
}
