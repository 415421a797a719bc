package attach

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

// bell wakes the other end. Ringing it never blocks and is safe after the
// connection has closed.
type bell struct{ conn syscall.RawConn }

func newBell(conn *net.UnixConn) bell {
	raw, _ := conn.SyscallConn() // only a nil connection fails
	return bell{raw}
}

var oneStroke = []byte{0}

// stroke fails only if the other end has unread strokes, or is gone.
func stroke(fd int) { _ = unix.Sendto(fd, oneStroke, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, nil) }

func (b bell) ring() { b.control(func(fd uintptr) { stroke(int(fd)) }) }

// control calls f with the connection's descriptor, unless that is closed.
func (b bell) control(f func(fd uintptr)) { _ = b.conn.Control(f) }

// claimWakeUp reports whether the other end has said that it sleeps, and the caller is the one to ring.
func claimWakeUp(asleep *atomic.Uint32) bool { return asleep.Load() != 0 && asleep.Swap(0) != 0 }

// send reports whether the connection took a message, which is small enough to go whole or not at all.
func (b bell) send(mark byte, body []byte, fds ...int) (sent bool) {
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	b.control(func(fd uintptr) {
		sent = unix.Sendmsg(int(fd), append([]byte{mark}, body...), rights, nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL) == nil
	})
	return sent
}

// sendFile sends a mark with a memory file, which holds data of any size.
func (b bell) sendFile(mark byte, data []byte) error {
	fd, err := unix.MemfdCreate("gords-last", unix.MFD_CLOEXEC)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), "memory file")
	defer file.Close()
	if _, err := file.Write(data); err != nil {
		return err
	}
	if !b.send(mark, nil, fd) {
		return errors.New("its connection is closed or full")
	}
	return nil
}

// readFile returns what sendFile sent, and closes the descriptors.
func readFile(fds []int) []byte {
	defer closeAll(fds[1:])
	file := os.NewFile(uintptr(fds[0]), "memory file")
	defer file.Close()
	// An error ends the data early, and the node's end is reported as a loss anyway.
	data, _ := io.ReadAll(io.NewSectionReader(file, 0, math.MaxInt64))
	return data
}

func (b bell) notify(n directNotice, fds ...int) bool { return b.send(directMark, bytesOf(&n), fds...) }

// reader reads the connection with its descriptors. Unlike ReadMsgUnix, it does not
// allocate the sender's address for each stroke.
type reader struct {
	conn    syscall.RawConn
	receive func(fd uintptr) bool
	header  unix.Msghdr
	data    [256]byte
	rights  []byte
	n       int
}

func (b bell) reader() *reader {
	r := &reader{conn: b.conn, rights: make([]byte, unix.CmsgSpace(8))}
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

// read returns no data at the end. A last descriptor of -1 stands for those that there was no room for.
func (r *reader) read() (data []byte, fds []int) {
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

func closeAll(fds []int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}

// hungUp reports whether the other end has closed the connection, even if nobody has read that yet.
func (b bell) hungUp() bool {
	events := []unix.PollFd{{Events: unix.POLLRDHUP}}
	closed := b.conn.Control(func(fd uintptr) {
		events[0].Fd = int32(fd)
		_, _ = unix.Poll(events, 0) // if it fails, there are no events
	})
	return closed != nil || events[0].Revents != 0
}
