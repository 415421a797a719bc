//go:build linux && !gords_portable

package supervise

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/signal"
	"slices"
	"strconv"
	"strings"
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
	// Release frees what no other program uses, or with force all, and reports
	// whether nothing is left.
	Release(force bool) bool
}

// Supervisor is the process between the front and the program.
type Supervisor struct {
	channel int
	front   *os.Process
	program int
	// relay is nil unless there is a service manager.
	relay *relay
	// terminated holds a SIGTERM that was sent to this process.
	children, terminated chan os.Signal
	stopped              bool
}

// Connect returns the supervisor, or nil if this process is not to be that.
func Connect() *Supervisor {
	fd, err := strconv.Atoi(os.Getenv(channelEnv))
	if err != nil {
		return nil
	}
	_ = os.Unsetenv(channelEnv) // cannot fail
	unix.CloseOnExec(fd)
	s := &Supervisor{channel: fd, children: make(chan os.Signal, 1), terminated: make(chan os.Signal, 1)}
	s.front, _ = os.FindProcess(os.Getppid()) // never fails on Linux
	signal.Notify(s.children, unix.SIGCHLD)
	return s
}

// Probed returns the result of the front's probe.
func (s *Supervisor) Probed() error {
	verdict, err := receive(s.channel, 0)
	if err == nil && len(verdict.data) > 1 {
		err = errors.New(string(verdict.data[1:]))
	}
	return err
}

// Spawn starts the program from the calling thread.
func (s *Supervisor) Spawn(args []string) (err error) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("adopt the program's orphans: %w", err)
	}
	env := os.Environ()
	if s.relay != nil {
		i := slices.IndexFunc(env, func(entry string) bool { return strings.HasPrefix(entry, notifyEnv+"=") })
		env[i] = notifyEnv + "=" + s.relay.name
	}
	if s.program, err = startSelf(append(os.Args[:1:1], args...), env); err != nil {
		return fmt.Errorf("start a process: %w", err)
	}
	return nil
}

// Prepare comes just before [Supervisor.Spawn], on a thread whose calls are not
// trapped. Until then, a signal that would end the program ends this process.
func (s *Supervisor) Prepare() (err error) {
	if s.relay, err = newRelay(); err != nil {
		return fmt.Errorf("listen for the program's messages to the service manager: %w", err)
	}
	catchSignals()
	signal.Notify(s.terminated, unix.SIGTERM)
	return nil
}

// Run returns when the program and all its descendants have ended, and the
// service is no longer in use. After a SIGTERM, other programs' use does not count.
func (s *Supervisor) Run(service Service) {
	_, _ = unix.Setsid() // fails only for the leader of a group, which is the front at most
	s.reportNumber(started, uint32(s.program))
	releaseInherited()
	if s.relay != nil {
		go s.relay.run(s)
	}
	status, alone := s.follow()
	if s.relay != nil {
		s.relay.flush(s)
	}
	release := func() bool { return service.Release(len(s.terminated) > 0) }
	service.Settle()
	if alone && release() {
		s.reportNumber(ended, uint32(status))
		return
	}
	releaseStderr()
	s.reportNumber(outlived, uint32(status))
	for {
		if _, err := syscall.Wait4(-1, nil, unix.WALL, nil); errors.Is(err, unix.ECHILD) {
			break
		}
	}
	for service.Settle(); !release(); {
		time.Sleep(releasePause)
	}
}

func (s *Supervisor) reportNumber(kind byte, value uint32) {
	s.report(kind, binary.NativeEndian.AppendUint32(nil, value), nil)
}

func (s *Supervisor) report(kind byte, body, rights []byte) {
	_ = unix.Sendmsg(s.channel, append([]byte{kind}, body...), rights, nil, unix.MSG_NOSIGNAL) // the front may have been killed
}

// follow waits for the program's end, and reports whether it was the last descendant.
func (s *Supervisor) follow() (status syscall.WaitStatus, alone bool) {
	frontKilled := make(chan struct{}, 1)
	go func() {
		_, _ = receive(s.channel, 0) // the front sends no more
		frontKilled <- struct{}{}
	}()
	for over := false; !over; {
		select {
		case <-s.children:
			status, over, alone = s.reap()
		case <-frontKilled:
			_ = unix.Kill(s.program, unix.SIGKILL) // cannot fail before it is waited for
		}
	}
	return status, alone
}

// reap waits for the children that have ended, and has the front stop and go on
// with the program. It reports whether the program was among them.
func (s *Supervisor) reap() (programStatus syscall.WaitStatus, over, alone bool) {
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, unix.WNOHANG|unix.WUNTRACED|unix.WCONTINUED|unix.WALL, nil)
		switch {
		case pid <= 0:
			return programStatus, over, errors.Is(err, unix.ECHILD)
		case pid != s.program || over:
			continue
		case status.Stopped():
			_ = s.front.Signal(unix.SIGSTOP) // it may have been killed
		case s.stopped:
			_ = s.front.Signal(unix.SIGCONT)
		}
		s.stopped = status.Stopped()
		programStatus, over = status, status.Exited() || status.Signaled()
	}
}

// releaseInherited lets go of what was only held for the program, so that this
// process keeps no pipe open and no file system busy. Standard error is for its reports.
func releaseInherited() {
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

// releaseStderr lets go of one whose reader would wait for its end.
func releaseStderr() {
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
