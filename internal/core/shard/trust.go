package shard

import (
	"sync/atomic"
	"time"
)

const (
	// probation is how often in a row a program must come straight back to be trusted again.
	probation = 16
	// shortAbsence ends well before the timer would.
	shortAbsence = timerPeriod / 2
)

// trust says whether a shard may be left to its timer when a call returns, because the
// program will be back before a peer has waited long. The zero value does. Races
// between calls only make its loss last a little longer or shorter.
type trust struct {
	owed   atomic.Int32 // what is left of the probation
	leftAt atomic.Int64
}

func (t *trust) isLost() bool { return t.owed.Load() > 0 }

func (t *trust) lose() { t.owed.Store(probation) }

func (t *trust) left(now time.Duration) { t.leftAt.Store(int64(now)) }

func (t *trust) returned(now time.Duration) {
	t.record(now-time.Duration(t.leftAt.Load()) < shortAbsence)
}

// record notes whether the program has come straight back.
func (t *trust) record(promptly bool) {
	switch {
	case !t.isLost():
	case promptly:
		t.owed.Add(-1)
	default:
		t.lose()
	}
}
