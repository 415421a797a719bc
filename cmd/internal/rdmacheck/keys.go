//go:build linux && !gords_portable

package rdmacheck

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"runtime"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/internal/verbs/keyproof"
)

// trial is the outcome of the proof that a node runs before it trusts a device.
type trial struct {
	verbs.Attributes
	keyproof.Result
	address netip.Addr
	err     error
}

// tryDevices runs the proof once for each device, at the first address that it has.
func tryDevices(provider verbs.Provider, addresses []netip.Addr) (trials []trial) {
	for _, address := range addresses {
		device, err := provider.Open(address)
		if err != nil {
			continue // most addresses are on no device
		}
		t := trial{Attributes: device.Attributes(), address: address}
		if !slices.ContainsFunc(trials, func(other trial) bool { return other.Name == t.Name }) {
			t.Result, t.err = keyproof.Run(context.Background(), device, address)
			trials = append(trials, t)
		}
		_ = device.Close()
	}
	return trials
}

func (h *host) judgeKeys(r *Result) {
	const consequence = "; nodes make keys in software, which is slower and serves no kernel peer"
	var system unix.Utsname
	_ = unix.Uname(&system) // cannot fail
	for _, t := range h.trials {
		r.add(OK, "driver", fmt.Sprintf("%s: driver %s, firmware %s, %d interrupt vectors, on Linux %s for %s",
			t.Name, cmp.Or(t.Driver, "unnamed"), cmp.Or(t.Firmware, "unnamed"), t.Vectors,
			unix.ByteSliceToString(system.Release[:]), runtime.GOARCH), "")
		name := fmt.Sprintf("%s at %v", t.Name, t.address)
		switch {
		case errors.Is(t.err, keyproof.ErrUnsafe):
			r.add(Warn, "keys", fmt.Sprintf("%s: %v%s", name, t.err, consequence), "gords peers need no change; for kernel peers, try newer firmware, a newer kernel or another adapter")
		case t.err != nil:
			r.add(Warn, "keys", fmt.Sprintf("%s: %v%s", name, t.err, consequence),
				"mend the other warnings; if none is left, look for errors of the driver in dmesg")
		default:
			reuse := "not issued again at once"
			if t.ReissuesKeys {
				reuse = "held back, since the device would issue it again at once"
			}
			r.add(OK, "keys", fmt.Sprintf("%s: reads and writes through %d keys reached the right bytes; a freed key is dead, and %s",
				name, t.Regions, reuse), "")
			r.add(OK, "route", fmt.Sprintf("%s reaches itself with service level %d, and would resend a packet after %.2f s",
				name, t.Route.ServiceLevel, t.Route.AckTimeout.Seconds()), "")
		}
	}
}
