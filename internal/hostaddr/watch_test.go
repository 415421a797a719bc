package hostaddr

import (
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"

	"go.uber.org/goleak"

	"github.com/gords/gords/test/testnet"
)

func TestWatchFollowsCarriersAndAddresses(t *testing.T) {
	if !testnet.Isolated(t) {
		return
	}
	defer goleak.VerifyNone(t)
	var latest atomic.Pointer[[]Local]
	first, stop, err := Watch(func(locals []Local) { latest.Store(&locals) })
	if err != nil {
		t.Fatal(err)
	}
	defer stop()
	if !slices.Contains(first, Local{IP: netip.MustParseAddr("127.0.0.1"), Interface: 1, Up: true}) {
		t.Errorf("loopback is not in %v", first)
	}
	latest.CompareAndSwap(nil, &first)
	stateOf := func(ip string) string {
		for _, local := range *latest.Load() {
			if local.IP.String() == ip {
				return map[bool]string{true: "up", false: "down"}[local.Up]
			}
		}
		return "absent"
	}
	for _, step := range []struct{ script, ip, want string }{
		{"ip link add near type veth peer name far; ip link set near up; ip address add 192.0.2.1/24 dev near", "192.0.2.1", "down"},
		{"ip link set far up", "192.0.2.1", "up"},
		{"ip address add 2001:db8::1/64 dev near nodad", "2001:db8::1", "up"},
		{"ip address add 198.51.100.1 peer 198.51.100.2 dev near", "198.51.100.1", "up"},
		{"true", "198.51.100.2", "absent"},
		{"ip link set far down", "192.0.2.1", "down"},
		{"ip address delete 192.0.2.1/24 dev near", "192.0.2.1", "absent"},
	} {
		testnet.Shell(t, step.script)
		testnet.WaitFor(t, step.ip+" to be "+step.want+" after "+step.script, func() bool { return stateOf(step.ip) == step.want })
	}
}
