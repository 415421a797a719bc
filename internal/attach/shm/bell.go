package shm

import (
	"errors"
	"io"
	"math"
	"net"
	"os"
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

// ReadFile returns what SendFile sent, and closes the descriptors.
func ReadFile(fds []int) []byte {
	defer CloseAll(fds[1:])
	file := os.NewFile(uintptr(fds[0]), "memory file")
	defer file.Close()
	// An error ends the data early, and the node's end is reported as a loss anyway.
	data, _ := io.ReadAll(io.NewSectionReader(file, 0, math.MaxInt64))
	return data
}

func (b Bell) Notify(n DirectNotice, fds ...int) bool { return b.Send(DirectMark, BytesOf(&n), fds...) }

// Reader reads the connection with its descriptors. Unlike ReadMsgUnix, it does not
// allocate the sender's address for each stroke.
type Reader struct {
	conn    syscall.RawConn
	receive func(fd uintptr) bool
	header  unix.Msghdr
	data    [256]byte
	rights  []byte
	n       int
}

func (b Bell) NewReader() *Reader {
	r := &Reader{conn: b.conn, rights: make([]byte, unix.CmsgSpace(8))}
	r.header = unix.Msghdr{Iov: &unix.Iovec{Base: &r.data[0]}, Iovlen: 1, Control: &r.rights[0]}
	r.header.Iov.SetLen(len(r.data))
	r.receive = func(fd uintptr) bool {
		r.header.SetControllen(len(r.rights))
		n, _, errno := unix.Syscall(unix.SYS_RECVMSG, fd, uintptr(unsafe.Pointer(&r.header)), unix.MSG_CMSG_CLOEXEC)
		r.n = int(n)
		return errno != unix.EAGAIN
	}
	return r
}

// Read returns no data at the end. A last descriptor of -1 stands for those that there was no room for.
func (r *Reader) Read() (data []byte, fds []int) {
	if r.conn.Read(r.receive) != nil || r.n <= 0 {
		return nil, nil
	}
	messages, _ := unix.ParseSocketControlMessage(r.rights[:r.header.Controllen]) // the kernel wrote them
	for i := range messages {
		some, _ := unix.ParseUnixRights(&messages[i])
		fds = append(fds, some...)
	}
	if r.header.Flags&unix.MSG_CTRUNC != 0 {
		fds = append(fds, -1)
	}
	return r.data[:r.n], fds
}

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
