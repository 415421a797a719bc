package account

import (
	"slices"

	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/core/wire"
)

// The one rule for send room.
//
// A destination may hold as much as stays free, so each takes at most half of what
// the others leave. One datagram may overshoot, and a destination with nothing
// queued may have one until twice the buffer is in use.
//
// What waits for a destination that is stuck does not count against the others,
// up to a limit of its own, so that no number of them stops the rest.

// minStuckLimit is that limit, unless four send buffers are more.
const minStuckLimit = 32 << 20

// Share is one destination's part of an account. Its user serialises the calls.
type Share struct {
	Account *Account
	// Waiters wait for room, for the destination to clear, or for fates. What happens
	// at other destinations wakes them only if it has made room for them.
	Waiters wait.Queue
	queued  int
	stuck   bool
	need    need // guarded by the account's lock
}

// Queued returns the bytes that await their fate.
func (s *Share) Queued() int { return s.queued }

// Room returns how many more bytes may be queued. If it is positive, so may one
// datagram of any size.
func (s *Share) Room() int {
	a := s.Account
	limit, used := a.Limit.Load(), a.used(s.stuck)
	room := (limit - used - int64(s.queued) + 1) / 2
	if room <= 0 && s.queued == 0 && used <= a.overdraft() {
		return 1
	}
	return int(room)
}

// used returns the bytes that count against a share that is stuck, or one that is not.
func (a *Account) used(forStuck bool) int64 {
	used := a.total.Load()
	if stuck := a.stuck.Load(); stuck > 0 && !forStuck {
		used -= min(stuck, a.stuckLimit())
	}
	return used
}

// overdraft is the most in use at which a share that holds nothing still has room.
func (a *Account) overdraft() int64 { return 2*a.Limit.Load() + wire.HeaderLen }

func (a *Account) stuckLimit() int64 { return max(4*a.Limit.Load(), minStuckLimit) }

// CrowdedOut reports whether s has no room only because other destinations are stuck.
func (s *Share) CrowdedOut() bool {
	return s.queued == 0 && s.Account.stuck.Load() > s.Account.overdraft()
}

// Excessive reports whether so much is stuck that it takes room from the others.
func (s *Share) Excessive() bool { return s.stuck && s.Account.stuck.Load() > s.Account.stuckLimit() }

// Charge takes bytes of the buffer.
func (s *Share) Charge(bytes int) {
	s.queued += bytes
	if s.stuck { // first, or a refund elsewhere could see less room than there is, and wake nobody
		s.Account.stuck.Add(int64(bytes))
	}
	s.Account.total.Add(int64(bytes))
}

// Refund gives them back.
func (s *Share) Refund(bytes int) {
	a := s.Account
	s.Charge(-bytes)
	s.Waiters.WakeAll()
	a.wakeThoseWithRoom()
	if a.Closed.Load() && a.total.Load() == 0 {
		a.Drained.WakeAll()
	}
}

// SetStuck says whether the destination has no link, or has taken nothing for long.
func (s *Share) SetStuck(stuck bool) {
	if s.stuck == stuck {
		return
	}
	a, change := s.Account, int64(s.queued)
	if !stuck {
		change = -change
	}
	s.stuck = stuck
	a.stuck.Add(change)
	s.Waiters.WakeAll()
	a.wakeThoseWithRoom()
	if stuck && a.stuck.Load() > a.overdraft() {
		a.wakeShort(func(other *Share) bool { return other.need.empty }) // they are crowded out
	}
}

// SetLimit sets the send buffer.
func (a *Account) SetLimit(bytes int64) {
	a.Limit.Store(bytes)
	a.wakeShort(func(*Share) bool { return true })
}

// need is what a share in Account.short waits for. For any other it is the zero value.
type need struct {
	below                int64 // it has room when fewer bytes than this count against it
	listed, stuck, empty bool
}

// AwaitRoom has the share's waiters woken when others have made room for it.
func (s *Share) AwaitRoom() {
	a := s.Account
	a.mu.Lock()
	n := need{below: a.Limit.Load() - int64(s.queued), listed: true, stuck: s.stuck, empty: s.queued == 0}
	if n.empty {
		n.below = a.overdraft() + 1
	}
	if !s.need.listed {
		a.short = append(a.short, s)
	}
	s.need = n
	bound := &a.wakeBelow.moving
	if n.stuck {
		bound = &a.wakeBelow.stuck
	}
	bound.Store(max(bound.Load(), n.below))
	a.mu.Unlock()
	if s.Room() > 0 { // it came meanwhile
		s.Waiters.WakeAll()
	}
}

// Close wakes the share's waiters for the last time.
func (s *Share) Close() {
	s.Account.mu.Lock()
	listed := s.need.listed
	s.Account.mu.Unlock()
	if listed {
		s.Account.wakeShort(func(other *Share) bool { return other == s })
	}
	s.Waiters.WakeAll()
}

// wakeThoseWithRoom takes no lock while there are none.
func (a *Account) wakeThoseWithRoom() {
	if a.used(false) < a.wakeBelow.moving.Load() || a.used(true) < a.wakeBelow.stuck.Load() {
		a.wakeShort(func(s *Share) bool { return a.used(s.need.stuck) < s.need.below })
	}
}

func (a *Account) wakeShort(due func(*Share) bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	var moving, stuck int64
	a.short = slices.DeleteFunc(a.short, func(s *Share) bool {
		switch {
		case due(s):
			s.need = need{}
			s.Waiters.WakeAll()
		case s.need.stuck:
			stuck = max(stuck, s.need.below)
		default:
			moving = max(moving, s.need.below)
		}
		return !s.need.listed
	})
	a.wakeBelow.moving.Store(moving)
	a.wakeBelow.stuck.Store(stuck)
}
