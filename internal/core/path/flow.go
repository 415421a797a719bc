package path

import (
	"errors"
	"net/netip"
	"sync/atomic"

	"github.com/gords/gords/internal/core/account"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/sendq"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/wait"
	"github.com/gords/gords/internal/core/wire"
)

const (
	// overhead is what a datagram costs in a buffer besides its payload.
	overhead = wire.HeaderLen
	// idleTicks end a flow that has nothing queued, and stuckTicks without a fate
	// make one that has stuck.
	idleTicks, stuckTicks = 30, 2
)

// ErrRetired means that a flow has ended for being idle, and a new one is needed.
var ErrRetired = errors.New("the flow has ended")

// Flow is the traffic of one socket to one destination. The lock of its path guards it.
type Flow struct {
	To address.Socket
	// Local is invalid, unless the socket is bound to one address of a wildcard.
	Local netip.Addr
	// Assigned is the key that the peer has dealt it, and chooses its path by.
	Assigned Key
	path     atomic.Pointer[Path]
	// skipTicks makes a flow to a peer that is down cheap. Only Tick uses it.
	skipTicks int

	queue   sendq.Flow
	share   account.Share
	unasked int // bytes since an acknowledgement was last asked for
	// usedAt is the tick of the last send, and progressAt that of the last fate.
	usedAt, progressAt uint32
	// stalled means that it waits for its destination to clear, and monitored that
	// its socket then gets a notification.
	stalled, monitored bool
	hasAllowance       bool // an owner in another process may send without asking
	retired            bool
}

// NewFlow returns one that has yet to be added to a path.
func NewFlow(a *account.Account, from uint16, to address.Socket, tos uint8) *Flow {
	f := &Flow{To: to, Assigned: Key{TOS: tos}, share: account.Share{Account: a}}
	f.queue = sendq.Flow{Owner: f, From: from, To: to.Port}
	return f
}

func flowOf(queued *sendq.Flow) *Flow {
	f, _ := queued.Owner.(*Flow) // there is no other kind
	return f
}

// Add makes p the path of a new flow.
func (p *Path) Add(f *Flow) {
	p.lock()
	defer p.mu.Unlock()
	f.usedAt = p.env.Ticks.Load()
	p.add(f)
}

func (p *Path) add(f *Flow) {
	p.queue.Add(&f.queue)
	f.share.SetStuck(p.link == nil && p.loop == nil)
	f.path.Store(p)
}

// Reroute moves each flow that has nothing in flight to the path that choose
// returns. The caller serialises the calls for all paths of
// the peer, which is what allows two of their locks to be held.
func (p *Path) Reroute(choose func(*Flow) *Path) {
	p.lock()
	defer p.mu.Unlock()
	for i := len(p.queue.Flows()) - 1; i >= 0; i-- {
		f := flowOf(p.queue.Flows()[i])
		if to := choose(f); to != p && p.queue.Movable(&f.queue) {
			p.release(f)
			p.queue.Remove(&f.queue)
			p.publish() // snapshots may pass over a path that has no flows
			to.lock()
			to.add(f)
			if f.share.Queued() > 0 {
				to.queue.AskAck(&f.queue)
				to.schedule()
				to.expire(p.env.Now())
			}
			to.mu.Unlock()
		}
	}
}

// lock returns the flow's path, locked. It is called with no lock.
func (f *Flow) lock() *Path {
	for {
		p := f.path.Load()
		p.lock()
		if f.path.Load() == p {
			return p
		}
		p.mu.Unlock()
	}
}

// Task returns that of the flow's path, if it goes to a peer.
func (f *Flow) Task() *shard.Task { return f.path.Load().source.Task }

// Ticket is for a call that may have to wait for room in the flow, or for its fates.
func (f *Flow) Ticket() wait.Ticket { return f.share.Waiters.Ticket() }

// Settled implements [sendq.Owner]. Lent memory comes back before anyone hears
// of the fate, and the room last, since a flush takes that as the end.
func (f *Flow) Settled(e *sendq.Entry, status endpoint.Status) {
	p, a := f.path.Load(), f.share.Account
	if e.Lease != nil {
		e.Lease.Revoke()
		e.Lease.Renew()
	}
	if e.Loan != nil {
		e.Loan.End()
	}
	if status == endpoint.Refused {
		a.Counters.Refused.NoteRemote(f.To, e.Frames)
	}
	switch {
	case e.Notify:
		n := endpoint.Notification{Peer: f.To, Token: e.Token, Status: status}
		if e.Result != nil {
			n.Value = e.Result.Old
		}
		a.Notify(n)
	case e.Batch != nil:
		e.Batch.Done(status)
	case e.Result != nil:
		a.CountFailures(status, 1)
		e.Result.Done(status)
	case status != endpoint.Delivered:
		a.FailSent(e.Epoch, f.To, status, e.Frames)
	}
	if status == endpoint.Delivered && (p.link != nil || p.loop != nil) {
		f.progressAt = p.env.Ticks.Load()
		f.share.SetStuck(false)
	}
	f.share.Refund(e.Len())
}

func (p *Path) setStuck(stuck bool) {
	for _, queued := range p.queue.Flows() {
		f := flowOf(queued)
		f.progressAt = p.env.Ticks.Load()
		f.share.SetStuck(stuck)
	}
}

// AskAck has all that the flow holds acknowledged as soon as can be, and reports
// whether it holds anything.
func (f *Flow) AskAck() bool {
	p := f.lock()
	p.queue.AskAck(&f.queue)
	busy := f.share.Queued() > 0
	write := busy && p.link != nil
	p.mu.Unlock()
	if write {
		p.Write()
	}
	return busy
}

// Flushed reports whether all that was queued before an epoch has its fate.
func (f *Flow) Flushed(epoch uint32) bool {
	p := f.lock()
	defer p.mu.Unlock()
	oldest := f.queue.Oldest()
	return oldest == nil || int32(oldest.Epoch-epoch) >= 0
}

func everything(*sendq.Entry) bool { return true }

// Withdraw fails all that the flow holds or, unless that is nil, one atomic
// operation. What a device is at work on gets its fate when the link has closed.
func (f *Flow) Withdraw(status endpoint.Status, only *sendq.Result) {
	p := f.lock()
	defer p.mu.Unlock()
	p.withdraw(&f.queue, status, func(e *sendq.Entry) bool { return only == nil || e.Result == only })
	if only == nil && !f.monitored {
		p.release(f)
	}
}

func (p *Path) withdraw(f *sendq.Flow, status endpoint.Status, match func(*sendq.Entry) bool) {
	deviceBusy := p.queue.Withdraw(f, status, match)
	if deviceBusy {
		p.link.drop(errTransferWithdrawn)
	}
	p.follow()
}

// Tick is called for each period of the slow clock, and reports whether the flow
// has retired.
func (f *Flow) Tick() bool {
	if f.skipTicks > 0 {
		f.skipTicks--
		return false
	}
	p := f.lock()
	defer p.mu.Unlock()
	now := p.env.Ticks.Load()
	if f.stalled && !f.monitored && !f.share.Waiters.Busy() {
		p.release(f)
	}
	switch idle := now - f.usedAt; {
	case f.share.Queued() > 0 && p.waiting.absence.Down && p.link == nil && !f.stalled:
		f.skipTicks = TicksPerTimeout - 1
	case f.share.Queued() > 0:
		f.share.SetStuck(p.link == nil && p.loop == nil || now-f.progressAt >= stuckTicks)
	case p.hasOutlived(idle) && !f.stalled && !f.share.Waiters.Busy():
		p.retire(f)
	case idle > 1:
		f.queue.Shrink()
	}
	return f.retired
}

// Retire ends a flow that holds nothing.
func (f *Flow) Retire() {
	p := f.lock()
	defer p.mu.Unlock()
	p.retire(f)
}

func (p *Path) retire(f *Flow) {
	if !f.retired {
		f.retired, f.monitored = true, false
		p.release(f)
		f.share.Close()
		p.queue.Remove(&f.queue)
		f.queue.Shrink()
		p.publish()
	}
}

// hasOutlived reports whether a flow that has been idle for so many ticks is to end.
func (p *Path) hasOutlived(idle uint32) bool {
	switch p.waiting.abandoned {
	case 0:
		return idle > idleTicks
	case endpoint.ClientGone: // a new flow would fare no better
		return idle > 1
	}
	return true
}
