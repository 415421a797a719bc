package mr

import (
	"net/netip"
	"testing"
)

func TestUntrustedPeersTogetherGetFewTries(t *testing.T) {
	table, _ := onDevice(t, Config{})
	cookie := mustRegister(t, table, make([]byte, 100))
	inSoftware, err := table.Register(1, make([]byte, 8), RemoteAtomic, false)
	if err != nil {
		t.Fatal(err)
	}
	peer := netip.MustParseAddr("192.0.2.1")
	for range maxMisses {
		table.Locate(peer, cookie+1<<44)
		peer = peer.Next()
	}
	if own, _ := table.Locate(peer, cookie); own != 0 || table.DomainFor(peer) != 0 {
		t.Error("another stranger got another try")
	}
	if own, _ := table.Locate(peer, inSoftware); own != inSoftware {
		t.Error("a key made in software is closed to it too")
	}
	table.Trust(peer)
	if own, _ := table.Locate(peer, cookie); own != cookie || table.DomainFor(peer) != table.Domain() {
		t.Error("a trusted peer is kept out")
	}
}

func TestCookieMayPointIntoItsRegion(t *testing.T) {
	const size = 5000
	device, _ := onDevice(t, Config{TrustAll: true})
	for _, table := range []*Table{device, NewTable(Config{})} {
		cookie := mustRegister(t, table, make([]byte, size))
		for skip, inside := range map[int64]bool{-1: false, 0: true, size - 1: true, size: false} {
			c := cookie + Cookie(skip)<<32
			own, got := table.Locate(netip.Addr{}, c)
			if (own == cookie) != inside || table.Owns(1, c) != inside || inside && (int64(got) != skip || c.Domain() != cookie.Domain()) {
				t.Errorf("%d bytes into %#x: found %#x and %d", skip, cookie, own, got)
			}
		}
	}
}
