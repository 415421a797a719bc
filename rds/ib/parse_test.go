//go:build linux && !gords_portable

package ib

import (
	"bytes"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/verbs"
	"github.com/gords/gords/test/softdev"
)

func TestVersionsAreSettledAsLinuxDoes(t *testing.T) {
	for _, c := range []struct {
		offered        ext.Version
		minors         uint16
		answer, chosen ext.Version // as a request, and as a reply; 0 is a refusal
	}{
		{0x0000, 0, 0x0400, 0x0401},
		{0x0300, 3, 0, 0},
		{0x0301, 3, 0x0301, 0x0301},
		{0x0400, 1, 0x0400, 0x0400},
		{0x0401, 3, 0x0401, 0x0401},
		{0x0402, 7, 0x0401, 0},
		{0x0402, 4, 0, 0},
		{0x0500, 3, 0, 0},
	} {
		h := hello{version: c.offered, minors: c.minors}
		answer, answerErr := h.commonVersion()
		chosen, chosenErr := h.chosenVersion()
		if answer != c.answer || chosen != c.chosen || (answer == 0) != (answerErr != nil) || (chosen == 0) != (chosenErr != nil) {
			t.Errorf("%+v: answered %v (%v), chose %v (%v)", c, answer, answerErr, chosen, chosenErr)
		}
	}
}

func FuzzPrivateData(f *testing.F) {
	v6 := netip.MustParseAddr("2001:db8::1")
	f.Add(linuxRequest(f), true)
	f.Add(hello{from: v6, to: v6, version: newestVersion, minors: knownMinors, tos: 9, credits: chunkSlots}.encode(), false)
	f.Add(encodeRefusal(errors.New("\x1b[2J"+strings.Repeat("long ", 50))), true)
	f.Fuzz(func(t *testing.T, data []byte, ipv4 bool) {
		refused := parseRefusal(&verbs.RejectError{Reason: verbs.RejectConsumer, Data: data})
		if refused.errno == 0 || strings.ContainsFunc(refused.Error(), func(r rune) bool { return r < ' ' || r > '~' }) {
			t.Errorf("refusal %q with errno %d", refused, refused.errno)
		}
		h, err := parseHello(data, ipv4)
		if err != nil {
			return
		}
		encoded := h.encode()
		if again, err := parseHello(encoded, ipv4); err != nil || again != h || len(encoded) > softdev.MaxRequestData {
			t.Errorf("%+v came back as %+v, error %v", h, again, err)
		}
	})
}

func reassemble(fragments ...[]byte) (stream []byte, _ error) {
	var r reassembler
	for _, fragment := range fragments {
		p, err := r.add(bytes.Clone(fragment))
		if err != nil {
			return stream, err
		}
		stream = append(append(stream, p.bytes...), p.trailer...)
	}
	return stream, nil
}

func fragment(h wire.Header, payload int) []byte {
	return append(h.Append(nil), make([]byte, payload)...)
}

func TestAcksWithinAFrameFollowIt(t *testing.T) {
	header := func(ack uint64) wire.Header { return wire.Header{Seq: 1, Ack: ack, Len: 5000, DstPort: 2} }
	ack := func(n uint64) []byte { return fragment(wire.Header{Ack: n}, 0) }
	first, whole := fragment(header(5), 4096), fragment(header(5), 5000)
	for name, c := range map[string]struct{ in, want [][]byte }{
		"unchanged":     {[][]byte{first, fragment(header(5), 904)}, [][]byte{whole}},
		"between":       {[][]byte{first, ack(7), fragment(header(5), 904)}, [][]byte{whole, ack(7)}},
		"on the last":   {[][]byte{first, ack(6), fragment(header(8), 904)}, [][]byte{whole, ack(8)}},
		"credit update": {[][]byte{fragment(wire.Header{Credit: 9}, 0), ack(3)}, [][]byte{ack(3)}},
	} {
		if got, err := reassemble(c.in...); err != nil || !bytes.Equal(got, slices.Concat(c.want...)) {
			t.Errorf("%s: got %d bytes, error %v", name, len(got), err)
		}
	}
	other := header(5)
	other.Seq++
	if _, err := reassemble(first, fragment(other, 904)); !errors.Is(err, errFragment) {
		t.Errorf("interleaved frames: got %v", err)
	}
}

// FuzzReassembly builds a fragment from each four bytes. Whatever is let through
// must be a stream of whole frames, and so end where the reassembler thinks.
func FuzzReassembly(f *testing.F) {
	f.Add([]byte{1, 3, 2, 0, 0, 0, 0, 7, 1, 3, 1, 8})
	f.Add([]byte{1, 5, 2, 0, 2, 5, 2, 0})
	f.Add([]byte{1, 1, 101, 0, 1, 0, 2, 0, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		sizes := []uint32{0, 1, 4096, 4097, 8192, 1<<32 - 1}
		var r reassembler
		owed := uint32(0) // payload, as the engine would count it
		for step := range slices.Chunk(script[:len(script)/4*4], 4) {
			h := wire.Header{
				Seq: uint64(step[0] % 3), Flags: wire.Flags(step[0] >> 6), Ack: uint64(step[3]),
				Len: sizes[int(step[1])%len(sizes)], Credit: step[1],
			}
			raw := fragment(h, int(sizes[step[2]%4]))
			if step[2] > 200 {
				raw = script
			} else if step[2] > 100 {
				raw = slices.Concat(raw, raw)
			}
			p, err := r.add(bytes.Clone(raw))
			if err != nil {
				return
			}
			for rest := slices.Concat(p.bytes, p.trailer); len(rest) > 0; {
				if owed == 0 {
					h.Parse(rest)
					owed, rest = h.Len, rest[wire.HeaderLen:]
				}
				n := min(owed, uint32(len(rest)))
				owed, rest = owed-n, rest[n:]
			}
			if owed != r.remaining {
				t.Fatalf("the stream owes %d bytes and the reassembler expects %d", owed, r.remaining)
			}
		}
	})
}
