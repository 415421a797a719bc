package wire

import (
	"bytes"
	"testing"
)

func TestSealSetsTheInternetChecksum(t *testing.T) {
	plain := (&Header{Seq: 1, Ack: 0xffff_ffff_0000_0002, Len: 0x1000, SrcPort: 0xf000, DstPort: 4}).Append(nil)
	header := bytes.Clone(plain)
	header[offCredit] = 8
	Seal(header)
	// 1 + 2 + 0x1000 + 0xf000 + 4 is 0x10007, which folds to 0x0008.
	if got := header[offChecksum:][:2]; header[offCredit] != 0 || !bytes.Equal(got, []byte{0xff, 0xf7}) {
		t.Errorf("credit %d and checksum %x, want 0 and fff7", header[offCredit], got)
	}
	if !ChecksumOK(header) || !ChecksumOK(plain) {
		t.Error("a right or absent checksum was refused")
	}
	for bit := range HeaderLen * 8 {
		header[bit/8] ^= 1 << (bit % 8)
		if ChecksumOK(header) {
			t.Errorf("bit %d flipped unnoticed", bit)
		}
		header[bit/8] ^= 1 << (bit % 8)
	}
	if Unseal(header); !bytes.Equal(header, plain) {
		t.Errorf("unsealed to %x, want %x", header, plain)
	}
}
