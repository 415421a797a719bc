package testnet

import (
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
)

// The signals that Windows lacks.
const SIGSTOP, SIGCONT = syscall.SIGSTOP, syscall.SIGCONT

// Mortal returns the attributes of a process that does not outlive this one.
func Mortal() *syscall.SysProcAttr { return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL} }

// Stop returns when a child process has been stopped.
func Stop(tb testing.TB, p *os.Process) {
	tb.Helper()
	err := p.Signal(SIGSTOP)
	if err == nil {
		_, err = unix.Wait4(p.Pid, nil, unix.WUNTRACED, nil)
	}
	if err != nil {
		tb.Fatal(err)
	}
}

// Mapped returns memory for the length of a test, which the race detector does not watch.
// Unless it is usable, it costs nothing, and a touch is fatal.
func Mapped(tb testing.TB, size int, usable bool) []byte {
	tb.Helper()
	rights := unix.PROT_NONE
	if usable {
		rights = unix.PROT_READ | unix.PROT_WRITE
	}
	memory, err := unix.Mmap(-1, 0, size, rights, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = unix.Munmap(memory) })
	return memory
}

// LimitSendBuffer sets that of a socket, if fd is one.
func LimitSendBuffer(fd, size int) { _ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, size) }

func isolation(testing.TB) *syscall.SysProcAttr {
	attr := &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS}
	if os.Geteuid() != 0 {
		attr.Cloneflags = syscall.CLONE_NEWUSER
		attr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		attr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	return attr
}
