//go:build linux && !gords_portable

package emulate

import (
	"crypto/rand"
	"errors"
	"math"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/preload"
	"github.com/gords/gords/cmd/internal/run/seccomp"
)

const (
	firstReserved, lastReserved = preload.FirstReserved, preload.LastReserved
	// A program that has this one open could be given a reserved number by the
	// kernel while we choose it too.
	crowded = firstReserved - 32
)

// A descriptor starts with this many ballasts. With fewer than the least, even the
// smallest send buffer could leave it writable.
const firstBallasts, leastBallasts = 8, 3

// descriptor is a Unix socket pair, of which the program has one end.
//
// That end is shut down for writing, so a send that is not trapped fails. It is
// readable while a token is in its queue. It is writable while the ballasts, which
// were sent from it at the start, take at most a quarter of its send buffer.
type descriptor struct {
	own int
	// inode and mark are those of the program's end.
	inode uint64
	mark  seccomp.Mark
	// exposed means that the program may have it under a number whose reads are
	// not trapped. The tokens are then the datagrams themselves.
	exposed bool
	// wakes means that the library wakes our end, which is always readable.
	wakes bool

	ballasts   int
	unwritable bool
}

// newDescriptor returns the program's end too, for the caller to close.
func newDescriptor(nonblocking bool) (d descriptor, theirs int, err error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return d, -1, err
	}
	for ; d.ballasts < firstBallasts && err == nil; d.ballasts++ {
		err = sendNow(ends[1], []byte{0})
	}
	err = errors.Join(err, unix.Bind(ends[0], &unix.SockaddrUnix{Name: "@" + preload.NamePrefix + rand.Text()[:preload.IDSize]}))
	var stat unix.Stat_t
	err = errors.Join(err, unix.Shutdown(ends[1], unix.SHUT_WR), unix.Fstat(ends[1], &stat), unix.SetNonblock(ends[1], nonblocking))
	if err == nil {
		d.mark, err = seccomp.NewMark(ends[1])
	}
	if err != nil {
		unix.Close(ends[0])
		unix.Close(ends[1])
		return d, -1, err
	}
	d.own, d.inode = ends[0], stat.Ino
	return d, ends[1], nil
}

// watch has epoll report the last close, the library's wake-ups and, once exposed, reads.
func (d *descriptor) watch(epoll, operation int) error {
	event := unix.EpollEvent{Events: unix.EPOLLET, Fd: int32(d.inode), Pad: int32(d.inode >> 32)}
	if d.exposed {
		event.Events |= unix.EPOLLOUT
	}
	if d.wakes {
		event.Events |= unix.EPOLLIN
	}
	return unix.EpollCtl(epoll, operation, d.own, &event)
}

func inodeOf(event unix.EpollEvent) uint64 {
	return uint64(uint32(event.Fd)) | uint64(uint32(event.Pad))<<32
}

func (d *descriptor) expose(epoll int) {
	d.exposed = true
	if err := unix.SetsockoptInt(d.own, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, math.MaxInt32); err != nil {
		_ = unix.SetsockoptInt(d.own, unix.SOL_SOCKET, unix.SO_SNDBUF, math.MaxInt32) // the kernel caps it at wmem_max
	}
	_ = d.watch(epoll, unix.EPOLL_CTL_MOD) // cannot fail on an open socket
}

func (d *descriptor) hungUp() bool {
	state := []unix.PollFd{{Fd: int32(d.own)}}
	for {
		if _, err := unix.Poll(state, 0); !errors.Is(err, unix.EINTR) {
			return state[0].Revents&unix.POLLHUP != 0
		}
	}
}

// allRead reports whether the program's end has no token in its queue.
func (d *descriptor) allRead() bool {
	// The kernel wakes us while it still counts one byte of a message that was read.
	queued, err := unix.IoctlGetInt(d.own, unix.SIOCOUTQ)
	return err == nil && queued <= 1
}

// setWritable sizes the send buffer around the ballasts. With true, it also wakes
// those who wait for an edge.
func (d *descriptor) setWritable(theirs int, writable bool) {
	// Neither call fails on an open socket. The kernel doubles the size.
	taken, _ := unix.IoctlGetInt(theirs, unix.SIOCOUTQ)
	size := 4 * taken
	if !writable {
		size = 2*taken - 16
	}
	_ = unix.SetsockoptInt(theirs, unix.SOL_SOCKET, unix.SO_SNDBUF, size)
	d.unwritable = !writable
}

// dropBallast makes the program's end writable without touching it.
func (d *descriptor) dropBallast() {
	_, _ = takeNow(d.own, nil) // there is one
	d.ballasts--
	d.unwritable = false
}

func sendNow(fd int, message []byte) error {
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(message))), uintptr(len(message)),
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// takeNow takes a message from a socket without waiting, and returns how much of it fitted.
func takeNow(fd int, into []byte) (int, error) {
	size, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(into))), uintptr(len(into)),
		unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(size), nil
}
