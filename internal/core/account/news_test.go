package account

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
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
