package wire

import "encoding/binary"

// sum returns the one's complement sum of a header's 16-bit words (RFC 1071).
func sum(header []byte) uint16 {
	_ = header[HeaderLen-1]
	var total uint64
	for i := 0; i < HeaderLen; i += 4 {
		total += uint64(binary.BigEndian.Uint32(header[i:]))
	}
	for total > 0xffff {
		total = total&0xffff + total>>16
	}
	return uint16(total)
}

// Seal finishes an encoded header for a kernel's queue pair: it sets the checksum,
// and grants no credits.
func Seal(header []byte) {
	Unseal(header)
	binary.BigEndian.PutUint16(header[offChecksum:], ^sum(header))
}

// Unseal clears the fields that [Seal] sets.
func Unseal(header []byte) {
	header[offCredit] = 0
	binary.BigEndian.PutUint16(header[offChecksum:], 0)
}

// ChecksumOK reports whether an encoded header has the right checksum, or none.
func ChecksumOK(header []byte) bool {
	return binary.BigEndian.Uint16(header[offChecksum:]) == 0 || sum(header) == 0xffff
}
