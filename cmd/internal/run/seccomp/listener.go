//go:build linux && !gords_portable

package seccomp

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A trap costs two switches between threads. Any further one costs as much again,
// so the listener waits in Go's poller and makes raw system calls where they cannot
// wait. One thread then does all of a supervisor's work.

// turnLength is how many calls in a row may keep other goroutines from that thread.
const turnLength = 64

// Listener is the source of trapped calls. It lasts as long as the process;
// afterwards the calls fail with ENOSYS.
type Listener struct {
	fd uintptr
	// calls is fd in Go's poller, and bell is an eventfd there.
	calls, bell syscall.RawConn
	// streak counts the calls since other goroutines last had a turn.
	streak int
	// Ids are consecutive, so a gap counts the calls that signals have withdrawn.
	// The kernel keeps an empty request for each. Those must be taken too, or its
	// counter would overflow at last.
	nextID    uint64
	withdrawn int64
	// losesAnswers says that the kernel may have the race that [Call.Return] avoids.
	losesAnswers bool
}

// mayLoseAnswers errs on the safe side: vendors have also mended some older kernels.
func mayLoseAnswers() bool {
	var system unix.Utsname
	var major, minor int
	_ = unix.Uname(&system) // cannot fail
	_, _ = fmt.Sscanf(unix.ByteSliceToString(system.Release[:]), "%d.%d", &major, &minor)
	return major < 7
}

func newListener(fd uintptr) (*Listener, error) {
	// From Linux 6.6 on, this lets a call and its answer stay on one CPU.
	_ = unix.IoctlSetInt(int(fd), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err = errors.Join(err, unix.SetNonblock(int(fd), true)); err != nil {
		return nil, fmt.Errorf("wait for trapped calls: %w", err)
	}
	l := &Listener{fd: fd, losesAnswers: mayLoseAnswers()}
	l.calls, _ = os.NewFile(fd, "seccomp").SyscallConn() // fails only for a nil file
	l.bell, _ = os.NewFile(uintptr(bell), "bell").SyscallConn()
	return l, nil
}

// Next waits for a call and stores it in c. It is not safe for concurrent use.
func (l *Listener) Next(c *Call) error {
	c.listener = l
	c.ahead.reset()
	if l.streak++; l.streak > turnLength {
		l.streak = 0
		l.giveWay()
	}
	for {
		state := l.poll()
		if state == 0 { // the thread that was just answered may be waiting for this CPU
			_, _ = raw(unix.SYS_SCHED_YIELD, 0, 0)
			state = l.poll()
		}
		c.notification = notification{}
		var errno syscall.Errno
		switch {
		case state == 0 && l.withdrawn > 0:
			_, _, errno = unix.Syscall(unix.SYS_IOCTL, l.fd, unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&c.notification)))
		case state&unix.POLLIN != 0 || l.sleep()&unix.POLLIN != 0:
			_, _, errno = unix.RawSyscall(unix.SYS_IOCTL, l.fd, unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&c.notification)))
		default:
			return ErrGone
		}
		switch errno {
		case 0:
			if l.nextID != 0 {
				l.withdrawn += int64(c.id - l.nextID)
			}
			l.nextID = c.id + 1
			return nil
		case unix.ENOENT:
			l.withdrawn--
		case unix.EINTR:
		default:
			return errno
		}
	}
}

// sleep returns the first result of poll that is not 0.
func (l *Listener) sleep() (state int16) {
	l.streak = 0
	ready := func(uintptr) bool { state = l.poll(); return state != 0 }
	// A signal can make the kernel report an error, which Go keeps until the next event.
	for l.calls.Read(ready) != nil && !ready(0) {
		time.Sleep(time.Millisecond)
	}
	return state
}

// poll returns POLLIN if there is a call, or POLLHUP if there will be none.
func (l *Listener) poll() int16 {
	state := unix.PollFd{Fd: int32(l.fd), Events: unix.POLLIN}
	_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&state)), 1, uintptr(unsafe.Pointer(&unix.Timespec{})), 0, 0, 0)
	return state.Revents & (unix.POLLIN | unix.POLLHUP)
}

// giveWay lets the goroutines run that are ready, or whose descriptors are. Go
// looks at descriptors only when no goroutine can run, so Gosched would not do.
func (l *Listener) giveWay() {
	rung, one := false, uint64(1)
	_ = l.bell.Read(func(fd uintptr) bool {
		if rung = !rung; rung {
			_, _, _ = unix.RawSyscall(unix.SYS_WRITE, fd, uintptr(unsafe.Pointer(&one)), 8)
		}
		return !rung
	})
	runtime.Gosched()
}

// control makes a request that does not wait. A signal may still interrupt it
// while it takes the listener's lock.
func (l *Listener) control(request uintptr, argument unsafe.Pointer) error {
	for {
		switch _, _, errno := unix.RawSyscall(unix.SYS_IOCTL, l.fd, request, uintptr(argument)); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return ErrGone
		}
	}
}
