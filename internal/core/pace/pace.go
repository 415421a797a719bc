// Package pace decides how long to poll for another process on this host.
//
// That process may need the very core on which we poll, so each round gives the
// core away. Where nothing comes, more and more waits go without polling. Where a
// busy stranger takes the core and keeps it, the whole process stops polling for
// a while: a sleeper that is woken gets a core sooner than one who gave it away.
package pace

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// DefaultSpin is how long a wait polls unless it is told otherwise.
	DefaultSpin = 100 * time.Microsecond
	// GoschedEvery is after how many rounds other goroutines should get a turn.
	GoschedEvery = 64

	// A yield that takes longer than stranger went to a process that does not yield back.
	stranger = 500 * time.Microsecond
	// After losing the core, polling stays off for up to maxShyness times as
	// long as it was lost, and maxRetreat at most.
	maxShyness = 64
	maxRetreat = time.Second
)

// The clock and the load are the host's, so all paces share them.
var (
	epoch = time.Now()
	crowd retreat
)

// retreat keeps polling off while the cores are contended. Races between its
// users only make it a little shorter or longer.
type retreat struct{ until, shyness atomic.Int64 }

func (r *retreat) active(now time.Duration) bool { return now < time.Duration(r.until.Load()) }

// begin records a yield that came back at now, after lost. One soon after the
// last retreat makes the next longer.
func (r *retreat) begin(now, lost time.Duration) {
	shyness := int64(1)
	if now-time.Duration(r.until.Load()) < 8*lost {
		shyness = min(4*r.shyness.Load()+1, maxShyness)
	}
	r.shyness.Store(shyness)
	r.until.Store(int64(now + min(lost*time.Duration(shyness), maxRetreat)))
}

// Pace is the polling history of one waiter. It is not safe for concurrent use.
type Pace struct {
	spin time.Duration
	busy bool

	last, end time.Duration
	backoff   Backoff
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
	return Pace{spin: spin, busy: busy}
}

// Begin starts a wait, and reports whether it should poll.
func (p *Pace) Begin() bool {
	if p.backoff.Rest() {
		return false
	}
	p.last = time.Since(epoch)
	p.end = p.last + p.spin
	return p.busy || p.spin > 0 && !crowd.active(p.last)
}

// Yield ends a round that found nothing, and reports whether to make another.
func (p *Pace) Yield() bool {
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
	if p.busy {
		return true
	}
	before := p.last
	p.last = time.Since(epoch)
	switch lost := p.last - before; {
	case lost > stranger:
		crowd.begin(p.last, lost)
	case p.last < p.end:
		return true
	default:
		p.backoff.Fail()
	}
	return false
}

// Succeed records that polling found what it was for.
func (p *Pace) Succeed() { p.backoff.ease() }
