package path

import (
	"net"

	"github.com/gords/gords/internal/core/endpoint"
)

// Whether a datagram may be queued, and how a sender that may not is told when it may.

// Mode is how a send goes about it.
type Mode struct {
	// Blocks says that the sender would wait for room, and Monitor that it wants a
	// notification if the destination is congested.
	Blocks, Monitor bool
	// Prepaid admits the datagram whatever the room, as it had credit.
	Prepaid bool
	// Held leaves it to the sender to call Push.
	Held bool
}

// admit is the one way into the queue. It returns how many bytes may follow the
// next datagram, or why that may not be queued.
func (p *Path) admit(f *Flow, mode Mode) (room int, err error) {
	switch {
	case f.share.Account.Closed.Load():
		return 0, net.ErrClosed
	case f.retired:
		return 0, ErrRetired
	case p.loop != nil:
		p.lookAtPort(f.queue.To)
	}
	switch room = f.share.Room(); {
	case mode.Prepaid:
	case p.queue.HoldsBack(f.queue.To):
		p.stall(f, mode.Monitor)
		return 0, endpoint.ErrCongested
	case room <= 0:
		return 0, p.awaitRoom(f, mode)
	}
	return room, nil
}

func (p *Path) stall(f *Flow, monitor bool) {
	if f.monitored = f.monitored || monitor; !f.stalled {
		f.stalled, p.stalls = true, p.stalls+1
		p.stalled.Add(f.queue.To, f)
	}
	if p.loop != nil {
		p.listenToMap()
		return
	}
	if f.queue.Limit(); p.link == nil {
		p.schedule() // only a link can bring the news
	}
}

// resume is for a flow that has left Path.stalled.
func (p *Path) resume(f *Flow) {
	if f.stalled, p.stalls = false, p.stalls-1; f.monitored {
		f.monitored = false
		f.share.Account.NotifyCleared(f.To)
	}
	f.share.Waiters.WakeAll()
}

// release has whoever waits on f, or has credit for it, ask again.
func (p *Path) release(f *Flow) {
	if f.revokeCredit(); f.stalled {
		p.stalled.Remove(f)
		p.resume(f)
	}
}

func (f *Flow) revokeCredit() {
	if f.credited {
		f.credited = false
		f.share.Account.RevokeCredit()
	}
}

// awaitRoom returns the error of a send that has found none.
func (p *Path) awaitRoom(f *Flow, mode Mode) error {
	if p.link == nil && f.share.Queued() == 0 { // there is room for a peer that is up
		p.wantedUntil = p.env.Ticks.Load() + TicksPerTimeout
	}
	if p.queue.AskAck(&f.queue); p.link == nil || p.queue.MustAsk(p.link.asked) {
		p.schedule()
	}
	if a := p.absence; mode.Blocks && a.Down && (f.share.CrowdedOut() || a.GiveUpAt != 0 && p.env.Now() >= a.GiveUpAt) {
		return endpoint.ErrUnreachable
	}
	f.share.AwaitRoom()
	return endpoint.ErrFull
}

// Credit returns how many bytes, a datagram of the given size included, may be sent as prepaid.
func (f *Flow) Credit(size int, mode Mode) (int, error) {
	p := f.lock()
	defer p.mu.Unlock()
	room, err := p.admit(f, mode)
	if err != nil {
		return 0, err
	}
	if p.loop != nil {
		if in := p.env.Inboxes.At(f.queue.To); in != nil {
			room = min(room, in.Room())
		}
		p.listenToMap()
	}
	f.credited, f.usedAt = true, p.env.Ticks.Load()
	return max(room, overhead+size), nil
}
