package account

import "github.com/gords/gords/internal/core/wire"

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
	queued  int
	stuck   bool
}

// Queued returns the bytes that await their fate.
func (s *Share) Queued() int { return s.queued }

// Room returns how many more bytes may be queued. If it is positive, so may one
// datagram of any size.
func (s *Share) Room() int {
	a := s.Account
	limit, used := a.Limit.Load(), a.total.Load()
	if stuck := a.stuck.Load(); stuck > 0 && !s.stuck {
		used -= min(stuck, a.stuckLimit())
	}
	room := (limit - used - int64(s.queued) + 1) / 2
	if room <= 0 && s.queued == 0 && used <= 2*limit+wire.HeaderLen {
		return 1
	}
	return int(room)
}

func (a *Account) stuckLimit() int64 { return max(4*a.Limit.Load(), minStuckLimit) }

// CrowdedOut reports whether s has no room only because other destinations are stuck.
func (s *Share) CrowdedOut() bool {
	return s.queued == 0 && s.Account.stuck.Load() > 2*s.Account.Limit.Load()+wire.HeaderLen
}

// Excessive reports whether so much is stuck that it takes room from the others.
func (s *Share) Excessive() bool { return s.stuck && s.Account.stuck.Load() > s.Account.stuckLimit() }

// Charge takes bytes of the buffer.
func (s *Share) Charge(bytes int) {
	s.queued += bytes
	s.Account.total.Add(int64(bytes))
	if s.stuck {
		s.Account.stuck.Add(int64(bytes))
	}
}

// Refund gives them back.
func (s *Share) Refund(bytes int) {
	s.Charge(-bytes)
	s.Account.Writers.WakeAll()
}

// SetStuck says whether the destination has no link, or has taken nothing for long.
func (s *Share) SetStuck(stuck bool) {
	if s.stuck == stuck {
		return
	}
	if s.stuck = stuck; stuck {
		s.Account.stuck.Add(int64(s.queued))
	} else {
		s.Account.stuck.Add(-int64(s.queued))
	}
	s.Account.Writers.WakeAll()
}
