//go:build linux && !gords_portable

package seccomp

import (
	"errors"
	"math"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrGone means that the thread of a call has been killed.
var ErrGone = errors.New("the calling thread has gone")

// Restart is the kernel's ERESTARTSYS, which becomes EINTR or a new start of the
// call. Only a thread that is [Call.Signalled] may get it.
const Restart = syscall.Errno(512)

// notification is struct seccomp_notif.
type notification struct {
	id      uint64
	tid     int32
	_       uint32
	syscall int32
	_       uint32
	_       uint64
	args    [6]uint64
}

// Call is a system call whose thread waits for an answer. Until that comes, only
// a fatal signal moves the thread. A Call is not safe for concurrent use.
type Call struct {
	listener *Listener
	notification
	ahead readAhead
}

// Syscall returns the number of the system call.
func (c *Call) Syscall() int32 { return c.syscall }

// Thread returns the id of the calling thread.
func (c *Call) Thread() int32 { return c.tid }

// Arg returns an argument that is a pointer or a size.
func (c *Call) Arg(i int) uint64 { return c.args[i] }

// Int returns an argument that is an int.
func (c *Call) Int(i int) int { return int(int32(c.args[i])) }

// Check fails with [ErrGone] unless the thread still waits. Its id may have
// passed to another, so what was learnt through that counts only after a Check.
func (c *Call) Check() error {
	return c.listener.control(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&c.id))
}

// Return ends the call with a result.
//
// A thread starts its wait in a sleep that any signal ends, and goes back to one
// that only a fatal signal ends. Until late 2025, Linux dropped an answer that came
// in between, and ran the call again. An attempt to install a descriptor wakes the
// thread too, and returns only once it is past that point.
func (c *Call) Return(value int) {
	if c.listener.losesAnswers {
		_, _ = c.Install(int(c.listener.fd), math.MaxInt32, true) // no process may have that number
	}
	c.answer(int64(value), 0, 0)
}

// Fail ends the call with an error.
func (c *Call) Fail(errno syscall.Errno) { c.answer(0, -int32(errno), 0) }

// Pass has the kernel carry out the call.
func (c *Call) Pass() { c.answer(0, 0, unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE) }

func (c *Call) answer(value int64, errno int32, flags uint32) {
	response := struct {
		id    uint64
		value int64
		errno int32
		flags uint32
	}{c.id, value, errno, flags}
	_ = c.listener.control(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&response)) // a killed thread needs none
}

// Install gives the thread a copy of fd, and returns its number. That is the
// given one, which must be free, or the lowest free one if it is negative.
func (c *Call) Install(fd, number int, closeOnExec bool) (int, error) {
	request := struct {
		id                                 uint64
		flags, source, number, numberFlags uint32
	}{id: c.id, source: uint32(fd)}
	if number >= 0 {
		request.flags, request.number = unix.SECCOMP_ADDFD_FLAG_SETFD, uint32(number)
	}
	if closeOnExec {
		request.numberFlags = unix.O_CLOEXEC
	}
	for {
		installed, _, errno := unix.Syscall(unix.SYS_IOCTL, c.listener.fd, unix.SECCOMP_IOCTL_NOTIF_ADDFD, uintptr(unsafe.Pointer(&request)))
		switch errno {
		case 0:
			return int(installed), nil
		case unix.EINTR:
		default:
			return 0, errno
		}
	}
}
