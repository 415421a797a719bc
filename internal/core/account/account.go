// Package account is the sending half of a socket: how much of its send buffer
// is in use, and the fates that its owner has yet to hear of.
package account

import (
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/stats"
)

const maxNotifications = 1 << 16

// Account is safe for concurrent use. Its lock is a leaf.
type Account struct {
	Counters *stats.Counters
	// RevokeCredit, if set before the first send, is called under locks when
	// credit that an owner in another process has may no longer be good.
	RevokeCredit func()
	// Writers wait for room, for a port to clear, or for fates, and Notified for
	// notifications.
	Writers, Notified shard.WaitQueue
	// Limit is the send buffer. Closed stops all admission. Epoch counts flushes,
	// which wait only for datagrams of earlier ones.
	Limit  atomic.Int64
	Closed atomic.Bool
	Epoch  atomic.Uint32
	// total is all that awaits its fate, and stuck the part that makes no progress.
	total, stuck atomic.Int64

	mu            sync.Mutex
	failures      []endpoint.Failure
	notifications sequence.Ring[endpoint.Notification]
	promised      int                     // notifications still to come
	cleared       map[netip.AddrPort]bool // those with an unread notification
	news          map[netip.Addr][]endpoint.News
}

// Unacknowledged returns the bytes that await their fate.
func (a *Account) Unacknowledged() int { return int(a.total.Load()) }

// CheckPromise returns an error if there is no room for another notification.
func (a *Account) CheckPromise() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.promised+a.notifications.Len() < maxNotifications {
		return nil
	}
	return endpoint.Errorf(syscall.ENOSPC,
		"%d notifications are unread or still to come; read them with RecvNotification", maxNotifications)
}

// Promise records that a notification will come through Notify.
func (a *Account) Promise() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.promised++
}

// Notify tells the fate of a datagram that asked for that.
func (a *Account) Notify(n endpoint.Notification) {
	a.CountFailures(n.Status, 1)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.promised--
	a.push(n)
}

// NotifyCleared says that a destination takes datagrams again, unless that is still unread.
func (a *Account) NotifyCleared(to netip.AddrPort) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.cleared == nil {
		a.cleared = map[netip.AddrPort]bool{}
	}
	if !a.cleared[to] {
		a.cleared[to] = true
		a.push(endpoint.Notification{Peer: to, Uncongested: true})
	}
}

func (a *Account) push(n endpoint.Notification) {
	*a.notifications.Push() = n
	a.Notified.WakeAll()
}

// HasNotification reports whether one is unread.
func (a *Account) HasNotification() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.notifications.Len() > 0
}

// NextNotification takes the oldest, or fails with ErrEmpty.
func (a *Account) NextNotification() (endpoint.Notification, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.notifications.Len() == 0 {
		return endpoint.Notification{}, endpoint.ErrEmpty
	}
	n := *a.notifications.At(0)
	a.notifications.Pop()
	if n.Uncongested {
		delete(a.cleared, n.Peer)
	} else if n.News != 0 {
		if n.News = a.nextNews(n.Peer.Addr()); n.News == endpoint.Gone {
			n.News, n.Status = endpoint.Down, endpoint.Refused
		}
	}
	return n, nil
}

var failureCounters = [...]stats.Counter{
	endpoint.Refused: stats.SendFailRefused, endpoint.PeerRestarted: stats.SendFailRestarted,
	endpoint.Canceled: stats.SendFailCanceled, endpoint.Undelivered: stats.SendFailUndelivered,
	endpoint.RemoteError: stats.SendFailRemoteError, endpoint.Dropped: stats.SendFailDropped,
	endpoint.Unsupported: stats.SendFailUnsupported, endpoint.KernelLimit: stats.SendFailUnsupported,
	endpoint.Expired: stats.SendFailExpired, endpoint.Unreachable: stats.SendFailUnreachable,
	endpoint.NodeRestarted: stats.SendFailRestarted,
}

// CountFailures counts datagrams with a status, if that is a failure.
func (a *Account) CountFailures(status endpoint.Status, count int) {
	if status != endpoint.Delivered {
		a.Counters.Add(failureCounters[status], count)
	}
}

// Fail keeps failures for the next flush.
func (a *Account) Fail(to netip.AddrPort, status endpoint.Status, count int) {
	a.CountFailures(status, count)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.record(to, status, count)
}

func (a *Account) record(to netip.AddrPort, status endpoint.Status, count int) {
	a.failures = endpoint.AddFailures(a.failures, endpoint.Failure{To: to, Status: status, Count: count})
}

// TakeFailures returns those that nobody has been told of. Once the account is
// closed they go only to its last taker, who gets those in notifications too.
func (a *Account) TakeFailures(last bool) (failures []endpoint.Failure, ok bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.Closed.Load() && !last {
		return nil, false
	}
	for ; last && a.notifications.Len() > 0; a.notifications.Pop() {
		if n := a.notifications.At(0); n.Status != endpoint.Delivered && !n.RegionLost {
			a.record(n.Peer, n.Status, 1)
		}
	}
	failures, a.failures = a.failures, nil
	return failures, true
}
