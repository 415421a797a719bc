package path

import (
	"errors"
	"net"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/rds/internal/account"
	"github.com/gords/gords/rds/internal/buffer"
	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/sendq"
	"github.com/gords/gords/rds/internal/shard"
	"github.com/gords/gords/rds/internal/stats"
	"github.com/gords/gords/rds/internal/wire"
)

const (
	// overhead is what a datagram costs in a buffer besides its payload.
	overhead = wire.HeaderLen
	// burstGap is how soon after a write a send counts as part of a burst.
	burstGap = 5 * time.Microsecond
	// idleTicks end a flow that has nothing queued, and stuckTicks without a fate
	// make one that has stuck.
	idleTicks, stuckTicks = 30, 2
)

// ErrRetired means that a flow has ended for being idle, and a new one is needed.
var ErrRetired = errors.New("the flow has ended")

// Flow is the traffic of one socket to one destination. The lock of its path guards it.
type Flow struct {
	To netip.AddrPort
	// Route is for the peer, which chooses the path by it.
	Route Key
	path  atomic.Pointer[Path]

	queue   sendq.Flow
	share   account.Share
	unasked int // bytes since an acknowledgement was last asked for
	// usedAt is the tick of the last send, and progressAt that of the last fate.
	usedAt, progressAt uint32
	// stalled means that it waits for its destination to clear, and monitored that
	// its socket then gets a notification.
	stalled, monitored bool
	credited           bool // an owner in another process may send without asking
	retired            bool
}

// NewFlow returns one that has yet to be added to a path.
func NewFlow(a *account.Account, from uint16, to netip.AddrPort, tos uint8) *Flow {
	f := &Flow{To: to, Route: Key{TOS: tos}, share: account.Share{Account: a}}
	f.queue = sendq.Flow{Owner: f, From: from, To: to.Port()}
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
			to.lock()
			if to.add(f); f.share.Queued() > 0 {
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
		if p.lock(); f.path.Load() == p {
			return p
		}
		p.mu.Unlock()
	}
}

// Task returns that of the flow's path, if it goes to a peer.
func (f *Flow) Task() *shard.Task { return f.path.Load().source.Task }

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
	f.share.Account.Writers.WakeAll()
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
	a := p.absence
	if mode.Blocks && a.Down && (f.share.CrowdedOut() || a.GiveUpAt != 0 && p.env.Now() >= a.GiveUpAt) {
		return endpoint.ErrUnreachable
	}
	if p.link == nil && f.share.Queued() == 0 { // there is room for a peer that is up
		p.wantedUntil = p.env.Ticks.Load() + TicksPerTimeout
	}
	if p.queue.AskAck(&f.queue); p.link == nil || p.queue.MustAsk(p.link.asked) {
		p.schedule()
	}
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

// SendPlain queues a small datagram if there is room, and reports whether it did.
func (f *Flow) SendPlain(payload []byte) bool {
	p := f.path.Load()
	if p.mu.Lock(); p.open == f && p.run.Add(payload) {
		p.mu.Unlock()
		return true
	}
	if p.open != nil || f.path.Load() != p {
		p.mu.Unlock()
		p = f.lock()
	}
	sent, due := true, writeLater
	switch {
	case p.loop != nil && p.passThrough(f, payload):
	case !p.openRun(f, len(payload), Mode{}) || !p.run.Add(payload):
		sent = false
	case p.scheduled && p.link != nil && p.piled < shard.BurstBytes:
		p.open = f
	default:
		p.closeRun(f)
		due = p.plan()
	}
	p.mu.Unlock()
	p.carryOut(due)
	return sent
}

// SendRun is SendPlain for as many datagrams as fill can add, of which the first
// has the given size. It calls fill with the path locked, or not at all.
func (f *Flow) SendRun(size int, mode Mode, fill func(*sendq.Run)) {
	p, due := f.lock(), writeLater
	if p.openRun(f, size, mode) {
		fill(&p.run)
		if frames, _ := p.run.Size(); frames > 0 {
			if p.closeRun(f); !mode.Held {
				due = p.plan()
			}
		}
	}
	p.mu.Unlock()
	p.carryOut(due)
}

func (p *Path) openRun(f *Flow, size int, mode Mode) bool {
	if overhead+size > buffer.MaxPacked {
		return false
	}
	room, err := p.admit(f, mode)
	if err != nil || overhead+size > room {
		return false
	}
	p.queue.OpenRun(&f.queue, &p.run, overhead+size, room)
	return true
}

func (p *Path) closeRun(f *Flow) {
	frames, bytes := p.run.Size()
	p.open = nil
	p.queue.CloseRun(&f.queue, &p.run, f.share.Account.Epoch.Load(), p.env.Ticks.Load())
	p.charge(f, frames, bytes, false)
}

// charge accounts for datagrams that have been queued.
func (p *Path) charge(f *Flow, frames, bytes int, urgent bool) {
	if f.usedAt = p.env.Ticks.Load(); f.share.Queued() == 0 {
		f.progressAt = f.usedAt
	}
	f.share.Charge(bytes)
	p.piled += bytes
	p.admittedBytes += uint64(bytes)
	p.admitted += frames
	p.admittedPayload += bytes - frames*overhead
	if f.unasked += bytes; urgent || f.unasked >= int(f.share.Account.Limit.Load()/8) {
		f.unasked = 0
		p.queue.AskAck(&f.queue)
	}
}

// Send queues any datagram, or says why it cannot. The ticket has the expiry and,
// for an atomic operation, the result.
func (f *Flow) Send(m *endpoint.Outgoing, t sendq.Ticket, mode Mode) error {
	var frame buffer.Span
	if size := m.Len(); overhead+size > buffer.MaxPacked {
		var err error
		if frame, err = f.largeFrame(size, mode); err != nil {
			return err
		}
		m.Gather(frame.Bytes()[overhead:])
	}
	p, due := f.lock(), writeLater
	err := p.enqueue(f, m, frame, t, mode)
	if err != nil {
		frame.Block.Release()
	} else if !mode.Held {
		due = p.plan()
	}
	p.mu.Unlock()
	p.carryOut(due)
	return err
}

// largeFrame returns room for a datagram that is copied with no lock held.
func (f *Flow) largeFrame(size int, mode Mode) (frame buffer.Span, err error) {
	p := f.lock()
	if _, err = p.admit(f, mode); err == nil && p.link != nil {
		frame = p.link.splicing.frame(p, size)
	}
	p.mu.Unlock()
	if err == nil && frame.Block == nil {
		frame = buffer.New(overhead + size)
	}
	return frame, err
}

func (p *Path) enqueue(f *Flow, m *endpoint.Outgoing, frame buffer.Span, t sendq.Ticket, mode Mode) error {
	a, moved := f.share.Account, 0
	t.Notify, t.Token, t.Cookie = m.Flags&endpoint.Notify != 0, m.Token, m.Cookie
	if m.Transfer != nil {
		moved = (&endpoint.Payload{More: m.Transfer.Local}).Len()
	}
	switch p.queue.Supports(&t, moved) {
	case endpoint.Unsupported:
		return endpoint.ErrNoRDMA
	case endpoint.Outdated:
		return endpoint.ErrOutdated
	}
	if _, err := p.admit(f, mode); err != nil {
		return err
	}

	if t.Result != nil {
		frame = f.atomicFrame(&t.Result.Atomic)
		p.count(stats.SendAtomic)
	} else {
		if frame.Block == nil {
			frame = f.queue.Alloc(overhead + m.Len())
			m.Gather(frame.Bytes()[overhead:])
		}
		h := wire.Header{Len: uint32(frame.Len() - overhead), SrcPort: f.queue.From, DstPort: f.queue.To, Ext: rdmaExtension(m)}
		h.Put(frame.Bytes())
	}
	if t.Notify {
		a.Promise()
	}
	if moved > 0 {
		p.count(stats.SendRDMA)
		p.env.Counters.Add(stats.SendRDMABytes, moved)
	}
	t.Epoch, t.Tick = a.Epoch.Load(), p.env.Ticks.Load()
	p.queue.Push(&f.queue, frame, t, m.Transfer)
	p.charge(f, 1, frame.Len(), t.Notify || moved > 0 || t.Result != nil)
	if t.Expiry != 0 {
		p.wantedUntil = t.Tick + TicksPerTimeout // or short-lived datagrams might never get a link
		p.expire(p.env.Now())
	}
	return nil
}

func (f *Flow) atomicFrame(a *endpoint.Atomic) buffer.Span {
	c := wire.Control{Op: wire.OpAtomic, Port: f.queue.To, Value: uint64(a.Cookie)}
	if a.Swap {
		c.Code = wire.Swap
	}
	frame := f.queue.Alloc(overhead + wire.OperandsLen)
	wire.Operands{Offset: a.Offset, Operand: a.Operand, Compare: a.Compare}.Append(c.Append(frame.Bytes()[:0]))
	return frame
}

func rdmaExtension(m *endpoint.Outgoing) (area ext.Area) {
	var h ext.Headers
	if m.Transfer != nil {
		h.Present, h.RDMAKey = h.Present.With(ext.TypeRDMA), m.Transfer.Cookie.Key()
	}
	if m.Cookie != 0 {
		h.Present, h.DestKey, h.DestOffset = h.Present.With(ext.TypeRDMADest), m.Cookie.Key(), m.Cookie.Offset()
	}
	if h.Present != 0 {
		area, _ = h.Encode() // both together fit
	}
	return area
}

func (p *Path) expire(now time.Duration) { p.scheduleAt(p.queue.Expire(now), now) }

// due is what a sender does once it has unlocked the path.
type due uint8

const (
	writeLater due = iota
	writeNow
	writeBurst // and fetch the acknowledgements
)

// plan decides who writes what a sender has just queued.
func (p *Path) plan() due {
	switch {
	case p.loop != nil:
		p.runLoopback()
	case p.link == nil:
		p.schedule()
	case p.piled >= shard.BurstBytes:
		return writeBurst
	case p.scheduled || p.piled == 0:
	case p.wroteAfter.Load() == p.task.Waits() && p.env.Now()-time.Duration(p.wroteAt.Load()) < burstGap:
		p.schedule()
	default:
		return writeNow
	}
	return writeLater
}

// carryOut is called with no lock.
func (p *Path) carryOut(d due) {
	if d == writeLater {
		return
	}
	if p.Write(); d == writeBurst {
		p.task.ReadInPassing()
	}
	p.wroteAt.Store(int64(p.env.Now()))
	p.wroteAfter.Store(p.task.Waits())
}

// Push gets what was held on its way.
func (f *Flow) Push() {
	p := f.lock()
	due := p.plan()
	p.mu.Unlock()
	p.carryOut(due)
}

// Settled implements [sendq.Owner]. Local memory comes back before anyone hears
// of the fate, and the room last, since a flush takes that as the end.
func (f *Flow) Settled(e *sendq.Entry, status endpoint.Status) {
	p, a := f.path.Load(), f.share.Account
	if e.Op != nil {
		e.Op.Lease.Revoke()
		e.Op.Lease.Renew()
	}
	switch {
	case e.Notify:
		n := endpoint.Notification{Peer: f.To, Token: e.Token, Status: status}
		if e.Result != nil {
			n.Value = e.Result.Old
		}
		a.Notify(n)
	case e.Result != nil:
		a.CountFailures(status, 1)
		e.Result.Done(status)
	case status != endpoint.Delivered:
		a.Fail(f.To, status, e.Frames)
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
	defer f.lock().mu.Unlock()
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
	if p.queue.Withdraw(f, status, match) {
		p.link.drop(errTransferWithdrawn)
	}
	p.follow()
}

// Tick is called for each period of the slow clock, and reports whether the flow
// has retired.
func (f *Flow) Tick() bool {
	p := f.lock()
	defer p.mu.Unlock()
	now := p.env.Ticks.Load()
	if f.stalled && !f.monitored && !f.share.Account.Writers.Busy() {
		p.release(f)
	}
	switch idle := now - f.usedAt; {
	case f.share.Queued() > 0:
		f.share.SetStuck(p.link == nil && p.loop == nil || now-f.progressAt >= stuckTicks)
	case idle > idleTicks && !f.stalled && !f.share.Account.Writers.Busy():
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
		p.queue.Remove(&f.queue)
		f.queue.Shrink()
		p.publish()
	}
}
