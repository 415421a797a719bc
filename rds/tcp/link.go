//go:build linux && !gords_portable

package tcp

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// maxVectors is how many buffers go into one system call.
const maxVectors = 1024

// link is a non-blocking TCP socket that Go's poller does not know of.
type link struct {
	owner         *listener
	fd            int
	reducedMSS    int
	local, remote netip.AddrPort
	reads, writes vectors
	window        receiveWindow
}

// newLink takes the socket out of conn, which it closes.
func (l *listener) newLink(conn *net.TCPConn) (*link, error) {
	defer conn.Close()
	taken := &link{owner: l, local: l.spell(conn.LocalAddr()), remote: l.spell(conn.RemoteAddr())}

	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	var dupErr error
	err = raw.Control(func(fd uintptr) { taken.fd, dupErr = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err = errors.Join(err, os.NewSyscallError("dup", dupErr)); err != nil {
		return nil, err
	}
	return taken, nil
}

func (l *link) Descriptor() int { return l.fd }

func (l *link) Read(bufs [][]byte) (int, error) {
	n, _, errno := l.reads.call(l.fd, unix.SYS_RECVFROM, unix.SYS_RECVMSG, 0, bufs)
	switch {
	case errno == unix.EAGAIN:
		return 0, nil
	case errno != 0:
		return 0, os.NewSyscallError("read", errno)
	case n == 0:
		return 0, io.EOF
	}
	l.window.received(l, n)
	return n, nil
}

func (l *link) Write(bufs [][]byte) (int, error) { return l.write(bufs, 0) }

func (l *link) write(bufs [][]byte, flags uintptr) (int, error) {
	written := 0
	for len(bufs) > 0 {
		n, asked, errno := l.writes.call(l.fd, unix.SYS_SENDTO, unix.SYS_SENDMSG, flags|unix.MSG_NOSIGNAL, bufs)
		written += n
		if errno != 0 && errno != unix.EAGAIN {
			return written, os.NewSyscallError("write", errno)
		}
		if n < asked {
			return written, transport.ErrFull
		}
		bufs = bufs[min(len(bufs), maxVectors):]
	}
	return written, nil
}

func (l *link) Wait(ctx context.Context, write bool) error {
	err := transport.WaitDescriptor(ctx, l.fd, write)
	if err != nil && l.losesLargeSegments() {
		return fmt.Errorf("%w: %w", err, errBlackHole)
	}
	return err
}

// LimitUnsent implements [transport.Limiter].
func (l *link) LimitUnsent(bytes int) {
	_ = unix.SetsockoptInt(l.fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes) // without it, small messages only wait longer
}

func (l *link) Shutdown() { _ = unix.Shutdown(l.fd, unix.SHUT_WR) } // if it fails, Read says why

// Seal implements [transport.Sealer]. Linux answers data that comes later with a reset.
func (l *link) Seal() { _ = unix.Shutdown(l.fd, unix.SHUT_RDWR) } // it fails if the stream has ended

func (l *link) Close() error {
	if l.losesLargeSegments() {
		l.owner.holes.mark(l.Peer())
		l.owner.handler.Count("tcp_mtu_black_hole", 1)
	}
	// A child process may hold the descriptor between its fork and exec, which
	// would keep the stream open.
	_ = unix.Shutdown(l.fd, unix.SHUT_WR)
	return unix.Close(l.fd)
}

func (l *link) State() transport.LinkState {
	var state transport.LinkState
	state.LocalPort, state.RemotePort, state.ReducedMSS = l.local.Port(), l.remote.Port(), l.reducedMSS
	if bytes, err := unix.IoctlGetInt(l.fd, unix.SIOCOUTQ); err == nil {
		state.Unconfirmed, state.Measured = bytes, true
	}
	return state
}

// beginsWithTLS waits for the first byte of the stream, and leaves it there.
func (l *link) beginsWithTLS(ctx context.Context) (bool, error) {
	for {
		var first [1]byte
		n, _, err := unix.Recvfrom(l.fd, first[:], unix.MSG_PEEK)
		switch {
		case errors.Is(err, unix.EAGAIN):
			if err := l.Wait(ctx, false); err != nil {
				return false, err
			}
		case err != nil:
			return false, os.NewSyscallError("read", err)
		case n == 0:
			return false, io.EOF
		default:
			return first[0] == wire.TLSHandshake, nil
		}
	}
}

// losesLargeSegments reports whether the stream keeps resending, and has never
// had a segment of full size acknowledged.
func (l *link) losesLargeSegments() bool {
	info, err := unix.GetsockoptTCPInfo(l.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	return err == nil && info.Retransmits >= 2 && info.Snd_mss > reducedMSS &&
		info.Bytes_acked <= uint64(info.Snd_mss) && l.State().Unconfirmed > reducedMSS
}

// vectors is the reusable argument of one direction's system calls.
type vectors struct {
	iovecs []unix.Iovec
	msg    unix.Msghdr
}

// call moves up to maxVectors buffers with the system call for one buffer or
// that for many, and returns how many bytes moved out of how many. The socket
// never blocks, so the scheduler need not hear of the call. Package syscall makes it
// with one stack frame less than unix, and each return after a system call is slow.
func (v *vectors) call(fd int, one, many, flags uintptr, bufs [][]byte) (moved, asked int, errno unix.Errno) {
	var n uintptr
	if len(bufs) == 1 {
		asked = len(bufs[0])
		n, _, errno = syscall.RawSyscall6(one, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(bufs[0]))),
			uintptr(asked), flags, 0, 0)
	} else {
		v.iovecs = v.iovecs[:0]
		for _, buf := range bufs[:min(len(bufs), maxVectors)] {
			v.iovecs = append(v.iovecs, unix.Iovec{Base: unsafe.SliceData(buf), Len: uint64(len(buf))})
			asked += len(buf)
		}
		v.msg = unix.Msghdr{Iov: unsafe.SliceData(v.iovecs), Iovlen: uint64(len(v.iovecs))}
		n, _, errno = syscall.RawSyscall(many, uintptr(fd), uintptr(unsafe.Pointer(&v.msg)), flags)
		clear(v.iovecs)
	}
	if errno != 0 {
		return 0, asked, errno
	}
	return int(n), asked, 0
}
