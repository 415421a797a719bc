//go:build linux && !gords_portable

package info

import (
	"net/netip"
	"testing"
	"time"

	"github.com/gords/gords/internal/report"
	"github.com/gords/gords/rds"
)

func TestRoutesAreShownAndOneThatIsDownIsAFinding(t *testing.T) {
	ip := netip.MustParseAddr
	state := sampleState()
	state.Connections = nil
	for path := range uint8(2) {
		state.Connections = append(state.Connections, rds.ConnectionState{Peer: peer, Path: path, State: "up", Routes: []rds.RouteState{
			{Local: ip("192.0.2.1"), Remote: peer, State: "down", Error: "no carrier", FailedAt: noon.Add(-time.Minute)},
			{Local: ip("198.51.100.1"), Remote: ip("198.51.100.2"), State: "up", InUse: path == 1},
			{Remote: ip("203.0.113.2"), State: "unreachable", Error: "timed out"},
		}})
	}
	r := reportOf(state, report.Process{})
	wantFindings(t, r, "route-down 192.0.2.1 -> 192.0.2.2: the route to 192.0.2.2 from 192.0.2.1 is down since 1m")
	wantAll(t, words(t, r, "peers"), "route: 198.51.100.2 from 198.51.100.1 is up and in use", "route: 203.0.113.2 is unreachable: timed out")
	if !r.Findings[0].IsHistory() {
		t.Error("a health check would fail, although the other route carries the traffic")
	}
}
