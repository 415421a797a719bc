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

func newBell(conn *net.UnixConn) (bell, error) {
	raw, err := conn.SyscallConn()
	stroke := []byte{0}
	return bell{raw, func(fd uintptr) {
		// If this fails the other end has unread strokes, or is gone.
		_ = unix.Sendto(int(fd), stroke, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, nil)
	}}, err
}

func (b bell) ring() { _ = b.conn.Control(b.write) }

// kick leaves a token in a channel of capacity one.
func kick(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
