//go:build linux || windows

package syserr

import "syscall"

// RemoteIO is EREMOTEIO, where the system has it.
const RemoteIO = syscall.EREMOTEIO
