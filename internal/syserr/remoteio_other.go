//go:build !linux && !windows

package syserr

import "syscall"

// RemoteIO stands in for EREMOTEIO.
const RemoteIO = syscall.EIO
