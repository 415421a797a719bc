// Package gords is the protocol between gords nodes. To Linux's frames it adds
// acknowledgements from end to end, verdicts on what was not queued, grants, heartbeats,
// fragments, and RDMA operations that the owner's software carries out.
package gords

import (
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

const (
	// heartbeatTicks of not writing cause a heartbeat, and one more of not
	// reading asks for one.
	heartbeatTicks = 3
)

// Offer is what this release announces.
var Offer = ext.Offer{
	Version: 0x0301, Revision: 2,
	Features: ext.FeatureReliable | ext.FeatureRDMA | ext.FeaturePostpone | ext.FeatureTokens | ext.FeatureRanges,
}

// Protocol implements [protocol.Protocol].
type Protocol struct {
	protocol.Basic
	Agreement   ext.Agreement
	QueuePair   bool
	Incarnation uint64
}

// Loopback is that of a node with itself, where a list of ranges would save nothing.
var Loopback = Protocol{Agreement: ext.Agreement{Revision: Offer.Revision, Features: Offer.Features &^ ext.FeatureRanges}}

// Terms implements [protocol.Protocol].
func (p Protocol) Terms() protocol.Terms {
	return protocol.Terms{
		Stack: "gords", Incarnation: p.Incarnation, Agreement: p.Agreement, MaxPayload: wire.MaxPayload,
		Sending: sendq.Rules{
			Window: sequence.MaxVerdicts / 2, // so that the peer can remember all its verdicts
			Grants: true, Fragments: true,
			Device: p.QueuePair, OwnerRDMA: p.Agreement.Features&ext.FeatureRDMA != 0,
			Postpones: p.Agreement.Features&ext.FeaturePostpone != 0,
			Ranges:    p.Agreement.Features&ext.FeatureRanges != 0,
		},
	}
}

// Open implements [protocol.Protocol].
func (p Protocol) Open(l *protocol.Link) protocol.Session {
	lists := addresses{exchanged: p.Agreement.Features&ext.FeatureTokens != 0}
	return &session{Link: l, queuePair: p.QueuePair, addresses: lists, grants: Grants{Task: l.Task}}
}

type session struct {
	*protocol.Link
	queuePair bool
	synced    bool  // OpSync has been written
	domain    uint8 // what it said
	// gotVerdict lasts until the acknowledgement that covers it. The peer may then
	// forget the verdict, and confirmDue lasts until it is told so.
	gotVerdict, confirmDue bool
	// delaying says that Delayed is to come, and sentThen what had been acknowledged when that began.
	delaying  bool
	sentThen  uint64
	grants    Grants
	addresses addresses
}

// A link has its own map, and nothing changes behind its back.

func (*session) Refresh()   {}
func (*session) Map([]byte) {}

// The peer sends again whatever we have not acknowledged.
func (*session) Seal() bool { return false }

func (s *session) Close() { s.grants.Close() }

func (s *session) Splicer() transport.Splicer {
	splicer, _ := s.IO.(transport.Splicer)
	return splicer
}

func (s *session) Tick(a protocol.Activity) bool {
	overdue := a.Silent > heartbeatTicks+1
	if overdue || a.Quiet >= heartbeatTicks {
		s.Acks.Due = true
		s.Acks.Wanted = s.Acks.Wanted || overdue
		s.Schedule()
	}
	return false
}

// A queue pair without credits cannot write, and a network may swallow all, so a
// dead link may show by its silence alone.
func (*session) Disowned(silence time.Duration) bool { return silence > protocol.DoubtPatience }
