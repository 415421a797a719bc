//go:build linux && !gords_portable

package client

import (
	"time"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
)

// grace is how long an interrupted call, or one that should not wait, still
// gives the node. A running node needs microseconds.
const grace = 250 * time.Millisecond

// request is a call with what follows it in its record, and what became of it.
type request struct {
	shm.Call
	memory  []arena.Place
	payload endpoint.Payload

	// id names the request in the ledger, or is 0.
	id uint64
	// send is the ledger's entry for an OpSend with an id.
	send send
	// loan is that of a region to register. It is nil once the record has it.
	loan *arena.Loan

	// If neither of these is set, the node has not carried the request out and never
	// will. An abandoned one is with the node, and a goroutine waits for the answer.
	answered, abandoned bool
	result              uint64
	peer                *shm.PeerAnswer // for an OpPeer
	// These say when to repeat a call that would have waited.
	topic  shm.Topic
	events uint32
}

// call has the node carry out r, and returns the node's error or why it has not answered.
func (a *attachment) call(w patience, r *request) error {
	r.answered, r.abandoned = false, false
	if err := a.calling.take(a, w); err != nil {
		return err
	}
	abandoned, err := a.prepare(w, r)
	if err == nil {
		err = a.complete(w, r)
	}
	if !abandoned && !r.abandoned {
		a.calling.give()
	}
	return err
}

// prepare has the node map the memory of r. It is called with calling, and reports
// whether a call that it abandoned has taken that over.
func (a *attachment) prepare(w patience, r *request) (abandoned bool, err error) {
	if a.down.Load() {
		return false, errDown
	}
	for i := 0; i < len(r.memory) && err == nil; i++ {
		abandoned, err = a.shareArena(w, r.memory[i].Arena)
	}
	return abandoned, err
}

// insist repeats a call for as long as the node says that it would have to wait.
func (a *attachment) insist(w patience, flags endpoint.Flags, r *request) error {
	err := a.call(w, r)
	if !endpoint.WouldWait(err) || flags&endpoint.DontWait != 0 {
		return err
	}
	if r.Op != shm.OpFlush {
		destination := a.countBlocked(r.To, 1)
		defer a.countBlocked(r.To, -1)
		if err := destination.asking.take(a, w); err != nil {
			return err
		}
		defer destination.asking.give()
	}
	for endpoint.WouldWait(err) {
		err = a.awaitEvent(w, r.topic, r.events)
		if err == nil {
			err = a.call(w, r)
		}
	}
	return err
}

func (a *attachment) countBlocked(to shm.Address, change int) *destination {
	a.port.sendMu.Lock()
	defer a.port.sendMu.Unlock()
	r := a.destinations.to(&to)
	r.blocked += change
	if r.asking == nil {
		r.asking = newTurn()
	}
	return r
}

// awaitEvent waits until the count of events on a topic is no longer the given one.
func (a *attachment) awaitEvent(w patience, what shm.Topic, events uint32) error {
	if err := a.await(w, what, func() bool { return a.shared.Events[what].Load() != events }); err != nil {
		return err
	}
	return a.port.interrupted(w)
}

// complete posts r and waits for the answer. It is called with calling, which
// passes to a goroutine if r is abandoned.
func (a *attachment) complete(w patience, r *request) error {
	a.calls++
	r.Number = a.calls
	word, stages := &a.shared.Call, r.Number<<shm.StageBits
	word.Store(stages | shm.Posted)
	for !a.post(r) {
		if err := a.awaitRoom(w, r.size()); err != nil {
			return err
		}
	}
	a.rouse()

	done := func() bool { return word.Load() == stages|shm.Answered }
	err := a.await(w, shm.TopicReply, done)
	switch {
	case err == nil || a.awaitBriefly(shm.TopicReply, done):
		r.answered = true
		return a.apply(r, &a.shared.Reply)
	case !word.CompareAndSwap(stages|shm.Posted, 0):
		r.abandoned = true
		left := &request{Call: r.Call, id: r.id, send: r.send, abandoned: true}
		a.later(func() { a.finishAbandoned(left) })
	}
	return err
}

// later leaves a call to a goroutine, since the node does not answer. It is called by a user of a.
func (a *attachment) later(call func()) {
	a.users.Add(1)
	a.overdue.Add(1)
	go func() {
		defer a.leave()
		defer a.overdue.Add(-1)
		call()
	}()
}

func (a *attachment) finishAbandoned(r *request) {
	defer a.calling.give()
	done := func() bool { return a.shared.Call.Load() == r.Number<<shm.StageBits|shm.Answered }
	if a.await(untilClose().pastClose(), shm.TopicReply, done) == nil {
		_ = a.apply(r, &a.shared.Reply) // nobody is left to hear it
	} else if r.Op == shm.OpSend {
		a.recordSend(r, nil) // it is lost with the rest
	}
}

// apply records the node's answer, and returns its error. It is called with calling.
func (a *attachment) apply(r *request, answer *shm.Reply) error {
	p, err := a.port, answer.Err()
	r.result, r.topic, r.events = answer.Value, answer.Topic%shm.Topics, answer.Events
	if p.options.Reattach {
		p.expected.note(&r.Call, err)
	}
	switch r.Op {
	case shm.OpAdmit:
		return a.useAdmission(r, answer.Permit, err)
	case shm.OpSend:
		a.recordSend(r, err)
	case shm.OpNotification:
		p.recordNotifications(answer.List())
		if endpoint.WouldWait(err) { // which comes with the last of them
			a.quietAt.Store(uint64(r.events) + 1)
		}
	case shm.OpFlush:
		for _, f := range answer.List() {
			p.ledger.reports.FailSent(f.Epoch, f.To.Unpack(p.zone()), f.Status, int(f.Value))
		}
	case shm.OpClose:
		p.ledger.fail(answer.List()...)
		a.closed = true
	case shm.OpConnect, shm.OpSet:
		if err == nil {
			p.remember(&r.Call)
		}
	case shm.OpShareArena:
		a.arenas[a.passed], a.passed = err == nil, nil
	case shm.OpRegister, shm.OpRegisterForeign:
		switch cookie := mr.Cookie(r.result); {
		case err != nil:
		case r.abandoned:
			a.unregisterLater(cookie)
		default:
			p.lender.Name(r.loan, cookie, r.Number)
			r.loan = nil
		}
	case shm.OpPeer:
		r.peer = answer.Peer()
	case shm.OpUnregister:
		p.lender.EndRegion(r.Cookie)
	}
	return err
}

func (a *attachment) awaitBriefly(what shm.Topic, ready func() bool) bool {
	return a.await(briefly(grace).pastClose(), what, ready) == nil
}

func (a *attachment) awaitRoom(w patience, body int) error {
	return a.await(w, shm.TopicRoom, func() bool {
		a.port.sendMu.Lock()
		defer a.port.sendMu.Unlock()
		return a.out.Fits(body)
	})
}

// size is that of the record's body. The datagram of an OpAdmit waits for the answer.
func (r *request) size() int {
	if r.Op == shm.OpAdmit {
		return shm.CallSize
	}
	return shm.CallSize + len(r.memory)*shm.PlaceSize + r.payload.Len()
}

// post writes r to the ring, and reports whether there was room.
func (a *attachment) post(r *request) bool {
	a.port.sendMu.Lock()
	defer a.port.sendMu.Unlock()
	body := a.out.Add(shm.KindCall, r.size())
	if body == nil {
		return false
	}
	r.Places = uint16(len(r.memory))
	if r.Op == shm.OpFlush {
		a.epoch = a.port.ledger.reports.Epoch.Load()
		r.Offset = uint64(a.epoch)
	}
	*shm.Overlay[shm.Call](body), body = r.Call, body[shm.CallSize:]
	for i, lent := range r.memory {
		shm.View[shm.Place](body)[i] = placeOf(lent)
	}
	body = body[len(r.memory)*shm.PlaceSize:]
	switch r.Op {
	case shm.OpAdmit, shm.OpSet: // nothing may pass between the node's reckoning and ours
		a.destinations.allowance = 0
	case shm.OpCheckSend:
		r.payload.Gather(body)
	case shm.OpSend:
		r.payload.Gather(body)
		a.destinations.allowance -= shm.Cost(len(body))
		a.destinations.to(&r.To).direct.Allow(shm.Permit{})
	}
	a.out.Publish()
	return true
}
