package wire

import (
	"bytes"
	"encoding/hex"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/gords/gords/ext"
)

func unhex(tb testing.TB, text string) []byte {
	data, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		tb.Fatal(err)
	}
	return data
}

const headerBytes = "0102030405060708 1112131415161718 00100000 0fa0 ffff 06 21 00000000 0000 050008 00000000000000000000000000"

func TestTheHeaderHasLinuxsLayout(t *testing.T) {
	h := Header{
		Seq: 0x0102030405060708, Ack: 0x1112131415161718, Len: MaxPayload, SrcPort: 4000, DstPort: 65535,
		Flags: FlagAckRequired | FlagRetransmitted, Credit: 0x21, Ext: ext.Area{5, 0, 8},
	}
	got, want := bytes.Repeat([]byte{0xaa}, HeaderLen), unhex(t, headerBytes)
	if h.Put(got); !bytes.Equal(got, want) {
		t.Errorf("encoded as %x, want %x", got, want)
	}
	var parsed Header
	if parsed.Parse(want); parsed != h {
		t.Errorf("parsed as %+v", parsed)
	}
}

func TestOnlyTheExactFlagsAndLengthMakeAMap(t *testing.T) {
	for h, want := range map[Header]bool{
		{Flags: FlagMap, Len: 8192}: true, {Flags: FlagMap, Len: 8193}: false,
		{Flags: FlagMap | FlagRetransmitted, Len: 8192}: false, {Len: 8192}: false,
	} {
		if h.IsMap() != want {
			t.Errorf("IsMap of %+v is %v", h, !want)
		}
	}
}

func TestPatchesChangeOnlyTheirField(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		h, to := rapid.Make[Header]().Draw(t, "header"), rapid.Make[Header]().Draw(t, "patch")
		frame := h.Append(nil)
		SetSeq(frame, to.Seq)
		SetAck(frame, to.Ack)
		SetFlags(frame, to.Flags)
		AddFlags(frame, FlagRetransmitted)
		h.Seq, h.Ack, h.Flags = to.Seq, to.Ack, to.Flags|FlagRetransmitted
		if want := h.Append(nil); !bytes.Equal(frame, want) {
			t.Fatalf("patched to %x, want %x", frame, want)
		}
	})
}

func FuzzHeader(f *testing.F) {
	f.Add(unhex(f, headerBytes))
	f.Add((&Header{Seq: 9, Len: 3, SrcPort: 4, DstPort: 5}).Append(nil))
	f.Fuzz(func(t *testing.T, data []byte) {
		var raw, plain [HeaderLen]byte
		copy(raw[:], data)
		var h Header
		h.Parse(raw[:])
		ports := MakePorts(h.SrcPort, h.DstPort)
		if want := h.Ack == 0 && h.Flags == 0 && h.Ext[0] == 0; IsPlain(&raw, h.Seq, ports) != want || IsPlain(&raw, h.Seq+1, ports) {
			t.Errorf("IsPlain misjudges %+v", h)
		}
		PutPlain(&plain, h.Seq, PayloadLen(raw[:]), ports)
		if want := (&Header{Seq: h.Seq, Len: h.Len, SrcPort: h.SrcPort, DstPort: h.DstPort}).Append(nil); !bytes.Equal(plain[:], want) {
			t.Errorf("PutPlain gave %x, want %x", plain, want)
		}
		clear(raw[offCredit+1 : offExt]) // padding and checksum
		if got := h.Append(nil); !bytes.Equal(got, raw[:]) {
			t.Errorf("%x came back as %x", raw, got)
		}
	})
}
