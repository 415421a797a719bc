//go:build linux && !gords_portable

package main

import (
	_ "embed"
	"flag"
	"fmt"
	"iter"
	"net"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/test/testnet"
)

var datagrams = flag.Int("datagrams", 2_000, "length of the stream under signals")

// linux is what the cases print on Linux 6.12.
//
//go:embed testdata/linux.txt
var linux string

// differences holds the lines of linux that rds-run is meant to change. The
// table in docs/rds-run.md explains them.
var differences = map[string]string{
	"is the lowest free descriptor: 1":  "is the lowest free descriptor: 0",
	"get for a destination: EOPNOTSUPP": "get for a destination: 0",
	"get: EOPNOTSUPP": `get: 0
word: "filled later"
completion: 0, name 0, flags 0, control 32 [276 4 32]
token and status: 42 0
local: 7n 20473o
free the other: 0`,
}

// staticDifferences holds those that it changes only without the library.
var staticDifferences = map[string]string{
	"read timeout on a copy: ETIMEDOUT": "read timeout on a copy: EAGAIN",
	"write to a copy: EOPNOTSUPP":       "write to a copy: EPIPE",
}

// cases yields the name of each case, and its lines on Linux.
func cases() iter.Seq2[string, []string] {
	return func(yield func(string, []string) bool) {
		for _, section := range strings.Split("\n"+strings.TrimSpace(linux), "\n== ")[1:] {
			if lines := strings.Split(section, "\n"); !yield(lines[0], lines[1:]) {
				return
			}
		}
	}
}

func expectTranscript(p *process, lines []string) {
	p.t.Helper()
	if got, want := p.rest(), strings.Join(lines, "\n")+"\n"; got != want {
		p.t.Errorf("the case printed:\n%s\nwant:\n%s", got, want)
	}
	p.expectEnd(success)
}

func TestLinuxGivesTheRecordedResults(t *testing.T) {
	local := strings.Split(os.Getenv("GORDS_RDMA_ADDRESSES"), ",")
	if !afrds.Loaded() || os.Getenv("GORDS_GUEST") == "" || len(local) != 2 {
		testnet.Skip(t, "it needs the kernel suite: go run ./test/kernel run")
	}
	addresses := []netip.Addr{netip.MustParseAddr(local[0]), netip.MustParseAddr(local[1]), netip.MustParseAddr("192.0.2.77")}
	// Linux 7 has another errno for a bad buffer of RDS_INFO_*.
	const recorded, later = "bad buffer: EAGAIN\n", "bad buffer: EFAULT\n"
	for name, lines := range cases() {
		t.Run(name, func(t *testing.T) {
			p := prepare(t, static.command(t, name, addresses)...).start()
			got, want := p.rest(), strings.Join(lines, "\n")+"\n"
			if got != want && got != strings.Replace(want, recorded, later, 1) {
				t.Errorf("the case printed:\n%s\nwant:\n%s", got, want)
			}
			p.expectEnd(success)
		})
	}
}

func TestConformance(t *testing.T)                     { conform(t, static, false) }
func TestConformanceThroughRDSD(t *testing.T)          { conform(t, static, true) }
func TestPreloadedConformance(t *testing.T)            { conform(t, preloaded, false) }
func TestPreloadedConformanceThroughRDSD(t *testing.T) { conform(t, preloaded, true) }
func TestConformanceUnderSanitizers(t *testing.T)      { conform(t, sanitized, false) }

func conform(t *testing.T, b build, shared bool) {
	t.Parallel()
	for name, lines := range cases() {
		for i, line := range lines {
			if ours, ok := differences[line]; ok {
				lines[i] = ours
			}
			if ours, ok := staticDifferences[line]; ok && b.name == static.name {
				lines[i] = ours
			}
		}
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			addresses, flags := testnet.Addrs(t, 3), []string{"--linger=100ms"}
			if name == "ipv6" || afrds.Loaded() { // all tests share ::1, and the kernel holds the usual port
				flags = append(flags, "--node-port", freePort(t))
			} else if shared {
				serveShared(t, addresses[0])
				serveShared(t, addresses[1])
				// rdsd does not list what is in the memory that it shares with a socket.
				lines = slices.DeleteFunc(lines, func(line string) bool { return line == "unread datagram: 7" })
			}
			expectTranscript(run(t, b.arguments(t, name, addresses, flags...)...), lines)
		})
	}
}

// Linux cannot judge these: it posts only masked atomics, which Soft-RoCE lacks.
func TestAtomics(t *testing.T) {
	t.Parallel()
	for _, shared := range []bool{false, true} {
		addresses := testnet.Addrs(t, 3)
		if shared {
			serveShared(t, addresses[0])
			serveShared(t, addresses[1])
		}
		expectTranscript(run(t, static.command(t, "atomics", addresses)...), []string{
			"add: status 0, was 0x64, is 0x69",
			"swap that misses: status 0, was 0x69, is 0x69",
			"swap: status 0, was 0x69, is 0x1ff80ff",
			"add in fields: status 0, was 0x1ff80ff, is 0x2000000",
			"masked swap that misses: status 0, was 0x2000000, is 0x2000000",
			"masked swap: status 0, was 0x2000000, is 0x20000cd",
			"after the owner's store: status 0, was 0x7, is 0x8",
			"after a write: status 0, was 0x500, is 0x501",
			`after silent ones: "plain"`,
			"sum: 1381",
			"completion: 0, name 0, flags 0, control 32 [276 4 32]",
			"token and status: 42 1",
			"datagram of a refused one: EAGAIN",
		})
	}
}

// freePort returns a TCP port that no other test gets from the kernel meanwhile,
// and that is free on the addresses of the caller and on ::1.
func freePort(t *testing.T) string {
	for {
		holder, err := net.Listen("tcp", "127.0.0.1:0")
		check(t, err)
		t.Cleanup(func() { holder.Close() })
		port := strconv.Itoa(holder.Addr().(*net.TCPAddr).Port)
		if trial, err := net.Listen("tcp", "[::1]:"+port); err == nil {
			trial.Close()
			return port
		} else if !strings.Contains(err.Error(), "in use") {
			testnet.Skip(t, "it needs IPv6: %v", err)
		}
	}
}

func TestStreamUnderSignals(t *testing.T)          { streamUnderSignals(t, static) }
func TestPreloadedStreamUnderSignals(t *testing.T) { streamUnderSignals(t, preloaded) }

func streamUnderSignals(t *testing.T, b build) {
	t.Parallel()
	addresses, flags := testnet.Addrs(t, 3), []string{"--linger=1m"}
	if afrds.Loaded() {
		flags = append(flags, "--node-port", freePort(t))
	}
	receiver := run(t, b.arguments(t, "receive_under_signals", addresses, flags...)...)
	receiver.expect("bound")
	sender := underRun(t, b.arguments(t, "send_under_signals", addresses, flags...)...)
	sender.Env = append(sender.Env, fmt.Sprint("DATAGRAMS=", *datagrams))
	sender.start()
	receiver.expect(fmt.Sprint("in order: ", *datagrams))
	for _, p := range []*process{sender, receiver} {
		line := p.line()
		if t.Log(line); line == "signals: 0" {
			t.Error("a program got no signal")
		}
		p.expectEnd(success)
	}
}

// Linux before 6.9 has no descriptors for single threads.
func TestFirstThreadEndsOnAnOlderKernel(t *testing.T) {
	t.Parallel()
	for caseName, lines := range cases() {
		if caseName == "first_thread_ends" {
			older := []string{self(t, "deny"), fmt.Sprint(unix.SYS_PIDFD_OPEN, 1, unix.O_EXCL), self(t, name)}
			expectTranscript(prepare(t, append(older, static.command(t, caseName, testnet.Addrs(t, 3))...)...).start(), lines)
		}
	}
}

// The second guest of the kernel suite waits with the kernel's RDS. Both ends check the data.
func TestKernelPeerOverRDMA(t *testing.T) {
	if os.Getenv("GORDS_GUEST") == "" {
		testnet.Skip(t, "it needs the kernel suite: go run ./test/kernel run-rdma")
	}
	p := run(t, strings.Fields("rds-stress --transport kernel -s 192.0.2.2 --connect-retries 60 -v -t 2 -d 2 -D 16k --rdma-use-once 1")...)
	for busy := regexp.MustCompile(`^ +2( +[1-9][\d.]*){7} -1\.00$`); !busy.MatchString(p.line()); {
	}
	check(t, p.Process.Signal(os.Interrupt))
	t.Log(p.rest())
	p.expectEnd(success)
}
