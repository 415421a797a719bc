//go:build linux && !gords_portable

// Package supervise runs a program under a supervisor, while the command that the
// user started behaves as if it were the program.
//
//	front ─┬─▶ supervisor ──▶ launcher, which becomes the program ──▶ its descendants
//	       └─▶ witness
//
// The front passes on the signals that only it got, and ends as the program does.
// The supervisor stays for as long as any descendant does, and adopts the orphans
// among them, since Linux may let it reach only its descendants. It has a session
// of its own, so that it goes on serving when the job is stopped or killed. All
// are the same executable.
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

// The front sends one message: a space, and then what the probe has found wrong.
// The supervisor sends reports, each a byte for its kind and then its body.
const (
	started  = iota // the program's pid
	notified        // a message for the service manager, with its descriptors
	ended           // the program's wait status
	outlived        // the same, and the supervisor stays
)

// Front starts the supervisor and stands in for the program. The probe says why a
// parent could not serve a child that has a certain descriptor, if it could not.
// Front returns the exit status, unless it dies of the program's signal.
func Front(probe func(child, fd int) error) (status int, err error) {
	end, err := standIn(probe)
	if err != nil {
		return Failed, err
	}
	return imitate(end), nil
}

func standIn(probe func(child, fd int) error) (syscall.WaitStatus, error) {
	inherited := readInheritance()
	signals, err := catchArrivals()
	if err != nil {
		return 0, fmt.Errorf("catch signals: %w", err)
	}
	witness, err := startWitness()
	if err != nil {
		return 0, fmt.Errorf("start a process: %w", err)
	}
	defer witness.stop()
	channel, supervisor, theirs, err := startSupervisor(inherited)
	if err != nil {
		return 0, fmt.Errorf("start the supervisor: %w", err)
	}
	verdict := " "
	if err := probe(supervisor.Pid, theirs); err != nil {
		verdict += err.Error()
	}
	_ = unix.Send(channel, []byte(verdict), unix.MSG_NOSIGNAL) // if the supervisor has gone, the read below tells
	releaseInherited()

	var program *os.Process
	for {
		report, err := receive(channel, 0)
		if err != nil || len(report.data) == 0 {
			return awaitSupervisor(supervisor, program)
		}
		switch kind, body := report.data[0], report.data[1:]; kind {
		case started:
			program, _ = os.FindProcess(int(binary.NativeEndian.Uint32(body))) // never fails on Linux
			go forwardSignals(signals, witness, program)
		case notified:
			report.data = body
			report.sendToManager(nil)
			report.close()
		case ended:
			_, _ = supervisor.Wait() // only to leave no zombie
			fallthrough
		case outlived:
			return syscall.WaitStatus(binary.NativeEndian.Uint32(body)), nil
		}
	}
}

// awaitSupervisor is for one that ends with no report of the program's end.
func awaitSupervisor(supervisor, program *os.Process) (syscall.WaitStatus, error) {
	state, err := supervisor.Wait()
	switch {
	case err != nil:
		return 0, err
	case program == nil:
		return state.Sys().(syscall.WaitStatus), nil
	}
	_ = program.Kill() // it may have ended already
	return 0, fmt.Errorf("the supervisor has ended (%v), and the program cannot use sockets without it, so it was killed", state)
}

func startSupervisor(inherited inheritance) (channel int, supervisor *os.Process, theirs int, err error) {
	// The supervisor inherits its end where it is, as it does all descriptors
	// that are meant for the program.
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET, 0)
	if err != nil {
		return 0, nil, 0, err
	}
	defer unix.Close(ends[1])
	unix.CloseOnExec(ends[0])
	pid, err := startSelf(os.Args, append(os.Environ(), channelEnv+"="+strconv.Itoa(ends[1]), inheritanceEnv+"="+inherited.String()))
	if err != nil {
		return 0, nil, 0, err
	}
	supervisor, err = os.FindProcess(pid)
	return ends[0], supervisor, ends[1], err
}

func startSelf(args, env []string) (pid int, err error) {
	self, err := os.Executable()
	if err != nil {
		return 0, err
	}
	return syscall.ForkExec(self, args, &syscall.ProcAttr{Env: env, Files: []uintptr{0, 1, 2}})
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
	setMask(0)
	_ = unix.Tgkill(os.Getpid(), unix.Gettid(), status.Signal())
	return 128 + int(status.Signal()) // as the first process of a PID namespace, which cannot kill itself
}
