package session

import (
	"syscall"

	"github.com/gords/gords/internal/syserr"
)

// ErrNotOpened fails an exchange that the peer surely never took up, because its
// session had ended. It may be opened again on a new session.
var ErrNotOpened = syserr.New(syscall.ECONNRESET, "the peer closed its socket")

// ErrStillSending ends the wait for a [Delivery], but not the delivery.
var ErrStillSending = syserr.New(syscall.ETIMEDOUT,
	"the peer is silent, and has not confirmed all that was sent; delivery goes on for as long as this process lives")

// lossError is the result of a [Delivery] that has failed.
type lossError struct{ cause error }

func (e *lossError) Error() string {
	return "the peer may lack some of what was sent: " + e.cause.Error()
}
func (e *lossError) Unwrap() error { return e.cause }

// The other ways in which a session ends.
var (
	errRefused  = syserr.New(syscall.ECONNREFUSED, "connection refused: no socket is bound to that port")
	errNoNode   = syserr.New(syscall.ECONNREFUSED, "connection refused: no node runs at that address")
	errDied     = syserr.New(syscall.ECONNRESET, "connection reset: the peer's node has stopped or died")
	errRejected = syserr.New(syscall.ECONNREFUSED, "connection refused: the socket there speaks another protocol or version, or has too many peers")
	errReset    = syserr.New(syscall.ECONNRESET, "connection reset: the peer closed its socket, restarted or gave up on us")
	errLost     = syserr.New(syscall.ECONNRESET, "connection reset: datagrams were lost when a node restarted")
	errSilent   = syserr.New(syscall.ETIMEDOUT, "the peer has been silent for the whole of Config.Timeout; check that it runs")
	errNotRead  = syserr.New(syscall.ENOBUFS, "the peer keeps sending but does not read its socket")
)
