package engine

import (
	"context"
	"time"

	"github.com/gords/gords/rds/internal/sequence"
)

// Who reads the links.
//
// A blocked call first spins: it polls in a loop for a short while. Then it
// takes the seat, the right to sleep in the poller and read what wakes it. If
// the seat is taken it sleeps on a channel, and whoever reads wakes it.
//
// A call that has what it came for must leave the links covered. If other calls
// sleep, the reader goroutine gets the seat at once. If none do, the caller is
// likely to be back in microseconds, and a hand-off would cost more than the
// whole exchange. So only a timer runs, and seats the reader if nobody has read
// for a whole standby period.

const (
	standby = time.Millisecond
	// readSize is how much one read may bring in.
	readSize = 256 << 10
)

type reading struct {
	// polling is held across one step, during which mu is released. It guards
	// buffer and polled.
	polling bool
	buffer  []byte
	polled  []int32
	// ready lists the links to read in this round, and again those that have
	// more than the poller may know of.
	ready, again sequence.Ring[*link]
	latest       *link // the last one that had data
	rounds       uint

	spinning bool
	spins    spinBudget

	seat       *waiter
	seatAsleep bool
	roused     bool    // the poller woke the seat without naming a link
	awaited    []int32 // guarded by seat
	armed      bool
	reader     waiter // stands for the reader goroutine in seat
	readerKick chan struct{}

	standingBy  bool
	standbyFrom time.Duration
	parked      int
	// These only count, so that a change shows activity.
	waits, wakeups, receives, steps, stepsSeen uint
}

func (n *Node) initReading(spins spinBudget) {
	n.spins = spins
	n.readerKick = make(chan struct{}, 1)
}

// markReady has l read without word from the poller.
func (n *Node) markReady(l *link) {
	if !l.listed {
		l.listed = true
		*n.again.Push() = l
	}
}

func (n *Node) hasReady() bool { return n.ready.Len()+n.again.Len() > 0 }

func (n *Node) list(ids []int32) {
	for _, id := range ids {
		if l := n.links[id]; l != nil {
			l.signalled = true
			if !l.listed {
				l.listed = true
				*n.ready.Push() = l
			}
		}
	}
	for ; n.again.Len() > 0; n.again.Pop() {
		*n.ready.Push() = *n.again.At(0)
	}
}

// step reads from at most one link, and reports whether there was anything to
// do. The caller has seen that nobody else is polling. It unlocks.
func (n *Node) step() bool {
	n.polling = true
	n.steps++
	var l *link
	if n.ready.Len() == 0 {
		// Guessing the link saves a system call when the guess is right.
		n.rounds++
		if l = n.latest; l == nil || l.paused || l.full || n.again.Len() > 0 || len(n.links) > 1 && (n.rounds%2 == 0 || !n.spinning) {
			l = nil
			n.unlock()
			n.polled = n.poller.Poll(n.polled[:0])
			n.mu.Lock()
			n.list(n.polled)
		}
	}
	listed := l == nil && n.ready.Len() > 0
	if listed {
		l = *n.ready.At(0)
		n.ready.Pop()
		l.listed = false
	}
	progress := l != nil && !l.closed && l.serve()
	n.polling = false
	return progress || listed
}

// pollOnce does the work that is due, until done reports true, for a call that
// must not wait. It unlocks.
func (n *Node) pollOnce(done func() bool) {
	const maxSteps = 16
	n.flushDirty()
	// Two idle steps, because one may have been a wrong guess beside a spinner.
	for i, idle := 0, 0; i < maxSteps && idle < min(2, len(n.links)) && !n.polling && !done(); i++ {
		if !n.step() {
			idle++
		}
		n.flushDirty()
	}
	n.cover()
}

// readInPassing has a sender that is in a long burst fetch its acknowledgements,
// each of which would otherwise wake a thread. It unlocks.
func (n *Node) readInPassing() {
	const maxSteps = 4
	if n.parked > 0 || n.spinning || n.polling || n.closed {
		return
	}
	n.arm(false)
	for i := 0; i < maxSteps && !n.closed && n.step(); i++ {
	}
	n.cover()
	n.putOffStandby()
}

func (n *Node) arm(on bool) {
	if n.armed != on && !n.closed {
		n.armed = on
		n.poller.Arm(on)
	}
}

// sit reads the links, and sleeps in the poller, until w is woken or another
// goroutine starts to poll. It unlocks.
func (n *Node) sit(ctx context.Context, q *waitQueue, w *waiter) {
	n.seat = w
	n.watch(ctx, q)
	for !w.woken && ctx.Err() == nil && n.keepSeat() {
		n.watchLinks()
	}
	n.seat = nil
}

func (n *Node) keepSeat() bool { return !n.spinning && !n.polling && !n.closed }

// watchLinks is one turn in the seat: a step, which it reports, or a sleep. It unlocks.
func (n *Node) watchLinks() (stepped bool) {
	if n.hasReady() || n.roused {
		n.roused = false
		n.step()
		n.flushDirty()
		return true
	}
	n.arm(true)
	n.seatAsleep = true
	n.unlock()
	n.awaited = n.poller.Wait(n.awaited[:0])
	n.mu.Lock()
	n.seatAsleep = false
	n.list(n.awaited)
	n.roused = len(n.awaited) == 0
	return false
}

// runReader is the reader goroutine. It gives up the seat as soon as the
// program shows up to receive, and no other call needs the links watched.
func (n *Node) runReader() {
	for range n.readerKick {
		n.mu.Lock()
		if n.seat == &n.reader {
			for n.keepSeat() {
				activity := n.wakeups + n.receives
				if n.watchLinks() && n.parked == 0 && n.wakeups+n.receives != activity {
					break
				}
			}
			n.seat = nil
			n.cover()
		}
		closed := n.closed
		n.unlock()
		if closed {
			return
		}
	}
}

// cover sees to it that the links will be read.
func (n *Node) cover() {
	switch {
	case n.spinning || n.polling || n.closed: // that goroutine calls cover later
	case n.parked > 0:
		n.attend()
	default:
		n.standBy()
	}
}

// attend has the links read from now on.
func (n *Node) attend() {
	n.arm(true)
	if n.seat == nil {
		n.seat = &n.reader
		kick(n.readerKick)
	} else if n.seatAsleep && n.hasReady() {
		n.poller.Interrupt()
	}
}

func (n *Node) standBy() {
	if n.standingBy || n.closed {
		return
	}
	n.standingBy, n.stepsSeen, n.standbyFrom = true, n.steps, n.now()
	n.poller.SetAlarm(standby)
}

// runStandby is the goroutine that the standby timer wakes.
func (n *Node) runStandby() {
	for closed := false; !closed; {
		n.poller.AwaitAlarm()
		n.mu.Lock()
		if n.standingBy && !n.closed {
			n.endStandby()
		}
		closed = n.closed
		n.unlock()
	}
}

// putOffStandby does the timer's work early, for a call that has time to spare.
// A timer that fires wakes threads, which take a core from a spinning program.
func (n *Node) putOffStandby() {
	if n.standingBy && n.now()-n.standbyFrom > standby*3/4 {
		n.standingBy = false
		n.standBy()
		n.payAcks()
	}
}

func (n *Node) endStandby() {
	n.standingBy = false
	switch {
	case n.spinning || n.polling:
	case n.steps != n.stepsSeen && (!n.seatAsleep || !n.armed || n.hasReady()):
		n.standBy()
	default:
		n.attend()
	}
	n.payAcks()
	n.flushDirty()
}
