package transport

import "time"

// Poller tells which of a node's links have work. It is level-triggered, and
// safe for concurrent use, except that one goroutine at a time calls each of
// Poll, Wait, Nap and AwaitAlarm.
type Poller interface {
	// Watch sets what a link is watched for, given what it was before.
	Watch(link Link, id int32, before, now Interest) error
	// Poll appends the ids of some ready links to ids, without blocking.
	Poll(ids []int32) []int32
	// Wait is Poll, but parks the goroutine until a link is ready or Interrupt
	// is called. After parking it may leave it to Poll to say which link.
	// While the poller is not armed, links may fail to end it.
	Wait(ids []int32) []int32
	// Interrupt ends the current call of Wait, or else the next.
	Interrupt()
	// Arm says whether ready links should wake Wait. Disarming spares idle
	// threads a wake-up for each packet while a goroutine polls in a loop.
	Arm(on bool)
	// Mute is for a disarmed poller whose only link is being read in a loop. It spares
	// each packet the poller's work, until the next Watch, Poll or Arm.
	Mute()
	// Nap parks the goroutine, with a finer resolution than time.Sleep.
	Nap(d time.Duration)
	// SetAlarm has AwaitAlarm return after d, and not at any time set before.
	// Unlike resetting a time.Timer, putting it off wakes no thread.
	SetAlarm(d time.Duration)
	AwaitAlarm()
	Close()
}

// Interest is the set of events that a link is watched for.
type Interest uint8

// The events.
const (
	Readable Interest = 1 << iota
	Writable
)

// Signaller is a link that has no descriptor. On other systems than Linux, all are.
type Signaller interface {
	// Ready returns the events that hold now.
	Ready() Interest
	// OnReady has signal called, with no lock held, whenever one may have begun to
	// hold. It replaces the function that was given before.
	OnReady(signal func())
}
