// Package hostaddr turns a host, as people write it, into the one form of its IP
// address by which nodes know each other, and tells the state of local addresses.
package hostaddr

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"syscall"

	"github.com/gords/gords/internal/syserr"
)

// Resolve returns the address of a host. Of a name's addresses it prefers IPv4.
func Resolve(host string) (netip.Addr, error) {
	ips, err := Lookup(host)
	if err != nil {
		return netip.Addr{}, err
	}
	return Pick(ips, netip.Addr{}), nil
}

// Pick chooses among a name's addresses. It prefers the first of the family of like,
// or IPv4 if like is the zero value.
func Pick(ips []netip.Addr, like netip.Addr) netip.Addr {
	return ips[max(0, slices.IndexFunc(ips, func(ip netip.Addr) bool { return ip.Is6() == like.Is6() }))]
}

// Lookup returns the addresses of a name, or the one that host spells. There is
// at least one, and each is [Canonical].
func Lookup(host string) ([]netip.Addr, error) { return LookupContext(context.Background(), host) }

// LookupContext is [Lookup], which ends with ctx.
func LookupContext(ctx context.Context, host string) ([]netip.Addr, error) {
	host = strings.TrimSpace(host)
	if ip, ok := Parse(host); ok {
		return []netip.Addr{ip}, nil
	}
	if advice := misspelling(host); advice != "" {
		return nil, syserr.New(syscall.EINVAL, advice)
	}
	ips, err := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	if err != nil {
		return nil, fmt.Errorf("%w; check the name, or give an IP address", err)
	}
	for i, ip := range ips {
		ips[i] = Canonical(ip)
	}
	return ips, nil
}

// Parse reads an IP address, which may be in brackets, and makes it [Canonical].
func Parse(text string) (ip netip.Addr, ok bool) {
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		text = text[1 : len(text)-1]
	}
	ip, err := netip.ParseAddr(text)
	return Canonical(ip), err == nil && !strings.Contains(ip.Zone(), "/")
}

func misspelling(host string) string {
	_, portErr := netip.ParseAddrPort(host)
	switch {
	case host == "":
		return "no host given; name one, such as 127.0.0.1"
	case strings.Contains(host, "/"):
		return fmt.Sprintf("%q is not one host; give the IP address without a prefix length", host)
	case portErr == nil || strings.Count(host, ":") == 1:
		return fmt.Sprintf("%q has a port; give the IP address or host name without a port", host)
	case strings.ContainsAny(host, ", \t"):
		return fmt.Sprintf("%q is not one host; give one address at a time", host)
	case strings.Contains(host, ":"):
		return fmt.Sprintf("%q is no IPv6 address; write it like fd00::1 or fe80::1%%eth0", host)
	case strings.Trim(host, "0123456789.") == "":
		// Resolvers disagree on 010.0.0.1 and 10.1.
		return fmt.Sprintf("%q is no IPv4 address; write four numbers up to 255, without leading zeros", host)
	}
	return ""
}

// Canonical removes an IPv4 mapping and a zone that means nothing, and names the
// zone of a link-local address by its interface's present, primary name.
func Canonical(ip netip.Addr) netip.Addr {
	if ip = ip.Unmap(); ip.Zone() == "" || !ip.IsLinkLocalUnicast() {
		return ip.WithZone("")
	}
	if _, name, err := Interface(ip.Zone()); err == nil {
		return ip.WithZone(name)
	}
	return ip
}
