//go:build linux && !gords_portable

package stress

import (
	"bytes"
	"encoding/hex"
	"errors"
	"net/netip"
	"strings"
	"testing"
)

func sampleOptions() Options {
	o := DefaultOptions()
	o.Passive, o.Active = netip.MustParseAddr("192.0.2.2"), netip.MustParseAddr("192.0.2.1")
	o.Tasks, o.Depth, o.AckSize, o.Seconds, o.ConnectRetries = 3, 2, 96, 10, 5
	o.RDMASize, o.Vector, o.Alignment, o.Mode = 0x10000, 4, 7, ModeWrite
	o.Verify, o.UseOnce, o.OneWay = true, true, true
	return o
}

func TestBlockHasTheLayoutOfTheCTool(t *testing.T) {
	const (
		sizes = "00000002 00000400 00000060 00010000"
		rest  = "0fa0 0003 0000000a 00000001000001 0100010000 010102 00000004 00000007 00000005"
	)
	withTOS, ipv6 := sampleOptions(), sampleOptions()
	withTOS.TOS = 9
	ipv6.Passive, ipv6.Active = netip.MustParseAddr("2001:db8::2"), netip.MustParseAddr("2001:db8::1")
	for _, c := range []struct {
		options Options
		length  int
		hex     string
	}{
		{sampleOptions(), 59, sizes + "c0000202 c0000201" + rest},
		{withTOS, 77, "322e302e370000000000000000000000" + sizes + "c0000202 c0000201" + rest + "09 00"},
		{ipv6, 113, "322e332e300000000000000000000000" + sizes + "00000000 00000000" + rest + "00 00" +
			"20010db8000000000000000000000002 20010db8000000000000000000000001 00000000"},
	} {
		block := encodeBlock(&c.options, "")
		if want := strings.ReplaceAll(c.hex, " ", ""); hex.EncodeToString(block) != want || len(block) != c.length {
			t.Errorf("block of %d bytes:\n got %x\nwant %s", c.length, block, want)
		}
		// The byte that follows is the handshake's.
		stream := bytes.NewReader(append(block, 0))
		if got, err := readBlock(stream, c.options.Passive.Is6()); got != c.options || err != nil || stream.Len() != 1 {
			t.Errorf("block of %d bytes reads as %+v, %v, and leaves %d bytes", c.length, got, err, stream.Len())
		}
	}
}

func TestBlockThatCannotBeRunIsRefused(t *testing.T) {
	for want, change := range map[string]func(*Options){
		"give -d from 1":    func(o *Options) { o.Depth = 0 },
		"give -q from 63":   func(o *Options) { o.RequestSize = 62 },
		"give -a from 63":   func(o *Options) { o.AckSize = 2 << 20 },
		"change -t or -p":   func(o *Options) { o.Port = 65533 },
		"lower -t, -d":      func(o *Options) { o.Tasks, o.Depth = 60000, 60000 },
		"-D times -I":       func(o *Options) { o.RDMASize = 1 << 31 },
		"give -I from 1":    func(o *Options) { o.Vector = 0 },
		"give -M 0":         func(o *Options) { o.Mode = 6 },
		"within 1g":         func(o *Options) { o.Mode, o.RDMASize, o.Vector = ModeRanges, 1<<31, 2 },
		"leave out -D":      func(o *Options) { o.Mode = ModeFetchAdd },
		"more than a page":  func(o *Options) { o.Alignment = 4097 },
		"keys for reuse":    func(o *Options) { o.CacheKeys = true },
		"lack its address":  func(o *Options) { o.Active = netip.IPv4Unspecified() },
		"needs fenced read": func(o *Options) { o.Async, o.Fence, o.Mode = true, false, ModeRead },
	} {
		o := sampleOptions()
		change(&o)
		if _, err := readBlock(bytes.NewReader(encodeBlock(&o, "")), false); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
	o := sampleOptions()
	o.TOS = 1
	if _, err := readBlock(bytes.NewReader(encodeBlock(&o, "2.3.0\x00\x00\x00json")), false); !errors.Is(err, errJSONExchange) {
		t.Errorf("a request for the JSON exchange gave %v", err)
	}
}

func FuzzReadBlock(f *testing.F) {
	o := sampleOptions()
	f.Add(encodeBlock(&o, ""), false)
	o.Async = true
	f.Add(encodeBlock(&o, ""), false)
	o.Passive, o.Active = netip.IPv6Loopback(), netip.IPv6Loopback()
	f.Add(encodeBlock(&o, ""), true)
	f.Add([]byte("GET / HTTP/1.1\r\nHost: a name that is long enough to fill a block\r\n\r\n"), false)
	f.Fuzz(func(t *testing.T, block []byte, ipv6 bool) {
		o, err := readBlock(bytes.NewReader(block), ipv6)
		if err != nil {
			return
		}
		if slots := o.slots(); slots < 1 || slots > maxMemory/(slotOverhead+2*o.bufferSize()) {
			t.Fatalf("%+v would take too much memory", o)
		}
		if again, err := readBlock(bytes.NewReader(encodeBlock(&o, "")), ipv6); again != o || err != nil {
			t.Fatalf("%+v comes back as %+v, %v", o, again, err)
		}
	})
}
