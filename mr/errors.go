package mr

import (
	"syscall"

	"github.com/gords/gords/internal/syserr"
)

var (
	// ErrPoolFull means that the node has reached its limit of regions, or of their bytes.
	// The call can succeed once others have been freed. It matches EAGAIN.
	ErrPoolFull = syserr.New(syscall.EAGAIN, "memory region pool is full")

	// ErrUnknownKey means that a cookie names no live region of that owner: it
	// was freed, spent, or never made. It matches EINVAL.
	ErrUnknownKey = syserr.New(syscall.EINVAL, "unknown or spent memory key")

	// ErrDeclined is what a [Registrar] returns for a region whose key is to be
	// made in software instead. No method of a [Table] returns it.
	ErrDeclined = syserr.New(syscall.EOPNOTSUPP, "the device holds no keys")

	// ErrAccess means that an operation exceeds a region's bounds or rights. It
	// matches EACCES.
	ErrAccess = syserr.New(syscall.EACCES, "access outside a memory region's bounds or rights")
)
