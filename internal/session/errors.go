package session

import "syscall"

// Error has a text of its own, and otherwise behaves as its errno.
type Error struct {
	Errno syscall.Errno
	Text  string
}

func (e *Error) Error() string { return e.Text }
func (e *Error) Unwrap() error { return e.Errno }

// Timeout is what [net.OpError] asks of the error in it.
func (e *Error) Timeout() bool { return e.Errno.Timeout() }

// ErrNotOpened fails an exchange that the peer surely never took up, because its
// session had ended. It may be opened again on a new session.
var ErrNotOpened error = &Error{syscall.ECONNRESET, "the peer closed its socket"}

// ErrStillSending ends the wait for a [Delivery], but not the delivery.
var ErrStillSending error = &Error{syscall.ETIMEDOUT,
	"the peer is silent, and has not confirmed all that was sent; delivery goes on for as long as this process lives"}

// lossError is the result of a [Delivery] that has failed.
type lossError struct{ cause error }

func (e *lossError) Error() string {
	return "the peer may lack some of what was sent: " + e.cause.Error()
}
func (e *lossError) Unwrap() error { return e.cause }

// The other ways in which a session ends.
var (
	errRefused  = &Error{syscall.ECONNREFUSED, "connection refused: no socket is bound to that port"}
	errNoNode   = &Error{syscall.ECONNREFUSED, "connection refused: no node runs at that address"}
	errDied     = &Error{syscall.ECONNRESET, "connection reset: the peer's node has stopped or died"}
	errRejected = &Error{syscall.ECONNREFUSED, "connection refused: the socket there speaks another protocol or version, or has too many peers"}
	errReset    = &Error{syscall.ECONNRESET, "connection reset: the peer closed its socket, restarted or gave up on us"}
	errLost     = &Error{syscall.ECONNRESET, "connection reset: datagrams were lost when a node restarted"}
	errSilent   = &Error{syscall.ETIMEDOUT, "the peer has been silent for the whole of Config.Timeout; check that it runs"}
	errNotRead  = &Error{syscall.ENOBUFS, "the peer keeps sending but does not read its socket"}
)
