package call

import (
	"context"
	"errors"
	"fmt"
	"syscall"

	"github.com/gords/gords/internal/syserr"
)

var (
	// ErrNotRun is matched, along with the cause, by the error of a call whose handler
	// did not start and never will. Such a call is always safe to repeat.
	ErrNotRun = errors.New("the request did not run")
	// ErrBusy means that the server had no room for the request, or for its reply.
	ErrBusy = errors.New("the server has no room for more of this client's bytes; call it less at a time, or raise Config.MaxBytes")
)

// HandlerError is the text of the error that a handler returned. Of a panic it says only
// that there was one; the server's log has the rest.
type HandlerError string

func (e HandlerError) Error() string { return string(e) }

const errPanicked HandlerError = "the handler failed; the server's log says why"

var (
	errNoHandler = syserr.New(syscall.ECONNREFUSED, "the socket there has no handler")
	errStopping  = syserr.New(syscall.ECONNREFUSED, "the server is shutting down")
	errViolation = syserr.New(syscall.EPROTO, "the peer broke the protocol")
)

func tooLong(what string, size, limit int) error {
	return syserr.Errorf(syscall.EMSGSIZE, "a %s of %d bytes is over the limit of %d", what, size, limit)
}

func notRun(cause error) error { return fmt.Errorf("%w: %w", ErrNotRun, cause) }

// failure returns the error that a datagram of kindFailed stands for.
func failure(reason uint64, text []byte) error {
	switch reason {
	case failedHandler:
		return HandlerError(text)
	case failedBusy:
		return notRun(ErrBusy)
	case failedNoHandler:
		return notRun(errNoHandler)
	case failedStopping:
		return notRun(errStopping)
	case failedExpired:
		return context.DeadlineExceeded
	case failedReplyDropped:
		return fmt.Errorf("the request ran, but its reply was dropped: %w", ErrBusy)
	}
	return errViolation
}
