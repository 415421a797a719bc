//go:build !linux || gords_portable

// Package verbstest skips the tests that need an RDMA device.
package verbstest

import (
	"net/netip"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// Rig is two addresses on a device.
type Rig struct{ A, B netip.Addr }

// Real skips the test.
func Real(t testing.TB) Rig {
	testnet.NeedLinux(t, "an RDMA device")
	return Rig{}
}

// Guest skips the test.
func Guest(t testing.TB) Rig { return Real(t) }
