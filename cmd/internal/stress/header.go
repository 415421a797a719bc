//go:build linux && !gords_portable

package stress

import (
	"bytes"
	"encoding/binary"
	"fmt"

	"github.com/gords/gords/rds"
)

// The lengths of the header, which is packed and big-endian.
const (
	headerLen4 = 63
	headerLen6 = 96
	// headerLenOFED is that of the 2011 release, known by its default ack size.
	headerLenOFED = 60
)

// Offsets in the header.
const (
	atSeq      = 0
	atRoute    = 4 // two IPv4 addresses and two ports
	atIndex    = 16
	atOp       = 18
	atRDMAOp   = 19
	atAddress  = 20
	atOffset   = 28
	atPattern  = 36
	atKey      = 44
	atSize     = 52
	atVector   = 56
	atRetry    = 60
	atRouteTwo = 64 // two IPv6 addresses
)

// The values of op, and of rdma.op, which may also be an atomic mode or ModeRanges.
const (
	opRequest = 1
	opAck     = 2

	rdmaRead  = 1
	rdmaWrite = 2
)

// header opens every message.
type header struct {
	seq   uint32
	index uint16
	op    uint8
	rdma  rdmaFields
}

// rdmaFields go out in a request and come back in its ack.
type rdmaFields struct {
	op uint8
	// address means something only to the requester. The C tool follows it as
	// a pointer, so it must come back unchanged.
	address, offset, pattern uint64
	key                      rds.Cookie
	size, vector             uint32
}

// route is a header that holds only the source and the destination.
type route []byte

func newRoute(from, to rds.Addr, headerLen int) route {
	r := make(route, headerLen)
	if headerLen == headerLen6 {
		source, destination := from.IP.As16(), to.IP.As16()
		copy(r[atRouteTwo:], source[:])
		copy(r[atRouteTwo+16:], destination[:])
	} else {
		copy(r[atRoute:], from.IP.AsSlice())
		copy(r[atRoute+4:], to.IP.AsSlice())
	}
	binary.BigEndian.PutUint16(r[atRoute+8:], from.Port)
	binary.BigEndian.PutUint16(r[atRoute+10:], to.Port)
	return r
}

// matches reports whether message, which has a whole header, names this route.
func (r route) matches(message []byte) bool {
	if len(r) == headerLen6 && !bytes.Equal(message[atRouteTwo:headerLen6], r[atRouteTwo:]) {
		return false
	}
	return bytes.Equal(message[atRoute:atIndex], r[atRoute:atIndex])
}

// put writes the header to the front of b.
func (h *header) put(b []byte, r route) {
	copy(b, r)
	binary.BigEndian.PutUint32(b[atSeq:], h.seq)
	binary.BigEndian.PutUint16(b[atIndex:], h.index)
	b[atOp], b[atRDMAOp] = h.op, h.rdma.op
	binary.BigEndian.PutUint64(b[atAddress:], h.rdma.address)
	binary.BigEndian.PutUint64(b[atOffset:], h.rdma.offset)
	binary.BigEndian.PutUint64(b[atPattern:], h.rdma.pattern)
	binary.BigEndian.PutUint64(b[atKey:], uint64(h.rdma.key))
	binary.BigEndian.PutUint32(b[atSize:], h.rdma.size)
	binary.BigEndian.PutUint32(b[atVector:], h.rdma.vector)
}

// parseHeader reads the front of b, which has a whole header.
func parseHeader(b []byte) header {
	return header{
		seq: binary.BigEndian.Uint32(b[atSeq:]), index: binary.BigEndian.Uint16(b[atIndex:]), op: b[atOp],
		rdma: rdmaFields{
			op:      b[atRDMAOp],
			address: binary.BigEndian.Uint64(b[atAddress:]),
			offset:  binary.BigEndian.Uint64(b[atOffset:]),
			pattern: binary.BigEndian.Uint64(b[atPattern:]),
			key:     rds.Cookie(binary.BigEndian.Uint64(b[atKey:])),
			size:    binary.BigEndian.Uint32(b[atSize:]),
			vector:  binary.BigEndian.Uint32(b[atVector:]),
		},
	}
}

// payloadPattern returns what follows the header of a message under -v.
func payloadPattern(size int) []byte {
	pattern := make([]byte, size)
	next := byte(11)
	for i := range pattern {
		pattern[i] = next
		next = 41*(next+3) + byte((i+1)>>8)
	}
	return pattern
}

// checkPayload compares payload with the front of pattern.
func checkPayload(payload, pattern []byte) error {
	if bytes.Equal(payload, pattern[:len(payload)]) {
		return nil
	}
	at := 0
	for payload[at] == pattern[at] {
		at++
	}
	return fmt.Errorf("corrupt payload: byte %d of %d is %#02x, not %#02x", at, len(payload), payload[at], pattern[at])
}

// fillWords repeats word over b, in the host's byte order as the C tool does.
func fillWords(b []byte, word uint64) {
	var first [8]byte
	binary.NativeEndian.PutUint64(first[:], word)
	for n := copy(b, first[:]); n < len(b); {
		n += copy(b[n:], b[:n])
	}
}

// checkWords reports whether b is what fillWords makes of word.
func checkWords(b []byte, word uint64) error {
	var first [8]byte
	binary.NativeEndian.PutUint64(first[:], word)
	n := min(len(b), len(first))
	if bytes.Equal(b[:n], first[:n]) && bytes.Equal(b[n:], b[:len(b)-n]) {
		return nil
	}
	at := 0
	for at < len(b)-1 && b[at] == first[at%8] {
		at++
	}
	return fmt.Errorf("corrupt RDMA data: byte %d of %d is %#02x, not %#02x", at, len(b), b[at], first[at%8])
}
