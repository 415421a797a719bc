// Package ext encodes the extension headers of RDS, and negotiates the protocol
// version and features of a link.
//
// Each RDS header ends in a 16-byte [Area] that holds a run of extensions: a
// type byte, then a body whose size the type implies. Parsing stops at the
// first type whose size is unknown or whose body would overrun, and keeps what
// came before it. The package does no I/O.
//
// It is a part of package rds, and may change with any release.
package ext

import (
	"encoding/binary"
	"errors"
)

// Area is the extension space of one header.
type Area [16]byte

// Type identifies an extension.
type Type uint8

// The extensions that gords reads or writes.
const (
	TypeRDMA       Type = 2
	TypeRDMADest   Type = 3
	TypePaths      Type = 5
	TypeGeneration Type = 6
	TypePathIndex  Type = 8
)

// typeVersion begins an [Offer].
const typeVersion Type = 1

// typeRDMAOffset is gords' own. It comes last, and stops a kernel's parser.
const typeRDMAOffset, rdmaOffsetLen = 0xf1, 4

// bodyLen also has those that are skipped: Oracle's RDMA size, capabilities and checksum.
var bodyLen = [...]int{typeVersion: 4, TypeRDMA: 4, TypeRDMADest: 8, 4: 8, TypePaths: 2, TypeGeneration: 4, 7: 4, TypePathIndex: 1, 9: 8}

// ErrFull means that the chosen extensions do not fit in one [Area].
var ErrFull = errors.New("extensions exceed 16 bytes; send fewer in one header")

// Types is a set of extension types.
type Types uint16

// With returns the set with t added.
func (s Types) With(t Type) Types { return s | 1<<t }

// Has reports whether t is in the set.
func (s Types) Has(t Type) bool { return s&(1<<t) != 0 }

// Headers is the decoded form of an [Area]. A field has meaning only if its
// type is in Present. TypePathIndex has none: it says that source ports name paths.
type Headers struct {
	Present Types

	RDMAKey uint32 // TypeRDMA: the key that the operation before this datagram used
	// RDMAOffset is the other half of that cookie, or 0 if the sender does not say.
	RDMAOffset uint32

	DestKey, DestOffset uint32 // TypeRDMADest: a cookie for the receiver

	Paths      uint16 // TypePaths: how many TCP streams the sender can use
	Generation uint32 // TypeGeneration: changes when the sender restarts
}

// Parse decodes a. It cannot fail: see the package comment.
func Parse(a *Area) Headers {
	var h Headers
	for rest := a[:]; len(rest) > 0; {
		t := Type(rest[0])
		if t == typeRDMAOffset && h.Present.Has(TypeRDMA) && len(rest) > rdmaOffsetLen {
			h.RDMAOffset = binary.BigEndian.Uint32(rest[1:])
		}
		if t == 0 || int(t) >= len(bodyLen) || bodyLen[t] >= len(rest) {
			break
		}
		h.decode(t, rest[1:])
		rest = rest[1+bodyLen[t]:]
	}
	return h
}

func (h *Headers) decode(t Type, body []byte) {
	be := binary.BigEndian
	switch t {
	case TypeRDMA:
		h.RDMAKey = be.Uint32(body)
	case TypeRDMADest:
		h.DestKey, h.DestOffset = be.Uint32(body), be.Uint32(body[4:])
	case TypePaths:
		h.Paths = be.Uint16(body)
	case TypeGeneration:
		h.Generation = be.Uint32(body)
	case TypePathIndex:
	default:
		return
	}
	h.Present = h.Present.With(t)
}

// Linux 6.1 and 6.12 misread the body of TypePathIndex as further types, so that goes last.
var encodingOrder = [...]Type{TypeRDMA, TypeRDMADest, TypePaths, TypeGeneration, TypePathIndex}

// Encode returns the wire form of the extensions in h.Present, or [ErrFull].
func (h *Headers) Encode() (Area, error) {
	var a Area
	rest := a[:]
	for _, t := range encodingOrder {
		if !h.Present.Has(t) {
			continue
		}
		if bodyLen[t] >= len(rest) {
			return Area{}, ErrFull
		}
		rest[0] = byte(t)
		h.encode(t, rest[1:])
		rest = rest[1+bodyLen[t]:]
	}
	if h.RDMAOffset != 0 {
		if len(rest) <= rdmaOffsetLen {
			return Area{}, ErrFull
		}
		rest[0] = typeRDMAOffset
		binary.BigEndian.PutUint32(rest[1:], h.RDMAOffset)
	}
	return a, nil
}

func (h *Headers) encode(t Type, body []byte) {
	be := binary.BigEndian
	switch t {
	case TypeRDMA:
		be.PutUint32(body, h.RDMAKey)
	case TypeRDMADest:
		be.PutUint32(body, h.DestKey)
		be.PutUint32(body[4:], h.DestOffset)
	case TypePaths:
		be.PutUint16(body, h.Paths)
	case TypeGeneration:
		be.PutUint32(body, h.Generation)
	}
}
