//go:build linux && !gords_portable

package afrds

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"
)

// sockaddr holds a sockaddr_in or a sockaddr_in6.
type sockaddr [unix.SizeofSockaddrInet6]byte

// set stores addr and returns the length that the kernel expects for it.
func (sa *sockaddr) set(addr netip.AddrPort) (size uint32, err error) {
	*sa = sockaddr{}
	binary.BigEndian.PutUint16(sa[2:], addr.Port())
	ip := addr.Addr().Unmap()
	switch {
	case ip.Is4():
		binary.NativeEndian.PutUint16(sa[0:], unix.AF_INET)
		*(*[4]byte)(sa[4:]) = ip.As4()
		return unix.SizeofSockaddrInet4, nil
	case ip.Is6():
		scope, err := scopeID(ip.Zone())
		binary.NativeEndian.PutUint16(sa[0:], unix.AF_INET6)
		*(*[16]byte)(sa[8:]) = ip.As16()
		binary.NativeEndian.PutUint32(sa[24:], scope)
		return unix.SizeofSockaddrInet6, err
	}
	return 0, fmt.Errorf("no IP address given: %w", unix.EDESTADDRREQ)
}

// get returns the stored address. A zone comes back as an interface number.
func (sa *sockaddr) get() netip.AddrPort {
	port := binary.BigEndian.Uint16(sa[2:])
	if binary.NativeEndian.Uint16(sa[0:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sa[4:])), port)
	}
	ip := netip.AddrFrom16([16]byte(sa[8:]))
	if scope := binary.NativeEndian.Uint32(sa[24:]); scope != 0 {
		ip = ip.WithZone(strconv.FormatUint(uint64(scope), 10))
	}
	return netip.AddrPortFrom(ip, port)
}

func scopeID(zone string) (uint32, error) {
	if zone == "" {
		return 0, nil
	}
	if index, err := strconv.ParseUint(zone, 10, 32); err == nil {
		return uint32(index), nil
	}
	link, err := net.InterfaceByName(zone)
	if err != nil {
		return 0, fmt.Errorf("zone %q: %w", zone, err)
	}
	return uint32(link.Index), nil
}
