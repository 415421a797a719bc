package rds

import (
	"context"

	"github.com/gords/gords/internal/core/endpoint"
)

// NotificationKind says what a [Notification] is about. Later releases may add
// kinds, which a socket gets only if it asks for them.
type NotificationKind uint8

const (
	// Completed ends a send that had the [Notify] flag.
	Completed NotificationKind = iota + 1
	// Uncongested says that a destination takes datagrams again: see
	// [Socket.SetCongestionMonitor].
	Uncongested
)

// These are the peer events: see [Socket.SetPeerMonitor].
const (
	// PeerUp says that a link to the peer has come up, after none was known to be. It is
	// repeated when the peer shows another certificate.
	PeerUp NotificationKind = iota + 3
	// PeerDown says that the peer has stopped or refuses links, or has not been
	// heard for [Config.PeerTimeout]. A link that breaks and comes back causes no event.
	// The notification's Err matches ECONNREFUSED, or is nil if the peer is only silent.
	// [Socket.Peer] has the cause.
	PeerDown
	// PeerRestarted says that the peer's node has lost all that it had received.
	PeerRestarted
	// PeerEventsLost has no address. It says that events were dropped because those of
	// 32,768 peers were unread, so any peer may have restarted. [Socket.Peer] says which are up.
	PeerEventsLost
)

// Notification is an event that a socket asked for.
type Notification struct {
	Kind NotificationKind
	// Addr is the destination concerned. For a peer event its port is 0.
	Addr Addr
	// Token is that of the completed message.
	Token uint64
	// Err is nil if the message's RDMA operation, if any, succeeded and its
	// datagram reached the destination's queue. Otherwise it is as in
	// [DeliveryError]. Either way the operation's buffers are free again.
	Err error
}

// RecvNotification takes the next notification, and waits for one until ctx or
// the read deadline ends. Of the flags it heeds [DontWait] and [Standby]. With that, it
// leaves all work on the node's links to the program's other calls.
//
// A socket may have 65,536 notifications unread or still to come; beyond that,
// a send with [Notify] fails with ENOSPC.
func (s *Socket) RecvNotification(ctx context.Context, flags Flags) (Notification, error) {
	n, err := s.port.RecvNotification(ctx, endpoint.Flags(flags))
	if err != nil {
		return Notification{}, s.fail("read", Addr{}, err)
	}
	kind := Completed
	if n.Uncongested {
		kind = Uncongested
	}
	if n.News != 0 {
		kind = PeerUp + NotificationKind(n.News-endpoint.Up)
	}
	if n.RegionLost {
		kind = RegionLost
	}
	if kind == PeerDown && n.Status == endpoint.Refused {
		return Notification{Kind: kind, Addr: addrFrom(n.Peer), Err: errPeerGone}, nil
	}
	return Notification{kind, addrFrom(n.Peer), n.Token, statusError(n.Status)}, nil
}

// SetCongestionMonitor turns the monitor on or off. While it is on, a send that
// fails with ENOBUFS leads to one [Uncongested] notification when that
// destination has cleared.
func (s *Socket) SetCongestionMonitor(on bool) error {
	return s.setFlag(endpoint.CongestionMonitor, on)
}

// SetPeerMonitor turns peer events on or off, for the nodes that the socket has
// sent to or heard from. While it is on, the socket gets the state of each that is
// known, as [PeerUp] or [PeerDown], and then each change and each [PeerRestarted];
// and the node goes on dialling those that are down, for ten minutes.
//
// If the program falls behind, each peer's four newest events are kept and older
// ones dropped, but never its latest PeerRestarted.
func (s *Socket) SetPeerMonitor(on bool) error { return s.setFlag(endpoint.PeerMonitor, on) }

// RegionLost says that a region has ended with rdsd, and that its memory is free.
// [Notification.Token] is its cookie. A socket with [Config.Reattach] gets it for a restart,
// and any attached one if an RDMA device has lost its pages: see docs/memory-regions.md.
const RegionLost NotificationKind = 32
