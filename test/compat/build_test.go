//go:build linux && !gords_portable

package compat

import (
	"bytes"
	"flag"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// releasedCommit is the release that today's code must work with.
const releasedCommit = "ada5d78"

var enabled = flag.Bool("compat", false, "build the released commands and run them against today's")

// build is the directory of one version's commands.
type build string

func (b build) String() string { return filepath.Base(string(b)) }

func buildBoth(t *testing.T) (released, current build) {
	root := t.TempDir()
	// Go's build cache goes by path, so a fixed one spares compiling the release again.
	cache, err := os.UserCacheDir()
	check(t, err)
	source := filepath.Join(cache, "gords", "release-"+releasedCommit)
	if _, err := os.Stat(source); err != nil {
		check(t, os.MkdirAll(filepath.Dir(source), 0o755))
		partial, err := os.MkdirTemp(filepath.Dir(source), "partial")
		check(t, err)
		defer func() { _ = os.RemoveAll(partial) }()
		archive := filepath.Join(root, "release.tar")
		runIn(t, "../..", "git", "archive", "--output", archive, releasedCommit)
		runIn(t, partial, "tar", "-xf", archive)
		_ = os.Rename(partial, source) // it fails if another run was first
	}
	services, err := filepath.Abs("testdata/services/main.go")
	check(t, err)
	released, current = build(filepath.Join(root, "released")), build(filepath.Join(root, "current"))
	for b, dir := range map[build]string{released: source, current: "../.."} {
		runIn(t, dir, "go", "build", "-buildvcs=false", "-o", string(b)+"/",
			"./cmd/rdsd", "./cmd/rds-info", "./cmd/rds-ping", "./cmd/rds-stress")
		runIn(t, dir, "go", "build", "-buildvcs=false", "-o", string(b)+"/services", services)
	}
	return released, current
}

func runIn(t *testing.T, dir string, args ...string) {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), args[0], args[1:]...)
	cmd.Dir = dir
	if output, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v: %v\n%s", cmd, err, output)
	}
}

// process is a command that ends with the test.
type process struct {
	*exec.Cmd
	exited chan struct{}

	mu             sync.Mutex
	stdout, stderr bytes.Buffer
}

type lockedWriter struct {
	mu *sync.Mutex
	to *bytes.Buffer
}

func (w lockedWriter) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.to.Write(p)
}

// start runs a command line whose words hold no spaces.
func (b build) start(t *testing.T, line string) *process {
	t.Helper()
	words := strings.Fields(line)
	p := &process{Cmd: exec.Command(filepath.Join(string(b), words[0]), words[1:]...), exited: make(chan struct{})}
	p.Env = append(os.Environ(), "NOTIFY_SOCKET=")
	p.Stdout, p.Stderr = lockedWriter{&p.mu, &p.stdout}, lockedWriter{&p.mu, &p.stderr}
	p.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	check(t, p.Start())
	go func() {
		_ = p.Wait() // ProcessState has the result
		close(p.exited)
	}()
	t.Cleanup(func() {
		_ = p.Process.Kill() // it may have ended
		if <-p.exited; t.Failed() {
			t.Logf("%v %s: %v\n%s%s", b, line, p.ProcessState, &p.stdout, &p.stderr)
		}
	})
	return p
}

func (p *process) output() (stdout, stderr string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stdout.String(), p.stderr.String()
}

func (p *process) ended() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// succeed waits for the exit status 0, and returns the standard output.
func (p *process) succeed(t *testing.T) string {
	t.Helper()
	if testnet.WaitFor(t, p.String()+" to end", p.ended); !p.ProcessState.Success() {
		t.Fatalf("%v: %v", p, p.ProcessState)
	}
	stdout, _ := p.output()
	return stdout
}

func (b build) startDaemon(t *testing.T, ip netip.Addr, flags string) *process {
	t.Helper()
	p := b.start(t, "rdsd "+flags+" "+ip.String())
	testnet.WaitFor(t, "rdsd to serve", func() bool {
		_, err := control.Find(netip.AddrPortFrom(ip, rds.DefaultPort))
		return err == nil || p.ended()
	})
	return p
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
