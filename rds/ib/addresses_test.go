//go:build linux && !gords_portable

package ib

import (
	"errors"
	"net/netip"
	"syscall"
	"testing"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/softdev"
)

func TestWildcardServesEachAddressOfOneDevice(t *testing.T) {
	rig, _, adapter := softRig(t)
	plain, second, otherCard := netip.MustParseAddr("198.51.100.1"), netip.MustParseAddr("192.0.2.3"), netip.MustParseAddr("192.0.2.4")
	adapter.AddAddress(second)
	rig.Provider.(*softdev.Fabric).Attach(otherCard)
	a := startHost(t, Config{Addr: rig.A, Provider: rig.Provider})
	wildcard := startHost(t, Config{
		Addr: netip.IPv6Unspecified(), ListenPort: 20001, Provider: rig.Provider,
		Addresses: func() ([]netip.Addr, error) { return []netip.Addr{plain, rig.B, second, otherCard}, nil },
	})
	for _, own := range []netip.Addr{rig.B, second} {
		l, err := a.Dial(patiently(t), transport.Route{Remote: netip.AddrPortFrom(own, 20001)}, 0)
		must(t, err)
		newEnd(t, l.(*link))
		if got := newEnd(t, receive(t, wildcard.accepted)).Local().Addr(); got != own {
			t.Errorf("a link to %v came to %v", own, got)
		}
		l, err = wildcard.Dial(patiently(t), transport.Route{Local: own, Remote: netip.AddrPortFrom(rig.A, 0)}, 0)
		must(t, err)
		newEnd(t, l.(*link))
		if got := newEnd(t, receive(t, a.accepted)).Peer(); got != own {
			t.Errorf("a link from %v came from %v", own, got)
		}
		if want := (transport.Route{Local: rig.A, Remote: netip.AddrPortFrom(own, 20001)}); a.lastAdmitted() != want {
			t.Errorf("the request was %+v, want %+v", a.lastAdmitted(), want)
		}
	}
	if _, err := a.Dial(patiently(t), transport.Route{Remote: netip.AddrPortFrom(otherCard, 20001)}, 0); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("a dial to the other card: %v", err)
	}
	if _, err := wildcard.Dial(patiently(t), transport.Route{Local: otherCard, Remote: netip.AddrPortFrom(rig.A, 0)}, 0); !errors.Is(err, verbs.ErrUnavailable) {
		t.Errorf("a dial from the other card: %v", err)
	}
}
