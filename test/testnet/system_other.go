//go:build !linux

package testnet

import (
	"os"
	"syscall"
	"testing"
)

// The signals are sent only by tests that need Linux.
const SIGSTOP, SIGCONT = syscall.Signal(-1), syscall.Signal(-2)

// Mortal returns no attributes.
func Mortal() *syscall.SysProcAttr { return nil }

// Stop skips the test.
func Stop(tb testing.TB, _ *os.Process) { NeedLinux(tb, "stopping a process") }

// Mapped skips the test.
func Mapped(tb testing.TB, _ int, _ bool) []byte {
	NeedLinux(tb, "mapped memory")
	return nil
}

// LimitSendBuffer does nothing.
func LimitSendBuffer(int, int) {}

func isolation(tb testing.TB) *syscall.SysProcAttr {
	NeedLinux(tb, "a network namespace")
	return nil
}
