package engine

import (
	"context"
	"runtime"
	"time"

	"github.com/gords/gords/rds/internal/pace"
)

// soleTurn is for how long waits may spin in a row on a program's only P. Go
// looks at the program's other descriptors only when that P is idle.
const soleTurn = 60 * time.Microsecond

// spinBudget decides which waits spin.
type spinBudget struct {
	limit   time.Duration // of one spin; 0 means never
	backoff pace.Backoff
	soleP   bool
	turnEnd time.Duration // of the current soleTurn, or 0
}

func newSpinBudget(limit time.Duration, cpus, procs int) spinBudget {
	switch {
	case limit < 0 || cpus == 1:
		return spinBudget{}
	case procs == 1:
		return spinBudget{limit: min(limit, soleTurn), soleP: true}
	default:
		return spinBudget{limit: limit}
	}
}

// grant reports whether a wait that begins now should spin.
func (b *spinBudget) grant(now time.Duration) bool {
	switch {
	case b.limit == 0 || b.backoff.Rest():
		return false
	case b.soleP && b.turnEnd == 0:
		b.turnEnd = now + soleTurn
	case b.soleP && now > b.turnEnd:
		b.turnEnd = 0
		return false
	}
	return true
}

func (b *spinBudget) paid() { b.backoff.Forgive() }

func (b *spinBudget) failed() {
	b.backoff.Fail()
	b.turnEnd = 0
}

// spin polls until w is woken or that no longer seems worth it. It unlocks.
func (n *Node) spin(ctx context.Context, w *waiter) {
	busy := n.config.BusyPoll
	if w.woken || n.spinning {
		return
	}
	start, waited := n.now(), false
	if !busy && (len(n.links) == 0 || !n.spins.grant(start)) {
		return
	}
	n.spinning = true
	n.arm(false)
	for round := 1; !w.woken && !n.closed && ctx.Err() == nil; round++ {
		wakeups, blocked := n.wakeups, n.polling
		if blocked || !n.step() {
			waited = true
		} else if !w.woken {
			start = n.now() // time spent reading, as in a large frame, is not wasted
		}
		n.flushDirty()
		if w.woken {
			break
		}
		// A goroutine that we woke is queued behind us, and on a sole P all are.
		if n.wakeups != wakeups || blocked || n.spins.soleP || busy && round%pace.GoschedEvery == 0 {
			n.unlock()
			runtime.Gosched()
			n.mu.Lock()
		}
		if !busy && n.now()-start > n.spins.limit {
			n.spins.failed()
			break
		}
	}
	if w.woken && waited {
		n.spins.paid()
	}
	n.spinning = false
}
