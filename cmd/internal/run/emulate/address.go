//go:build linux && !gords_portable

package emulate

import (
	"cmp"
	"encoding/binary"
	"errors"
	"net/netip"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/hostaddr"
	"github.com/gords/gords/rds"
)

// maxName is the size of struct sockaddr_storage.
const maxName = 128

// addressErrors are the errnos for unusable addresses, which differ by call.
type addressErrors struct{ family, wildcard, notUnicast6 unix.Errno }

var (
	usualErrors   = addressErrors{unix.EINVAL, unix.EINVAL, unix.EINVAL}
	connectErrors = addressErrors{unix.EAFNOSUPPORT, unix.EDESTADDRREQ, unix.EPROTOTYPE}
)

// parseAddress reads a sockaddr_in or a sockaddr_in6 that names one host.
func parseAddress(name []byte, errs addressErrors) (a rds.Addr, err error) {
	if len(name) < 2 {
		return a, unix.EINVAL
	}
	switch family := native.Uint16(name); {
	case family == unix.AF_INET && len(name) >= unix.SizeofSockaddrInet4:
		a.IP = netip.AddrFrom4([4]byte(name[4:]))
	case family == unix.AF_INET6 && len(name) >= unix.SizeofSockaddrInet6:
		a.IP, errs.wildcard = netip.AddrFrom16([16]byte(name[8:])).Unmap(), errs.notUnicast6
	case family == unix.AF_INET || family == unix.AF_INET6:
		return a, unix.EINVAL
	default:
		return a, errs.family
	}
	a.Port = binary.BigEndian.Uint16(name[2:])
	switch {
	case a.IP.IsUnspecified():
		return a, errs.wildcard
	case a.IP.IsMulticast() || a.IP == netip.AddrFrom4([4]byte{255, 255, 255, 255}):
		if native.Uint16(name) == unix.AF_INET6 {
			return a, errs.notUnicast6
		}
		return a, unix.EINVAL
	case a.IP.Is6() && a.IP.IsLinkLocalUnicast():
		scope := native.Uint32(name[24:])
		if scope == 0 {
			return a, unix.EINVAL
		}
		a.IP = hostaddr.Canonical(a.IP.WithZone(strconv.FormatUint(uint64(scope), 10)))
	}
	return a, nil
}

// appendAddress is the reverse of parseAddress. The zero Addr is AF_UNSPEC.
func appendAddress(b []byte, a rds.Addr) []byte {
	var name [unix.SizeofSockaddrInet6]byte
	binary.BigEndian.PutUint16(name[2:], a.Port)
	switch {
	case a.IP.Is4():
		native.PutUint16(name[:], unix.AF_INET)
		*(*[4]byte)(name[4:]) = a.IP.As4()
	case a.IP.Is6():
		native.PutUint16(name[:], unix.AF_INET6)
		*(*[16]byte)(name[8:]) = a.IP.As16()
		if zone := a.IP.Zone(); zone != "" {
			scope, _, _ := hostaddr.Interface(zone) // 0 if the interface has gone
			native.PutUint32(name[24:], scope)
		}
		return append(b, name[:]...)
	}
	return append(b, name[:unix.SizeofSockaddrInet4]...)
}

// address reads an address that is given by pointer and length.
func (c *call) address(pointer uint64, size int, errs addressErrors) (rds.Addr, error) {
	if size < 0 || size > maxName {
		return rds.Addr{}, unix.EINVAL
	}
	name, err := c.argument(pointer, size)
	if err != nil {
		return rds.Addr{}, err
	}
	return parseAddress(name, errs)
}

func (s *socket) bind(c *call) (int, error) {
	local, err := c.address(c.Arg(1), c.Int(2), usualErrors)
	if err != nil {
		return 0, err
	}
	if s.port != nil || otherLink(local, s.peer) {
		return 0, unix.EINVAL
	}
	caller, err := c.Identity()
	if err = cmp.Or(c.Check(), err); err != nil {
		return 0, err
	}
	e := s.emulator
	if local.Port != 0 { // the program's close does not wait for its port
		e.awaitClosed(func(other *socket) bool { return other.localAddr() == local })
	}
	port, err := e.nodes.listen(local, caller, s.network)
	if unserved, ok := errors.AsType[unservedError](err); ok {
		e.remark(e.log.Warn, unserved.Error())
	}
	if err != nil {
		return 0, err
	}
	_ = port.SetOwner(caller.PID) // if the node has gone, the next call tells
	if err := cmp.Or(port.SetCongestionMonitor(true), s.apply(port)); err != nil {
		port.Close()
		return 0, err
	}
	s.port = port
	s.local.Store(new(port.Addr()))
	s.startReceiving()
	return 0, nil
}

// otherLink reports whether two link-local addresses cannot reach each other.
func otherLink(a, b rds.Addr) bool {
	return a.IP.Zone() != "" && b.IP.Zone() != "" && a.IP.Zone() != b.IP.Zone()
}

// localAddr needs no lock. It is the zero value before bind.
func (s *socket) localAddr() rds.Addr {
	if local := s.local.Load(); local != nil {
		return *local
	}
	return rds.Addr{}
}

// connect does not connect the port, which would then refuse other sources.
func (s *socket) connect(c *call) (int, error) {
	peer, err := c.address(c.Arg(1), c.Int(2), connectErrors)
	if err != nil {
		return 0, err
	}
	if otherLink(s.localAddr(), peer) {
		return 0, unix.EINVAL
	}
	s.peer = peer
	s.revokeApprovals()
	return 0, nil
}

func (s *socket) getsockname(c *call) (int, error) {
	local := s.localAddr()
	switch {
	case s.port == nil && s.peer.IP.Is4():
		local.IP = netip.IPv4Unspecified()
	case s.port == nil && s.peer.IP.Is6():
		local.IP = netip.IPv6Unspecified()
	}
	return 0, c.storeName(c.Arg(1), c.Arg(2), appendAddress(nil, local))
}

func (s *socket) getpeername(c *call) (int, error) {
	if !s.peer.IP.IsValid() {
		return 0, unix.ENOTCONN
	}
	return 0, c.storeName(c.Arg(1), c.Arg(2), appendAddress(nil, s.peer))
}

// storeName stores as much of a name as there is room for, and its whole length.
func (c *call) storeName(pointer, lengthPointer uint64, name []byte) error {
	room, err := c.length(lengthPointer)
	if err != nil {
		return err
	}
	if err := c.store(pointer, name[:min(room, len(name))]); err != nil {
		return err
	}
	return c.storeInt(lengthPointer, len(name))
}
