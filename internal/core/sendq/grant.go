package sendq

import (
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
)

// The sender's side of grants. Package inbox has the receiver's.

// maxRequest is how much a flow asks for at once, unless one datagram is more.
const maxRequest = 256 << 10

type grant struct {
	// limited lasts from the congestion of the destination until it says so.
	limited bool
	// asking means that a request is unanswered, and holding that the answer has
	// yet to be given back.
	asking, holding bool
	granted         int
	// postponed means that operations wait until a request has been answered.
	postponed bool
}

// Limit makes f ask for room from now on, as its destination has been congested.
func (f *Flow) Limit() { f.limited = true }

// AwaitingGrants returns how many flows do.
func (q *Queue) AwaitingGrants() int { return len(q.asking) }

// hasGrant reports whether e may leave.
func (q *Queue) hasGrant(e *Entry) bool {
	f := e.flow
	f.limited = q.rules.Grants && (f.limited || q.Congestion.Congested(f.To))
	return !f.limited || !e.queues() || f.granted >= e.Len()
}

// spendGrant is hasGrant for an entry that then leaves.
func (q *Queue) spendGrant(e *Entry) bool {
	if !q.hasGrant(e) {
		return false
	}
	if e.flow.limited && e.queues() {
		e.flow.granted -= e.Len()
	}
	return true
}

// queues reports whether e is bound for the destination's queue.
func (e *Entry) queues() bool { return e.Result == nil && (e.Op == nil || !e.Op.Silent) }

// request asks for room for the next datagrams of f, unless it has.
func (q *Queue) request(f *Flow, it *Item) int {
	if f.asking {
		return 0
	}
	// A port's last owner may still be sending, and a grant names only ports.
	if q.asking[wire.MakePorts(f.From, f.To)] != nil {
		q.block(f)
		return 0
	}
	size := 0
	for e := f.next; e != nil && (size == 0 || size+e.Len() <= maxRequest); e = e.next {
		size, e.sealed = size+e.Len(), true
	}
	if q.asking == nil {
		q.asking = map[wire.Ports]*Flow{}
	}
	q.asking[wire.MakePorts(f.From, f.To)] = f
	q.counters.Inc(stats.SendGrantRequested)
	f.grant = grant{limited: true, asking: true}
	it.Control = wire.Control{Op: wire.OpRequest, Port: f.To, Value: uint64(f.From), Length: size}
	return wire.HeaderLen
}

// awaitOwner asks to be told when the owner of the destination takes operations again.
func (q *Queue) awaitOwner(f *Flow, it *Item) int {
	cost := q.request(f, it)
	if cost > 0 {
		it.Control.Code = wire.AwaitOwner
	}
	f.postponed = true
	return cost
}

func (q *Queue) returnGrant(f *Flow, it *Item) int {
	if !f.holding {
		return 0
	}
	f.holding, f.granted = false, 0
	it.Control = wire.Control{Op: wire.OpRequest, Port: f.To, Value: uint64(f.From)}
	return wire.HeaderLen
}

// Grant takes the answer to a request.
func (q *Queue) Grant(c wire.Control) {
	if f := q.asking[wire.MakePorts(uint16(c.Value), c.Port)]; f != nil {
		q.forgetGrant(f)
		limited := c.Code != wire.Unlimited
		f.grant = grant{limited: limited, holding: limited, granted: c.Length}
		q.activate(f)
	}
}

func (q *Queue) forgetGrant(f *Flow) {
	if f.asking {
		delete(q.asking, wire.MakePorts(f.From, f.To))
		q.unblock()
	}
	f.grant = grant{limited: f.limited}
}
