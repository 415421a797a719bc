//go:build linux && !gords_portable

package main

import (
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/test/testnet"
)

// twins plays a scene with a program under env and under rds-run, and requires the
// same transcript. The scene starts its program with the given wrapper.
func twins(t *testing.T, want string, scene func(wrapper string) string) {
	t.Helper()
	t.Parallel()
	underEnv, ours := scene("env"), scene(self(t, name))
	if underEnv != ours || !strings.Contains(underEnv, want) {
		t.Errorf("want %q\nunder env:\n%s\nunder rds-run:\n%s", want, underEnv, ours)
	}
}

func startWith(t *testing.T, wrapper, script string, args ...any) *process {
	t.Helper()
	return prepare(t, append([]string{wrapper}, python(t, script, args...)...)...).start()
}

func (p *process) signalGroup(s syscall.Signal) {
	p.t.Helper()
	check(p.t, unix.Kill(-p.Process.Pid, s))
}

func needCgo(t *testing.T) {
	t.Helper()
	build, _ := debug.ReadBuildInfo()
	if slices.Contains(build.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "0"}) {
		testnet.Skip(t, "it needs cgo, without which Go's runtime hides much about signals")
	}
}

func TestTwinInheritance(t *testing.T) {
	needCgo(t)
	const starter = `
import resource
for s in signal.SIGHUP, signal.SIGQUIT, signal.SIGPIPE, signal.SIGTERM, signal.SIGURG, 40:
    signal.signal(s, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGUSR2, signal.SIGTERM, signal.SIGCHLD, 41})
resource.setrlimit(resource.RLIMIT_NOFILE, (900, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
os.dup2(0, 3), os.dup2(0, 7), os.close(0), os.umask(0o27)
os.environ["LISTEN_PID"] = os.environ["WATCHDOG_PID"] = os.environ["STARTED"] = str(os.getpid())
os.execvp(sys.argv[1], sys.argv[1:])
`
	const report = `
print(sys.argv[1:], os.getcwd(), os.listdir("/proc/self/fd"), open("/proc/self/limits").read())
print([line for line in open("/proc/self/status") if line.startswith(("SigIgn", "SigBlk", "Umask"))])
print([os.environ.pop(name) == str(os.getpid()) for name in ("LISTEN_PID", "WATCHDOG_PID")])
started = int(os.environ.pop("STARTED"))
print(os.getpgrp() == started, os.getsid(0) == started, os.environ)
`
	twins(t, "['--verbose', '', 'a b']", func(wrapper string) string {
		p := prepare(t, slices.Concat(python(t, starter), []string{wrapper}, python(t, report), []string{"--verbose", "", "a b"})...).start()
		defer p.expectEnd(success)
		return p.rest()
	})
}

// Real-time signals never merge, so a second copy would show. The last comes after
// any such copy, since rds-run passes signals on in order.
func TestTwinGetsEachSignalOnce(t *testing.T) {
	const script = `
signal.pthread_sigmask(signal.SIG_BLOCK, wanted := {signal.SIGTERM, signal.SIGTSTP, 40, 41, 64})
print("ready")
while (s := signal.sigwait(wanted)) != 64:
    print(int(s))
`
	twins(t, "15 40 20 41", func(wrapper string) string {
		p := startWith(t, wrapper, script)
		p.expect("ready")
		var got []string
		for _, s := range []syscall.Signal{unix.SIGTERM, 40, unix.SIGTSTP} {
			p.signalGroup(s)
			got = append(got, p.line())
		}
		check(t, p.Process.Signal(syscall.Signal(41)))
		got = append(got, p.line())
		check(t, p.Process.Signal(syscall.Signal(64)))
		defer p.expectEnd(success)
		return strings.Join(got, " ") + p.rest()
	})
}

// Python shows a signal's value as its status. The values of the burst add up to 4950.
func TestTwinGetsEverySignalAndItsValue(t *testing.T) {
	needCgo(t)
	const script = `
import ctypes
plain = [signal.SIGCHLD, signal.SIGURG, signal.SIGPROF, signal.SIGSEGV, signal.SIGRTMIN]
signal.pthread_sigmask(signal.SIG_BLOCK, plain)
started = int(input())
for s in plain:
    os.kill(started, s)
    print(signal.sigwait(plain) == s, end=" ")
for value in range(100):
    ctypes.CDLL(None).sigqueue(started, signal.SIGRTMIN, value)
burst = [signal.sigwaitinfo(plain) for _ in range(100)]
print(sum(info.si_status for info in burst), {info.si_pid for info in burst} == {os.getpid()})
`
	twins(t, "True True True True True 4950 True", func(wrapper string) string {
		p := startWith(t, wrapper, script)
		_, err := fmt.Fprintln(p.input, p.Process.Pid)
		check(t, err)
		defer p.expectEnd(success)
		return p.rest()
	})
}

func TestTwinAloneHoldsItsDescriptors(t *testing.T) {
	twins(t, "EOF EOF", func(wrapper string) string {
		reader, writer, err := os.Pipe()
		check(t, err)
		defer reader.Close()
		p := prepare(t, append([]string{wrapper}, python(t, `os.close(1); os.close(3); input(); os._exit(0)`)...)...)
		p.ExtraFiles = []*os.File{writer}
		p.start()
		writer.Close()
		_, outputErr := p.output.ReadByte()
		_, extraErr := reader.Read(make([]byte, 1))
		p.proceed()
		p.expectEnd(success)
		return fmt.Sprint(outputErr, extraErr)
	})
}

func TestTwinDiesWhenKilled(t *testing.T) {
	twins(t, "killed", func(wrapper string) string {
		p := startWith(t, wrapper, `print(os.getpid()); input()`)
		program := p.number()
		check(t, p.Process.Kill())
		awaitExit(t, program)
		return p.wait().Error()
	})
}

// The manager takes the process that it has started for the main one.
func TestTwinNotifiesItsServiceManager(t *testing.T) {
	const script = `
def notify(text, *descriptors):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as s:
        s.connect(os.environ["NOTIFY_SOCKET"].replace("@", "\0"))
        socket.send_fds(s, [text.encode()], descriptors)
notify(f"READY=1\nMAINPID={os.getpid()}")
input()
if not os.fork():
    notify("STATUS=child")
    input()
    os._exit(0)
os.wait()
notify("FDSTORE=1", 0)
input()
notify("STOPPING=1")
os._exit(0)
`
	twins(t, "READY=1\nMAINPID=main true 1", func(wrapper string) string {
		address := &net.UnixAddr{Name: filepath.Join(t.TempDir(), "notify")}
		manager, err := net.ListenUnixgram("unixgram", address)
		check(t, err)
		defer manager.Close()
		raw, err := manager.SyscallConn()
		check(t, err)
		check(t, raw.Control(func(fd uintptr) { check(t, unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PASSCRED, 1)) }))
		deadline, _ := patient(t).Deadline()
		check(t, manager.SetDeadline(deadline))

		p := prepare(t, append([]string{wrapper}, python(t, script)...)...)
		p.Env = append(p.Env, "NOTIFY_SOCKET="+address.Name)
		p.start()
		var transcript string
		for i := range 4 {
			data, control := make([]byte, 100), make([]byte, 100)
			size, controlSize, _, _, err := manager.ReadMsgUnix(data, control)
			check(t, err)
			parts, err := unix.ParseSocketControlMessage(control[:controlSize])
			check(t, err)
			sender, err := unix.ParseUnixCredentials(&parts[0])
			check(t, err)
			text := strings.ReplaceAll(string(data[:size]), fmt.Sprint(p.Process.Pid), "main")
			transcript += fmt.Sprintln(text, int(sender.Pid) == p.Process.Pid, len(parts))
			if i < 3 {
				p.proceed()
			}
		}
		p.expectEnd(success)
		return transcript
	})
}

// To PR_SET_PDEATHSIG the parent is a thread, which therefore must not end.
func TestProgramKeepsItsParentThread(t *testing.T) {
	t.Parallel()
	p := run(t, python(t, `
import glob
filtered = lambda status: next(line for line in open(status) if line.startswith("Seccomp_filters"))
print(filtered("/proc/self/status") in map(filtered, glob.glob(f"/proc/{os.getppid()}/task/*/status")))
`)...)
	p.expect("True")
}

func TestBlockedJobCanBeSuspended(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	p := run(t, python(t, `s = rds("%v", 4000); print(os.getpid()); print(s.recv(100))`, ips[0])...)
	program := p.number()
	awaitTrapped(t, program)
	p.signalGroup(unix.SIGSTOP)
	testnet.WaitFor(t, "the program to stop", func() bool { return processState(program) == "T" })
	s := listen(t, ips[1])
	send(t, s, ips[0], "meanwhile")
	check(t, s.Flush(patient(t))) // the node runs on
	p.signalGroup(unix.SIGCONT)
	p.expect("b'meanwhile'")
	p.expectEnd(success)
}

func awaitTrapped(t *testing.T, pid int) {
	t.Helper()
	testnet.WaitFor(t, "the program to block", func() bool {
		call, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", pid)) // then it is tried again
		return strings.HasPrefix(string(call), fmt.Sprint(unix.SYS_RECVFROM, " "))
	})
}
