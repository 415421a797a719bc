package account

import (
	"slices"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/stats"
)

var failureCounters = [...]stats.Counter{
	endpoint.Refused: stats.SendFailRefused, endpoint.PeerRestarted: stats.SendFailRestarted,
	endpoint.Canceled: stats.SendFailCanceled, endpoint.Undelivered: stats.SendFailUndelivered,
	endpoint.RemoteError: stats.SendFailRemoteError, endpoint.Dropped: stats.SendFailDropped,
	endpoint.Unsupported: stats.SendFailUnsupported, endpoint.KernelLimit: stats.SendFailUnsupported,
	endpoint.Expired: stats.SendFailExpired, endpoint.Unreachable: stats.SendFailUnreachable,
	endpoint.NodeRestarted: stats.SendFailRestarted, endpoint.ClientGone: stats.SendFailUnreachable,
	endpoint.NoClients: stats.SendFailUnsupported,
}

// CountFailures counts datagrams with a status, if that is a failure.
func (a *Account) CountFailures(status endpoint.Status, count int) {
	if status != endpoint.Delivered {
		a.Counters.Add(failureCounters[status], count)
	}
}

// Flush is one in progress. It hears of each failure of a datagram from before it
// began, unless a flush that had ended by then has reported that. So flushes that
// overlap each hear of what they waited for, and none takes a later datagram's
// failure away from its sender.
type Flush struct {
	// Epoch comes after that of every datagram that it waits for.
	Epoch uint32
	// heard is its report. Of that, unreported is what no older flush has heard of,
	// and none has returned.
	heard, unreported []endpoint.Failure
}

// Fail keeps failures for the flushes in progress, or else for the next.
func (a *Account) Fail(to address.Socket, status endpoint.Status, count int) {
	a.fail(func(*Flush) bool { return true }, endpoint.Failure{To: to, Status: status, Count: count})
}

// FailSent is Fail for datagrams of a known epoch, which only later flushes hear of.
func (a *Account) FailSent(epoch uint32, to address.Socket, status endpoint.Status, count int) {
	failure := endpoint.Failure{To: to, Status: status, Count: count}
	if a.Divert != nil {
		a.CountFailures(status, count)
		a.Divert(epoch, failure)
		return
	}
	a.fail(func(f *Flush) bool { return int32(f.Epoch-epoch) > 0 }, failure)
}

func (a *Account) fail(hears func(*Flush) bool, failure endpoint.Failure) {
	a.CountFailures(failure.Status, failure.Count)
	a.mu.Lock()
	defer a.mu.Unlock()
	unreported := &a.failures
	for _, f := range slices.Backward(a.flushes) {
		if !hears(f) {
			break
		}
		f.heard = endpoint.AddFailures(f.heard, failure)
		unreported = &f.unreported
	}
	*unreported = endpoint.AddFailures(*unreported, failure)
}

// BeginFlush starts a new epoch. The caller must call EndFlush.
func (a *Account) BeginFlush() *Flush {
	a.mu.Lock()
	defer a.mu.Unlock()
	f := &Flush{Epoch: a.Epoch.Add(1), unreported: a.failures}
	a.failures, a.flushes = nil, append(a.flushes, f)
	for _, each := range a.flushes {
		f.heard = endpoint.AddFailures(f.heard, each.unreported...)
	}
	return f
}

// EndFlush returns what f has heard of. Once the account is closed, that is left
// for TakeFailures.
func (a *Account) EndFlush(f *Flush) (failures []endpoint.Failure, open bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	i := slices.Index(a.flushes, f)
	a.flushes = slices.Delete(a.flushes, i, i+1)
	if a.Closed.Load() {
		a.failures = endpoint.AddFailures(a.failures, f.unreported...)
		return nil, false
	}
	for _, older := range a.flushes[:i] {
		older.unreported = nil
	}
	return f.heard, true
}

// TakeFailures is for Close. It returns all that no flush has returned, and those in
// unread notifications.
func (a *Account) TakeFailures() (failures []endpoint.Failure) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, f := range a.flushes {
		failures = endpoint.AddFailures(failures, f.unreported...)
		f.unreported = nil
	}
	failures = endpoint.AddFailures(failures, a.failures...)
	a.failures = nil
	for ; a.notifications.Len() > 0; a.notifications.Pop() {
		if n := a.notifications.At(0); n.Status != endpoint.Delivered && !n.RegionLost {
			failures = endpoint.AddFailures(failures, endpoint.Failure{To: n.Peer, Status: n.Status, Count: 1})
		}
	}
	return failures
}
