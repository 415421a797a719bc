//go:build linux && !gords_portable

// Package afrds is the Linux kernel's own RDS socket, AF_RDS, on Go's poller.
//
// It is the peer that gords is tested and measured against, so sends and
// receives cost one system call and no allocation. Nothing here makes the
// kernel load the rds module.
package afrds

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Socket options and ioctls of linux/rds.h.
const (
	optCancelSentTo = 1
	optGetMR        = 2
	optFreeMR       = 3
	optRecvErr      = 5
	optCongMonitor  = 6
	optTransport    = 8
	ioctlSetTOS     = 0x89E0
)

// ErrNotLoaded reports that the running kernel has no RDS at the moment.
var ErrNotLoaded = fmt.Errorf("the kernel's RDS is not loaded (as root, run modprobe rds_tcp or modprobe rds_rdma): %w",
	unix.EAFNOSUPPORT)

// Loaded reports whether the kernel has RDS now. It reads the list of
// protocols, since opening a socket to find out could load the module.
func Loaded() bool {
	protocols, err := os.ReadFile("/proc/net/protocols")
	return err == nil && bytes.Contains(protocols, []byte("\nRDS "))
}

// ProbeType is a type of socket that rds-run refuses with ESOCKTNOSUPPORT. The kernel
// refuses it with EINVAL, before it would load a module.
const ProbeType = 0x52445300

// Available reports whether this process has AF_RDS now, from the kernel or from rds-run.
func Available() bool {
	if Loaded() {
		return true
	}
	_, err := unix.Socket(unix.AF_RDS, ProbeType, 0)
	return errors.Is(err, unix.ESOCKTNOSUPPORT)
}

// Transport selects what carries a socket's datagrams.
type Transport int

// The choices of transport.
const (
	TransportAuto Transport = iota // RDMA if the address has a device, else TCP
	TransportTCP
	TransportRDMA
)

// Config holds the settings of a socket. The zero value is the kernel's defaults.
type Config struct {
	Transport Transport
	TOS       uint8
	// SendBuffer and ReceiveBuffer are limits in payload bytes.
	SendBuffer, ReceiveBuffer int
	// CongestionMonitor makes Recv report congestion updates.
	CongestionMonitor bool
	// ReportErrors asks for a completion for every dropped RDMA operation.
	ReportErrors bool
}

// Socket is a bound AF_RDS socket. It is safe for concurrent use.
type Socket struct {
	file    *os.File
	raw     syscall.RawConn
	local   netip.AddrPort
	monitor bool
	closed  atomic.Bool

	sending, receiving direction
}

// Listen binds a socket to addr. Port 0 picks a free port.
func Listen(addr netip.AddrPort, cfg Config) (*Socket, error) {
	s, err := listen(addr, cfg)
	if err != nil {
		return nil, fmt.Errorf("bind kernel RDS socket to %v: %w", addr, err)
	}
	return s, nil
}

func listen(addr netip.AddrPort, cfg Config) (*Socket, error) {
	fd, err := open()
	if err != nil {
		return nil, err
	}
	s := &Socket{file: os.NewFile(uintptr(fd), "rds"), monitor: cfg.CongestionMonitor}
	if s.raw, err = s.file.SyscallConn(); err == nil {
		s.sending = newDirection(s.raw.Write, s.file.SetWriteDeadline)
		s.receiving = newDirection(s.raw.Read, s.file.SetReadDeadline)
		err = s.configure(fd, addr, cfg)
	}
	if err != nil {
		s.file.Close()
		return nil, err
	}
	return s, nil
}

func open() (int, error) {
	if !Available() {
		return -1, ErrNotLoaded
	}
	fd, err := unix.Socket(unix.AF_RDS, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return fd, os.NewSyscallError("socket", err)
}

func (s *Socket) configure(fd int, addr netip.AddrPort, cfg Config) error {
	if err := selectTransport(fd, cfg.Transport); err != nil {
		return err
	}
	if err := s.bind(fd, addr); err != nil {
		return err
	}
	if cfg.TOS != 0 {
		tos := cfg.TOS
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), ioctlSetTOS, uintptr(unsafe.Pointer(&tos))); errno != 0 {
			return fmt.Errorf("set type of service %d: %w", tos, errno)
		}
	}
	// The monitor is always on: without it the end of congestion wakes poll
	// but not epoll, and a waiting Send would sleep for ever.
	err := unix.SetsockoptInt(fd, unix.SOL_RDS, optCongMonitor, 1)
	if err == nil && cfg.ReportErrors {
		err = unix.SetsockoptInt(fd, unix.SOL_RDS, optRecvErr, 1)
	}
	if err == nil && cfg.SendBuffer > 0 {
		err = s.SetWriteBuffer(cfg.SendBuffer)
	}
	if err == nil && cfg.ReceiveBuffer > 0 {
		err = s.SetReadBuffer(cfg.ReceiveBuffer)
	}
	return err
}

func selectTransport(fd int, transport Transport) error {
	if transport == TransportAuto {
		return nil
	}
	number, module := 2, "rds_tcp"
	if transport == TransportRDMA {
		number, module = 0, "rds_rdma"
	}
	if err := unix.SetsockoptInt(fd, unix.SOL_RDS, optTransport, number); err != nil {
		return fmt.Errorf("select transport: %w (as root, run modprobe %s)", err, module)
	}
	return nil
}

func (s *Socket) bind(fd int, addr netip.AddrPort) error {
	var name sockaddr
	size, err := name.set(addr)
	if err != nil {
		return err
	}
	_, _, errno := unix.Syscall(unix.SYS_BIND, uintptr(fd), uintptr(unsafe.Pointer(&name)), uintptr(size))
	switch errno {
	case 0:
	case unix.EADDRNOTAVAIL, unix.ENOPROTOOPT:
		return fmt.Errorf("%w (the address must be this host's, with rds_tcp loaded, or rds_rdma and a device)", errno)
	default:
		return errno
	}
	_, _, errno = unix.Syscall(unix.SYS_GETSOCKNAME, uintptr(fd), uintptr(unsafe.Pointer(&name)), uintptr(unsafe.Pointer(&size)))
	if errno != 0 {
		return os.NewSyscallError("getsockname", errno)
	}
	s.local = netip.AddrPortFrom(addr.Addr(), name.get().Port())
	return nil
}

// Addr returns the bound address.
func (s *Socket) Addr() netip.AddrPort { return s.local }

// Close wakes blocked calls. The kernel cancels what is still unacknowledged.
func (s *Socket) Close() error {
	if s.closed.Swap(true) {
		return net.ErrClosed
	}
	err := s.file.Close()
	s.sending.retire()
	s.receiving.retire()
	return err
}

// SetWriteBuffer sets the send limit in payload bytes. Without CAP_NET_ADMIN
// the kernel silently caps it at net.core.wmem_max.
func (s *Socket) SetWriteBuffer(bytes int) error {
	return s.setBuffer(unix.SO_SNDBUFFORCE, unix.SO_SNDBUF, bytes)
}

// SetReadBuffer sets how many queued bytes congest the port. Without
// CAP_NET_ADMIN the kernel silently caps it at net.core.rmem_max.
func (s *Socket) SetReadBuffer(bytes int) error {
	return s.setBuffer(unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, bytes)
}

func (s *Socket) setBuffer(forced, capped, bytes int) error {
	return s.control("set buffer size", func(fd int) error {
		if unix.SetsockoptInt(fd, unix.SOL_SOCKET, forced, bytes) == nil {
			return nil
		}
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, capped, bytes)
	})
}

// CancelSentTo drops this socket's unacknowledged datagrams to addr.
func (s *Socket) CancelSentTo(addr netip.AddrPort) error {
	var name sockaddr
	size, err := name.set(addr)
	if err != nil {
		return err
	}
	return s.setOption("cancel datagrams", optCancelSentTo, unsafe.Pointer(&name), uintptr(size))
}

func (s *Socket) setOption(what string, option uintptr, value unsafe.Pointer, size uintptr) error {
	return s.control(what, func(fd int) error {
		_, _, errno := unix.Syscall6(unix.SYS_SETSOCKOPT, uintptr(fd), unix.SOL_RDS, option, uintptr(value), size, 0)
		if errno != 0 {
			return errno
		}
		return nil
	})
}

func (s *Socket) control(what string, do func(fd int) error) error {
	var err error
	if s.raw.Control(func(fd uintptr) { err = do(int(fd)) }) != nil {
		err = net.ErrClosed
	}
	if err != nil {
		return fmt.Errorf("%s on kernel RDS socket %v: %w", what, s.local, err)
	}
	return nil
}
