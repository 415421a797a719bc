//go:build linux && !gords_portable

package main

import (
	"bytes"
	"context"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// roleEnv makes the test binary play rdsd or one of its clients.
const roleEnv = "RDSD_TEST_ROLE"

func TestMain(m *testing.M) {
	roles := map[string]func(args []string) error{"exchange": exchange, "mirror": mirror, "unix-mirror": unixMirror, "attach": attachOnce, "survivor": survivor, "keep-heap": keepHeap, "notifier": notifier}
	switch role := os.Getenv(roleEnv); role {
	case "":
		goleak.VerifyTestMain(m)
	case "rdsd":
		main()
	default:
		if err := roles[role](os.Args[1:]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
	}
}

type process struct {
	*exec.Cmd
	// wait returns what the process wrote, and how it ended.
	wait func() (string, error)
}

func spawn(tb testing.TB, role string, env []string, args ...string) *process {
	tb.Helper()
	return spawnWith(tb, role, func(cmd *exec.Cmd) { cmd.Env = append(cmd.Env, env...) }, args...)
}

func spawnWith(tb testing.TB, role string, adjust func(*exec.Cmd), args ...string) *process {
	tb.Helper()
	cmd := exec.Command(os.Args[0], args...)
	cmd.Env = append(os.Environ(), roleEnv+"="+role, "NOTIFY_SOCKET=", "GORACE=atexit_sleep_ms=0")
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	var output bytes.Buffer
	cmd.Stdout, cmd.Stderr = &output, &output
	adjust(cmd)
	check(tb, cmd.Start())
	p := &process{cmd, sync.OnceValues(func() (string, error) {
		err := cmd.Wait()
		return output.String(), err
	})}
	tb.Cleanup(func() {
		p.kill()
		if text, _ := p.wait(); tb.Failed() || bytes.Contains(output.Bytes(), []byte("DATA RACE")) {
			tb.Errorf("%s %v wrote:\n%s", role, args, text)
		}
	})
	return p
}

func (p *process) kill() {
	_ = p.Process.Kill() // it may have ended already
	_, _ = p.wait()
}

func (p *process) signal(tb testing.TB, signal syscall.Signal) {
	tb.Helper()
	check(tb, p.Process.Signal(signal))
}

// freeze returns when every thread of the process has stopped.
func (p *process) freeze(tb testing.TB) {
	tb.Helper()
	p.signal(tb, syscall.SIGSTOP)
	var status syscall.WaitStatus
	_, err := syscall.Wait4(p.Process.Pid, &status, syscall.WUNTRACED, nil)
	check(tb, err)
}

func startDaemon(tb testing.TB, ip netip.Addr, flags ...string) *process {
	tb.Helper()
	p := spawn(tb, "rdsd", nil, append(flags, ip.String())...)
	awaitNode(tb, ip)
	return p
}

func awaitNode(tb testing.TB, ip netip.Addr) (node control.Node) {
	tb.Helper()
	testnet.WaitFor(tb, "the node to start", func() bool {
		var err error
		node, err = control.Find(netip.AddrPortFrom(ip, rds.DefaultPort))
		return err == nil
	})
	return node
}

// awaitState waits until the node on ip, asked as rds-info asks, satisfies done.
func awaitState(tb testing.TB, ip netip.Addr, what string, done func(rds.NodeState) bool) {
	tb.Helper()
	node := awaitNode(tb, ip)
	testnet.WaitFor(tb, what, func() bool {
		state, err := control.State[rds.NodeState](tb.Context(), node, rds.StateQuery{Regions: true})
		return err == nil && done(state)
	})
}

func listen(tb testing.TB, ip netip.Addr, port uint16) *rds.Socket {
	tb.Helper()
	s, err := rds.Listen(netip.AddrPortFrom(ip, port).String())
	check(tb, err)
	tb.Cleanup(func() { _, _ = s.SetLinger(0), s.Close() })
	return s
}

func patient(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(tb.Context(), testnet.Patience)
	tb.Cleanup(cancel)
	return ctx
}

func check(tb testing.TB, err error) {
	if err != nil {
		tb.Helper()
		tb.Fatal(err)
	}
}
