// Package pace decides how long to poll for another process on this host.
//
// That process may need the very core on which we poll, so each round gives the
// core away. Where this does not pay, because nothing comes or because a busy
// stranger keeps the core, more and more waits go without polling.
package pace

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// DefaultSpin is how long a wait polls unless it is told otherwise.
	DefaultSpin = 100 * time.Microsecond
	// GoschedEvery is after how many rounds other goroutines should get a turn.
	GoschedEvery = 64

	// A yield that takes longer than stranger went to a process that does not yield back.
	stranger   = 500 * time.Microsecond
	maxPenalty = 256
)

// Pace is the polling history of one waiter. It is not safe for concurrent use.
type Pace struct {
	spin time.Duration
	busy bool

	epoch     time.Time
	last, end time.Duration
	// rest is how many more waits go without polling.
	rest, penalty int
}

// New returns a pace that polls for spin at most, or for ever if busy is set.
// A spin of zero is the default, and a negative one means never.
func New(spin time.Duration, busy bool) Pace {
	if spin == 0 {
		spin = DefaultSpin
	}
	if runtime.GOMAXPROCS(0) == 1 {
		spin = -1
	}
	return Pace{spin: spin, busy: busy, epoch: time.Now()}
}

// Begin starts a wait, and reports whether it should poll.
func (p *Pace) Begin() bool {
	if p.rest > 0 {
		p.rest--
		return false
	}
	p.last = time.Since(p.epoch)
	p.end = p.last + p.spin
	return p.busy || p.spin > 0
}

// Yield ends a round that found nothing, and reports whether to make another.
func (p *Pace) Yield() bool {
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	if p.busy {
		return true
	}
	before := p.last
	if p.last = time.Since(p.epoch); p.last < p.end {
		return true
	}
	p.penalty = min(2*p.penalty+1, maxPenalty)
	if p.rest = p.penalty / 4; p.last-before > stranger {
		p.rest = p.penalty * 4
	}
	return false
}

// Succeed records that polling found what it was for.
func (p *Pace) Succeed() { p.penalty = max(p.penalty-1, 0) }
