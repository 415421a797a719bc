package protocol

import "time"

// Peering is a protocol's say in which links a peer needs, and which path each is for.
// Its methods are called under the peer's lock, and not under a path's.
type Peering interface {
	// SequenceSpace returns the same number for the transports whose links take turns
	// on one path. A transport is known by its rank.
	SequenceSpace(transport int) int
	// Choose picks the path of a flow.
	Choose(Choices) Choice

	// Needs reports whether a transport should be dialled.
	Needs(Peer, Demand) bool
	// SkipsBase reports whether a stream for another key than the first may be dialled at
	// once. Otherwise it waits for its base, a simpler one that shows who the peer is.
	// In doubt means that a dial has failed, and the base has no link.
	SkipsBase(key Key, inDoubt bool) bool
	// Approach says how a stream is to be dialled.
	Approach(Peer, Key) Approach
	// DialFailed takes note of that, and reports whether the dial was only a trial.
	DialFailed(Key) bool
	// KeepsKnocks reports whether the stream of a knock can serve as a link.
	KeepsKnocks() bool

	// Place finds the path for a link that speaks this protocol.
	Place(Peer, Arrival) (Key, Placement)
	// VouchesForSilence reports whether an accepted stream that says nothing is the
	// peer's. It is asked several times, with the same challenge.
	VouchesForSilence(Peer, *Challenge) bool
	// Review is called whenever a path of the peer has changed.
	Review(Peer)
}

// Key is a type of service, and the number of a path within it.
type Key struct{ TOS, Index uint8 }

// Peer is what a protocol sees of one.
type Peer interface {
	// IsHigher reports whether it has the higher address, so that streams are ours to dial.
	IsHigher() bool
	Now() time.Duration
	// MetAt returns when the latest link came up.
	MetAt() time.Duration
	// Stream describes the path of TOS 0 that streams carry, and Open adds it if need be.
	Stream(index uint8) PathState
	Open(index uint8)
}

// PathState describes a path. It is the zero value for one that has never had a link.
type PathState struct {
	Path Doubter
	// Linked means that it has a link, and Live that this is not ending or has a successor.
	Linked, Live       bool
	InFlight, Answered bool
	Proofs             uint32        // counts the signs of life
	EndedAt            time.Duration // of the last link, or 0
}

// Doubter is a path whose link can be asked for a sign of life.
type Doubter interface{ Doubt() }

// Demand is what speaks for dialling one transport for one key.
type Demand struct {
	Key
	Streams bool // the transport has them
	// Wanted means that this node has a reason of its own, Summoned that the peer has
	// knocked, and Awaited that another key needs this one as its base.
	Wanted, Summoned, Awaited bool
	// Linked means that the key has a link, and Better that this transport would improve on it.
	Linked, Better bool
	// Own is the path that the link would carry.
	Own PathState
}

// Approach is how a stream is dialled.
type Approach struct {
	// Pause is the least wait before it.
	Pause time.Duration
	// ByPort has its source port name the path. With MayBeSilent, the peer need not greet.
	ByPort, MayBeSilent bool
}

// Arrival is a link that has greeted.
type Arrival struct {
	// Key is the one that it was dialled for, or that its greeting names.
	Key
	Dialed, Knock bool
	RemotePort    uint16
	// Familiar means that the peer's latest link spoke the same protocol.
	Familiar  bool
	Challenge *Challenge
}

// Placement says whether a link has a path.
type Placement uint8

// The placements. An undecided link is offered again a moment later.
const (
	Placed Placement = iota
	Undecided
	Unwanted
)

// Choices is what a flow can choose from.
type Choices struct {
	// OnStream means that the last link of its type of service was one. OwnUp means
	// that a link for that is up now, and BaseUp that it waits for a base that is.
	OnStream, OwnUp, BaseUp bool
	// OnFurtherPath means that it is on another path than a first one.
	OnFurtherPath bool
}

// Choice names the path of a flow.
type Choice uint8

// The choices.
const (
	// First is the first path of the flow's type of service, and Assigned the one that
	// the flow was given among Config.Paths.
	First Choice = iota
	Assigned
	// Best is the path that is up on the best transport, and Base that of the base.
	Best
	Base
	Stay
)

// lastWordsTime is how long what a dead process wrote may still be arriving.
const lastWordsTime = 50 * time.Millisecond

// Challenge finds out whether a link is alive.
type Challenge struct {
	Began  time.Duration
	of     Doubter
	proofs uint32
}

// Ask asks the link of a path once more, and reports whether it has answered.
func (c *Challenge) Ask(s PathState, now time.Duration) bool {
	if c.of != s.Path {
		c.Began, c.of = now, s.Path
	}
	if now-c.Began <= lastWordsTime {
		c.proofs = s.Proofs
	}
	s.Path.Doubt()
	return s.Proofs != c.proofs
}

// Basic is the peering with a peer that has not been heard, on which protocols may build.
// Each key has one path, which moves to the best transport that works.
type Basic struct{}

// SequenceSpace implements [Peering].
func (Basic) SequenceSpace(int) int { return 0 }

// Choose implements [Peering]. Only streams gain by having several paths.
func (Basic) Choose(r Choices) Choice {
	if r.OnStream {
		return Assigned
	}
	return First
}

// Needs implements [Peering].
func (Basic) Needs(_ Peer, d Demand) bool {
	if d.Linked {
		return d.Better
	}
	return d.Wanted || d.Summoned || d.Awaited
}

// SkipsBase implements [Peering].
func (Basic) SkipsBase(Key, bool) bool { return false }

// Approach implements [Peering]. The source port matters only if the peer proves to be a kernel.
func (Basic) Approach(_ Peer, key Key) Approach { return Approach{ByPort: key.TOS == 0} }

// DialFailed implements [Peering].
func (Basic) DialFailed(Key) bool { return false }

// KeepsKnocks implements [Peering].
func (Basic) KeepsKnocks() bool { return false }

// Place implements [Peering].
func (Basic) Place(_ Peer, a Arrival) (Key, Placement) { return a.Key, Placed }

// VouchesForSilence implements [Peering].
func (Basic) VouchesForSilence(Peer, *Challenge) bool { return false }

// Review implements [Peering].
func (Basic) Review(Peer) {}
