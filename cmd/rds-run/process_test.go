//go:build linux && !gords_portable

package main

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/test/testnet"
)

func TestEndsAsItsProgramDoes(t *testing.T) {
	t.Parallel()
	script, unfit := filepath.Join(t.TempDir(), "script"), filepath.Join(t.TempDir(), "unfit")
	check(t, os.WriteFile(unfit, nil, 0o600))
	prepare(t, "sh", "-c", `echo 'exit $1' >$0; chmod +x $0`, script).start().expectEnd(success) // here a fork could hold it open
	for _, c := range []struct {
		args           []string
		state, message string
	}{
		{[]string{"sh", "-c", "exit 7"}, "exit status 7", ""},
		{[]string{"sh", "-c", "kill -USR1 $$"}, "signal: user defined signal 1", ""},
		{[]string{"sh", "-c", "ulimit -c 0; kill -SEGV $$"}, "signal: segmentation fault", ""},
		{[]string{"sh", "-c", "kill -KILL $$"}, "signal: killed", ""},
		{[]string{script, "9"}, "exit status 9", ""},
		{[]string{"no-such-program"}, "exit status 127", "cannot run no-such-program"},
		{[]string{unfit}, "exit status 126", "permission denied"},
		{[]string{"--no-such-flag", "true"}, "exit status 125", "unknown flag"},
		{nil, "exit status 125", "no program given"},
		{[]string{"-h"}, success, "--tls-cert"},
		{[]string{self(t, name), "true"}, "exit status 125", "Linux allows only one"},
	} {
		run(t, c.args...).expectEnd(c.state, c.message)
	}
}

// echoSignals prints its pid, and then the name of each signal.
const echoSignals = `
signal.pthread_sigmask(signal.SIG_BLOCK, wanted := {signal.SIGINT, signal.SIGHUP, signal.SIGUSR2, signal.SIGRTMAX})
print(os.getpid())
while True:
    print(signal.Signals(signal.sigwait(wanted)).name)
`

func processState(pid int) string {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid)) // empty once it has gone
	_, rest, _ := strings.Cut(string(stat), ") ")
	return rest[:min(1, len(rest))]
}

func awaitExit(t *testing.T, pid int) {
	t.Helper()
	testnet.WaitFor(t, "the process to end", func() bool { state := processState(pid); return state == "" || state == "Z" })
}

func (p *process) number() int {
	p.t.Helper()
	n, err := strconv.Atoi(p.line())
	check(p.t, err)
	return n
}

func TestSignalsPassThrough(t *testing.T) {
	t.Parallel()
	p := run(t, python(t, echoSignals)...)
	program := p.number()
	for name, s := range map[string]syscall.Signal{"SIGHUP": unix.SIGHUP, "SIGUSR2": unix.SIGUSR2, "SIGRTMAX": 64} {
		check(t, p.Process.Signal(s))
		p.expect(name)
	}
	check(t, unix.Kill(program, unix.SIGSTOP))
	testnet.WaitFor(t, "rds-run to stop with its program", func() bool { return processState(p.Process.Pid) == "T" })
	check(t, p.Process.Signal(unix.SIGCONT))
	check(t, p.Process.Signal(unix.SIGHUP))
	p.expect("SIGHUP")
	check(t, p.Process.Signal(unix.SIGTERM))
	p.expectEnd("signal: terminated")
}

func TestInterruptReachesAProgramOnATerminal(t *testing.T) {
	t.Parallel()
	keyboard, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	if err != nil {
		testnet.Skip(t, "it needs a terminal: %v", err)
	}
	defer keyboard.Close()
	check(t, unix.IoctlSetPointerInt(int(keyboard.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(keyboard.Fd()), unix.TIOCGPTN)
	check(t, err)
	terminal, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	defer terminal.Close()

	p := underRun(t, python(t, `
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
print(input(), os.tcgetpgrp(0) == os.getpgrp())
while True:
    print("from", "the terminal" if signal.sigwaitinfo({signal.SIGINT}).si_pid == 0 else "a process")
`)...)
	p.Stdin, p.SysProcAttr.Setctty = terminal, true
	p.start()
	_, err = keyboard.WriteString("typed\n")
	check(t, err)
	p.expect("typed True")
	check(t, p.Process.Signal(unix.SIGINT))
	p.expect("from a process")
	_, err = keyboard.WriteString("\x03")
	check(t, err)
	p.expect("from the terminal")
}

func TestDaemonKeepsItsSockets(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	p := run(t, python(t, `
s = rds("%v", 4000)
print(os.getppid())
if os.fork():
    sys.exit(3)
os.setsid()
if os.fork():
    os._exit(0)
os.close(1)
signal.alarm(120)
data, source = s.recvfrom(100)
rds("%[1]v").sendto(data.upper(), source)
`, ips[0])...)
	supervisor := p.number()
	p.expectEnd("exit status 3")
	if rest := p.rest(); rest != "" { // this ends only if the supervisor has let go of the pipe
		t.Errorf("more output: %q", rest)
	}
	s := listen(t, ips[1])
	send(t, s, ips[0], "still there?")
	receive(t, s, "STILL THERE?")
	awaitExit(t, supervisor)
}

func TestProgramDoesNotHangIfItsSupervisorIsKilled(t *testing.T) {
	t.Parallel()
	const script = `
import select, threading
blocked, polled = rds("%v"), rds("%[1]v")
thread = threading.Thread(target=attempt, args=(blocked.recv, 1))
thread.start()
print(os.getppid())
select.select([polled], [], [])
thread.join()
attempt(polled.recv, 1)
attempt(socket.socket().bind, ("%[1]v", 0))
`
	t.Run("supervisor", func(t *testing.T) {
		p := run(t, python(t, script+"input()", testnet.Addr(t))...)
		check(t, unix.Kill(p.number(), unix.SIGKILL))
		p.expectEnd("exit status 125", "the supervisor has ended")
		p.rest() // ends with the program
	})
	t.Run("both", func(t *testing.T) {
		p := run(t, python(t, script, testnet.Addr(t))...)
		supervisor := p.number()
		check(t, p.Process.Signal(unix.SIGSTOP))
		testnet.WaitFor(t, "the front to stop", func() bool { return processState(p.Process.Pid) == "T" })
		check(t, unix.Kill(supervisor, unix.SIGKILL))
		p.expect("ENOSYS", "ENOSYS", "ENOSYS")
	})
}

// denyAndRun refuses one system call, as a container's profile does. If the index and the
// value of an argument follow its number, it refuses only that, as an older kernel does.
func denyAndRun(rule string, args []string) {
	runtime.LockOSThread()
	var denied, index, value, mask uint32
	errno := unix.EPERM
	if n, _ := fmt.Sscan(rule, &denied, &index, &value); n == 3 {
		errno, mask = unix.EINVAL, math.MaxUint32
	}
	program := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: denied, Jf: 4},
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 16 + 8*index},
		{Code: unix.BPF_ALU | unix.BPF_AND, K: mask},
		{Code: unix.BPF_JMP | unix.BPF_JEQ, K: value, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(errno)},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
	}
	_ = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
	_, _, _ = unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0,
		uintptr(unsafe.Pointer(&unix.SockFprog{Len: uint16(len(program)), Filter: &program[0]})))
	panic(syscall.Exec(args[0], args, os.Environ()))
}

func TestDenialIsExplainedBeforeTheProgramStarts(t *testing.T) {
	t.Parallel()
	for number, remedy := range map[int]string{
		unix.SYS_SECCOMP: "allow the seccomp", unix.SYS_PROCESS_VM_READV: "SYS_PTRACE", unix.SYS_PIDFD_GETFD: "SYS_PTRACE",
	} {
		p := prepare(t, self(t, "deny"), strconv.Itoa(number), self(t, name), "echo", "started").start()
		if output := p.rest(); output != "" {
			t.Errorf("without call %d the program printed %q", number, output)
		}
		p.expectEnd("exit status 125", remedy)
	}
}
