// Package supervise runs a program under a supervisor, while the command that the
// user started behaves as if it were the program.
//
//	front ──▶ supervisor ──▶ program ──▶ its descendants
//
// The front passes signals on, and ends as the program does. The supervisor is
// the same executable. It stays for as long as any descendant does, and adopts
// the orphans among them, since Linux may let it reach only its descendants.
package supervise

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// The exit statuses that are not the program's, as env and timeout have them.
const (
	Failed        = 125
	NotExecutable = 126
	NotFound      = 127
)

// channelEnv names the supervisor's descriptor for talking to the front.
const channelEnv = "GORDS_SUPERVISOR_CHANNEL"

// The front's first message is a space and then what the probe has found wrong.
// Each later one is a signal's number. The supervisor sends reports.
type report struct{ Kind, Value uint32 }

const (
	started  = iota // Value is the program's pid
	ended           // Value is its wait status
	outlived        // the same, and the supervisor stays
)

// Front starts the supervisor and stands in for the program. The probe says why a
// parent could not serve a child that has a certain descriptor, if it could not.
// Front returns the exit status, unless it dies of the program's signal.
func Front(probe func(child, fd int) error) (status int, err error) {
	signals := catchSignals()
	channel, supervisor, theirs, err := startSupervisor()
	if err != nil {
		return Failed, fmt.Errorf("start the supervisor: %w", err)
	}
	verdict := " "
	if err := probe(supervisor.Pid, theirs); err != nil {
		verdict += err.Error()
	}
	_, _ = channel.WriteString(verdict) // if the supervisor has gone, the read below tells
	go func() {
		for s := range signals {
			_, _ = channel.Write([]byte{byte(s.(syscall.Signal))})
		}
	}()

	var program *os.Process
	var r report
	for binary.Read(channel, binary.NativeEndian, &r) == nil && r.Kind == started {
		program, _ = os.FindProcess(int(r.Value)) // never fails on Linux
	}
	if r.Kind == outlived {
		return imitate(syscall.WaitStatus(r.Value)), nil
	}
	state, err := supervisor.Wait()
	switch {
	case r.Kind == ended:
		return imitate(syscall.WaitStatus(r.Value)), nil
	case err != nil:
		return Failed, err
	case program == nil:
		return imitate(state.Sys().(syscall.WaitStatus)), nil
	}
	_ = program.Kill() // it may have ended already
	return Failed, fmt.Errorf("the supervisor has ended (%v), and the program cannot use sockets without it, so it was killed", state)
}

func startSupervisor() (channel *os.File, supervisor *os.Process, theirs int, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, nil, 0, err
	}
	// The supervisor inherits its end where it is, as it does all descriptors
	// that are meant for the program.
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, nil, 0, err
	}
	defer unix.Close(ends[1])
	unix.CloseOnExec(ends[0])
	pid, err := syscall.ForkExec(self, os.Args, &syscall.ProcAttr{
		Env: append(os.Environ(), channelEnv+"="+strconv.Itoa(ends[1])), Files: []uintptr{0, 1, 2},
	})
	if err != nil {
		return nil, nil, 0, err
	}
	supervisor, err = os.FindProcess(pid)
	return os.NewFile(uintptr(ends[0]), "supervisor"), supervisor, ends[1], err
}

// imitate returns the exit status in a wait status, or dies of its signal.
func imitate(status syscall.WaitStatus) int {
	if !status.Signaled() {
		return status.ExitStatus()
	}
	runtime.LockOSThread()
	signal.Reset()
	_ = unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) // or our core could replace the program's
	sigaction(status.Signal(), &action{}, nil)
	_ = unix.Tgkill(os.Getpid(), unix.Gettid(), status.Signal())
	return 128 + int(status.Signal()) // as the first process of a PID namespace, which cannot kill itself
}
