//go:build linux && !gords_portable && cgo

package verbs

import (
	"encoding/binary"
	"fmt"
	"net"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"
)

// sockaddr is a struct sockaddr_storage.
type sockaddr [128]byte

func encodeSockaddr(address netip.AddrPort) (*sockaddr, error) {
	s, ip := new(sockaddr), address.Addr()
	binary.BigEndian.PutUint16(s[2:], address.Port())
	if ip.Is4() {
		binary.NativeEndian.PutUint16(s[:], unix.AF_INET)
		copy(s[4:], ip.AsSlice())
		return s, nil
	}
	binary.NativeEndian.PutUint16(s[:], unix.AF_INET6)
	copy(s[8:], ip.AsSlice())
	if ip.Zone() == "" {
		return s, nil
	}
	index, err := strconv.Atoi(ip.Zone())
	if err != nil {
		zone, err := net.InterfaceByName(ip.Zone())
		if err != nil {
			return nil, fmt.Errorf("zone of %v: %w", ip, err)
		}
		index = zone.Index
	}
	binary.NativeEndian.PutUint32(s[24:], uint32(index))
	return s, nil
}

// decode gives a link-local address the zone of the device's own address.
func (s *sockaddr) decode(zone string) netip.AddrPort {
	port := binary.BigEndian.Uint16(s[2:])
	if binary.NativeEndian.Uint16(s[:]) == unix.AF_INET {
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(s[4:])), port)
	}
	ip := netip.AddrFrom16([16]byte(s[8:])).Unmap()
	if ip.IsLinkLocalUnicast() {
		ip = ip.WithZone(zone)
	}
	return netip.AddrPortFrom(ip, port)
}
