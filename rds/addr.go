package rds

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"

	"github.com/gords/gords/rds/internal/endpoint"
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
// addresses it takes the first IPv4 one, if there is any.
func ResolveAddr(address string) (Addr, error) {
	addr, err := resolveAddr(address)
	if err != nil {
		return Addr{}, &net.OpError{Op: "resolve", Net: network, Err: err}
	}
	return addr, nil
}

func resolveAddr(address string) (Addr, error) {
	host, portText, err := net.SplitHostPort(address)
	if err != nil {
		return Addr{}, endpoint.Errorf(syscall.EINVAL, "%v; write it like 10.0.0.1:4000 or [::1]:4000", err)
	}
	port, err := strconv.ParseUint(portText, 10, 16)
	if err != nil {
		return Addr{}, endpoint.Errorf(syscall.EINVAL, "port %q is not a number from 0 to 65535", portText)
	}
	ip, err := resolveHost(host)
	return Addr{ip, uint16(port)}, err
}

func resolveHost(host string) (netip.Addr, error) {
	if host == "" {
		return netip.Addr{}, endpoint.Errorf(syscall.EINVAL,
			"no host given, and RDS has no wildcard address; name one, such as 127.0.0.1")
	}
	if ip, err := netip.ParseAddr(host); err == nil {
		return ip.Unmap(), nil
	}
	ips, err := net.DefaultResolver.LookupNetIP(context.Background(), "ip", host)
	if err != nil {
		if _, parseErr := netip.ParseAddrPort(host); parseErr == nil {
			return netip.Addr{}, fmt.Errorf("%w; give the IP address without a port", err)
		}
		return netip.Addr{}, fmt.Errorf("%w; check the name, or give an IP address", err)
	}
	for _, ip := range ips {
		if ip.Unmap().Is4() {
			return ip.Unmap(), nil
		}
	}
	return ips[0], nil
}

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
	return Addr{}, endpoint.Errorf(syscall.EINVAL,
		"destination %v (%[1]T) is not usable; pass an rds.Addr or a *net.UDPAddr with an IP address and a port", addr)
}
