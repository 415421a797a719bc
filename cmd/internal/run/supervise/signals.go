//go:build linux && !gords_portable

package supervise

import (
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	lastSignal = 64
	// firstRealTime is glibc's SIGRTMIN, which Go cannot catch.
	firstRealTime = 34
	// signalBacklog is how many signals may wait to be passed on.
	signalBacklog = 1024
)

// signalSet is the kernel's sigset_t.
type signalSet uint64

const stopSignals signalSet = 1<<(unix.SIGTSTP-1) | 1<<(unix.SIGTTIN-1) | 1<<(unix.SIGTTOU-1)

func setOf(s syscall.Signal) signalSet { return 1 << (s - 1) }

// setMask sets which signals the calling thread blocks.
func setMask(blocked signalSet) (old signalSet) {
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGPROCMASK, unix.SIG_SETMASK,
		uintptr(unsafe.Pointer(&blocked)), uintptr(unsafe.Pointer(&old)), lastSignal/8, 0, 0)
	return old
}

// action is the kernel's struct sigaction. Its zero value is the default action.
type action struct{ handler, _, _, _ uint64 }

const ignore = 1 // SIG_IGN

// sigaction fails only for the signals whose action is fixed.
func sigaction(s syscall.Signal, set, old *action) {
	_, _, _ = unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(s), uintptr(unsafe.Pointer(set)), uintptr(unsafe.Pointer(old)), lastSignal/8, 0, 0)
}

// catchSignals catches those that could be meant for the program, and that Go can catch.
func catchSignals() <-chan os.Signal {
	caught := make(chan os.Signal, signalBacklog)
	for s := syscall.Signal(1); s <= lastSignal; s++ {
		if s != unix.SIGCHLD && s != unix.SIGURG { // Go's scheduler uses SIGURG
			signal.Notify(caught, s)
		}
	}
	sigaction(firstRealTime, &action{handler: ignore}, nil)
	return caught
}

// arrival is a signal that the front has got.
type arrival struct {
	signal syscall.Signal
	at     time.Time
	// queued is nil unless it came from sigqueue.
	queued *unix.Siginfo
}

func (a arrival) passTo(program *os.Process) {
	if a.queued == nil {
		_ = program.Signal(a.signal) // it may have ended
		return
	}
	_ = program.WithHandle(func(handle uintptr) { _ = unix.PidfdSendSignal(int(handle), a.signal, a.queued, 0) })
}

// forwardSignals gives the program each signal that it has not got by itself.
func forwardSignals(arrivals <-chan arrival, w *witness, program *os.Process) {
	for a := range arrivals {
		var missed bool
		if a.signal == unix.SIGCONT { // the supervisor sends it too, when the program goes on
			w.resume()
			missed = strings.HasPrefix(statusField(program.Pid, "State"), "T")
		} else {
			missed = !w.saw(a) || leftOurGroup(program)
		}
		if missed {
			a.passTo(program)
		}
	}
}

// leftOurGroup reports whether the program has left a group that, in the front's
// place, it would lead and so still be in.
func leftOurGroup(program *os.Process) bool {
	group, err := unix.Getpgid(program.Pid)
	return err == nil && unix.Getpgrp() == os.Getpid() && group != os.Getpid()
}

// statusField returns a line of a process's status, or nothing if it has gone.
func statusField(pid int, name string) string {
	status, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/status")
	_, rest, _ := strings.Cut(string(status), "\n"+name+":\t")
	value, _, _ := strings.Cut(rest, "\n")
	return value
}
