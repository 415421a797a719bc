package account

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/stats"
)

func TestALateReaderLearnsTheLastStateAndOfARestart(t *testing.T) {
	var a Account
	peer := netip.MustParseAddr("192.0.2.1")
	a.Tell(address.Node{IP: peer}, endpoint.Restarted)
	for range 1000 {
		a.Tell(address.Node{IP: peer}, endpoint.Up)
		a.Tell(address.Node{IP: peer}, endpoint.Down)
	}
	var got []endpoint.News
	for n, err := a.NextNotification(); err == nil; n, err = a.NextNotification() {
		got = append(got, n.News)
	}
	if want := []endpoint.News{endpoint.Restarted, endpoint.Down, endpoint.Up, endpoint.Down}; !slices.Equal(got, want) || len(a.news) > 0 {
		t.Errorf("got %v, want %v; %d peers are left", got, want, len(a.news))
	}
}

func TestALateReaderLearnsThatEventsWereDropped(t *testing.T) {
	var a Account
	a.Counters = new(stats.Counters)
	for range 2 {
		ip := netip.MustParseAddr("10.0.0.0")
		for range maxNewsPeers + 10 {
			ip = ip.Next()
			a.Tell(address.Node{IP: ip}, endpoint.Restarted)
		}
		got := map[endpoint.News]int{}
		for n, err := a.NextNotification(); err == nil; n, err = a.NextNotification() {
			got[n.News]++
		}
		if got[endpoint.Restarted] != maxNewsPeers || got[endpoint.Lost] != 1 || len(a.news) > 0 {
			t.Errorf("got %v; %d peers are left", got, len(a.news))
		}
	}
}
