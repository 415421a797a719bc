package rds

import (
	"context"

	"github.com/gords/gords/rds/internal/endpoint"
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

// Notification is an event that a socket asked for.
type Notification struct {
	Kind NotificationKind
	// Addr is the destination concerned.
	Addr Addr
	// Token is that of the completed message.
	Token uint64
	// Err is nil if the message's RDMA operation, if any, succeeded and its
	// datagram reached the destination's queue. Otherwise it is as in
	// [DeliveryError]. Either way the operation's buffers are free again.
	Err error
}

// RecvNotification takes the next notification, and waits for one until ctx or
// the read deadline ends. Of the flags it heeds [DontWait].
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
	if n.RegionLost {
		kind = RegionLost
	}
	return Notification{kind, addrFrom(n.Peer), n.Token, statusError(n.Status)}, nil
}

// SetCongestionMonitor turns the monitor on or off. While it is on, a send that
// fails with ENOBUFS leads to one [Uncongested] notification when that
// destination has cleared.
func (s *Socket) SetCongestionMonitor(on bool) error {
	return s.setFlag(endpoint.CongestionMonitor, on)
}
