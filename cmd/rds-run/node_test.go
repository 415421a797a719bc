//go:build linux && !gords_portable

package main

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/cmd/internal/info"
	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

func TestDatagramsAreDeliveredOrReportedAtExit(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 3)
	s := listen(t, ips[1])
	const script = `
s = rds("%v")
for i in range(500):
    s.sendto(b"%%d" %% i, ("%v", 4000))
os._exit(0)
`
	p := run(t, append([]string{"--linger=1m"}, python(t, script, ips[0], ips[1])...)...)
	if p.expectEnd(success); p.stderr() != "" {
		t.Error("something was reported")
	}
	for i := range 500 {
		receive(t, s, fmt.Sprint(i))
	}
	run(t, append([]string{"--linger=10ms"}, python(t, script, ips[0], ips[2])...)...).
		expectEnd(success, fmt.Sprintf("has no receipt for 500 of its datagrams to %v:4000: not acknowledged", ips[2]))
}

func TestInfoShowsTheProgram(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	serveShared(t, ips[1])
	p := run(t, python(t, `s = rds("%v"), rds("%v"); print(os.getpid()); input()`, ips[0], ips[1])...)
	pid := p.number()
	found, err := info.Collect(patient(t), report.Query{Only: ips})
	check(t, err)
	if len(found.Sockets) != 2 {
		t.Fatalf("the sockets are %+v", found.Sockets)
	}
	for _, s := range found.Sockets {
		if s.PID != pid || s.Comm != "python3" {
			t.Errorf("the socket on %v belongs to %d (%s), want %d (python3)", s.Local, s.PID, s.Comm, pid)
		}
	}
}

func TestTwoProgramsShareAnAddress(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	first := run(t, python(t, `s = rds("%v", 5000); print(os.getppid()); input()`, ips[0])...)
	supervisor := first.number()
	second := run(t, python(t, `s = rds("%v", 4000); attempt(rds, "%[1]v", 5000); print(s.recv(100))`, ips[0])...)
	second.expect("EADDRINUSE")
	first.proceed()
	first.expectEnd(success)
	send(t, listen(t, ips[1]), ips[0], "the node stays")
	second.expect("b'the node stays'")
	second.expectEnd(success)
	awaitExit(t, supervisor)
}

func TestFlagsProtectTheNode(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 4)
	serveShared(t, ips[3])
	p := run(t, append([]string{"--linger=0", "--allow", ips[1].String()}, python(t, `
s = rds("%v")
attempt(s.sendto, b"", ("%v", 4000))
attempt(s.sendto, b"", ("%v", 4000))
attempt(rds, "%v")
`, ips[0], ips[1], ips[2], ips[3])...)...)
	p.expect("ok", "EACCES", "EADDRINUSE")
	p.expectEnd(success, "cannot use "+ips[3].String())
}

func TestTakenAddressIsExplained(t *testing.T) {
	t.Parallel()
	ip := testnet.Addr(t)
	holder, err := net.Listen("tcp", netip.AddrPortFrom(ip, rds.DefaultPort).String())
	check(t, err)
	defer holder.Close()
	p := run(t, python(t, `attempt(rds, "%v")`, ip)...)
	p.expect("EADDRINUSE")
	p.expectEnd(success, "cannot use "+ip.String(), "holds TCP port 16385")
}

func TestPrivilegedCopyReadsTheLargestDatagram(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	p := run(t, python(t, `
s = rds("%v", 4000)
attempt(s.setsockopt, socket.SOL_SOCKET, 32, 1 << 20) # SO_SNDBUFFORCE
print(len(os.read(os.dup(s.fileno()), 1 << 21)))
`, ips[0])...)
	if p.line() != "ok" {
		testnet.Skip(t, "it needs CAP_NET_ADMIN")
	}
	send(t, listen(t, ips[1]), ips[0], strings.Repeat("x", 1<<20))
	p.expect("1048576")
	p.expectEnd(success)
}

func TestVerboseNamesWhatIsUnsupportedOnce(t *testing.T) {
	t.Parallel()
	for flag, want := range map[string]int{"--verbose": 1, "--verbose=false": 0} {
		p := run(t, append([]string{flag}, python(t, `
s = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
for _ in range(2):
    attempt(s.setsockopt, socket.SOL_RDS, 12, 1)
`)...)...)
		p.expect("ENOPROTOOPT", "ENOPROTOOPT")
		p.expectEnd(success)
		if got := strings.Count(p.stderr(), "option 12 of level 276 is not supported"); got != want {
			t.Errorf("%s gives %d lines, want %d", flag, got, want)
		}
	}
}

func TestStoppedDaemonDelaysOnlyItsSockets(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	daemon := prepare(t, self(t, "daemon"), ips[0].String()).start()
	daemon.expect("<nil>")
	p := run(t, python(t, `
attached, own = rds("%v"), rds("%v")
print("bound")
input()
if not os.fork():
    attached.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 9000)
    os._exit(0)
for _ in range(100):
    own.sendto(b"x", own.getsockname())
    own.recv(1)
print("served", os.waitpid(-1, os.WNOHANG))
os.wait()
`, ips[0], ips[1])...)
	p.expect("bound")
	check(t, daemon.Process.Signal(unix.SIGSTOP))
	_, err := unix.Wait4(daemon.Process.Pid, nil, unix.WUNTRACED, nil)
	check(t, err)
	p.proceed()
	p.expect("served (0, 0)")
	check(t, daemon.Process.Signal(unix.SIGCONT))
	p.expectEnd(success)
}

func TestProgramGainsNoRights(t *testing.T) {
	t.Parallel()
	if os.Geteuid() != 0 {
		testnet.Skip(t, "it needs root, to give that up")
	}
	ips := testnet.Addrs(t, 2)
	serveShared(t, ips[0])
	p := run(t, python(t, `
SO_SNDBUFFORCE = 32
attempt(rds, "%v")
os.setgroups([])
os.setgid(65534)
os.setuid(65534)
attempt(rds, "%[1]v")
s = rds("%v")
attempt(s.setsockopt, socket.SOL_SOCKET, SO_SNDBUFFORCE, 1 << 28)
`, ips[0], ips[1])...)
	if p.expect("ok"); p.line() != "EACCES" {
		t.Error("the program attached to a node that does not admit its user")
	}
	if rest := p.rest(); rest != "EPERM\n" && !strings.Contains(p.stderr(), "CAP_SYS_PTRACE") {
		t.Errorf("forcing a buffer gives %q", rest)
	}
}

// Each namespace has its own node, even on one address.
func TestOtherNetworkNamespace(t *testing.T) {
	if !testnet.Isolated(t) {
		return
	}
	p := run(t, python(t, `
import ctypes
outer = rds("127.0.0.1", 4000)
assert ctypes.CDLL(None).unshare(%d) == 0 and os.system("ip link set lo up") == 0
inner, other = rds("127.0.0.1", 4000), rds("127.0.0.2")
other.sendto(b"inside", ("127.0.0.1", 4000))
print(inner.recv(100))
attempt(outer.recv, 100, socket.MSG_DONTWAIT)
attempt(rds, "192.0.2.1")
`, unix.CLONE_NEWNET)...)
	p.expect("b'inside'", "EAGAIN", "EADDRNOTAVAIL")
	p.expectEnd(success)
}

// echoOnce waits for a line, and then answers one datagram.
const echoOnce = `s = rds("%v", 4000); print("bound"); input(); s.sendto(b"here", ("%v", 4000)); s.sendto(*s.recvfrom(100))`

func expectEcho(p *process, peer *rds.Socket, ip netip.Addr) {
	p.t.Helper()
	p.proceed()
	receive(p.t, peer, "here")
	send(p.t, peer, ip, "echo")
	receive(p.t, peer, "echo")
	p.expectEnd(success, "has ended")
}

func TestSocketOutlivesARestartOfTheDaemon(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	daemon := serveShared(t, ips[0])
	p := run(t, python(t, echoOnce, ips[0], ips[1])...)
	p.expect("bound")
	check(t, daemon.Close())
	serveShared(t, ips[0])
	expectEcho(p, listen(t, ips[1]), ips[0])
}

func TestProgramGoesOnAndEndsWhileTheDaemonIsAway(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 1)
	daemon := serveShared(t, ips[0])
	p := run(t, append([]string{"--linger=10ms"}, python(t, `
import ctypes, struct
s = rds("%v")
print("bound")
input()
s.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
print("set")
region = ctypes.create_string_buffer(8)
signal.setitimer(signal.ITIMER_REAL, 0.2)
s.setsockopt(socket.SOL_RDS, 2, struct.pack("4Q", ctypes.addressof(region), 8, 0, 0))  # RDS_GET_MR
`, ips[0])...)...)
	p.expect("bound")
	check(t, daemon.Close())
	p.proceed()
	p.expect("set")
	p.expectEnd("signal: alarm clock", "does not answer")
}

// A service manager ends all processes of a unit, first with SIGTERM.
func TestSocketOutlivesTheProgramWhoseNodeItUsed(t *testing.T) {
	t.Parallel()
	for _, end := range []syscall.Signal{unix.SIGTERM, unix.SIGKILL} {
		ips := testnet.Addrs(t, 2)
		first := run(t, python(t, `s = rds("%v"); print(os.getppid()); input()`, ips[0])...)
		supervisor := first.number()
		second := run(t, python(t, echoOnce, ips[0], ips[1])...)
		second.expect("bound")
		check(t, unix.Kill(supervisor, end))
		first.killGroup()
		awaitExit(t, supervisor)
		testnet.WaitFor(t, "the socket to notice", func() bool { return strings.Contains(second.stderr(), "has ended") })
		expectEcho(second, listen(t, ips[1]), ips[0])
	}
}

// Root reaches every process, so it drops that right first.
func TestUnreachableProcessGetsErrors(t *testing.T) {
	t.Parallel()
	var wrapper []string
	if os.Geteuid() == 0 {
		if _, err := exec.LookPath("setpriv"); err != nil {
			testnet.Skip(t, "it needs setpriv")
		}
		wrapper = []string{"setpriv", "--bounding-set=-all"}
	}
	p := prepare(t, slices.Concat(wrapper, []string{self(t, name)}, python(t, `
import ctypes
s, udp = rds("%v"), socket.socket(type=socket.SOCK_DGRAM)
copy = s.dup()
ctypes.CDLL(None).prctl(%d, 0)
attempt(s.sendto, b"x", ("%[1]v", 4000))
attempt(s.recv, 1)
attempt(copy.sendto, b"x", ("%[1]v", 4000))
attempt(udp.bind, ("%[1]v", 0))
`, testnet.Addr(t), unix.PR_SET_DUMPABLE))...).start()
	p.expect("EACCES", "EACCES", "EPIPE", "ok")
	p.expectEnd(success, "must stay dumpable")
}

// The program is its own pager, and makes RDS calls before it serves the fault.
func TestSlowPageDelaysOnlyItsCall(t *testing.T) {
	t.Parallel()
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC, 0, 0)
	if errno != 0 {
		testnet.Skip(t, "it needs userfaultfd: %v", errno)
	}
	unix.Close(int(fd))
	p := run(t, python(t, `
import ctypes, fcntl, mmap, struct, threading
UFFDIO_API, UFFDIO_REGISTER = 0xc018aa3f, 0xc020aa00
slow, other, page = rds("%v"), rds("%[1]v"), mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
pager = ctypes.CDLL(None).syscall(%d, 0)
fcntl.ioctl(pager, UFFDIO_API, struct.pack("3Q", 0xaa, 0, 0))
fcntl.ioctl(pager, UFFDIO_REGISTER, struct.pack("4Q", ctypes.addressof(ctypes.c_char.from_buffer(page)), mmap.PAGESIZE, 1, 0))
threading.Thread(target=slow.sendto, args=(page, other.getsockname())).start()
os.read(pager, 32)
other.sendto(b"meanwhile", other.getsockname())
print(other.recv(100))
os.close(pager)
print(other.recv(2))
`, testnet.Addr(t), unix.SYS_USERFAULTFD)...)
	p.expect("b'meanwhile'", `b'\x00\x00'`)
	p.expectEnd(success)
}

// Each look at a waiting thread reads a file, so the supervisor's reads count them.
func TestIdleWaitersAreLeftAlone(t *testing.T) {
	t.Parallel()
	p := run(t, python(t, `
waiter = rds("%v")
children = [os.fork() or waiter.recv(1) for _ in range(40)]
looks = lambda: int(next(line for line in open(f"/proc/{os.getppid()}/io") if line.startswith("syscr")).split()[1])
def busy():
    before = looks()
    time.sleep(0.3)
    return looks() - before >= len(children) * 2
while busy():
    pass
print("quiet")
for child in children:
    os.kill(child, signal.SIGSTOP)
    os.waitpid(child, os.WUNTRACED)
    os.kill(child, signal.SIGKILL)
`, testnet.Addr(t))...)
	p.expect("quiet")
	p.expectEnd(success)
}

func TestRegionDoesNotFollowItsProcessThroughExec(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	s := listen(t, ips[1])
	p := run(t, python(t, `
import ctypes, struct
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
ADDRESS, MAP_PRIVATE_FIXED_ANONYMOUS, RDS_CMSG_RDMA_MAP = 1 << 32, 0x32, 3
assert libc.mmap(ctypes.c_void_p(ADDRESS), 4096, 3, MAP_PRIVATE_FIXED_ANONYMOUS, -1, 0) == ADDRESS
if len(sys.argv) == 1:
    s = rds("%v", 4000)
    s.sendmsg([b"offer"], [(socket.SOL_RDS, RDS_CMSG_RDMA_MAP, struct.pack("4Q", ADDRESS, 4, 0, 0))], 0, ("%v", 4000))
    os.dup2(s.fileno(), 0)
    os.execv(sys.executable, sys.orig_argv + ["again"])
print("replaced")
print(os.read(0, 100), ctypes.string_at(ADDRESS, 4).hex())
`, ips[0], ips[1])...)
	offer := receive(t, s, "offer")
	p.expect("replaced")
	check(t, s.SendMsg(patient(t), &rds.Message{
		Addr: offer.Addr, Data: []byte("refused"),
		RDMA: &rds.RDMA{Op: rds.RemoteWrite, Cookie: offer.Cookie, Local: [][]byte{[]byte("data")}},
	}))
	if err := s.Flush(patient(t)); !errors.Is(err, rds.ErrRemoteAccess) {
		t.Errorf("the write ended with %v", err)
	}
	send(t, s, ips[0], "plain")
	p.expect("b'plain' 00000000")
	p.expectEnd(success)
}

// A page of the program exists only once somebody has touched it.
func TestIdleRegionsAreNeverCopied(t *testing.T) {
	t.Parallel()
	p := run(t, python(t, `
import ctypes, mmap, struct
RDS_GET_MR, SIZE = 2, 1 << 20
s, memory = rds("%v"), mmap.mmap(-1, 64 * SIZE)
start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
for offset in range(0, len(memory), SIZE):
    s.setsockopt(socket.SOL_RDS, RDS_GET_MR, struct.pack("4Q", start + offset, SIZE, 0, 0))
s.sendto(b"x", s.getsockname())
s.recv(1)
resident = ctypes.create_string_buffer(len(memory) // mmap.PAGESIZE)
ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(len(memory)), resident)
print("pages touched:", sum(page & 1 for page in resident.raw))
`, testnet.Addr(t))...)
	p.expect("pages touched: 0")
	p.expectEnd(success)
}

// The owner says through a pipe that it has the datagram, so no acknowledgement need have come.
func TestFencedReadIsInPlaceWhenItsDatagramArrives(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	owner := listen(t, ips[1])
	p := run(t, python(t, `
import ctypes, struct
RDS_CMSG_RDMA_ARGS, RDS_RDMA_FENCE = 1, 2
s, local = rds("%v"), ctypes.create_string_buffer(2)
vector = (ctypes.c_uint64 * 2)(ctypes.addressof(local), 2)
while True:
    args = struct.pack("7Q", int(input()), 0, 2, ctypes.addressof(vector), 1, RDS_RDMA_FENCE, 0)
    s.sendmsg([b"read"], [(socket.SOL_RDS, RDS_CMSG_RDMA_ARGS, args)], 0, ("%v", 4000))
    input()
    print(local.raw.decode())
`, ips[0], ips[1])...)
	for round := 10; round < 60; round++ {
		text := fmt.Sprint(round)
		cookie, err := owner.Register(rds.Region{Data: []byte(text), Access: rds.RemoteRead, UseOnce: true})
		check(t, err)
		_, err = fmt.Fprintln(p.input, uint64(cookie))
		check(t, err)
		receive(t, owner, "read")
		p.proceed()
		p.expect(text)
		if live, _ := owner.Registered(cookie); live {
			t.Fatal("the datagram has not spent the key")
		}
	}
}

// goProgram prints one datagram, which it awaits in Go's poller.
func goProgram(ip string) {
	fmt.Println(afrds.Available())
	fd, _ := unix.Socket(unix.AF_RDS, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK, 0)
	fmt.Println(unix.Bind(fd, &unix.SockaddrInet4{Addr: netip.MustParseAddr(ip).As4(), Port: 4000}))
	buf := make([]byte, 100)
	n, err := os.NewFile(uintptr(fd), "rds").Read(buf)
	fmt.Println(string(buf[:n]), err)
}

func TestGoProgram(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	p := run(t, self(t, "go-program"), ips[0].String())
	p.expect("true", "<nil>")
	send(t, listen(t, ips[1]), ips[0], "hello")
	p.expect("hello <nil>")
	p.expectEnd(success)
}

// The descriptor is gone from where the sender had it when the room comes back.
func TestRoomShowsAfterTheSenderHasGone(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	p := run(t, python(t, `
import select
s = rds("%v")
s.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 5000)
if not os.fork():
    copy = s.dup()
    copy.setblocking(False)
    while select.select([], [copy], [], 0)[1]:
        copy.sendto(bytes(1000), ("%v", 4000))
    os._exit(0)
os.wait()
print(len(select.select([], [s], [], 0)[1]))
print(len(select.select([], [s], [])[1]))
`, ips[0], ips[1])...)
	p.expect("0")
	listen(t, ips[1])
	p.expect("1")
}

func TestPeersThatAProgramCouldNotAnswerAreTold(t *testing.T) {
	t.Parallel()
	t.Run("own node", func(t *testing.T) { refuseUnanswerable(t, testnet.Addrs(t, 2)) })
	t.Run("rdsd", func(t *testing.T) {
		ips := testnet.Addrs(t, 2)
		serveShared(t, ips[0])
		refuseUnanswerable(t, ips)
	})
}

func refuseUnanswerable(t *testing.T, ips []netip.Addr) {
	p := run(t, python(t, `s = rds("%v", 4000); print("bound"); print(s.recv(100))`, ips[0])...)
	p.expect("bound")
	for _, local := range []string{":0", ips[1].String() + ":0@0"} {
		s, err := rds.Listen(local)
		check(t, err)
		send(t, s, ips[0], "unanswerable")
		if err := errors.Join(s.Flush(patient(t)), s.Close()); !errors.Is(err, syscall.EOPNOTSUPP) || !strings.Contains(err.Error(), "rds-run") {
			t.Errorf("from %s: %v", local, err)
		}
	}
	send(t, listen(t, ips[1]), ips[0], "plain")
	p.expect("b'plain'")
	p.expectEnd(success)
}

func TestProgramSharesAWildcardDaemon(t *testing.T) {
	if !testnet.Isolated(t) {
		return
	}
	daemon, err := rds.NewNode("::", &rds.Config{Shared: true})
	check(t, err)
	defer daemon.Close()
	own, peer := netip.MustParseAddr("127.0.0.5"), netip.MustParseAddr("127.0.0.6")
	p := run(t, python(t, `s = rds("%v", 5000); print(s.sendto(b"", ("%v", 0))); print(s.recvfrom(100)); input()`, own, peer)...)
	p.expect("0")
	p.expect(fmt.Sprintf("(b'', ('%v', 0))", peer))
	found, err := info.Collect(patient(t), report.Query{})
	check(t, err)
	atOwn := func(c report.Connection) bool { return c.Local == own && c.Peer == peer }
	if len(found.Sockets) != 1 || found.Sockets[0].Local != own || !slices.ContainsFunc(found.Connections, atOwn) {
		t.Errorf("rds-info has the sockets %+v and the connections %+v", found.Sockets, found.Connections)
	}
	p.proceed()
	p.expectEnd(success)
}
