//go:build linux && !gords_portable

package supervise

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// inheritanceEnv takes the inheritance from the front to the launcher.
const inheritanceEnv = "GORDS_INHERITANCE"

// inheritance is what the front was started with, and a child of a Go program does not get.
type inheritance struct {
	front            int
	ignored, blocked signalSet
	// closed has a bit for each of the standard descriptors.
	closed uint64
}

func (in inheritance) String() string { return fmt.Sprint(in.front, in.ignored, in.blocked, in.closed) }

// IsLauncher reports whether this process is to call [Launch].
func IsLauncher() bool { return os.Getenv(inheritanceEnv) != "" && os.Getenv(channelEnv) == "" }

// Launch replaces this process with the program, as execvp would. If it fails,
// it says with which status to exit.
func Launch(args []string) (status int, err error) {
	var in inheritance
	if _, err := fmt.Sscan(os.Getenv(inheritanceEnv), &in.front, &in.ignored, &in.blocked, &in.closed); err != nil || len(args) == 0 {
		return Failed, fmt.Errorf("%s is for rds-run's own use; unset it", inheritanceEnv)
	}
	_ = os.Unsetenv(inheritanceEnv) // cannot fail
	path, err := exec.LookPath(args[0])
	if err == nil || errors.Is(err, exec.ErrDot) {
		in.restore()
		err = syscall.Exec(path, args, os.Environ())
	}
	if errors.Is(err, unix.ENOEXEC) {
		err = syscall.Exec("/bin/sh", append([]string{"sh", path}, args[1:]...), os.Environ())
	}
	if lookup, ok := errors.AsType[*exec.Error](err); ok {
		err = lookup.Err
	}
	status = NotExecutable
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		status = NotFound
	}
	return status, fmt.Errorf("cannot run %s: %w", args[0], err)
}

// restore prepares the calling thread for exec.
func (in inheritance) restore() {
	// A service manager names the process for which its other variables hold.
	for _, name := range []string{"LISTEN_PID", "WATCHDOG_PID", "SYSTEMD_EXEC_PID"} {
		if os.Getenv(name) == strconv.Itoa(in.front) {
			_ = os.Setenv(name, strconv.Itoa(os.Getpid())) // cannot fail for these
		}
	}
	_ = os.Unsetenv("LISTEN_PIDFDID") // a second check of the same, which is optional
	for fd := range 3 {
		if in.closed>>fd&1 != 0 {
			unix.CloseOnExec(fd)
		}
	}
	runtime.LockOSThread()
	setMask(in.blocked)
	for s := syscall.Signal(1); s <= lastSignal; s++ {
		var inherited action
		if in.ignored&setOf(s) != 0 {
			inherited.handler = ignore
		}
		sigaction(s, &inherited, nil)
	}
}
