// Package protocol is the boundary between a path and the protocol that its link
// speaks: that of gords nodes, or Linux's. One is chosen at the greeting.
//
// A path moves frames between its queue, its link and the inboxes. The protocol owns
// what differs: how frames are acknowledged, what control frames mean, and what shows
// that the peer lives. All calls in either direction are made under the path's lock.
package protocol

import (
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// DoubtPatience is how long a link may be silent while its peer asks for another.
const DoubtPatience = time.Second

// Protocol is what the greetings of a link have settled. It does not change.
type Protocol interface {
	Peering
	Terms() Terms
	// Open starts the protocol on a link.
	Open(*Link) Session
}

// Terms are the values that a protocol gives to the mechanisms of a path.
type Terms struct {
	// Stack names the peer's software, and Incarnation its process, if the greeting does.
	// When either changes, the peer has restarted.
	Stack       string
	Incarnation uint64
	Agreement   ext.Agreement
	// MaxPayload is the size of the largest frame that the peer may send.
	MaxPayload uint32
	Sending    sendq.Rules
}

// Session is a protocol at work on one link.
type Session interface {
	// Refresh comes first whenever the path's task runs, also if the link is full.
	Refresh()
	// Ready reports whether anything but maps may be written.
	Ready() bool
	// Compose fills a batch. Last says that the node is stopping.
	Compose(now time.Duration, last bool)
	// Splicer returns the link if payloads may be spliced into it, or nil.
	Splicer() transport.Splicer

	// Classify acts on a header, and says what the path is to do with its frame. It may
	// see a header twice, if the link had to wait for room.
	Classify(*wire.Header) Kind
	// Accept reports whether a whole datagram, ping or pong is to be handled.
	Accept(*wire.Header) bool
	// Delivered tells what became of such a datagram, and of the run up to last behind it.
	Delivered(h *wire.Header, last uint64, outcome inbox.Outcome)
	// Ping returns the kind of frame that answers one, and its extensions.
	Ping(*wire.Header) (sendq.Own, ext.Area)
	// Pong reports whether one was for the session, so that no socket gets it.
	Pong(*wire.Header) bool
	// Map sees each congestion map that the link has brought.
	Map(bitmap []byte)
	// EndRead comes when all that a read of so many bytes brought has been handled.
	EndRead(bytes int)

	// Delayed follows [Task.Delay], and reports whether to write at once.
	Delayed() bool
	// Tick is called for each period of the slow clock, and reports whether the peer is
	// excused for its silence so far.
	Tick(Activity) bool
	// Disowned reports whether the link is dead, given how long it has been silent while
	// its peer asked for another.
	Disowned(silence time.Duration) bool
	// Seal is for a link that this node is about to close. It reports whether what has
	// arrived must be read first, and if so lets no more arrive.
	Seal() bool
	// Close ends the session.
	Close()
}

// Kind says how a frame is handled.
type Kind uint8

// The kinds.
const (
	// Handled leaves nothing to do but skip the payload.
	Handled Kind = iota
	// Datagram may be turned down by its inbox. Forced may not, since the peer would not
	// send it again: the link waits in front of it until there is room.
	Datagram
	Forced
	Map
	// Fragment and Operation are the control frame in [Link.Control], whose data the path
	// puts in place. Tail is the datagram that the fragments began.
	Fragment
	Operation
	Tail
)

// Activity is what a link has done lately.
type Activity struct {
	// Silent and Quiet count the ticks since it last read, and wrote.
	Silent, Quiet int
	// InFrame means that a payload has come in part, and Paused that the link is not read.
	InFrame, Paused bool
}
