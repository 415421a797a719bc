package hostaddr

import (
	"errors"
	"net/netip"
	"strings"
	"syscall"
	"testing"
)

func TestEverySpellingGivesOneAddress(t *testing.T) {
	for want, spellings := range map[string][]string{
		"10.0.0.1":     {"10.0.0.1", " 10.0.0.1\r\n", "::ffff:10.0.0.1", "[::FFFF:a00:1]", "::ffff:10.0.0.1%lo"},
		"fd00::1":      {"FD00:0:0:0:0:0:0:0001", "[fd00::1]", "fd00::1%lo", "fd00::1%1"},
		"fe80::1%lo":   {"fe80::1%lo", "fe80::1%1", "[FE80::1%01]"},
		"fe80::1%gone": {"fe80::1%gone"},
	} {
		for _, text := range spellings {
			if ip, err := Resolve(text); err != nil || ip.String() != want {
				t.Errorf("%q gave %v, %v; want %s", text, ip, err, want)
			}
		}
	}
}

func TestMisspellingsNameTheirCause(t *testing.T) {
	for want, spellings := range map[string][]string{
		"no host given":  {"", " "},
		"prefix length":  {"10.0.0.1/24", "fe80::1%lo/64"},
		"without a port": {"10.0.0.1:4000", "[::1]:4000", "host:4000"},
		"at a time":      {"10.0.0.1,10.0.0.2", "10.0.0.1 10.0.0.2"},
		"no IPv6":        {"fd00:::1", "[fd00::1", "fe80::1%"},
		"leading zeros":  {"010.0.0.1", "127.1", "10.0.0.256", "4000"},
	} {
		for _, text := range spellings {
			if _, err := Lookup(text); !errors.Is(err, syscall.EINVAL) || !strings.Contains(err.Error(), want) {
				t.Errorf("%q gave %v; want %q", text, err, want)
			}
		}
	}
}

func TestNameFollowsTheOtherEndsFamily(t *testing.T) {
	v4, v6 := netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")
	for _, both := range [][]netip.Addr{{v4, v6}, {v6, v4}} {
		if Pick(both, netip.Addr{}) != v4 || Pick(both, v4.Next()) != v4 || Pick(both, v6.Next()) != v6 {
			t.Errorf("the wrong one of %v was picked", both)
		}
	}
	if Pick([]netip.Addr{v6}, v4) != v6 {
		t.Error("a name's only address was not picked")
	}
}
