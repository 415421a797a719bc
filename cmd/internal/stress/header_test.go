//go:build linux && !gords_portable

package stress

import (
	"encoding/hex"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/gords/gords/rds"
)

func TestHeaderHasTheLayoutOfTheCTool(t *testing.T) {
	h := header{seq: 1, index: 2, op: opAck, rdma: rdmaFields{rdmaRead, 3, 4, 5, 6, 7, 8}}
	const rest = "0fa1 0fa2 0002 02 01 0000000000000003 0000000000000004 0000000000000005 0000000000000006 00000007 00000008 000000"
	for _, c := range []struct {
		from, to string
		length   int
		hex      string
	}{
		{"192.0.2.1", "192.0.2.2", headerLen4, "00000001 c0000201 c0000202" + rest},
		{"::1", "::2", headerLen6, "00000001 00000000 00000000" + rest + "00" + fmt.Sprintf("%032x%032x", 1, 2)},
	} {
		from, to := rds.Addr{IP: netip.MustParseAddr(c.from), Port: 4001}, rds.Addr{IP: netip.MustParseAddr(c.to), Port: 4002}
		b, forth := make([]byte, c.length), newRoute(from, to, c.length)
		h.put(b, forth)
		if want := strings.ReplaceAll(c.hex, " ", ""); hex.EncodeToString(b) != want {
			t.Errorf("got  %x\nwant %s", b, want)
		}
		if got := parseHeader(b); got != h {
			t.Errorf("parsed %+v, want %+v", got, h)
		}
		from.IP = from.IP.Prev()
		if !forth.matches(b) || newRoute(from, to, c.length).matches(b) {
			t.Errorf("%x must match its own route and no other", b)
		}
	}
}

func TestPayloadPatternIsThatOfTheCTool(t *testing.T) {
	p := payloadPattern(260)
	if got, want := fmt.Sprintf("%x %x", p[:8], p[254:]), "0b3e694ca73ac508 8d100c682440"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestEveryChangedByteOfRDMADataIsFound(t *testing.T) {
	const word = 0x0102030405060708
	for size := 1; size < 40; size++ {
		b := make([]byte, size)
		fillWords(b, word)
		if err := checkWords(b, word); err != nil {
			t.Fatal(err)
		}
		for at := range b {
			b[at]++
			if err := checkWords(b, word); err == nil || !strings.Contains(err.Error(), fmt.Sprintf("byte %d of", at)) {
				t.Errorf("byte %d of %d: got %v", at, size, err)
			}
			b[at]--
		}
	}
}
