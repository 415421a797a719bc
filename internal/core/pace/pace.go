// Package pace decides which waits poll before they sleep, and for how long. Where
// polling finds nothing, more and more waits go without it.
//
// A wait for another process on this host may occupy the very core that this
// process needs, so each round gives the core away. Where a busy stranger takes the
// core and keeps it, all such waits stop polling for a while: a sleeper that is
// woken gets a core sooner than one who gave it away.
package pace

import (
	"cmp"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/gords/gords/internal/sys"
)

const (
	// DefaultSpin is how long a wait polls unless it is told otherwise.
	DefaultSpin = 100 * time.Microsecond
	// GoschedEvery is after how many rounds other goroutines should get a turn.
	GoschedEvery = 64

	// soleTurn is for how long waits may poll in a row on a program's only P. Go
	// looks at the program's other descriptors only when that P is idle.
	soleTurn = 60 * time.Microsecond
	// Waits poll, whatever the latest spins found, while this share of them is brief.
	oftenBrief = 1.0 / 3
	// A wait shorter than firstLook found its event without polling or sleeping.
	firstLook = 5 * time.Microsecond
	// A process that uses up a CPU quota is stopped for tens of milliseconds. So with one
	// below smallQuota, a spin is frugal: one that pays costs no more than a sleep.
	smallQuota, frugalSpin = 2, 60 * time.Microsecond
	// maxPenalty is four times the most waits that rest after one vain spin.
	maxPenalty = 256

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
//
// A wait for links reads the clock anyway, and calls Grant, GiveWay after each round,
// and then Found or Failed. With or without polling, it ends with Waited.
// One for another process calls Begin, Yield after each round, and Succeed.
type Pace struct {
	Limit  time.Duration // of one spin; 0 means never
	SoleP  bool
	Frugal bool // because of a small quota
	busy   bool

	rest, penalty int           // how many waits are to go without polling, now and after a failure
	brief         float32       // the share of recent waits that were short enough for polling to pay
	turnEnd       time.Duration // of the current soleTurn, or 0
	last, end     time.Duration // of the rounds since Begin
}

// New returns a pace for waits for another process, which poll for spin at most, or
// for ever if busy is set. A spin of zero is the default, and a negative one means never.
func New(spin time.Duration, busy bool) Pace {
	if spin < 0 || runtime.GOMAXPROCS(0) == 1 {
		return Pace{busy: busy}
	}
	return within(sys.CPUQuota(), Pace{Limit: cmp.Or(spin, DefaultSpin), busy: busy})
}

// ForLinks returns one for spins of at most limit. A negative limit means never.
func ForLinks(limit time.Duration, cpus, procs int, quota float64) Pace {
	switch {
	case limit < 0 || cpus == 1:
		return Pace{}
	case procs == 1:
		return within(quota, Pace{Limit: min(limit, soleTurn), SoleP: true})
	}
	return within(quota, Pace{Limit: limit})
}

func within(quota float64, p Pace) Pace {
	if quota < smallQuota {
		p.Limit, p.Frugal = min(p.Limit, frugalSpin), true
	}
	return p
}

// Grant reports whether a wait that begins now should poll.
func (p *Pace) Grant(now time.Duration) bool {
	switch {
	case p.Limit == 0:
		return false
	case p.rest > 0 && (p.brief < oftenBrief || p.Frugal):
		p.rest--
		return false
	case p.SoleP && p.turnEnd == 0:
		p.turnEnd = now + soleTurn
	case p.SoleP && now > p.turnEnd:
		p.turnEnd = 0
		return false
	}
	return true
}

// Found records a spin that found what it was for, after idling for so long. It has
// paid only if that was well within the limit: waits that tend to end near it cost
// several times what sleeping does.
func (p *Pace) Found(idle time.Duration) {
	if idle > p.Limit/2 && !p.SoleP {
		p.Failed()
	} else {
		p.penalty /= 2
	}
}

// Waited records how long a wait took, whether it polled or not. Where requests come
// at random, that tells much better than the latest few spins do whether polling pays.
func (p *Pace) Waited(d time.Duration) {
	const memory = 16
	if d < firstLook {
		return
	}
	p.brief -= p.brief / memory
	if d <= p.Limit/2 {
		p.brief += 1.0 / memory
	}
}

// Failed records one that did not.
func (p *Pace) Failed() {
	p.penalty = min(2*p.penalty+1, maxPenalty)
	p.rest, p.turnEnd = p.penalty/4, 0
}

// Begin starts a wait, and reports whether it should poll.
func (p *Pace) Begin() bool {
	p.last = time.Since(epoch)
	p.end = p.last + p.Limit
	return p.busy || p.Grant(p.last) && !crowd.active(p.last)
}

// Yield ends a round that found nothing, and reports whether to make another.
func (p *Pace) Yield() bool {
	sys.Yield()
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
		p.Failed()
	}
	return false
}

// GiveWay ends a round of a wait for links that has idled for so long, and reports
// whether to make another. The thread that it waits for may be queued on this very
// core. But a busy stranger would keep the core, so beside one the wait keeps it, briefly.
func (p *Pace) GiveWay(idle time.Duration) bool {
	before := time.Since(epoch)
	if crowd.active(before) {
		return idle <= p.Limit/4
	}
	if idle > p.Limit {
		return false
	}
	sys.Yield()
	if now := time.Since(epoch); now-before > stranger {
		crowd.begin(now, now-before)
	}
	return true
}

// Succeed records that those rounds found what they were for, which takes back much less than a failure.
func (p *Pace) Succeed() { p.penalty = max(p.penalty-1, 0) }
