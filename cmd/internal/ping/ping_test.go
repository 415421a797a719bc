//go:build linux && !gords_portable

package ping

import (
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/gords/gords/internal/core/address"
)

func TestRepeatedAndForeignRepliesAreMarked(t *testing.T) {
	var out strings.Builder
	c := Config{Destination: address.Node{IP: netip.MustParseAddr("192.0.2.1")}, Stdout: &out}
	p := &prober{number: 7, sentAt: time.Now(), waiting: true}
	at := p.sentAt.Add(42 * time.Microsecond)
	first, second := c.print(reply{p, c.Destination.IP, at, nil}), c.print(reply{p, c.Destination.IP.Next(), at, nil})
	if want := "   7: 42 usec\n   7: 42 usec (192.0.2.2) DUP!\n"; out.String() != want || !first || second {
		t.Errorf("printed %q, want %q; counted %v and %v", &out, want, first, second)
	}
}

func TestLostProbeHoldsUpOnlyItsSocket(t *testing.T) {
	probers := []prober{{number: 1, waiting: true}, {number: 5}, {number: 3}}
	if next := nextFree(probers); next != &probers[2] || nextFree(probers[:1]) != nil {
		t.Errorf("the next is %+v", next)
	}
}
