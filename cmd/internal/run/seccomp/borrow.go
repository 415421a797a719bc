//go:build linux && !gords_portable

package seccomp

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// pidfdThread is PIDFD_THREAD, of Linux 6.9.
const pidfdThread = unix.O_EXCL

// Borrowed is this process's copy of a thread's descriptor.
type Borrowed int

// Borrow returns a copy of a thread's descriptor, for the caller to close. It fails
// with EBADF if that is no longer the socket with the given inode. Before Linux 6.9
// it always fails once the first thread of the process has ended.
func Borrow(thread int32, fd int, inode uint64) (Borrowed, error) {
	c := Call{notification: notification{tid: thread}}
	b, err := c.borrow(fd)
	if err != nil {
		return -1, err
	}
	var stat unix.Stat_t
	_, _, errno := unix.RawSyscall(unix.SYS_FSTAT, uintptr(b), uintptr(unsafe.Pointer(&stat)), 0)
	if errno != 0 || stat.Ino != inode || stat.Mode&unix.S_IFMT != unix.S_IFSOCK {
		b.Close()
		return -1, unix.EBADF
	}
	return b, nil
}

// BorrowFetched is for a call of pidfd_getfd. It borrows the descriptor that the call
// asks for, if that is a socket, and returns its inode too.
func (c *Call) BorrowFetched() (b Borrowed, inode uint64, err error) {
	info, err := os.ReadFile(c.proc("fdinfo/" + strconv.Itoa(c.Int(0))))
	if err != nil {
		return -1, 0, err
	}
	var owner Call
	_, pid, _ := strings.Cut(string(info), "\nPid:")
	if _, err := fmt.Sscan(pid, &owner.tid); err != nil {
		return -1, 0, err
	}
	if inode, err = owner.SocketInode(c.Int(1)); err != nil || inode == 0 {
		return -1, 0, cmp.Or(err, error(unix.ENOTSOCK))
	}
	b, err = Borrow(owner.tid, c.Int(1), inode)
	return b, inode, err
}

func (c *Call) borrow(fd int) (Borrowed, error) {
	handle, err := raw(unix.SYS_PIDFD_OPEN, int(c.tid), 0)
	if err != nil { // not the first thread of its process
		handle, err = raw(unix.SYS_PIDFD_OPEN, int(c.tid), pidfdThread)
	}
	if errors.Is(err, unix.EINVAL) {
		var id Identity
		if id, err = c.Identity(); err == nil {
			handle, err = raw(unix.SYS_PIDFD_OPEN, id.PID, 0)
		}
	}
	if err != nil {
		return -1, err
	}
	b, err := raw(unix.SYS_PIDFD_GETFD, handle, fd)
	_, _ = raw(unix.SYS_CLOSE, handle, 0)
	return Borrowed(b), err
}

// Nonblocking reports whether the file has O_NONBLOCK.
func (b Borrowed) Nonblocking() bool {
	status, _ := raw(unix.SYS_FCNTL, int(b), unix.F_GETFL) // cannot fail on an open file
	return status&unix.O_NONBLOCK != 0
}

// Close releases the copy.
func (b Borrowed) Close() { _, _ = raw(unix.SYS_CLOSE, int(b), 0) }

// raw makes a system call that takes no pointer and does not wait.
func raw(trap uintptr, first, second int) (int, error) {
	result, _, errno := unix.RawSyscall(trap, uintptr(first), uintptr(second), 0)
	if errno != 0 {
		return -1, errno
	}
	return int(result), nil
}
