package wire

import "encoding/binary"

// OpRanges has Length bytes of [Range]s, for the next piece whose Code has ListedPiece. The data of
// that piece is theirs, end to end. Its Offset is 0, and its End the highest of theirs.
const OpRanges Op = 0xf1

// Range is some bytes of a region.
type Range struct{ Offset, Size uint32 }

const (
	// RangeLen is the size of one on the wire.
	RangeLen = 8
	// MaxRanges is how many one frame lists.
	MaxRanges = 512
)

// End returns where r does.
func (r Range) End() uint64 { return uint64(r.Offset) + uint64(r.Size) }

// Append adds the wire form of r to b.
func (r Range) Append(b []byte) []byte {
	return binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint32(b, r.Offset), r.Size)
}

// ParseRanges adds the whole ones in b to list.
func ParseRanges(list []Range, b []byte) []Range {
	for ; len(b) >= RangeLen; b = b[RangeLen:] {
		list = append(list, Range{binary.BigEndian.Uint32(b), binary.BigEndian.Uint32(b[4:])})
	}
	return list
}
