package wire

import (
	"encoding/binary"
	"net/netip"
)

// OpAddress carries one of the Length addresses of a wildcard node, which is number
// Offset in their list. Seq and Value are its two halves. An empty list is one frame.
const OpAddress Op = 0xfe

// MaxAddresses is the length of the longest list.
const MaxAddresses = 16

// AddressFrames returns those of a list.
func AddressFrames(list []netip.Addr) []Control {
	frames := make([]Control, max(len(list), 1))
	frames[0].Op = OpAddress
	for i, ip := range list {
		b := ip.As16()
		frames[i] = Control{
			Op: OpAddress, Offset: uint64(i), Length: len(list), Seq: binary.BigEndian.Uint64(b[:]), Value: binary.BigEndian.Uint64(b[8:]),
		}
	}
	return frames
}

// Address returns that of an [OpAddress], without an IPv4 mapping.
func (c *Control) Address() netip.Addr {
	var b [16]byte
	binary.BigEndian.PutUint64(b[:], c.Seq)
	binary.BigEndian.PutUint64(b[8:], c.Value)
	return netip.AddrFrom16(b).Unmap()
}
