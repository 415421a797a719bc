package emulate

import (
	"errors"
	"math"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/run/seccomp"
)

// New sockets get numbers from this range, which select can still take.
const (
	firstReserved = 800
	lastReserved  = 1023
	// A program that has this one open could be given a reserved number by the
	// kernel while we choose it too.
	crowded = firstReserved - 32
)

// descriptor is a Unix socket pair, of which the program has one end. That is
// readable while a token is in its queue, and not writable while a ballast that
// was sent from it is unread.
type descriptor struct {
	own int
	// inode and mark are those of the program's end.
	inode uint64
	mark  seccomp.Mark
	// exposed means that the program may have it under a number whose reads are
	// not trapped. The token is then the next datagram itself.
	exposed           bool
	posted, ballasted bool
}

// ballast takes over a quarter of the least send buffer, as Linux counts it.
var ballast = make([]byte, 1200)

// newDescriptor returns the program's end too, for the caller to close.
func newDescriptor(nonblocking bool) (d descriptor, theirs int, err error) {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return d, -1, err
	}
	var stat unix.Stat_t
	if err = errors.Join(unix.Fstat(ends[1], &stat), unix.SetNonblock(ends[1], nonblocking)); err == nil {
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

// watch has epoll report the last close, writes and, once exposed, reads.
func (d *descriptor) watch(epoll, operation int) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(d.inode), Pad: int32(d.inode >> 32)}
	if d.exposed {
		event.Events |= unix.EPOLLOUT
	}
	return unix.EpollCtl(epoll, operation, d.own, &event)
}

func inodeOf(event unix.EpollEvent) uint64 {
	return uint64(uint32(event.Fd)) | uint64(uint32(event.Pad))<<32
}

func (d *descriptor) expose(epoll int) {
	d.exposed = true
	// Neither fails on an open socket. The kernel caps the buffer at wmem_max.
	_ = unix.SetsockoptInt(d.own, unix.SOL_SOCKET, unix.SO_SNDBUF, math.MaxInt32)
	_ = d.watch(epoll, unix.EPOLL_CTL_MOD)
}

func (d *descriptor) hungUp() bool {
	state := []unix.PollFd{{Fd: int32(d.own)}}
	for {
		if _, err := unix.Poll(state, 0); !errors.Is(err, unix.EINTR) {
			return state[0].Revents&unix.POLLHUP != 0
		}
	}
}

func (d *descriptor) post(token []byte) error {
	err := sendNow(d.own, token)
	d.posted = err == nil
	return err
}

// withdraw takes the token back through the program's end. It reports false if
// the program has read it.
func (d *descriptor) withdraw(theirs int) bool {
	d.posted = false
	_, err := discard(theirs)
	return err == nil
}

// tokenRead reports, once, that the program has read the token.
func (d *descriptor) tokenRead() bool {
	if !d.posted {
		return false
	}
	// The kernel wakes us while it still counts one byte of a message that was read.
	queued, err := unix.IoctlGetInt(d.own, unix.SIOCOUTQ)
	d.posted = err != nil || queued > 1
	return !d.posted
}

func (d *descriptor) addBallast(theirs int) {
	// It fails only if the program's own writes have the same effect.
	d.ballasted = sendNow(theirs, ballast) == nil
}

// drain makes the program's end writable, and reports whether the program has
// written to it.
func (d *descriptor) drain() (written bool) {
	for ; ; written = true {
		size, err := discard(d.own)
		if d.ballasted && size == len(ballast) {
			d.ballasted = false
			size, err = discard(d.own)
		}
		if err != nil || size == 0 && d.hungUp() {
			return written
		}
	}
}

func sendNow(fd int, message []byte) error {
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(message))), uintptr(len(message)),
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

// discard takes a message from a socket without waiting, and returns its size.
func discard(fd int) (int, error) {
	size, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(fd), 0, 0, unix.MSG_DONTWAIT|unix.MSG_TRUNC, 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(size), nil
}
