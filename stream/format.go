package stream

import "github.com/gords/gords/internal/session"

const protocolName = 'S'

// The kinds of datagram, and what their Value is.
const (
	kindOpen   = session.KindOpen + iota
	kindAccept // the port that stands for the stream at the side that dialled, or 0
	kindData   // the offset of the payload
	kindWindow // the offset up to which the peer may write
	kindFinish // the length of the stream; its sender goes on reading
	kindClose  // the same, but its sender has closed the stream
	kindAbort  // a reason
)

// The reasons for an abort.
const (
	abortReset = iota
	abortNoListener
	abortBacklogFull
)

const (
	maxPayload = 256 << 10
	// firstWindow is what either side may write before it has been granted more.
	firstWindow = 64 << 10
	// maxWindow is as far as a window grows while its reader keeps up.
	maxWindow = 4 << 20
)

func valid(d *session.Datagram) bool {
	return d.Kind <= kindAbort && (d.Kind == kindData) == (len(d.Payload) > 0)
}
