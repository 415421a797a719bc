package call

import (
	"encoding/binary"
	"math"
	"time"

	"github.com/gords/gords/internal/session"
)

// MaxBody is the length in bytes of the longest request and of the longest reply.
const MaxBody = 64 << 20

// MaxMetadata is the size in bytes of a request's metadata at most. Each entry counts
// as its key and its value, and 4 bytes more.
const MaxMetadata = 8 << 10

const (
	protocolName = 'C'

	maxMethod    = 255
	maxErrorText = 4 << 10
	// maxInline is the longest body that travels in the datagram that announces it.
	maxInline = 512 << 10
	// firstInline is the same for a peer of revision 0.
	firstInline = 128 << 10
	// maxPayload has room for a request's method and metadata too.
	maxPayload = maxInline + 2*MaxMetadata
	// minRDMA is the shortest body whose pieces go by RDMA, which saves copies and costs round trips.
	minRDMA = 2 * pieceLen
	// pieceLen is how much of a longer body one key or datagram carries.
	pieceLen = 512 << 10
	// window is how many pieces of a body may be on their way.
	window = 8
	keyLen = 8
)

// The kinds of datagram, and what their Value is.
const (
	kindRequest = session.KindOpen + iota // the time left in nanoseconds, or 0
	kindReply                             // the length of the body
	kindFailed                            // a reason
	kindEnd                               // the client wants no more: endExpired, or 0
	// For the rest it is the number of a piece.
	kindKey   // from the client: the key for it, or 0 to have it in a datagram
	kindPiece // the bytes themselves
	kindMoved // from the server: RDMA has moved it, or its datagram has arrived
	kindAgain // from the server: RDMA has failed
	// These have no Value.
	kindAsk   // from the server: is the request still wanted?
	kindStill // from the client: it is
)

// endExpired says that the caller's deadline has passed.
const endExpired = 1

// codeShift puts the code of an [Error] above the reason.
const codeShift = 32

// The reasons for a failure.
const (
	failedHandler = iota
	failedBusy
	failedNoHandler
	failedStopping
	failedExpired
	failedReplyDropped
	failedViolation
	failedMetadata
)

// request is the content of a datagram of kindRequest.
type request struct {
	timeout time.Duration
	size    int
	method  []byte
	inline  []byte // the body, unless that comes in pieces
	// An extended request also has the client's clock, and metadata.
	extended bool
	sentAt   time.Duration
	metadata []byte
}

const (
	requestPrefixLen = 5
	// extendedBit is set in the body's length. An extension follows the method then.
	extendedBit  = 1 << 31
	extensionLen = 10
)

func appendRequestPrefix(b []byte, method string, size int) []byte {
	return append(append(binary.BigEndian.AppendUint32(b, uint32(size)), byte(len(method))), method...)
}

// extend adds to a request's prefix what a peer of revision 0 does not know.
func extend(prefix []byte, metadata map[string]string) []byte {
	prefix[0] |= extendedBit >> 24
	b := binary.BigEndian.AppendUint64(prefix, uint64(session.Now()))
	b = binary.BigEndian.AppendUint16(b, uint16(metadataLen(metadata)))
	for key, value := range metadata {
		b = append(binary.BigEndian.AppendUint16(b, uint16(len(key))), key...)
		b = append(binary.BigEndian.AppendUint16(b, uint16(len(value))), value...)
	}
	return b
}

func metadataLen(metadata map[string]string) (size int) {
	for key, value := range metadata {
		size += 4 + len(key) + len(value)
	}
	return size
}

// cutField splits b after a field that starts with its length.
func cutField(b []byte) (field, rest []byte, ok bool) {
	if len(b) < 2 || len(b)-2 < int(binary.BigEndian.Uint16(b)) {
		return nil, nil, false
	}
	end := 2 + int(binary.BigEndian.Uint16(b))
	return b[2:end], b[end:], true
}

// parseMetadata reports whether b is well formed, and adds its entries to into unless that is nil.
func parseMetadata(b []byte, into map[string]string) bool {
	for len(b) > 0 {
		key, rest, _ := cutField(b)
		value, rest, ok := cutField(rest)
		if !ok {
			return false
		}
		if into != nil {
			into[string(key)] = string(value)
		}
		b = rest
	}
	return true
}

func parseRequest(d *session.Datagram) (r request, ok bool) {
	b := d.Payload
	if len(b) < requestPrefixLen || len(b) < requestPrefixLen+int(b[4]) || d.Value > math.MaxInt64 {
		return r, false
	}
	size, end := binary.BigEndian.Uint32(b), requestPrefixLen+int(b[4])
	r = request{
		timeout: time.Duration(d.Value), size: int(size &^ extendedBit), method: b[requestPrefixLen:end], inline: b[end:],
		extended: size&extendedBit != 0,
	}
	if r.extended {
		if len(r.inline) < extensionLen {
			return r, false
		}
		r.sentAt = time.Duration(binary.BigEndian.Uint64(r.inline))
		r.metadata, r.inline, ok = cutField(r.inline[8:])
		if !ok || !parseMetadata(r.metadata, nil) {
			return r, false
		}
	}
	return r, validBody(uint64(r.size), r.inline)
}

func validBody(size uint64, inline []byte) bool {
	if len(inline) == 0 && size > firstInline {
		return size <= MaxBody
	}
	return uint64(len(inline)) == size && size <= maxInline
}

// inlinePart returns what of body goes in the datagram that announces it.
func (x *exchange) inlinePart(body []byte) []byte {
	if len(body) > maxInline || len(body) > firstInline && x.session.Revision == 0 {
		return nil
	}
	return body
}

// isPushed reports whether the pieces of a reply follow it unasked, which saves a round trip.
func (x *exchange) isPushed(reply []byte) bool { return len(reply) < minRDMA && x.session.Revision > 0 }

func valid(d *session.Datagram) bool {
	switch d.Kind {
	case kindRequest:
		_, ok := parseRequest(d)
		return ok
	case kindReply:
		return validBody(d.Value, d.Payload)
	case kindFailed:
		return len(d.Payload) <= maxErrorText
	case kindEnd, kindMoved, kindAgain, kindAsk, kindStill:
		return len(d.Payload) == 0
	case kindKey:
		return len(d.Payload) == keyLen
	}
	return d.Kind == kindPiece
}

func countPieces(body []byte) int { return (len(body) + pieceLen - 1) / pieceLen }

// pieceOf returns a piece of body, or nil if it has none of that number.
func pieceOf(body []byte, number uint64) []byte {
	if number >= uint64(countPieces(body)) {
		return nil
	}
	rest := body[number*pieceLen:]
	return rest[:min(len(rest), pieceLen)]
}
