package rds

import (
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"

	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/internal/syserr"
)

const network = "rds"

// Addr is the address of an RDS socket. It is comparable. RDS ports are a
// namespace of their own, apart from those of TCP and UDP.
type Addr struct {
	IP   netip.Addr
	Port uint16
}

// Network returns "rds".
func (Addr) Network() string { return network }

// String returns the form that [ResolveAddr] takes.
func (a Addr) String() string { return a.AddrPort().String() }

// AddrPort returns a as a [netip.AddrPort].
func (a Addr) AddrPort() netip.AddrPort { return netip.AddrPortFrom(a.IP, a.Port) }

func addrFrom(a netip.AddrPort) Addr { return Addr{a.Addr(), a.Port()} }

// ResolveAddr parses "10.0.0.1:4000", "[::1]:4000" or "host:4000". Of a name's
// addresses it takes the first IPv4 one, if there is any. A link-local
// address's zone, as in "[fe80::1%2]:4000", becomes its interface's name.
func ResolveAddr(address string) (Addr, error) {
	addr, err := resolveAddr(address)
	if err != nil {
		return Addr{}, &net.OpError{Op: "resolve", Net: network, Err: err}
	}
	return addr, nil
}

func resolveAddr(address string) (Addr, error) {
	host, portText, err := net.SplitHostPort(strings.TrimSpace(address))
	if err != nil {
		return Addr{}, syserr.Errorf(syscall.EINVAL, "%v; write it like 10.0.0.1:4000 or [::1]:4000", err)
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return Addr{}, syserr.Errorf(syscall.EINVAL, "port %q is not a number from 0 to 65535", portText)
	}
	ip, err := resolveHost(host)
	return Addr{ip, uint16(port)}, err
}

func resolveHost(host string) (netip.Addr, error) { return hostaddr.Resolve(host, netip.Addr{}) }

// toAddr accepts the addresses of this package and those of UDP.
func toAddr(addr net.Addr) (Addr, error) {
	switch addr := addr.(type) {
	case Addr:
		return addr, nil
	case *Addr:
		if addr != nil {
			return *addr, nil
		}
	case *net.UDPAddr:
		if addr != nil && addr.Port == int(uint16(addr.Port)) && addr.IP != nil {
			return addrFrom(addr.AddrPort()), nil
		}
	}
	return Addr{}, syserr.Errorf(syscall.EINVAL,
		"destination %v (%[1]T) is not usable; pass an rds.Addr or a *net.UDPAddr with an IP address and a port", addr)
}
