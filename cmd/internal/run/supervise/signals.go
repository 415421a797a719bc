package supervise

import (
	"os"
	"os/signal"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const lastSignal = 64

// action is the kernel's struct sigaction. Its zero value is the default action.
type action struct{ handler, _, _, _ uint64 }

const ignore = 1 // SIG_IGN

// sigaction fails only for the signals whose action is fixed.
func sigaction(s syscall.Signal, set, old *action) {
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(s), uintptr(unsafe.Pointer(set)), uintptr(unsafe.Pointer(old)), lastSignal/8, 0, 0)
}

// catchSignals catches those that could be meant for the program. One that is
// ignored stays so, for the program to inherit.
func catchSignals() <-chan os.Signal {
	caught := make(chan os.Signal, lastSignal)
	for s := syscall.Signal(1); s <= lastSignal; s++ {
		var present action
		sigaction(s, nil, &present)
		if present.handler != ignore && s != unix.SIGCHLD && s != unix.SIGURG { // Go's scheduler uses SIGURG
			signal.Notify(caught, s)
		}
	}
	return caught
}

// echoTime is how far apart the front and the supervisor may see one signal.
const echoTime = 100 * time.Millisecond

// mayBeFromTerminal reports whether the terminal could have sent a signal to the
// whole process group, so that the program has it already.
func mayBeFromTerminal(s syscall.Signal) bool {
	if s != unix.SIGINT && s != unix.SIGQUIT && s != unix.SIGTSTP && s != unix.SIGWINCH {
		return false
	}
	terminal, err := unix.Open("/dev/tty", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(terminal)
	foreground, err := unix.IoctlGetUint32(terminal, unix.TIOCGPGRP)
	return err == nil && int(foreground) == unix.Getpgrp()
}
