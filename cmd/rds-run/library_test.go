//go:build linux && !gords_portable

package main

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/test/testnet"
)

func TestLibraryKeepsSignalsFromCallsThatDoNotWait(t *testing.T) {
	t.Parallel()
	expectTranscript(run(t, preloaded.arguments(t, "calls_under_signals", testnet.Addrs(t, 3))...), []string{"interrupted: 0"})
}

func TestLibraryNeedsNoTrapForDatagrams(t *testing.T) {
	t.Parallel()
	expectTranscript(run(t, preloaded.arguments(t, "without_the_supervisor", testnet.Addrs(t, 3))...), []string{
		`receive: "queued"`, "nothing: EAGAIN", "readable: 0", "send: 10", `then: "last words"`, "a waiting thread is canceled: 1",
	})
}

func TestSocketOutlivesAProcessThatDiesInTheLibrary(t *testing.T) {
	t.Parallel()
	expectTranscript(run(t, preloaded.arguments(t, "dying_half_way", testnet.Addrs(t, 3))...), []string{
		"killed: 1", `first: "of the dead"`, `second: "next"`, "killed: 1", "left: EAGAIN", "readable: 0", `then: "alive"`,
	})
}

func TestReceiverThatIsStoppedDuringACopyLosesNothing(t *testing.T) {
	t.Parallel()
	const before, resumed, after = "meanwhile: EAGAIN\n", "child: \"for the child\"\nchild's status: 0\n", "read: \"second\"\nleft: EAGAIN"
	expectTranscript(run(t, preloaded.arguments(t, "copied_while_stopped", testnet.Addrs(t, 3))...), []string{
		before + "read: \"first\"\n" + resumed + after, before + "read: \"\"\n" + resumed + after, before + "read: \"first\"\n" + after,
	})
}

// A descriptor's queue takes as much as rds-run may make of its send buffer, which here is the default.
func TestCopyReadsWhatItsQueueCannotHold(t *testing.T) {
	t.Parallel()
	ips := testnet.Addrs(t, 2)
	wrapper := []string{self(t, "deny"), fmt.Sprint(unix.SYS_SETSOCKOPT, 2, unix.SO_SNDBUF), self(t, "deny"), fmt.Sprint(unix.SYS_SETSOCKOPT, 2, unix.SO_SNDBUFFORCE)}
	p := prepare(t, slices.Concat(wrapper, []string{self(t, name), preloadFlag(t)}, python(t, `
copy = os.dup(rds("%v", 4000).detach())
print("bound")
print([len(os.read(copy, size)) for size in (1 << 21, 10, 10)], os.readv(copy, [bytearray(1 << 21)]), os.read(copy, 10))
`, ips[0]))...).start()
	p.expect("bound")
	s, largest := listen(t, ips[1]), strings.Repeat("x", 1<<20)
	for _, text := range []string{largest, "", largest, largest, "last"} {
		send(t, s, ips[0], text)
	}
	p.expect("[1048576, 0, 10] 1048576 b'last'")
	p.expectEnd(success)
}

// These are too long for the kernel suite, whose CPUs may be emulated.
func TestLibraryUnderLoad(t *testing.T) {
	t.Parallel()
	const reaped = "child's status: 0"
	exact := []string{reaped, "lost 0, repeated 0, damaged 0, misordered 0", "left: EAGAIN", "readable: 0", `then: "alive"`}
	for name, want := range map[string][]string{
		"crowd": append([]string{reaped, reaped}, exact...), "killed_in_calls": exact, "copied_in_calls": exact,
		"queued_congestion": {"congested: ENOBUFS", "at about its size: 1", "again: ENOBUFS", "cleared: 1", `then: "x"`},
	} {
		for _, b := range []build{preloaded, sanitized} {
			t.Run(name+"/"+b.name, func(t *testing.T) {
				t.Parallel()
				addresses := testnet.Addrs(t, 3)
				if !b.preloads { // so that each case meets both kinds of node
					serveShared(t, addresses[0])
					serveShared(t, addresses[1])
				}
				expectTranscript(run(t, b.arguments(t, name, addresses)...), want)
			})
		}
	}
}

func TestVerboseSaysThatAStaticProgramIsSlow(t *testing.T) {
	t.Parallel()
	for b, want := range map[*build]int{&static: 1, &preloaded: 0} {
		p := run(t, b.arguments(t, "connecting", testnet.Addrs(t, 3), "--verbose")...)
		p.expectEnd(success)
		if got := strings.Count(p.stderr(), "without the preloaded library"); got != want {
			t.Errorf("a %s program gives %d lines, want %d", b.name, got, want)
		}
	}
}

func TestLibraryComesAfterOthers(t *testing.T) {
	t.Parallel()
	flag := preloadFlag(t)
	p := underRun(t, flag, "printenv", "LD_PRELOAD")
	p.Env = append(p.Env, "LD_PRELOAD=libm.so.6")
	p.start().expect("libm.so.6:" + strings.TrimPrefix(flag, "--preload="))
	p.expectEnd(success)
}

func TestSanitizedProgramStartsBehindTheLibrary(t *testing.T) {
	t.Parallel()
	flag, program := preloadFlag(t), filepath.Join(t.TempDir(), "program")
	const sanitize = "-fsanitize=address"
	checkCompiled(t, tool("gcc", sanitize, "-o", program, "testdata/empty.c"), sanitize)
	run(t, flag, program).expectEnd(success)
}

func TestMissingLibrary(t *testing.T) {
	t.Parallel()
	run(t, "--verbose", "true").expectEnd(success, "no library is preloaded", "make install")
	run(t, "--preload=/nowhere.so", "true").expectEnd("exit status 125", "cannot preload /nowhere.so", "no such file")
	run(t, "--preload=/a b.so", "true").expectEnd("exit status 125", "with a space")
}
