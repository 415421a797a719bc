//go:build linux && !gords_portable

package shm

import (
	"errors"
	"io"
	"math"
	"net"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Bell wakes the other end. Ringing it never blocks and is safe after the
// connection has closed.
type Bell struct{ conn syscall.RawConn }

// NewBell returns that of a connection.
func NewBell(conn *net.UnixConn) Bell {
	raw, _ := conn.SyscallConn() // only a nil connection fails
	return Bell{raw}
}

var oneStroke = []byte{0}

// Stroke fails only if the other end has unread strokes, or is gone.
func Stroke(fd int) { _ = unix.Sendto(fd, oneStroke, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, nil) }

func (b Bell) Ring() { b.Control(func(fd uintptr) { Stroke(int(fd)) }) }

// Control calls f with the connection's descriptor, unless that is closed.
func (b Bell) Control(f func(fd uintptr)) { _ = b.conn.Control(f) }

// ClaimWakeUp reports whether the other end has said that it sleeps, and the caller is the one to ring.
func ClaimWakeUp(asleep *atomic.Uint32) bool { return asleep.Load() != 0 && asleep.Swap(0) != 0 }

// Send reports whether the connection took a message, which is small enough to go whole or not at all.
func (b Bell) Send(mark byte, body []byte, fds ...int) (sent bool) {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	b.Control(func(fd uintptr) {
		sent = unix.Sendmsg(int(fd), append([]byte{mark}, body...), rights, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL) == nil
	})
	return sent
}

// SendFile sends a mark with a memory file, which holds data of any size.
func (b Bell) SendFile(mark byte, data []byte) error {
	fd, err := unix.MemfdCreate("gords-last", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "memory file")
	defer file.Close()
	if _, err := file.Write(data); err != nil {
		return err
	}
	sent := b.Send(mark, nil, fd)
	if !sent {
		return errors.New("its connection is closed or full")
	}
	return nil
}

func (b Bell) Notify(n DirectNotice, fds ...int) bool { return b.Send(DirectMark, BytesOf(&n), fds...) }

// Reader reads the connection, and keeps the descriptors that come with it. Unlike
// ReadMsgUnix, it does not allocate the sender's address for each stroke.
type Reader struct {
	conn    syscall.RawConn
	receive func(fd uintptr) bool
	header  unix.Msghdr
	rights  []byte
	n       int
	// descriptors has those of each message that came with any.
	descriptors [][]int
}

func (b Bell) NewReader() *Reader {
	r := &Reader{conn: b.conn, rights: make([]byte, unix.CmsgSpace(8))}
	r.header = unix.Msghdr{Iov: new(unix.Iovec), Iovlen: 1, Control: &r.rights[0]}
	r.receive = func(fd uintptr) bool {
		r.header.SetControllen(len(r.rights))
		n, _, errno := unix.Syscall(unix.SYS_RECVMSG, fd, uintptr(unsafe.Pointer(&r.header)), unix.MSG_CMSG_CLOEXEC)
		r.n = int(n)
		return errno != unix.EAGAIN
	}
	return r
}

// Read fails only with io.EOF.
func (r *Reader) Read(data []byte) (int, error) {
	r.header.Iov.Base = &data[0]
	r.header.Iov.SetLen(len(data))
	if r.conn.Read(r.receive) != nil || r.n <= 0 {
		return 0, io.EOF
	}
	var fds []int
	messages, _ := unix.ParseSocketControlMessage(r.rights[:r.header.Controllen]) // the kernel wrote them
	for i := range messages {
		some, _ := unix.ParseUnixRights(&messages[i])
		fds = append(fds, some...)
	}
	if r.header.Flags&unix.MSG_CTRUNC != 0 {
		fds = append(fds, -1)
	}
	if fds != nil {
		r.descriptors = append(r.descriptors, fds)
	}
	return r.n, nil
}

// Descriptors hands over those of the oldest message that had any, or nil. A last one
// of -1 stands for those that there was no room for.
func (r *Reader) Descriptors() (fds []int) {
	if len(r.descriptors) > 0 {
		fds, r.descriptors = r.descriptors[0], r.descriptors[1:]
	}
	return fds
}

// File returns what SendFile sent. An error ends it early, which is safe because the
// node's end is reported as a loss anyway.
func (r *Reader) File() (data []byte) {
	for _, fd := range r.Descriptors() {
		file := os.NewFile(uintptr(fd), "memory file")
		data, _ = io.ReadAll(io.NewSectionReader(file, 0, math.MaxInt64))
		file.Close()
	}
	return data
}

// Close closes the descriptors that nobody has taken.
func (r *Reader) Close() { CloseAll(slices.Concat(r.descriptors...)) }

// CloseAll closes descriptors.
func CloseAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

// HungUp reports whether the other end has closed the connection, even if nobody has read that yet.
func (b Bell) HungUp() bool {
	events := []unix.PollFd{{Events: unix.POLLRDHUP}}
	closed := b.conn.Control(func(fd uintptr) {
		events[0].Fd = int32(fd)
		_, _ = unix.Poll(events, 0) // if it fails, there are no events
	})
	return closed != nil || events[0].Revents != 0
}
