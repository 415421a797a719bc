//go:build linux && !gords_portable

package seccomp

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

func (c *Call) proc(name string) string { return "/proc/" + strconv.Itoa(int(c.tid)) + "/" + name }

// CheckAccess reports why this process could not serve the calls of a child,
// if it could not. The child has the descriptor fd.
func CheckAccess(child, fd int) error {
	const remedy = "a container needs CAP_SYS_PTRACE (docker run --cap-add SYS_PTRACE), and a host kernel.yama.ptrace_scope of 0 or 1"
	c := Call{notification: notification{tid: int32(child)}}
	if self, _ := os.Readlink("/proc/self"); self != strconv.Itoa(os.Getpid()) {
		return errors.New("/proc does not show this process; mount the one of its PID namespace there")
	}
	_, err := unix.ProcessVMReadv(child, []unix.Iovec{{Base: new(byte), Len: 1}}, []unix.RemoteIovec{{Len: 1}}, 0)
	if err != nil && !errors.Is(err, unix.EFAULT) { // address 0 is looked at only if access is granted
		return fmt.Errorf("cannot reach the memory of the program (%w); %s", err, remedy)
	}
	borrowed, err := c.borrow(fd)
	if err != nil {
		return fmt.Errorf("cannot reach the descriptors of the program (%w); %s", err, remedy)
	}
	borrowed.Close()
	return nil
}

// SocketInode returns the inode of the socket that the thread has as fd, or 0 for
// any other file. If there is no such descriptor, the error matches ENOENT.
func (c *Call) SocketInode(fd int) (uint64, error) {
	var link [len("socket:[18446744073709551615]")]byte
	path := []byte(c.proc("fd/" + strconv.Itoa(fd) + "\x00"))
	// Unlike a stat, this waits for no file system.
	n, _, errno := unix.RawSyscall6(unix.SYS_READLINKAT, 0, uintptr(unsafe.Pointer(&path[0])), uintptr(unsafe.Pointer(&link)), uintptr(len(link)), 0, 0)
	if errno != 0 {
		return 0, errno
	}
	if number, ok := bytes.CutPrefix(link[:n-1], []byte("socket:[")); ok {
		return strconv.ParseUint(string(number), 10, 64)
	}
	return 0, nil
}

// Signalled reports whether the thread has a signal to handle. A signal makes
// the kernel move it from interruptible sleep to one that shows as D.
func (c *Call) Signalled() (bool, error) {
	stat, _ := os.ReadFile(c.proc("task/" + strconv.Itoa(int(c.tid)) + "/stat")) // unreadable only if it has gone
	if err := c.Check(); err != nil {
		return false, err
	}
	return bytes.HasPrefix(stat[bytes.LastIndexByte(stat, ')')+1:], []byte(" D")), nil
}

// Nonblocking reports whether the thread's descriptor has O_NONBLOCK. It is slower
// than [Borrowed.Nonblocking].
func (c *Call) Nonblocking(fd int) (bool, error) {
	info, err := os.ReadFile(c.proc("fdinfo/" + strconv.Itoa(fd)))
	if err != nil {
		return false, err
	}
	var position, flags int
	_, err = fmt.Sscanf(string(info), "pos: %d\nflags: %o", &position, &flags)
	return flags&unix.O_NONBLOCK != 0, err
}

// ProcessTime returns how long the threads of a process have run, or -1 if it has
// gone. A signal makes a thread run, so [Call.Signalled] cannot change while this
// does not, and it costs a twentieth as much.
func ProcessTime(pid int) int64 {
	const scheduled = 2 // CPUCLOCK_SCHED
	var t unix.Timespec
	if _, _, errno := unix.RawSyscall(unix.SYS_CLOCK_GETTIME, uintptr(^pid<<3|scheduled), uintptr(unsafe.Pointer(&t)), 0); errno != 0 {
		return -1
	}
	return t.Nano()
}

// OpenNetwork returns the thread's network namespace.
func (c *Call) OpenNetwork() (*os.File, error) { return os.Open(c.proc("ns/net")) }

// SharesNamespace reports whether the thread is in this process's namespace of a
// kind, such as "net".
func (c *Call) SharesNamespace(kind string) (bool, error) {
	own, _ := os.Readlink("/proc/self/ns/" + kind)
	other, err := os.Readlink(c.proc("ns/" + kind))
	if errors.Is(err, unix.ENOENT) { // the kernel has no such namespaces
		err = c.Check()
	}
	return own == other, err
}

// Identity is who a thread is. The ids and capabilities are the effective ones.
type Identity struct {
	PID, Parent  int
	UID, GID     int
	Groups       []int
	Capabilities uint64
}

// Identity returns who the thread is.
func (c *Call) Identity() (id Identity, err error) {
	status, err := os.ReadFile(c.proc("status"))
	if err != nil {
		return id, err
	}
	for line := range strings.Lines(string(status)) {
		key, value, _ := strings.Cut(line, ":")
		switch key {
		case "Tgid":
			_, err = fmt.Sscan(value, &id.PID)
		case "PPid":
			_, err = fmt.Sscan(value, &id.Parent)
		case "Uid":
			_, err = fmt.Sscan(value, new(int), &id.UID)
		case "Gid":
			_, err = fmt.Sscan(value, new(int), &id.GID)
		case "CapEff":
			_, err = fmt.Sscanf(value, "%x", &id.Capabilities)
		case "Groups":
			for group := range strings.FieldsSeq(value) {
				number, _ := strconv.Atoi(group)
				id.Groups = append(id.Groups, number)
			}
		}
		if err != nil {
			return id, fmt.Errorf("read %s of thread %d: %w", key, c.tid, err)
		}
	}
	return id, nil
}

// Do calls f on a thread that has the user and groups of id, so that whomever it
// connects to judges the program and not this process. The thread is in the given
// network namespace, unless that is nil.
func (id Identity) Do(network *os.File, f func() error) error {
	groups, _ := os.Getgroups() // without them, the thread is changed needlessly
	if id.UID == os.Geteuid() && id.GID == os.Getegid() && slices.Equal(id.Groups, groups) {
		return InNetwork(network, f)
	}
	return onNewThread(network, func() error {
		if err := id.assume(); err != nil {
			return err
		}
		return f()
	})
}

// InNetwork calls f on a thread in a network namespace. Nil is this process's own.
func InNetwork(network *os.File, f func() error) error {
	if network == nil {
		return f()
	}
	return onNewThread(network, f)
}

func onNewThread(network *os.File, f func() error) (err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // for good, so that the thread ends with the goroutine
		if network != nil {
			err = unix.Setns(int(network.Fd()), unix.CLONE_NEWNET)
		}
		if err == nil {
			err = f()
		}
	}()
	<-done
	return err
}

// assume changes the calling thread alone, unlike the functions of package syscall.
func (id Identity) assume() error {
	if err := unix.Setgroups(id.Groups); err != nil {
		return unix.EACCES
	}
	const unchanged = ^uintptr(0)
	for _, change := range [][2]uintptr{{unix.SYS_SETRESGID, uintptr(id.GID)}, {unix.SYS_SETRESUID, uintptr(id.UID)}} {
		if _, _, errno := unix.RawSyscall(change[0], unchanged, change[1], unchanged); errno != 0 {
			return unix.EACCES
		}
	}
	return nil
}
