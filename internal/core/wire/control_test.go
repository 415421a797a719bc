package wire

import (
	"bytes"
	"math"
	"testing"

	"github.com/gords/gords/cong"
)

// Each is the sequence number, acknowledgement, length, ports, flags to
// checksum, and the extension area.
var controlBytes = map[Control]string{
	{Op: OpAck, Code: AckPlease, Ack: 7, Value: 9}: "0000000000000000 0000000000000007 00000000 0000 0000 0100000000000000 e0 01 000000 000000 0000000000000009",
	{Op: OpAck, Code: Farewell, Ack: 7, Value: 9}:  "0000000000000000 0000000000000007 00000000 0000 0000 0100000000000000 e0 02 000000 000000 0000000000000009",
	{Op: OpSync, Code: 3, Ack: 7, Value: 9}:        "0000000000000000 0000000000000007 00000000 0000 0000 0100000000000000 e1 03 000000 000000 0000000000000009",
	{Op: OpVerdict, Code: 2, Seq: 5, Value: 6}:     "0000000000000005 0000000000000000 00000000 0000 0000 0100000000000000 e2 02 000000 000000 0000000000000006",
	{Op: OpResume, Seq: 5, Port: 4000}:             "0000000000000005 0000000000000000 00000000 0000 0fa0 0100000000000000 e3 00 000000 000000 0000000000000000",
	{Op: OpReadReply, Seq: 5, Length: 8192}:        "0000000000000005 0000000000000000 00002001 0000 0000 0100000000000000 e6 00 000000 002000 0000000000000000",
	{Op: OpReject, Code: RejectTooManyPeers}:       "0000000000000000 0000000000000000 00000000 0000 0000 0100000000000000 e7 02 000000 000000 0000000000000000",

	{Op: OpWrite, Code: Silent, Seq: 5, Port: 4000, Value: 0x0a0b0c0d, Offset: 0x010203, Length: MaxPayload}: "0000000000000005 0000000000000000 00100000 0000 0fa0 0100000000000000 e4 01 010203 100000 000000000a0b0c0d",
	{Op: OpRead, Seq: 5, Port: 4000, Value: 0x0a0b0c0d, Offset: 0x010203, Length: 8192}:                      "0000000000000005 0000000000000000 00000000 0000 0fa0 0100000000000000 e5 00 010203 002000 000000000a0b0c0d",

	{Op: OpWritePiece, Code: Silent, Seq: 5, Port: 4000, Value: 9, Offset: 0x01020304, End: 0x05060708, Length: 8192}: "0000000000000005 0000000000000000 00002001 0708 0fa0 0100000000000000 e8 81 01020304 0506 0000000000000009",
	{Op: OpReadPiece, Seq: 5, Port: 4000, Value: 9, Offset: 0x01020304, End: 0x05060708, Length: OperandsLen}:         "0000000000000005 0000000000000000 00000018 0708 0fa0 0100000000000000 e9 00 01020304 0506 0000000000000009",

	{Op: OpFragment, Value: MaxPayload, Offset: 0x020000, Length: 0x010000}: "0000000000000000 0000000000000000 00010000 0000 0000 0100000000000000 ea 00 020000 010000 0000000000100000",
	{Op: OpRequest, Port: 4000, Value: 4001, Length: 100}:                   "0000000000000000 0000000000000000 00000000 0000 0fa0 0100000000000000 eb 00 000000 000064 0000000000000fa1",
	{Op: OpGrant, Code: Unlimited, Port: 4000, Value: 4001}:                 "0000000000000000 0000000000000000 00000000 0000 0fa0 0100000000000000 ec 01 000000 000000 0000000000000fa1",
	{Op: OpAtomic, Code: Swap, Seq: 5, Port: 4000, Value: 9}:                "0000000000000005 0000000000000000 00000018 0000 0fa0 0100000000000000 ed 01 000000 000000 0000000000000009",
	{Op: OpResult, Seq: 5, Value: 9}:                                        "0000000000000005 0000000000000000 00000000 0000 0000 0100000000000000 ee 00 000000 000000 0000000000000009",
}

func TestControlFramesKeepTheirBytes(t *testing.T) {
	for c, text := range controlBytes {
		want := unhex(t, text)
		if got := c.Append(nil); !bytes.Equal(got, want) {
			t.Errorf("%+v encoded as %x, want %x", c, got, want)
		}
		var h Header
		if h.Parse(want); ParseControl(&h) != c {
			t.Errorf("%s parsed as %+v", text, ParseControl(&h))
		}
	}
}

func TestAHugeOffsetDoesNotWrapIntoARegion(t *testing.T) {
	for _, offset := range []uint64{1 << 24, 1<<32 + 8, math.MaxUint64} {
		h := (&Control{Op: OpWrite, Offset: offset, Length: 1}).Header()
		if c := ParseControl(&h); c.Offset <= MaxPayload || c.Op != OpWrite || c.Code != 0 || c.Length != 1 {
			t.Errorf("offset %#x came back as %+v", offset, c)
		}
	}
}

func FuzzControl(f *testing.F) {
	for _, text := range controlBytes {
		f.Add(unhex(f, text))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var raw [HeaderLen]byte
		copy(raw[:], data)
		var h Header
		h.Parse(raw[:])
		c := ParseControl(&h)
		again := c.Header()
		if c.Op.isPiece() && (again.Len != h.Len || c.Padding() != int(h.Ext[1]/padded)) {
			return // a link refuses a piece whose length is at odds with its kind
		}
		if ParseControl(&again) != c || again.Ext != h.Ext {
			t.Errorf("%+v came back as %+v", c, ParseControl(&again))
		}
		if again.Flags != FlagMap || again.Len == cong.Size {
			t.Errorf("a kernel would not ignore %+v", again)
		}
	})
}
