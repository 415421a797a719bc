package wire

import "encoding/binary"

// Most frames are plain: they have a number, a length and ports, and zeros in all
// other fields. These functions handle them a word at a time.

// Ports is the pair of ports as it stands in a header.
type Ports uint32

// MakePorts returns the pair.
func MakePorts(src, dst uint16) Ports { return Ports(src)<<16 | Ports(dst) }

// PutPlain encodes a plain header.
func PutPlain(header *[HeaderLen]byte, seq uint64, length int, ports Ports) {
	*header = [HeaderLen]byte{}
	binary.BigEndian.PutUint64(header[:], seq)
	binary.BigEndian.PutUint64(header[offLen:], uint64(length)<<32|uint64(ports))
}

// IsPlain reports whether a header is plain, with that number and those ports.
func IsPlain(header *[HeaderLen]byte, seq uint64, ports Ports) bool {
	be := binary.BigEndian
	// An extension area that starts with a zero is empty.
	return be.Uint64(header[:]) == seq && be.Uint32(header[offLen+4:]) == uint32(ports) &&
		be.Uint64(header[offAck:])|uint64(header[offFlags]|header[offExt]) == 0
}

// PayloadLen returns the length in the header that frame starts with.
func PayloadLen(frame []byte) int { return int(binary.BigEndian.Uint32(frame[offLen:])) }
