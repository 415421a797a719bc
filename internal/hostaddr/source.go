package hostaddr

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"syscall"

	"github.com/gords/gords/internal/syserr"
)

// Wildcard stands for all addresses of this host, of both families.
var Wildcard = netip.IPv6Unspecified()

// Source returns the address from which this host's routes reach ip.
func Source(ip netip.Addr) (netip.Addr, error) {
	source, err := route(netip.Addr{}, ip)
	if errno, ok := errors.AsType[syscall.Errno](syserr.Normalize(err)); ok {
		return source, fmt.Errorf("%w: this host cannot send to %v; check the address, and `ip route get %v`", errno, ip, ip.WithZone(""))
	}
	return source, err
}

// IsOwn reports whether ip is an address of this host. A bind alone would not
// tell, where ip_nonlocal_bind is set.
func IsOwn(ip netip.Addr) bool {
	from := netip.Addr{}
	if ip.Is4() { // the route to a secondary address has the primary one as its source
		from = ip
	}
	source, err := route(from, ip)
	return err == nil && source == ip
}

// route connects a UDP socket, which sends nothing, and returns its own address.
func route(from, to netip.Addr) (netip.Addr, error) {
	const discardPort = 9
	var local *net.UDPAddr
	if from.IsValid() {
		local = net.UDPAddrFromAddrPort(netip.AddrPortFrom(from, 0))
	}
	numbered, err := NumberZone(to)
	if err != nil {
		return netip.Addr{}, err
	}
	conn, err := net.DialUDP("udp", local, net.UDPAddrFromAddrPort(netip.AddrPortFrom(numbered, discardPort)))
	if err != nil {
		return netip.Addr{}, err
	}
	defer conn.Close()
	source := conn.LocalAddr().(*net.UDPAddr).AddrPort().Addr().Unmap()
	if source.IsLinkLocalUnicast() && to.Zone() != "" {
		return source.WithZone(to.Zone()), nil
	}
	return Canonical(source), nil
}

// NumberZone returns ip with the present index of its interface as the zone.
func NumberZone(ip netip.Addr) (netip.Addr, error) {
	if ip.Zone() == "" {
		return ip, nil
	}
	index, _, err := Interface(ip.Zone())
	return ip.WithZone(strconv.Itoa(int(index))), err
}

// State is how far an IPv6 address of this host can be used.
type State int

const (
	Absent State = iota
	// Duplicate means that another host on the link has the address.
	Duplicate
	// Tentative means that the kernel has yet to rule that out, as it does while
	// the interface has no carrier and for a second or two afterwards.
	Tentative
	Usable
)

// Local is an address of this host.
type Local struct {
	IP        netip.Addr // with no zone
	Interface int
	// Up means that it can be used, and that its interface has a carrier.
	Up bool
	// Temporary is set for IPv6's privacy addresses, which come and go by design.
	Temporary bool
}
