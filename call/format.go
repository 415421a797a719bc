package call

import (
	"encoding/binary"
	"math"
	"time"

	"github.com/gords/gords/internal/session"
)

// MaxBody is the length in bytes of the longest request and of the longest reply.
const MaxBody = 64 << 20

const (
	protocolName = 'C'

	maxMethod    = 255
	maxErrorText = 4 << 10
	// maxInline is the longest body that travels in the datagram that announces it.
	// Below it, copying costs less than the further round trip of RDMA.
	maxInline = 128 << 10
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
	kindEnd                               // nothing; the client wants no more
	// For the rest it is the number of a piece.
	kindKey   // from the client: the key for it, or 0 to have it in a datagram
	kindPiece // the bytes themselves
	kindMoved // from the server: RDMA has moved it, or its datagram has arrived
	kindAgain // from the server: RDMA has failed
)

// The reasons for a failure.
const (
	failedHandler = iota
	failedBusy
	failedNoHandler
	failedStopping
	failedExpired
	failedReplyDropped
	failedViolation
)

// request is the content of a datagram of kindRequest.
type request struct {
	timeout time.Duration
	size    int
	method  []byte
	inline  []byte // the body, unless size is over maxInline
}

const requestPrefixLen = 5

func appendRequestPrefix(b []byte, method string, size int) []byte {
	return append(append(binary.BigEndian.AppendUint32(b, uint32(size)), byte(len(method))), method...)
}

func parseRequest(d *session.Datagram) (r request, ok bool) {
	b := d.Payload
	if len(b) < requestPrefixLen || len(b) < requestPrefixLen+int(b[4]) || d.Value > math.MaxInt64 {
		return r, false
	}
	size, end := binary.BigEndian.Uint32(b), requestPrefixLen+int(b[4])
	r = request{timeout: time.Duration(d.Value), size: int(size), method: b[requestPrefixLen:end], inline: b[end:]}
	return r, validBody(uint64(size), r.inline)
}

func validBody(size uint64, inline []byte) bool {
	if size > maxInline {
		return size <= MaxBody && len(inline) == 0
	}
	return uint64(len(inline)) == size
}

// inlinePart returns what of body goes in the datagram that announces it.
func inlinePart(body []byte) []byte {
	if len(body) > maxInline {
		return nil
	}
	return body
}

func valid(d *session.Datagram) bool {
	switch d.Kind {
	case kindRequest:
		_, ok := parseRequest(d)
		return ok
	case kindReply:
		return validBody(d.Value, d.Payload)
	case kindFailed:
		return len(d.Payload) <= maxErrorText
	case kindEnd, kindMoved, kindAgain:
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
