package endpoint

import (
	"fmt"
	"syscall"
)

// Error says cause and remedy in words, and matches the errno that Linux gives
// for the same cause.
type Error struct {
	Errno syscall.Errno
	Text  string
}

// Errorf returns an [Error] with a formatted text.
func Errorf(errno syscall.Errno, format string, args ...any) error {
	return &Error{errno, fmt.Sprintf(format, args...)}
}

func (e *Error) Error() string { return e.Text }

// Unwrap returns the errno.
func (e *Error) Unwrap() error { return e.Errno }

// The errors of calls that must not wait. They are fixed values because
// programs meet them in their steady state.
var (
	ErrEmpty = &Error{syscall.EAGAIN, "nothing to receive yet; try again, or wait by leaving out DontWait"}
	ErrFull  = &Error{syscall.EAGAIN,
		"send buffer is full; try again when the peer has acknowledged more, or raise it with SetWriteBuffer"}
	ErrCongested = &Error{syscall.ENOBUFS,
		"destination port is congested; try again when its owner has read more (see SetCongestionMonitor)"}
)

// ErrNoRDMA is the answer to an RDMA operation or a cookie for a peer that could
// do nothing with it.
var ErrNoRDMA = &Error{syscall.EOPNOTSUPP, "the peer is a kernel, which does RDMA only on a device and with keys that " +
	"a device holds; give both hosts an RDMA device, or run gords on the peer"}

// ErrKernelLimit is the answer to an operation that takes a gords node at the other end.
var ErrKernelLimit = &Error{syscall.EOPNOTSUPP, "the peer is a kernel, which takes no atomics and no RDMA operation " +
	"over 1 MiB; run gords on the peer, or split the operation"}

// ErrExpired is the fate of a datagram that had not left by its expiry.
var ErrExpired = &Error{syscall.ETIME, "it had not left by its Expiry; send a fresh one, and check that the peer runs and reads"}

// ErrUnreachable is the answer to a datagram for which there is no room, and no
// prospect of any.
var ErrUnreachable = &Error{syscall.EHOSTUNREACH, "the peer is down, and the socket holds all that it may for such peers; " +
	"send again after PeerUp, and free the room with CancelSentTo or Message.Expiry"}
