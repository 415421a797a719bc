package wire

import (
	"encoding/binary"

	"github.com/gords/gords/cong"
)

// Op is the kind of a control frame.
type Op uint8

// The control frames. Only OpResume, OpAtomic and a silent OpWrite or OpWritePiece
// take a sequence number of their own.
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
	// OpReadReply carries them, or has the Code ReadRefused. Value is then the first
	// that was refused of the ranges of a listed piece.
	OpReadReply
	// OpReject stands in for the first map of a node that will not keep the
	// link, for the reason in Code.
	OpReject
	// OpWritePiece and OpReadPiece are OpWrite and OpRead for part of an
	// operation that ends at End, all of which the owner checks.
	OpWritePiece
	OpReadPiece
	// OpFragment carries Length bytes, from Offset on, of a datagram of Value
	// bytes. The rest follows under [FlagTail]. A Value of 0 withdraws it.
	OpFragment
	// OpRequest asks for room for Length bytes from port Value at Port, and gives
	// back what was granted before.
	OpRequest
	// OpGrant answers it, with the same fields or the Code Unlimited.
	OpGrant
	// OpAtomic has [Operands] for the region whose cookie is Value.
	OpAtomic
	// OpResult is the verdict on the OpAtomic numbered Seq, which found Value. Or it is
	// that on a listed write, of whose ranges Value is the first that was refused.
	OpResult
)

// The values of Code.
const (
	AckPlease     = 1 // OpAck
	Farewell      = 2 // OpAck
	Silent        = 1 // OpWrite
	ReadRefused   = 1 // OpReadReply
	ReadPostponed = 2 // OpReadReply
	AwaitOwner    = 1 // OpRequest: it asks to be told when postponed operations may come again
	CheckWrite    = 1 // OpReadPiece: it asks for the right to write, and for no data
	ListedPiece   = 2 // OpWritePiece, OpReadPiece: a bit which says that it is for the last [OpRanges]
	Unlimited     = 1 // OpGrant
	Swap          = 1 // OpAtomic
	padded        = 0x80

	RejectNotAllowed   = 1 // OpReject
	RejectTooManyPeers = 2 // OpReject
	RejectNeedsTLS     = 3 // OpReject
	RejectHasNoTLS     = 4 // OpReject
	RejectAddressInUse = 5 // OpReject
	RejectOtherNode    = 6 // OpReject
	RejectStopping     = 7 // OpReject
)

// TLSHandshake is the first byte of a stream that uses TLS. A plain one begins
// with the high byte of a sequence number, which is zero.
const TLSHandshake = 0x16

// MaxOffset is the largest Offset of OpWrite and OpRead. The next one stands for
// all that are larger, and is refused.
const MaxOffset = fieldMask - 1

const fieldMask = 1<<24 - 1

// Control is a frame between gords nodes. To a kernel it looks like a
// congestion map of the wrong length, which it ignores.
type Control struct {
	Op       Op
	Code     uint8
	Port     uint16
	Seq, Ack uint64
	Value    uint64
	// Offset has 32 bits in a piece, as End has, and otherwise 24.
	Offset, End uint64
	Length      int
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
	switch c.Op {
	case OpWrite, OpReadReply, OpWritePiece, OpFragment, OpRanges:
		return c.Length
	case OpReadPiece, OpAtomic:
		return OperandsLen
	}
	return 0
}

func (op Op) isPiece() bool { return op == OpWritePiece || op == OpReadPiece }

// IsListed reports whether c is a piece that stands for several ranges.
func (c *Control) IsListed() bool { return c.Op.isPiece() && c.Code&ListedPiece != 0 }

// Header returns the header that stands for c.
func (c *Control) Header() Header {
	h := Header{Seq: c.Seq, Ack: c.Ack, Len: uint32(c.DataLen() + c.Padding()), DstPort: c.Port, Flags: FlagMap}
	fields := min(c.Offset, fieldMask)<<24 | uint64(c.Length)
	if c.Op.isPiece() {
		fields, h.SrcPort = uint64(padded*c.Padding())<<48|c.Offset<<16|c.End>>16, uint16(c.End)
	}
	binary.BigEndian.PutUint64(h.Ext[:], uint64(c.Op)<<56|uint64(c.Code)<<48|fields)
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
	c := Control{
		Op: Op(word >> 56), Code: uint8(word >> 48), Port: h.DstPort, Seq: h.Seq, Ack: h.Ack,
		Value: binary.BigEndian.Uint64(h.Ext[8:]), Offset: word >> 24 & fieldMask, Length: int(word & fieldMask),
	}
	if c.Op.isPiece() {
		c.Offset, c.End = uint64(uint32(word>>16)), uint64(uint16(word))<<16|uint64(h.SrcPort)
		c.Length, c.Code = max(int(h.Len)-int(c.Code/padded), 0), c.Code&^padded
	}
	return c
}

// Operands is the data of OpAtomic, and of OpReadPiece, whose Operand is the
// number of bytes to read.
type Operands struct{ Offset, Operand, Compare uint64 }

// OperandsLen is their size on the wire.
const OperandsLen = 24

// Append adds the wire form of o to b.
func (o Operands) Append(b []byte) []byte {
	be := binary.BigEndian
	return be.AppendUint64(be.AppendUint64(be.AppendUint64(b, o.Offset), o.Operand), o.Compare)
}

// ParseOperands decodes the first OperandsLen bytes of b.
func ParseOperands(b []byte) Operands {
	be := binary.BigEndian
	return Operands{be.Uint64(b), be.Uint64(b[8:]), be.Uint64(b[16:])}
}
