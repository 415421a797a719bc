package session

import (
	"encoding/binary"

	"github.com/gords/gords/rds"
)

const (
	// HeaderLen is the number of bytes in front of a datagram's payload.
	HeaderLen = 28

	magic   = 'g'
	version = 1
)

// Kind says what a datagram is for.
type Kind uint8

const (
	kindHello Kind = iota + 1
	kindWelcome
	kindHeartbeat
	kindBye
	kindReset

	// KindOpen starts an exchange. It and the kinds above it are the protocol's.
	KindOpen Kind = 16
)

// What the Value of the session's own datagrams says.
const (
	revision      = 1       // hello and welcome: the additions to the version that the sender knows
	closingSocket = 1       // bye and reset: the sender will read no more
	tooManyPeers  = 2       // reset
	isAnswer      = 1 << 63 // heartbeat: the other bits count the datagrams of exchanges received
)

// Datagram is one message of an exchange.
type Datagram struct {
	Kind Kind
	// ID names the exchange within its session.
	ID uint64
	// Value has a meaning for each kind.
	Value uint64
	// Prefix is sent in front of Payload. On receipt both are in Payload.
	Prefix, Payload []byte
	// Buffer holds a large datagram that was received. A receiver may keep Payload if it
	// takes this, and leaves the zero value in its place.
	Buffer rds.Buffer
	// Hold lets it wait to share a write. Its sender goes on to [Mux.Wait] or [Session.Remove].
	Hold bool
}

// envelope is the part of the header that exchanges do not see.
type envelope struct {
	protocol, version uint8
	// session is even from the side that dialled, and one more from the other.
	session uint64
}

func appendHeader(b []byte, e envelope, d *Datagram) []byte {
	b = append(b, magic, e.protocol, e.version, byte(d.Kind))
	b = binary.BigEndian.AppendUint64(b, e.session)
	b = binary.BigEndian.AppendUint64(b, d.ID)
	return binary.BigEndian.AppendUint64(b, d.Value)
}

// parse decodes b into d, and reports whether it begins with a header.
func parse(b []byte, d *Datagram) (e envelope, ok bool) {
	if len(b) < HeaderLen || b[0] != magic {
		return e, false
	}
	d.Kind, d.ID, d.Value = Kind(b[3]), binary.BigEndian.Uint64(b[12:]), binary.BigEndian.Uint64(b[20:])
	d.Payload = b[HeaderLen:]
	return envelope{protocol: b[1], version: b[2], session: binary.BigEndian.Uint64(b[4:])}, true
}
