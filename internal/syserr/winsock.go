package syserr

import (
	"cmp"
	"errors"
	"os"
	"syscall"
)

// winsock has the errors of Windows' sockets, which match none of package syscall's
// errnos. No other system has numbers so high.
var winsock = map[syscall.Errno]syscall.Errno{
	10013: syscall.EACCES,
	10022: syscall.EINVAL,
	10024: syscall.EMFILE,
	10047: syscall.EAFNOSUPPORT,
	10048: syscall.EADDRINUSE,
	10049: syscall.EADDRNOTAVAIL,
	10050: syscall.ENETDOWN,
	10051: syscall.ENETUNREACH,
	10052: syscall.ETIMEDOUT, // WSAENETRESET, when a keep-alive fails
	10053: syscall.EPIPE,     // WSAECONNABORTED, when a write has drawn a reset
	10054: syscall.ECONNRESET,
	10057: syscall.ENOTCONN,
	10058: syscall.EPIPE, // WSAESHUTDOWN
	10060: syscall.ETIMEDOUT,
	10061: syscall.ECONNREFUSED,
	10065: syscall.EHOSTUNREACH,
}

// Normalize changes an error that package net has just returned to have the errno that
// Linux gives for its cause, and returns it.
func Normalize(err error) error {
	if call, ok := errors.AsType[*os.SyscallError](err); ok {
		if errno, ok := errors.AsType[syscall.Errno](call.Err); ok {
			call.Err = cmp.Or(winsock[errno], errno)
		}
	}
	return err
}
