package supervise

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"os/signal"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// releasePause is how often a supervisor whose program has ended asks if it may end too.
const releasePause = 250 * time.Millisecond

// Service is what a supervisor does for the program.
type Service interface {
	// Settle finishes the work for the processes that have ended.
	Settle()
	// Abort is called if the front has been killed.
	Abort()
	// Release frees what is no longer in use, and reports whether that was all.
	Release() bool
}

// Supervisor is the process between the front and the program.
type Supervisor struct {
	channel *os.File
	front   *os.Process
	// caught has the signals that were sent to this process, and seen says when.
	caught   <-chan os.Signal
	seen     map[syscall.Signal]time.Time
	children chan os.Signal
	// program is 0 once it has been waited for.
	program int
	stopped bool
}

// Connect returns the supervisor, or nil if this process is to be the front.
func Connect() *Supervisor {
	fd, err := strconv.Atoi(os.Getenv(channelEnv))
	if err != nil {
		return nil
	}
	_ = os.Unsetenv(channelEnv) // cannot fail
	unix.CloseOnExec(fd)
	s := &Supervisor{
		channel: os.NewFile(uintptr(fd), "front"), caught: catchSignals(),
		seen: map[syscall.Signal]time.Time{}, children: make(chan os.Signal, 1),
	}
	s.front, _ = os.FindProcess(os.Getppid()) // never fails on Linux
	signal.Notify(s.children, unix.SIGCHLD)
	return s
}

// Probed returns the result of the front's probe.
func (s *Supervisor) Probed() error {
	verdict := make([]byte, 1024)
	n, err := s.channel.Read(verdict)
	if err == nil && n > 1 {
		err = errors.New(string(verdict[1:n]))
	}
	return err
}

// Spawn starts the program from the calling thread, as execvp would. If it
// fails, it says with which status to exit.
func (s *Supervisor) Spawn(args []string) (status int, err error) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return Failed, fmt.Errorf("adopt the program's orphans: %w", err)
	}
	attributes := &syscall.ProcAttr{Env: os.Environ(), Files: []uintptr{0, 1, 2}}
	path, err := exec.LookPath(args[0])
	if err == nil || errors.Is(err, exec.ErrDot) {
		s.program, err = syscall.ForkExec(path, args, attributes)
	}
	if errors.Is(err, unix.ENOEXEC) {
		s.program, err = syscall.ForkExec("/bin/sh", append([]string{"sh", path}, args[1:]...), attributes)
	}
	if lookup, ok := errors.AsType[*exec.Error](err); ok {
		err = lookup.Err
	}
	switch {
	case err == nil:
		return 0, nil
	case errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist):
		status = NotFound
	default:
		status = NotExecutable
	}
	return status, fmt.Errorf("cannot run %s: %w", args[0], err)
}

// Run returns when the program and all its descendants have ended, and the
// service is no longer in use.
func (s *Supervisor) Run(service Service) {
	s.report(started, uint32(s.program))
	releaseInherited()
	status, alone := s.follow(service)
	service.Settle()
	if alone && service.Release() {
		s.report(ended, uint32(status))
		return
	}
	detach()
	s.report(outlived, uint32(status))
	for {
		if _, err := syscall.Wait4(-1, nil, unix.WALL, nil); errors.Is(err, unix.ECHILD) {
			break
		}
	}
	for service.Settle(); !service.Release(); {
		time.Sleep(releasePause)
	}
}

func (s *Supervisor) report(kind, value uint32) {
	_ = binary.Write(s.channel, binary.NativeEndian, report{kind, value}) // the front may have been killed
}

// follow passes signals to the program until it ends. It reports whether it was
// the last descendant.
func (s *Supervisor) follow(service Service) (status syscall.WaitStatus, alone bool) {
	requests, doubtful := s.requests(), make(chan syscall.Signal, lastSignal)
	for s.program != 0 {
		select {
		case <-s.children:
			status, alone = s.reap()
		case caught := <-s.caught:
			s.seen[caught.(syscall.Signal)] = time.Now()
		case requested, ok := <-requests:
			switch {
			case !ok:
				requests = nil
				service.Abort()
				service.Release()
			case mayBeFromTerminal(requested):
				time.AfterFunc(echoTime, func() { doubtful <- requested })
			case requested != unix.SIGCONT || s.stopped: // else it is our own, to the front
				_ = unix.Kill(s.program, requested) // cannot fail before it is waited for
			}
		case requested := <-doubtful:
			if time.Since(s.seen[requested]) > 3*echoTime { // then only the front got it
				_ = unix.Kill(s.program, requested)
			}
		}
	}
	return status, alone
}

// requests yields the signals that the front gets, and ends with the front.
func (s *Supervisor) requests() <-chan syscall.Signal {
	requests := make(chan syscall.Signal)
	go func() {
		defer close(requests)
		for number := make([]byte, 1); ; requests <- syscall.Signal(number[0]) {
			if _, err := s.channel.Read(number); err != nil {
				return
			}
		}
	}()
	return requests
}

// reap waits for the children that have ended, and has the front stop and go on
// with the program. The results count if the program was among them.
func (s *Supervisor) reap() (programStatus syscall.WaitStatus, alone bool) {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, unix.WNOHANG|unix.WUNTRACED|unix.WCONTINUED|unix.WALL, nil)
		switch {
		case pid <= 0:
			return programStatus, errors.Is(err, unix.ECHILD)
		case pid != s.program:
			continue
		case status.Stopped():
			_ = s.front.Signal(unix.SIGSTOP) // it may have been killed
		case s.stopped:
			_ = s.front.Signal(unix.SIGCONT)
		}
		if s.stopped = status.Stopped(); status.Exited() || status.Signaled() {
			s.program, programStatus = 0, status
		}
	}
}

// releaseInherited lets go of what was only held for the program, so that the
// supervisor keeps no pipe open and no file system busy.
func releaseInherited() {
	signal.Ignore(unix.SIGTTOU) // so that it may write to the terminal from the background
	_ = os.Chdir("/")
	silence(0, 1)
	entries, _ := os.ReadDir("/proc/self/fd") // then they stay open
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		if flags, err := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0); fd > 2 && err == nil && flags&unix.FD_CLOEXEC == 0 {
			unix.Close(fd)
		}
	}
}

// detach leaves the terminal's session, and a standard error whose reader would
// wait for its end.
func detach() {
	_, _ = unix.Setsid() // fails only for the leader of a group, which is the front at most
	if stat, err := os.Stderr.Stat(); err == nil && stat.Mode()&fs.ModeNamedPipe != 0 {
		silence(2)
	}
}

func silence(fds ...int) {
	null, err := unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return
	}
	defer unix.Close(null)
	for _, fd := range fds {
		_ = unix.Dup3(null, fd, 0) // both are valid
	}
}
