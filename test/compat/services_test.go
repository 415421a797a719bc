//go:build linux && !gords_portable

package compat

import (
	"fmt"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// checkServices has each version call the other, and dial it.
func checkServices(t *testing.T, released, current build) {
	ips := testnet.Addrs(t, 2)
	ends := []*process{
		released.start(t, fmt.Sprint("services ", ips[0], " ", ips[1])),
		current.start(t, fmt.Sprint("services ", ips[1], " ", ips[0])),
	}
	for _, p := range ends {
		testnet.WaitFor(t, "the calls and the stream", func() bool {
			stdout, _ := p.output()
			return stdout != "" || p.ended()
		})
		if stdout, stderr := p.output(); stdout != "done\n" {
			t.Error(stderr)
		}
	}
}
