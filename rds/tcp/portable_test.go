//go:build !linux || gords_portable

package tcp

import (
	"net"
	"net/netip"
	"testing"

	"github.com/gords/gords/test/testnet"
)

// Linux refuses such a bind itself, so this asks the check that other systems rely on.
func TestAWildcardAndAnAddressOverlap(t *testing.T) {
	if !testnet.Isolated(t) {
		return
	}
	for _, ips := range [][2]string{{"::", "127.0.0.1"}, {"127.0.0.1", "::"}, {"::1", "::"}} {
		held, wanted := netip.MustParseAddr(ips[0]), netip.AddrPortFrom(netip.MustParseAddr(ips[1]), defaultPort)
		if overlapsListener(wanted) {
			t.Errorf("%v overlaps, though nothing listens", wanted)
		}
		socket, err := net.Listen("tcp", netip.AddrPortFrom(held, defaultPort).String())
		if err != nil {
			t.Fatal(err)
		}
		if !overlapsListener(wanted) {
			t.Errorf("%v does not overlap %v", wanted, held)
		}
		socket.Close()
	}
}
