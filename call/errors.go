package call

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"

	"github.com/gords/gords/internal/syserr"
)

var (
	// ErrNotRun is matched, along with the cause, by the error of a call whose handler
	// did not start and never will. Such a call is always safe to repeat.
	ErrNotRun = errors.New("the request did not run")
	// ErrBusy means that the server had no memory or no free handler for the request, or no
	// memory for its reply.
	ErrBusy = errors.New("the server is overloaded; call it less at a time, or raise its Config.MaxBytes or Config.MaxHandlers")
)

// HandlerError is the text of the error that a handler returned. Of a panic it says only
// that there was one; the server's log has the rest.
type HandlerError string

func (e HandlerError) Error() string { return string(e) }

// Error is a handler's error with a code, whose meaning is the service's own. If a
// handler returns one, or an error that wraps one, [errors.As] finds it in the caller's
// error, and a [HandlerError] too. The code 0 means none.
type Error struct {
	Code uint32
	Text string
}

func (e *Error) Error() string { return e.Text }

// Unwrap returns the text as a [HandlerError].
func (e *Error) Unwrap() error { return HandlerError(e.Text) }

var (
	errPanicked = &Error{Text: "the handler failed; the server's log says why"}
	errExited   = &Error{Text: "the handler ended its goroutine"}

	errNoHandler  = syserr.New(syscall.ECONNREFUSED, "the socket there has no handler")
	errStopping   = syserr.New(syscall.ECONNREFUSED, "the server is shutting down")
	errViolation  = syserr.New(syscall.EPROTO, "the peer broke the protocol")
	errNoMetadata = syserr.New(syscall.EPROTONOSUPPORT, "the server is too old for metadata; upgrade it, or leave the metadata out")
	// errStalled is the server's own word for a request that no handler came free for.
	errStalled = errors.New("no handler has come free")
)

func tooLong(what string, size, limit int) error {
	return syserr.Errorf(syscall.EMSGSIZE, "a %s of %d bytes is over the limit of %d", what, size, limit)
}

func notRun(cause error) error { return fmt.Errorf("%w: %w", ErrNotRun, cause) }

// isAbsence reports whether a call did not run because its server is down, stopping or out of reach.
func isAbsence(err error) bool {
	causes := []error{syscall.ECONNREFUSED, syscall.ETIMEDOUT, syscall.ENETUNREACH, syscall.EHOSTUNREACH}
	return errors.Is(err, ErrNotRun) && slices.ContainsFunc(causes, func(cause error) bool { return errors.Is(err, cause) })
}

// failure returns the error that a datagram of kindFailed stands for.
func failure(value uint64, text []byte) error {
	switch code := uint32(value >> codeShift); uint32(value) {
	case failedHandler:
		if code != 0 {
			return &Error{code, string(text)}
		}
		return HandlerError(text)
	case failedBusy:
		return notRun(ErrBusy)
	case failedNoHandler:
		return notRun(errNoHandler)
	case failedStopping:
		return notRun(errStopping)
	case failedMetadata:
		return notRun(syserr.New(syscall.EMSGSIZE, "the metadata is over the server's limit"))
	case failedExpired:
		return context.DeadlineExceeded
	case failedReplyDropped:
		return fmt.Errorf("the request ran, but its reply was dropped: %w", ErrBusy)
	}
	return errViolation
}
