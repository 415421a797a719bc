//go:build linux && !gords_portable

// Package testdaemon runs the real rdsd for tests of the whole.
package testdaemon

import (
	"bytes"
	"cmp"
	"net/netip"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/gords/gords/internal/control"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/rds"
	"github.com/gords/gords/test/testnet"
)

// Build compiles rdsd, and returns the path of the program.
func Build(tb testing.TB) string {
	tb.Helper()
	program := filepath.Join(tb.TempDir(), "rdsd")
	build := exec.CommandContext(tb.Context(), "go", "build", "-buildvcs=false", "-o", program, "github.com/gords/gords/cmd/rdsd")
	if output, err := build.CombinedOutput(); err != nil {
		tb.Fatalf("build rdsd: %v\n%s", err, output)
	}
	return program
}

// Daemon is one rdsd after another on an address. It is not safe for concurrent use.
type Daemon struct {
	tb      testing.TB
	command []string
	name    address.Node
	process *exec.Cmd
	log     bytes.Buffer // only the running process touches it
}

// Start returns when program serves ip. The process ends with the test, which
// shows its log if it has failed.
func Start(tb testing.TB, program string, ip netip.Addr, flags ...string) *Daemon {
	tb.Helper()
	return StartAt(tb, program, address.Node{IP: ip}, flags...)
}

// StartAt is Start for an address that may be a wildcard, or have a link port.
func StartAt(tb testing.TB, program string, name address.Node, flags ...string) *Daemon {
	tb.Helper()
	d := &Daemon{tb: tb, name: name, command: append(append([]string{program}, flags...), name.String())}
	tb.Cleanup(func() {
		d.end(syscall.SIGKILL)
		if tb.Failed() {
			tb.Logf("rdsd on %v wrote:\n%s", name, &d.log)
		}
	})
	d.start()
	return d
}

func (d *Daemon) start() {
	d.tb.Helper()
	d.process = exec.Command(d.command[0], d.command[1:]...)
	d.process.Stderr = &d.log
	d.process.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := d.process.Start(); err != nil {
		d.tb.Fatal(err)
	}
	testnet.WaitFor(d.tb, "rdsd to serve", func() bool {
		_, err := control.Find(netip.AddrPortFrom(d.name.IP, cmp.Or(d.name.ID.LinkPort(), rds.DefaultPort)))
		return err == nil
	})
}

func (d *Daemon) end(signal syscall.Signal) {
	if d.process == nil || d.process.Process == nil {
		return
	}
	d.Signal(signal)
	_ = d.process.Wait() // the signal may be its status
}

// Signal sends a signal to the running process.
func (d *Daemon) Signal(signal syscall.Signal) {
	_ = d.process.Process.Signal(signal) // it may have ended already
}

// Restart ends the process with a signal, and returns when the next one serves.
func (d *Daemon) Restart(signal syscall.Signal) {
	d.tb.Helper()
	d.end(signal)
	d.start()
}
