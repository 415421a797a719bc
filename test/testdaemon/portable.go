//go:build !linux || gords_portable

// Package testdaemon skips the tests that need rdsd.
package testdaemon

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// Build skips the test, so that nothing else here is reached.
func Build(tb testing.TB) string {
	testnet.NeedLinux(tb, "rdsd")
	return ""
}

// Daemon has the methods of the real one.
type Daemon struct{}

// Start returns none.
func Start(testing.TB, string, netip.Addr, ...string) *Daemon { return nil }

func (*Daemon) Signal(syscall.Signal)  {}
func (*Daemon) Restart(syscall.Signal) {}
