//go:build linux && !gords_portable

package supervise

import (
	"encoding/binary"
	"math"
	"os"
	"runtime"
	"strconv"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// echoTime is how far apart the front and the witness may get one signal. A
// service manager signals the processes of a unit one by one.
const echoTime = 20 * time.Millisecond

// witness tells a signal for the front alone from one for its whole process group
// or unit, which the program has got too; the signal itself does not say. It is a
// process of that group which blocks all signals, so that they stay pending.
type witness struct {
	process *os.Process
	// requests takes the sets of signals that it is to discard.
	requests int
	// seen is when each signal was last found pending.
	seen [lastSignal + 1]time.Time
}

func startWitness() (*witness, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	defer unix.Close(ends[0])
	var commandLine [][]byte
	for _, arg := range os.Args {
		commandLine = append(commandLine, unsafe.Slice(unsafe.StringData(arg), len(arg)))
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer setMask(setMask(math.MaxUint64))
	pid, errno := forkWitness(uintptr(ends[0]), commandLine, []byte("signal-witness\x00"), []byte("/\x00"))
	if errno != 0 {
		return nil, errno
	}
	process, err := os.FindProcess(int(pid))
	return &witness{process: process, requests: ends[1]}, err
}

// forkWitness forks without an exec, since Go's runtime would unblock signals. So
// the child may use nothing of that runtime. It drops the front's name and command
// line, or pkill rds-run would look like a signal for the group.
//
//go:nosplit
//go:norace
//go:nocheckptr
func forkWitness(requests uintptr, commandLine [][]byte, name, root []byte) (pid uintptr, errno syscall.Errno) {
	pid, _, errno = syscall.RawSyscall6(unix.SYS_CLONE, uintptr(unix.SIGCHLD), 0, 0, 0, 0, 0)
	if pid != 0 || errno != 0 {
		return pid, errno
	}
	for _, arg := range commandLine {
		clear(arg)
	}
	_, _, _ = syscall.RawSyscall6(unix.SYS_PRCTL, unix.PR_SET_NAME, uintptr(unsafe.Pointer(&name[0])), 0, 0, 0, 0)
	_, _, _ = syscall.RawSyscall6(unix.SYS_CHDIR, uintptr(unsafe.Pointer(&root[0])), 0, 0, 0, 0, 0)
	_, _, _ = syscall.RawSyscall6(unix.SYS_DUP3, requests, 0, 0, 0, 0, 0)
	_, _, _ = syscall.RawSyscall6(unix.SYS_CLOSE_RANGE, 1, math.MaxUint32, 0, 0, 0, 0)
	var set signalSet
	var noWait unix.Timespec
	for {
		if n, _, _ := syscall.RawSyscall6(unix.SYS_READ, 0, uintptr(unsafe.Pointer(&set)), 8, 0, 0, 0); n != 8 {
			_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, 0, 0, 0, 0, 0, 0)
		}
		for errno = 0; errno == 0; {
			_, _, errno = syscall.RawSyscall6(unix.SYS_RT_SIGTIMEDWAIT, uintptr(unsafe.Pointer(&set)), 0, uintptr(unsafe.Pointer(&noWait)), 8, 0, 0)
		}
	}
}

// saw reports whether the witness has got a signal too. If not, that takes echoTime.
func (w *witness) saw(a arrival) bool {
	signs := setOf(a.signal)
	if signs&stopSignals != 0 { // SIGCONT discards those
		signs |= setOf(unix.SIGCONT)
	}
	if w.pending()&signs == 0 {
		if a.at.Sub(w.seen[a.signal]) < echoTime { // it was discarded along with the last
			return true
		}
		time.Sleep(time.Until(a.at.Add(echoTime)))
		if w.pending()&signs == 0 {
			return false
		}
	}
	w.discard(a.signal)
	w.seen[a.signal] = time.Now()
	return true
}

func (w *witness) pending() signalSet {
	set, _ := strconv.ParseUint(statusField(w.process.Pid, "ShdPnd"), 16, 64) // none if it has been killed
	return signalSet(set)
}

func (w *witness) discard(s syscall.Signal) {
	if w.pending()&setOf(s) != 0 {
		_, _ = unix.Write(w.requests, binary.NativeEndian.AppendUint64(nil, uint64(setOf(s))))
	}
}

// resume is for a witness that was stopped with the group, which the front no longer is.
func (w *witness) resume() {
	_ = w.process.Signal(unix.SIGCONT) // it may have been killed
	w.discard(unix.SIGCONT)
}

func (w *witness) stop() {
	_ = w.process.Kill() // it may have been killed
	_, _ = w.process.Wait()
}
