package ext

import (
	"encoding/binary"
	"errors"
	"fmt"
)

// Version is an RDS protocol version: the major number in the high byte and
// the minor number in the low one.
type Version uint16

// String returns "major.minor".
func (v Version) String() string { return fmt.Sprintf("%d.%d", v>>8, v&0xff) }

// Features is a set of additions to Linux's protocol.
type Features uint32

const (
	// FeatureReliable is end-to-end acknowledgements, heartbeats, restart
	// detection and refusals. The other features depend on it.
	FeatureReliable Features = 1 << iota
	// FeatureRDMA is RDMA reads and writes carried out by the region's owner,
	// which is how they work over TCP.
	FeatureRDMA
	// FeaturePostpone lets that owner hand an operation back, to be sent again later.
	FeaturePostpone
	// FeatureTokens has both ends prove on each link whose it is, so that a
	// connection does not depend on addresses.
	FeatureTokens
	// FeatureRanges lets one RDMA operation name many ranges of a region, and far more reads await their replies.
	FeatureRanges
)

// Offer is what a gords node announces in the extension area of the first
// congestion map on each link. Kernels ignore it, and send none.
type Offer struct {
	// Version is the newest version that the node speaks.
	Version Version
	// Oldest is the oldest. Zero means minor 0 of Version's major.
	Oldest Version
	// Revision is the newest layout of control frames that the node knows.
	// It knows the earlier ones too, back to revision 2.
	Revision uint8
	// TOS names the connection that the link is for.
	TOS      uint8
	Features Features
}

// offerMark follows the version: a type that stops a kernel's parser, then a
// magic number.
const offerMark = "\xf0gRDS"

// Encode returns the wire form of o.
func (o Offer) Encode() Area {
	a := Area{0: byte(typeVersion), 10: o.Revision, 11: o.TOS}
	binary.BigEndian.PutUint16(a[1:], uint16(o.Oldest))
	binary.BigEndian.PutUint16(a[3:], uint16(o.Version))
	copy(a[5:], offerMark)
	binary.BigEndian.PutUint32(a[12:], uint32(o.Features))
	return a
}

// ParseOffer decodes a, and reports whether it holds an offer.
func ParseOffer(a *Area) (Offer, bool) {
	if Type(a[0]) != typeVersion || string(a[5:10]) != offerMark {
		return Offer{}, false
	}
	return Offer{
		Oldest:   Version(binary.BigEndian.Uint16(a[1:])),
		Version:  Version(binary.BigEndian.Uint16(a[3:])),
		Revision: a[10],
		TOS:      a[11],
		Features: Features(binary.BigEndian.Uint32(a[12:])),
	}, true
}

func (o Offer) oldest() Version {
	if o.Oldest == 0 {
		return o.Version &^ 0xff
	}
	return o.Oldest
}

// Agreement is what both ends of a link use.
type Agreement struct {
	Version  Version
	Revision uint8
	Features Features
}

// oldestRevision is the oldest layout of control frames that is still spoken.
const oldestRevision = 2

// ErrNoCommonVersion means that two nodes cannot talk to each other.
var ErrNoCommonVersion = errors.New("no protocol version in common")

// Negotiate returns the highest version and revision, and the features, that
// both offers hold. Both ends reach the same result with no further exchange.
func Negotiate(ours, theirs Offer) (Agreement, error) {
	version := min(ours.Version, theirs.Version)
	if version < max(ours.oldest(), theirs.oldest()) {
		return Agreement{}, fmt.Errorf("%w: this node speaks %v to %v and the peer %v to %v; upgrade the older one",
			ErrNoCommonVersion, ours.oldest(), ours.Version, theirs.oldest(), theirs.Version)
	}
	features := ours.Features & theirs.Features
	if features&FeatureReliable == 0 {
		features = 0
	} else if theirs.Revision < oldestRevision {
		return Agreement{}, fmt.Errorf("%w: the peer runs an old gords, with revision %d of the control frames; "+
			"upgrade it to commit ada5d78, which talks to both, and from there to this release", ErrNoCommonVersion, theirs.Revision)
	}
	return Agreement{version, min(ours.Revision, theirs.Revision), features}, nil
}
