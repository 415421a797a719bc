//go:build linux && !gords_portable

package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// folder holds the programs that the tests make.
var folder string

// TestMain plays another program if the test binary is called by its name.
func TestMain(m *testing.M) {
	switch filepath.Base(os.Args[0]) {
	case name:
		main()
	case "go-program":
		goProgram(os.Args[1])
		return
	case "deny":
		denyAndRun(os.Args[1], os.Args[2:])
	case "daemon":
		runDaemon(os.Args[1])
	}
	// Under nohup or in the background these are ignored, which the programs
	// would inherit. A caught signal has its default action in a child.
	for _, s := range []os.Signal{syscall.SIGHUP, syscall.SIGINT} {
		if signal.Ignored(s) {
			signal.Notify(make(chan os.Signal, 1), s)
		}
	}
	var err error
	if folder, err = os.MkdirTemp("", "rds-run-"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m, goleak.Cleanup(func(status int) {
		_ = os.RemoveAll(folder)
		os.Exit(status)
	}))
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// self returns a path to the test binary under another name.
func self(t testing.TB, as string) string {
	t.Helper()
	path := filepath.Join(folder, as)
	binary, err := os.Executable()
	check(t, err)
	if err := os.Symlink(binary, path); !errors.Is(err, os.ErrExist) {
		check(t, err)
	}
	return path
}

// python returns the command line of a script, in which rds(ip, port) binds a socket.
func python(t *testing.T, script string, args ...any) []string {
	t.Helper()
	const interpreter, prelude = "/usr/bin/python3", `
import errno, os, signal, socket, sys, time
def rds(ip, port=0):
    s = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    s.bind((ip, port))
    return s
def attempt(call, *args):
    try:
        call(*args)
        print("ok")
    except OSError as e:
        print(errno.errorcode[e.errno])
`
	if _, err := os.Stat(interpreter); err != nil {
		testnet.Skip(t, "it needs %s", interpreter)
	}
	return []string{interpreter, "-ISuc", prelude + fmt.Sprintf(script, args...)}
}

// process is a command that a test has started.
type process struct {
	*exec.Cmd
	t      *testing.T
	input  *os.File
	output *bufio.Reader
	// errors is a file, which a supervisor that stays on may keep.
	errors string
	wait   func() error
}

func prepare(t *testing.T, args ...string) *process {
	t.Helper()
	p := &process{Cmd: exec.Command(args[0], args[1:]...), t: t, errors: filepath.Join(t.TempDir(), "errors")}
	p.Env = append(os.Environ(), "GORACE=atexit_sleep_ms=0")
	p.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	return p
}

func underRun(t *testing.T, args ...string) *process {
	t.Helper()
	return prepare(t, append([]string{self(t, name)}, args...)...)
}

func run(t *testing.T, args ...string) *process {
	t.Helper()
	return underRun(t, args...).start()
}

func (p *process) start() *process {
	t := p.t
	t.Helper()
	stdin, input, inputErr := os.Pipe()
	output, stdout, outputErr := os.Pipe()
	stderr, err := os.Create(p.errors)
	check(t, errors.Join(inputErr, outputErr, err))
	defer stdin.Close()
	defer stdout.Close()
	defer stderr.Close()
	if p.Stdin == nil {
		p.Stdin = stdin
	}
	p.Stdout, p.Stderr, p.input, p.output = stdout, stderr, input, bufio.NewReader(output)
	check(t, p.Start())
	p.wait = sync.OnceValue(p.Wait)

	ctx := patient(t)
	stop := context.AfterFunc(ctx, func() { p.killGroup(); output.Close() })
	t.Cleanup(func() {
		stop()
		p.killGroup()
		input.Close()
		output.Close()
		_ = p.wait() // it was killed
		if text := p.stderr(); t.Failed() || strings.Contains(text, "DATA RACE") {
			t.Errorf("standard error of %.60q:\n%s", p.Args[1:], text)
		}
	})
	return p
}

func (p *process) killGroup() { _ = syscall.Kill(-p.Process.Pid, syscall.SIGKILL) } // it may have ended

func (p *process) stderr() string {
	text, _ := os.ReadFile(p.errors) // it exists from the start
	return string(text)
}

func (p *process) line() string {
	p.t.Helper()
	line, err := p.output.ReadString('\n')
	if err != nil {
		p.t.Fatalf("the output ended with %q: %v", line, err)
	}
	return strings.TrimSuffix(line, "\n")
}

func (p *process) expect(lines ...string) {
	p.t.Helper()
	for _, want := range lines {
		if got := p.line(); got != want {
			p.t.Fatalf("the program printed %q, want %q", got, want)
		}
	}
}

func (p *process) rest() string {
	var rest bytes.Buffer
	_, _ = rest.ReadFrom(p.output) // a timeout shows in the text
	return rest.String()
}

// proceed answers the program's input().
func (p *process) proceed() {
	p.t.Helper()
	_, err := p.input.WriteString("\n")
	check(p.t, err)
}

// expectEnd takes the state as text, such as "exit status 1", and parts of standard error.
func (p *process) expectEnd(state string, messages ...string) {
	p.t.Helper()
	_ = p.wait() // the state says it
	if got := p.ProcessState.String(); got != state {
		p.t.Errorf("it ended with %s, want %s", got, state)
	}
	for _, want := range messages {
		if !strings.Contains(p.stderr(), want) {
			p.t.Errorf("standard error lacks %q", want)
		}
	}
}

const success = "exit status 0"

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 2*testnet.Patience)
	t.Cleanup(cancel)
	return ctx
}

func listen(t *testing.T, ip netip.Addr) *rds.Socket {
	t.Helper()
	s, err := rds.Listen(rds.Addr{IP: ip, Port: 4000}.String())
	check(t, err)
	t.Cleanup(func() { s.Close() })
	return s
}

// serveShared plays rdsd in the test's own process.
func serveShared(t *testing.T, ip netip.Addr) *rds.Node {
	t.Helper()
	node, err := rds.NewNode(ip.String(), &rds.Config{Shared: true})
	check(t, err)
	t.Cleanup(func() { node.Close() })
	return node
}

// runDaemon plays rdsd in a process of its own, until its input ends.
func runDaemon(ip string) {
	_, err := rds.NewNode(ip, &rds.Config{Shared: true})
	fmt.Println(err)
	_, _ = os.Stdin.Read(make([]byte, 1))
	os.Exit(0)
}

func send(t *testing.T, s *rds.Socket, to netip.Addr, text string) {
	t.Helper()
	check(t, s.SendMsg(patient(t), &rds.Message{Addr: rds.Addr{IP: to, Port: 4000}, Data: []byte(text)}))
}

func receive(t *testing.T, s *rds.Socket, want string) *rds.Message {
	t.Helper()
	m := &rds.Message{Data: make([]byte, len(want)+1)}
	check(t, s.RecvMsg(patient(t), m))
	if got := string(m.Data[:m.N]); got != want {
		t.Fatalf("received %.40q, want %.40q", got, want)
	}
	return m
}
