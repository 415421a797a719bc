package pace

import "time"

// soleTurn is for how long waits may spin in a row on a program's only P. Go
// looks at the program's other descriptors only when that P is idle.
const soleTurn = 60 * time.Microsecond

// Budget decides which waits for a peer spin. It is not safe for concurrent use.
type Budget struct {
	Limit   time.Duration // of one spin; 0 means never
	SoleP   bool
	backoff Backoff
	turnEnd time.Duration // of the current soleTurn, or 0
}

// NewBudget returns one for spins of at most limit. A negative limit means never.
func NewBudget(limit time.Duration, cpus, procs int) Budget {
	switch {
	case limit < 0 || cpus == 1:
		return Budget{}
	case procs == 1:
		return Budget{Limit: min(limit, soleTurn), SoleP: true}
	default:
		return Budget{Limit: limit}
	}
}

// Grant reports whether a wait that begins now should spin.
func (b *Budget) Grant(now time.Duration) bool {
	switch {
	case b.Limit == 0 || b.backoff.Rest():
		return false
	case b.SoleP && b.turnEnd == 0:
		b.turnEnd = now + soleTurn
	case b.SoleP && now > b.turnEnd:
		b.turnEnd = 0
		return false
	}
	return true
}

// Found records a spin that found what it was for, after idling for so long. It has
// paid only if that was well within the limit: waits that tend to end near it cost
// several times what sleeping does.
func (b *Budget) Found(idle time.Duration) {
	if idle > b.Limit/2 && !b.SoleP {
		b.backoff.Fail()
	} else {
		b.backoff.Forgive()
	}
}

// Failed records one that did not.
func (b *Budget) Failed() {
	b.backoff.Fail()
	b.turnEnd = 0
}
