// Package wire encodes RDS frames: Linux's 48-byte header, and the control
// frames that gords nodes add to it. It does no I/O.
package wire

import (
	"encoding/binary"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
)

const (
	// HeaderLen is the size of a header on the wire.
	HeaderLen = 48
	// MaxPayload is the size of the largest datagram, and piece of an RDMA operation.
	MaxPayload = 1 << 20
	// MaxTransfer is the size of the largest RDMA operation.
	MaxTransfer = 1 << 30
	// MaxPaths is how many TCP streams one type of service may have.
	MaxPaths = 8
)

// Ports that belong to the stack.
const (
	PingPort  = 0
	ProbePort = 1
)

// Flags is the header's flag byte.
type Flags uint8

const (
	// FlagMap marks a congestion map or a control frame, and only when it
	// stands alone.
	FlagMap Flags = 0x01
	// FlagAckRequired asks for a prompt acknowledgement.
	FlagAckRequired Flags = 0x02
	// FlagRetransmitted marks a frame that was handed to an earlier link.
	FlagRetransmitted Flags = 0x04
	// FlagTail marks a datagram whose start came in fragments.
	FlagTail Flags = 0x40
)

// Offsets of the fields that are patched in encoded frames.
const (
	offAck      = 8
	offLen      = 16
	offFlags    = 24
	offCredit   = 25
	offChecksum = 30
	offExt      = 32
)

// Header is the start of every frame. Len bytes of payload follow it.
type Header struct {
	Seq, Ack         uint64
	Len              uint32
	SrcPort, DstPort uint16
	Flags            Flags
	Credit           uint8
	Ext              ext.Area
}

// Put encodes h, with no checksum, into the first HeaderLen bytes of b.
func (h *Header) Put(b []byte) {
	be := binary.BigEndian
	_ = b[HeaderLen-1]
	be.PutUint64(b, h.Seq)
	be.PutUint64(b[offAck:], h.Ack)
	be.PutUint32(b[offLen:], h.Len)
	be.PutUint16(b[20:], h.SrcPort)
	be.PutUint16(b[22:], h.DstPort)
	be.PutUint64(b[offFlags:], uint64(h.Flags)<<56|uint64(h.Credit)<<48)
	*(*ext.Area)(b[offExt:]) = h.Ext
}

// Append adds the wire form of h to b.
func (h *Header) Append(b []byte) []byte {
	b = append(b, make([]byte, HeaderLen)...)
	h.Put(b[len(b)-HeaderLen:])
	return b
}

// Parse decodes the first HeaderLen bytes of b, which the caller has checked
// are there. Every bit pattern is a header; the caller judges the fields.
func (h *Header) Parse(b []byte) {
	be := binary.BigEndian
	_ = b[HeaderLen-1]
	h.Seq = be.Uint64(b)
	h.Ack = be.Uint64(b[offAck:])
	h.Len = be.Uint32(b[offLen:])
	h.SrcPort = be.Uint16(b[20:])
	h.DstPort = be.Uint16(b[22:])
	h.Flags = Flags(b[offFlags])
	h.Credit = b[offCredit]
	h.Ext = ext.Area(b[offExt:])
}

// IsMap reports whether the payload is a congestion map.
func (h *Header) IsMap() bool { return h.Flags == FlagMap && h.Len == cong.Size }

// IsBareAck reports whether h is the acknowledgement frame of the RDMA
// transport. Over TCP a kernel would take one for data, so it is never sent there.
func (h *Header) IsBareAck() bool {
	return h.Len == 0 && h.SrcPort == 0 && h.DstPort == 0 && h.Seq == 0 && h.Flags&FlagMap == 0
}

// Seq returns the sequence number of an encoded frame.
func Seq(frame []byte) uint64 { return binary.BigEndian.Uint64(frame) }

// SetSeq rewrites the sequence number of an encoded frame.
func SetSeq(frame []byte, seq uint64) { binary.BigEndian.PutUint64(frame, seq) }

// SetAck rewrites the acknowledgement of an encoded frame.
func SetAck(frame []byte, ack uint64) { binary.BigEndian.PutUint64(frame[offAck:], ack) }

// SetFlags rewrites the flags of an encoded frame.
func SetFlags(frame []byte, flags Flags) { frame[offFlags] = byte(flags) }

// AddFlags adds to the flags of an encoded frame.
func AddFlags(frame []byte, flags Flags) { frame[offFlags] |= byte(flags) }

// FirstReplyPort is the first of the 256 ports from which a node sends its own pings,
// while nobody has bound them.
const FirstReplyPort = 0xff00

// DefaultLinkPort is the TCP port on which Linux takes links.
const DefaultLinkPort = 16385
