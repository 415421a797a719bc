package wire

import (
	"encoding/binary"
	"fmt"
	"net/netip"
)

// The frames by which the ends of a link prove their tokens. They come between the
// dialler's greeting and the acceptor's.
const (
	// OpChallenge has a [Nonce].
	OpChallenge Op = 0xef + iota
	// OpIntroduction has an [Introduction], and then its signature.
	OpIntroduction
)

// MaxProofLen bounds the payload of those frames.
const MaxProofLen = 1024

// ByTokenPort, as the destination port of a greeting, says that the link is not to be
// taken for that of the node at its source address. A node that knows no tokens drops it.
const ByTokenPort = 1

// MarkByToken sets that port in an encoded greeting.
func MarkByToken(greeting []byte) { binary.BigEndian.PutUint16(greeting[22:], ByTokenPort) }

// ProofFrame returns a whole frame with one of those ops.
func ProofFrame(op Op, payload []byte) []byte {
	h := (&Control{Op: op}).Header()
	h.Len = uint32(len(payload))
	return append(h.Append(nil), payload...)
}

// IsProof reports whether h begins such a frame.
func (h *Header) IsProof(op Op) bool {
	return h.Flags == FlagMap && Op(h.Ext[0]) == op && h.Len <= MaxProofLen
}

// Name is the public half of the token that a node has for one connection.
type Name [32]byte

// Nonce is what a signature must cover to be fresh.
type Nonce [16]byte

// Claims is what an introduction says of its link.
type Claims uint8

const (
	// Client says that the dialler takes no links or, from the acceptor, that it will open none.
	Client Claims = 1 << iota
	// Resumes says that the link is only for the node whose name is Knows.
	Resumes
	// Probe says that the link is to end when both ends have proved their tokens.
	Probe
	// Listed says that To is an address that the acceptor has called its own.
	Listed
)

// Introduction says who is at one end of a link.
type Introduction struct {
	Claims Claims
	// Knows is the name of the other end as the sender last saw it, or zero.
	Name, Knows Name
	Nonce       Nonce
	// From is the sender's own IP address on the link, and the port on which it takes
	// links. To is what it dialled. Neither has a zone.
	From, To netip.AddrPort
}

// Has reports whether i, which may be nil, makes one of the claims.
func (i *Introduction) Has(claims Claims) bool { return i != nil && i.Claims&claims != 0 }

const (
	addrPortLen     = 18
	introductionLen = 1 + 2*len(Name{}) + len(Nonce{}) + 2*addrPortLen
)

// Append adds the wire form of i to b.
func (i *Introduction) Append(b []byte) []byte {
	b = append(b, byte(i.Claims))
	b = append(b, i.Name[:]...)
	b = append(b, i.Knows[:]...)
	b = append(b, i.Nonce[:]...)
	return appendAddrPort(appendAddrPort(b, i.From), i.To)
}

// ParseIntroduction decodes the front of b. A later release may add to it.
func ParseIntroduction(b []byte) (*Introduction, error) {
	if len(b) < introductionLen {
		return nil, fmt.Errorf("its introduction has %d of %d bytes", len(b), introductionLen)
	}
	i := &Introduction{Claims: Claims(b[0])}
	b = b[1:]
	for _, field := range [][]byte{i.Name[:], i.Knows[:], i.Nonce[:]} {
		copy(field, b)
		b = b[len(field):]
	}
	i.From, i.To = parseAddrPort(b), parseAddrPort(b[addrPortLen:])
	return i, nil
}

func appendAddrPort(b []byte, a netip.AddrPort) []byte {
	ip := a.Addr().As16()
	return binary.BigEndian.AppendUint16(append(b, ip[:]...), a.Port())
}

func parseAddrPort(b []byte) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.BigEndian.Uint16(b[16:]))
}
