//go:build linux && !gords_portable

package seccomp

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// kcmpEpollTarget is KCMP_EPOLL_TFD.
const kcmpEpollTarget = 7

var ownPID = uintptr(os.Getpid())

// Mark recognizes an open file without keeping it open, which only membership of
// an epoll instance can do. It has the layout of struct kcmp_epoll_slot.
type Mark struct{ epoll, fd, _ uint32 }

// NewMark marks the file that this process has as fd.
func NewMark(fd int) (Mark, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return Mark{}, err
	}
	if err := unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &unix.EpollEvent{}); err != nil {
		unix.Close(epoll)
		return Mark{}, err
	}
	return Mark{epoll: uint32(epoll), fd: uint32(fd)}, nil
}

// Close releases the mark.
func (m *Mark) Close() error { return unix.Close(int(m.epoll)) }

// Has reports whether the thread surely has the marked file as fd. It costs a
// fraction of [Call.SocketInode], but is always false where kcmp is denied.
func (c *Call) Has(fd int, m *Mark) bool {
	order, _, errno := unix.RawSyscall6(unix.SYS_KCMP, uintptr(c.tid), ownPID, kcmpEpollTarget, uintptr(fd), uintptr(unsafe.Pointer(m)), 0)
	return errno == 0 && order == 0
}
