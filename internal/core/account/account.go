// Package account is the sending half of a socket: how much of its send buffer
// is in use, and the fates that its owner has yet to hear of.
package account

import (
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/syserr"
)

// MaxNotifications is how many may be unread or still to come.
const MaxNotifications = 1 << 16

// Account is safe for concurrent use. Its lock comes before only those of wait queues.
type Account struct {
	Counters *stats.Counters
	// RevokeAllowance, if set before the first send, is called under locks when
	// the allowance that an owner in another process has may no longer be good.
	RevokeAllowance func()
	// Divert, if set before the first send, takes the place of FailSent for such an
	// owner, whose flushes are its own business. It is called under locks.
	Divert func(epoch uint32, failure endpoint.Failure)
	// Notified is woken once for each notification, and Drained when all that a
	// closed account held has its fate. Senders wait on their [Share].
	Notified, Drained wait.Queue
	// Limit is the send buffer. Closed stops all admission. Epoch counts flushes,
	// which wait only for datagrams of earlier ones.
	Limit  atomic.Int64
	Closed atomic.Bool
	Epoch  atomic.Uint32
	// total is all that awaits its fate, and stuck the part that makes no progress.
	total, stuck atomic.Int64
	// wakeBelow is the highest need.below in short, of shares that move and of stuck ones.
	wakeBelow struct{ moving, stuck atomic.Int64 }

	mu            sync.Mutex
	short         []*Share           // those on which senders wait for room
	flushes       []*Flush           // in progress, oldest first
	failures      []endpoint.Failure // unreported, and of none of those
	notifications sequence.Ring[endpoint.Notification]
	promised      int                     // notifications still to come
	cleared       map[address.Socket]bool // those with an unread notification
	news          map[address.Node][]endpoint.News
}

// Unacknowledged returns the bytes that await their fate.
func (a *Account) Unacknowledged() int { return int(a.total.Load()) }

// CheckPromise returns an error if there is no room for another notification.
func (a *Account) CheckPromise() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.promised+a.notifications.Len() < MaxNotifications {
		return nil
	}
	return syserr.Errorf(syscall.ENOSPC,
		"%d notifications are unread or still to come; read them with RecvNotification, or have fewer operations under way", MaxNotifications)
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
func (a *Account) NotifyCleared(to address.Socket) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.cleared == nil {
		a.cleared = map[address.Socket]bool{}
	}
	if !a.cleared[to] {
		a.cleared[to] = true
		a.push(endpoint.Notification{Peer: to, Uncongested: true})
	}
}

func (a *Account) push(n endpoint.Notification) {
	*a.notifications.Push() = n
	a.Notified.WakeOne()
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
		n.News = a.nextNews(n.Peer.Node())
		if n.News == endpoint.Gone {
			n.News, n.Status = endpoint.Down, endpoint.Refused
		}
	}
	return n, nil
}
