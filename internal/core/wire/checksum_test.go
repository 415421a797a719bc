package wire

import (
	"bytes"
	"testing"
)

func TestSealSetsTheInternetChecksum(t *testing.T) {
	plain := (&Header{Seq: 1, Ack: 0xffff_ffff_0000_0002, Len: 0x1000, SrcPort: 0xf000, DstPort: 4}).Append(nil)
	header := bytes.Clone(plain)
	Seal(header, 8)
	// 1 + 2 + 0x1000 + 0xf000 + 4 + 8 is 0x1000f, which folds to 0x0010.
	if got := header[offChecksum:][:2]; header[offCredit] != 8 || !bytes.Equal(got, []byte{0xff, 0xef}) {
		t.Errorf("credit %d and checksum %x, want 8 and ffef", header[offCredit], got)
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
