package attach

import (
	"net"
	"syscall"

	"golang.org/x/sys/unix"
)

// bell wakes the other end. Ringing it never blocks and is safe after the
// connection has closed.
type bell struct {
	conn  syscall.RawConn
	write func(fd uintptr)
}

func newBell(conn *net.UnixConn) bell {
	raw, _ := conn.SyscallConn() // only a nil connection fails
	stroke := []byte{0}
	return bell{raw, func(fd uintptr) {
		// If this fails the other end has unread strokes, or is gone.
		_ = unix.Sendto(int(fd), stroke, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, nil)
	}}
}

func (b bell) ring() { _ = b.conn.Control(b.write) }

// sayFarewell sends the last bytes of a session. They fit the connection's buffer.
func (b bell) sayFarewell(r *reply) {
	message := append([]byte{farewellMark}, bytesOf(r)...)
	_ = b.conn.Control(func(fd uintptr) { _ = unix.Sendto(int(fd), message, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, nil) })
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

// kick leaves a token in a channel of capacity one.
func kick(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
