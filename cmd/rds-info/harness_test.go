//go:build linux && !gords_portable

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/afrds"
	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

const (
	// roleEnv makes the test binary play another program.
	roleEnv = "RDS_INFO_TEST_ROLE"
	// hostileName is the command name of the idle role.
	hostileName = "a\x1b[2J\n\"\xff) T b"
	idlePort    = 4000
)

func TestMain(m *testing.M) {
	switch os.Getenv(roleEnv) {
	case "rds-info":
		main()
	case "idle":
		if err := idle(os.Args[1]); err != nil {
			fmt.Println(err)
		}
	default:
		goleak.VerifyTestMain(m)
	}
}

// idle binds a socket with a small buffer, and reads nothing until it is ended.
func idle(addr string) error {
	s, err := rds.Listen(addr)
	if err != nil {
		return err
	}
	if err := errors.Join(s.SetReadBuffer(16<<10), os.WriteFile("/proc/self/comm", []byte(hostileName), 0)); err != nil {
		return err
	}
	fmt.Println("ready")
	_, err = io.Copy(io.Discard, os.Stdin) // it ends with the test, even one that crashes
	return err
}

func role(name string, args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), roleEnv+"="+name)
	return cmd
}

func startIdle(tb testing.TB, addr netip.Addr) *os.Process {
	tb.Helper()
	cmd := role("idle", netip.AddrPortFrom(addr, idlePort).String())
	var out transcript
	cmd.Stdout = &out
	_, err := cmd.StdinPipe()
	must(tb, err)
	must(tb, cmd.Start())
	tb.Cleanup(func() { _, _ = cmd.Process.Kill(), cmd.Wait() })
	out.await(tb, "ready")
	return cmd.Process
}

// isolated runs the calling test again in a network namespace of its own, where
// no other node runs, and reports whether this is that second run.
func isolated(t *testing.T) bool {
	t.Helper()
	if os.Getenv(roleEnv) == "isolated" {
		loopback, err := unix.NewIfreq("lo")
		must(t, err)
		loopback.SetUint16(unix.IFF_UP)
		fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		must(t, err)
		defer unix.Close(fd)
		if err := unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, loopback); err != nil {
			testnet.Skip(t, "cannot set up a network namespace: %v", err)
		}
		return true
	}
	if afrds.Loaded() {
		testnet.Skip(t, "the kernel's RDS is loaded, and shows in every network namespace")
	}
	t.Parallel()
	cmd := role("isolated", "-test.v", "-test.run=^"+t.Name()+"$")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET}
	if os.Geteuid() != 0 {
		cmd.SysProcAttr.Cloneflags |= unix.CLONE_NEWUSER
		cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		cmd.SysProcAttr.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	out, err := cmd.CombinedOutput()
	switch {
	case cmd.Process == nil:
		testnet.Skip(t, "cannot create a network namespace: %v", err)
	case err != nil:
		t.Errorf("%v:\n%s", err, out)
	case bytes.Contains(out, []byte("--- SKIP")):
		testnet.Skip(t, "%s", out)
	}
	return false
}

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// rdsInfo returns standard output and standard error together, and the status.
func rdsInfo(tb testing.TB, args ...string) (string, int) {
	var out bytes.Buffer
	status := run(tb.Context(), args, &out, &out)
	return out.String(), status
}

// expect runs rds-info and matches its output against regular expressions.
func expect(tb testing.TB, args string, status int, patterns ...string) {
	tb.Helper()
	out, got := rdsInfo(tb, strings.Fields(args)...)
	if got != status || !matches(out, patterns) {
		tb.Errorf("rds-info %s: want status %d and %q, got %d:\n%s", args, status, patterns, got, out)
	}
}

// eventually runs rds-info until its output matches, and returns that.
func eventually(tb testing.TB, args string, patterns ...string) (out string) {
	tb.Helper()
	defer func() {
		if !matches(out, patterns) {
			tb.Logf("the last output was:\n%s", out)
		}
	}()
	testnet.WaitFor(tb, fmt.Sprintf("%q from rds-info %s", patterns, args), func() bool {
		out, _ = rdsInfo(tb, strings.Fields(args)...)
		return matches(out, patterns)
	})
	return out
}

func matches(text string, patterns []string) bool {
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			return false
		}
	}
	return true
}

func readReport(tb testing.TB, args ...string) (r report.Report) {
	tb.Helper()
	var out bytes.Buffer
	run(tb.Context(), append(args, "--json"), &out, io.Discard)
	must(tb, json.Unmarshal(out.Bytes(), &r))
	return r
}

// transcript collects the output of something that is still running.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (s *transcript) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.Write(p)
}

func (s *transcript) String() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.text.String()
}

func (s *transcript) await(tb testing.TB, patterns ...string) {
	tb.Helper()
	defer func() {
		if !matches(s.String(), patterns) {
			tb.Logf("the output was:\n%s", s)
		}
	}()
	testnet.WaitFor(tb, fmt.Sprintf("%q", patterns), func() bool { return matches(s.String(), patterns) })
}

// background runs rds-info until the test ends, and then wants status 0.
func background(tb testing.TB, args ...string) *transcript {
	ctx, cancel := context.WithCancel(context.Background())
	out, status := new(transcript), make(chan int)
	go func() { status <- run(ctx, args, out, out) }()
	tb.Cleanup(func() {
		cancel()
		if s := <-status; s != 0 {
			tb.Errorf("rds-info %v ended with status %d:\n%s", args, s, out)
		}
	})
	return out
}

// listen starts a node, and returns it with a socket.
func listen(tb testing.TB, addr netip.Addr, config *rds.Config) (*rds.Node, *rds.Socket) {
	tb.Helper()
	node, err := rds.NewNode(addr.String(), config)
	must(tb, err)
	tb.Cleanup(func() { node.Close() })
	s, err := node.Listen(0)
	must(tb, err)
	must(tb, s.SetLinger(0))
	return node, s
}

// deliver sends a datagram and waits until it has been acknowledged.
func deliver(tb testing.TB, from *rds.Socket, to rds.Addr) {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), testnet.Patience)
	defer cancel()
	must(tb, from.SendMsg(ctx, &rds.Message{Addr: to, Data: []byte("hello")}))
	must(tb, from.Flush(ctx))
}
