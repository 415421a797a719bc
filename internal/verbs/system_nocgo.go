//go:build linux && !gords_portable && !cgo

package verbs

import (
	"fmt"
	"net/netip"
)

var errNoCgo = fmt.Errorf("%w: this program was built without cgo; build it with CGO_ENABLED=1", ErrUnavailable)

type system struct{}

// System returns the provider of this host's devices.
func System() Provider { return system{} }

func (system) Open(netip.Addr) (Device, error) { return nil, errNoCgo }

// Survey lists the libraries, devices, ports and GIDs of this host.
func Survey() Inventory { return Inventory{Err: errNoCgo, LockedMemory: lockedMemoryLimit()} }
