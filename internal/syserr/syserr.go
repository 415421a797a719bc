// Package syserr is the errors that give cause and remedy in words, and match the
// errno that Linux gives for the same cause.
package syserr

import (
	"fmt"
	"syscall"
)

// Error has a text of its own, and answers to its errno. Its JSON is part of the
// control socket's protocol.
type Error struct {
	Errno syscall.Errno `json:"errno"`
	Text  string        `json:"text"`
}

// New returns an [Error].
func New(errno syscall.Errno, text string) error { return &Error{errno, text} }

// Errorf returns an [Error] with a formatted text.
func Errorf(errno syscall.Errno, format string, args ...any) error {
	return New(errno, fmt.Sprintf(format, args...))
}

func (e *Error) Error() string { return e.Text }

// Unwrap returns the errno.
func (e *Error) Unwrap() error { return e.Errno }

// Timeout is what a net.OpError asks of the error in it. Unlike a bare EAGAIN, a
// call that was told not to wait has not timed out.
func (e *Error) Timeout() bool { return e.Errno == syscall.ETIMEDOUT }
