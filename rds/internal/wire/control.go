package wire

import (
	"encoding/binary"

	"github.com/gords/gords/cong"
)

// Op is the kind of a control frame.
type Op uint8

// The control frames of revision 1. Only OpResume and a silent OpWrite take a
// sequence number of their own.
const (
	// OpAck carries an acknowledgement. Value is the highest one that its
	// sender has seen. Code is AckPlease to ask for one in return, or Farewell
	// if the sender's node is stopping.
	OpAck Op = 0xe0 + iota
	// OpSync is the first OpAck on a link. Code is the sender's key domain.
	OpSync
	// OpVerdict says that the datagrams from Seq to Value were not queued, for
	// the reason in Code.
	OpVerdict
	// OpResume ends the deferral of datagrams to Port.
	OpResume
	// OpWrite carries Length bytes for the region whose cookie is Value and
	// whose owner is Port. Code is Silent if no datagram follows under Seq.
	OpWrite
	// OpRead asks for Length bytes of that region.
	OpRead
	// OpReadReply carries them, or has the Code ReadRefused.
	OpReadReply
	// OpReject stands in for the first map of a node that will not keep the
	// link, for the reason in Code.
	OpReject
)

// The values of Code.
const (
	AckPlease   = 1 // OpAck
	Farewell    = 2 // OpAck
	Silent      = 1 // OpWrite
	ReadRefused = 1 // OpReadReply

	RejectNotAllowed   = 1 // OpReject
	RejectTooManyPeers = 2 // OpReject
	RejectNeedsTLS     = 3 // OpReject
	RejectHasNoTLS     = 4 // OpReject
)

// TLSHandshake is the first byte of a stream that uses TLS. A plain one begins
// with the high byte of a sequence number, which is zero.
const TLSHandshake = 0x16

// maxField is the largest Offset or Length that the wire can hold.
const maxField = 1<<24 - 1

// Control is a frame between gords nodes. To a kernel it looks like a
// congestion map of the wrong length, which it ignores.
type Control struct {
	Op       Op
	Code     uint8
	Port     uint16
	Seq, Ack uint64
	Value    uint64
	// Offset is cut to 24 bits by saturation, which no region reaches.
	Offset uint64
	Length int
}

// Padding returns how many bytes follow the data of c, to keep its length from
// being that of a congestion map.
func (c *Control) Padding() int {
	if c.DataLen() == cong.Size {
		return 1
	}
	return 0
}

// DataLen returns how many bytes of data follow the header of c.
func (c *Control) DataLen() int {
	if c.Op == OpWrite || c.Op == OpReadReply {
		return c.Length
	}
	return 0
}

// Header returns the header that stands for c.
func (c *Control) Header() Header {
	h := Header{Seq: c.Seq, Ack: c.Ack, Len: uint32(c.DataLen() + c.Padding()), DstPort: c.Port, Flags: FlagMap}
	binary.BigEndian.PutUint64(h.Ext[:], uint64(c.Op)<<56|uint64(c.Code)<<48|min(c.Offset, maxField)<<24|uint64(c.Length))
	binary.BigEndian.PutUint64(h.Ext[8:], c.Value)
	return h
}

// Append adds the header of c to b.
func (c *Control) Append(b []byte) []byte {
	h := c.Header()
	return h.Append(b)
}

// ParseControl decodes a header that has FlagMap alone and is not a map.
func ParseControl(h *Header) Control {
	word := binary.BigEndian.Uint64(h.Ext[:])
	return Control{
		Op: Op(word >> 56), Code: uint8(word >> 48), Port: h.DstPort, Seq: h.Seq, Ack: h.Ack,
		Value: binary.BigEndian.Uint64(h.Ext[8:]), Offset: word >> 24 & maxField, Length: int(word & maxField),
	}
}
