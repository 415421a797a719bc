package path

import (
	"net"
	"time"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/internal/core/endpoint"
)

// Whether a datagram may be queued, and how a sender that may not is told when it may.

// waiting is the senders that wait for a path, and what they are told.
type waiting struct {
	stalled cong.Waiters[*Flow] // those that wait for a port to clear
	stalls  int
	resumes uint32
	// reported means that the peer has been told that something waits for a link.
	reported    bool
	wantedUntil uint32 // the tick until which a sender needs one to have room
	absence     Absence
	gaveUpAt    time.Duration // when senders were last woken for that
	// abandoned is the fate of all that is sent once no other link will come, and else 0.
	abandoned endpoint.Status
}

// Mode is how a send goes about it.
type Mode struct {
	// Blocks says that the sender would wait for room, and Monitor that it wants a
	// notification if the destination is congested.
	Blocks, Monitor bool
	// Prepaid admits the datagram whatever the room, as it had an allowance.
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
	room = f.share.Room()
	switch {
	case mode.Prepaid || p.waiting.abandoned != 0:
	case p.queue.HoldsBack(f.queue.To):
		p.stall(f, mode.Monitor)
		return 0, endpoint.ErrCongested
	case room <= 0:
		return 0, p.awaitRoom(f, mode)
	}
	return room, nil
}

func (p *Path) stall(f *Flow, monitor bool) {
	f.monitored = f.monitored || monitor
	if !f.stalled {
		f.stalled, p.waiting.stalls = true, p.waiting.stalls+1
		p.waiting.stalled.Add(f.queue.To, f)
	}
	if p.loop != nil {
		p.listenToMap()
		return
	}
	f.queue.Limit()
	if p.link == nil {
		p.schedule() // only a link can bring the news
	}
}

// resume is for a flow that has left Path.stalled.
func (p *Path) resume(f *Flow) {
	f.stalled, p.waiting.stalls = false, p.waiting.stalls-1
	if f.monitored {
		f.monitored = false
		f.share.Account.NotifyCleared(f.To)
	}
	f.share.Waiters.WakeAll()
}

// release has whoever waits on f, or has an allowance for it, ask again.
func (p *Path) release(f *Flow) {
	f.revokeAllowance()
	if f.stalled {
		p.waiting.stalled.Remove(f)
		p.resume(f)
	}
}

func (f *Flow) revokeAllowance() {
	if f.hasAllowance {
		f.hasAllowance = false
		f.share.Account.RevokeAllowance()
	}
}

// awaitRoom returns the error of a send that has found none.
func (p *Path) awaitRoom(f *Flow, mode Mode) error {
	if p.link == nil && f.share.Queued() == 0 { // there is room for a peer that is up
		p.waiting.wantedUntil = p.env.Ticks.Load() + TicksPerTimeout
	}
	p.queue.AskAck(&f.queue)
	if p.link == nil || p.link.shared.MustAsk() {
		p.schedule()
	}
	if a := p.waiting.absence; mode.Blocks && a.Down && (f.share.CrowdedOut() || a.GiveUpAt != 0 && p.env.Now() >= a.GiveUpAt) {
		return endpoint.ErrUnreachable
	}
	f.share.AwaitRoom()
	return endpoint.ErrFull
}

// Allowance returns how many bytes, a datagram of the given size included, may be sent as prepaid.
func (f *Flow) Allowance(size int, mode Mode) (int, error) {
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
	f.hasAllowance, f.usedAt = true, p.env.Ticks.Load()
	return max(room, overhead+size), nil
}

// Absence is what is known of a peer that is down. The zero value is for one that is not.
type Absence struct {
	Down bool
	// Gone means that it has stopped or refuses links, and is not merely silent.
	Gone bool
	// GiveUpAt, unless it is 0, is when senders stop waiting for room.
	GiveUpAt time.Duration
}

// SetAbsence is for when the peer is found to be down, or up again.
func (p *Path) SetAbsence(a Absence) {
	p.lock()
	defer p.mu.Unlock()
	p.waiting.absence = a
	p.scheduleAt(a.GiveUpAt, p.env.Now())
	for _, queued := range p.queue.Flows() {
		f := flowOf(queued)
		oldest := queued.Oldest()
		if a.Down && (f.share.Excessive() || oldest != nil && oldest.Batch != nil) { // a batch has its flow to itself
			p.withdraw(queued, endpoint.Unreachable, everything)
		}
		f.share.Waiters.WakeAll()
	}
}

// PeerIsDown reports whether the flow's peer has been found to be.
func (f *Flow) PeerIsDown() bool {
	p := f.lock()
	defer p.mu.Unlock()
	return p.waiting.absence.Down
}

// watchAbsence wakes the senders when it is time for them to give up.
func (p *Path) watchAbsence(now time.Duration) {
	w := &p.waiting
	if w.absence.GiveUpAt > now {
		p.scheduleAt(w.absence.GiveUpAt, now)
	} else if w.absence.GiveUpAt > w.gaveUpAt {
		w.gaveUpAt = now
		for _, queued := range p.queue.Flows() {
			f := flowOf(queued)
			f.share.Waiters.WakeAll()
		}
	}
}

// FailAll gives all that is queued a fate.
func (p *Path) FailAll(status endpoint.Status) {
	p.lock()
	defer p.mu.Unlock()
	p.failAll(status)
}

func (p *Path) failAll(status endpoint.Status) {
	for _, queued := range p.queue.Flows() {
		p.withdraw(queued, status, everything)
		p.release(flowOf(queued))
	}
}

// Abandon is for a path that will get no other link. What it holds fails, and so does all
// that it is sent later: a server's sends do not return errors because a client has left.
func (p *Path) Abandon(fate endpoint.Status) {
	p.lock()
	defer p.mu.Unlock()
	p.waiting.abandoned = fate
	p.failAll(fate)
}
