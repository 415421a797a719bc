package mr

import (
	"syscall"
)

var (
	// ErrPoolFull means that there is no room for another region at the moment.
	// The call can succeed once others have been freed. It matches EAGAIN.
	ErrPoolFull error = &errnoError{"memory region pool is full", syscall.EAGAIN}

	// ErrUnknownKey means that a cookie names no live region of that owner: it
	// was freed, spent, or never made. It matches EINVAL.
	ErrUnknownKey error = &errnoError{"unknown or spent memory key", syscall.EINVAL}

	// ErrDeclined is what a [Registrar] returns for a region whose key is to be
	// made in software instead. No method of a [Table] returns it.
	ErrDeclined error = &errnoError{"the device holds no keys", syscall.EOPNOTSUPP}

	// ErrAccess means that an operation exceeds a region's bounds or rights. It
	// matches EACCES.
	ErrAccess error = &errnoError{"access outside a memory region's bounds or rights", syscall.EACCES}
)

// errnoError has a text of its own, and answers to the errno that Linux gives.
type errnoError struct {
	text  string
	errno syscall.Errno
}

func (e *errnoError) Error() string { return e.text }
func (e *errnoError) Unwrap() error { return e.errno }
