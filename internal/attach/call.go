package attach

import (
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
)

// grace is how long an interrupted call, or one that should not wait, still
// gives the node. A running node needs microseconds.
const grace = 250 * time.Millisecond

// request is a call with what follows it in its record, and what became of it.
type request struct {
	call
	memory  []arena.Place
	payload endpoint.Payload

	// id names the request in the ledger, or is 0.
	id uint64
	// send is the ledger's entry for an opSend with an id.
	send send
	// loan is that of a region to register. It is nil once the record has it.
	loan *arena.Loan

	// If neither of these is set, the node has not carried the request out and never
	// will. An abandoned one is with the node, and a goroutine waits for the answer.
	answered, abandoned bool
	result              uint64
	// These say when to repeat a call that would have waited.
	topic  topic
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
	if !wouldWait(err) || flags&endpoint.DontWait != 0 {
		return err
	}
	if r.op != opFlush {
		route := a.countBlocked(r.to, 1)
		defer a.countBlocked(r.to, -1)
		if err := route.asking.take(a, w); err != nil {
			return err
		}
		defer route.asking.give()
	}
	for wouldWait(err) {
		err = a.awaitEvent(w, r.topic, r.events)
		if err == nil {
			err = a.call(w, r)
		}
	}
	return err
}

func (a *attachment) countBlocked(to address, change int) *route {
	a.port.sendMu.Lock()
	defer a.port.sendMu.Unlock()
	r := a.routes.to(&to)
	r.blocked += change
	if r.asking == nil {
		r.asking = newTurn()
	}
	return r
}

// awaitEvent waits until the count of events on a topic is no longer the given one.
func (a *attachment) awaitEvent(w patience, what topic, events uint32) error {
	if err := a.await(w, what, func() bool { return a.shared.events[what].Load() != events }); err != nil {
		return err
	}
	return a.port.interrupted(w)
}

func wouldWait(err error) bool {
	//nolint:errorlint // the node gives these bare
	return err == error(endpoint.ErrFull) || err == error(endpoint.ErrCongested) || err == error(endpoint.ErrEmpty)
}

// complete posts r and waits for the answer. It is called with calling, which
// passes to a goroutine if r is abandoned.
func (a *attachment) complete(w patience, r *request) error {
	a.calls++
	r.number = a.calls
	word, stages := &a.shared.call, r.number<<stageBits
	word.Store(stages | posted)
	for !a.post(r) {
		if err := a.awaitRoom(w, r.size()); err != nil {
			return err
		}
	}
	a.rouse()

	done := func() bool { return word.Load() == stages|answered }
	err := a.await(w, awaitReply, done)
	switch {
	case err == nil || a.awaitBriefly(awaitReply, done):
		r.answered = true
		return a.apply(r, &a.shared.reply)
	case !word.CompareAndSwap(stages|posted, 0):
		r.abandoned = true
		left := &request{call: r.call, id: r.id, send: r.send, abandoned: true}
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
	done := func() bool { return a.shared.call.Load() == r.number<<stageBits|answered }
	if a.await(untilClose().pastClose(), awaitReply, done) == nil {
		_ = a.apply(r, &a.shared.reply) // nobody is left to hear it
	} else if r.op == opSend {
		a.recordSend(r, nil) // it is lost with the rest
	}
}

// apply records the node's answer, and returns its error. It is called with calling.
func (a *attachment) apply(r *request, answer *reply) error {
	p, err := a.port, answer.err()
	r.result, r.topic, r.events = answer.value, answer.topic%topics, answer.events
	if p.options.Reattach {
		p.expected.note(&r.call, err)
	}
	switch r.op {
	case opAdmit:
		return a.useAdmission(r, answer.permit, err)
	case opSend:
		a.recordSend(r, err)
	case opNotification:
		p.recordNotifications(answer.list())
		if wouldWait(err) { // which comes with the last of them
			a.quietAt.Store(uint64(r.events) + 1)
		}
	case opFlush:
		for _, f := range answer.list() {
			p.ledger.reports.FailSent(f.epoch, f.to.unpack(p.zone()), f.status, int(f.value))
		}
	case opClose:
		p.ledger.fail(answer.list()...)
		a.closed = true
	case opConnect, opSet:
		if err == nil {
			p.remember(&r.call)
		}
	case opShareArena:
		a.arenas[a.passed], a.passed = err == nil, nil
	case opRegister, opRegisterForeign:
		switch cookie := mr.Cookie(r.result); {
		case err != nil:
		case r.abandoned:
			a.unregisterLater(cookie)
		default:
			p.lender.Name(r.loan, cookie, r.number)
			r.loan = nil
		}
	case opUnregister:
		p.lender.EndRegion(r.cookie)
	}
	return err
}

func (a *attachment) awaitBriefly(what topic, ready func() bool) bool {
	return a.await(briefly(grace).pastClose(), what, ready) == nil
}

func (a *attachment) awaitRoom(w patience, body int) error {
	return a.await(w, awaitRoom, func() bool {
		a.port.sendMu.Lock()
		defer a.port.sendMu.Unlock()
		return a.out.fits(body)
	})
}

// size is that of the record's body. The datagram of an opAdmit waits for the answer.
func (r *request) size() int {
	if r.op == opAdmit {
		return callSize
	}
	return callSize + len(r.memory)*placeSize + r.payload.Len()
}

// post writes r to the ring, and reports whether there was room.
func (a *attachment) post(r *request) bool {
	a.port.sendMu.Lock()
	defer a.port.sendMu.Unlock()
	body := a.out.add(kindCall, r.size())
	if body == nil {
		return false
	}
	r.places = uint16(len(r.memory))
	if r.op == opFlush {
		a.epoch = a.port.ledger.reports.Epoch.Load()
		r.offset = uint64(a.epoch)
	}
	*overlay[call](body), body = r.call, body[callSize:]
	for i, lent := range r.memory {
		view[place](body)[i] = placeOf(lent)
	}
	body = body[len(r.memory)*placeSize:]
	switch r.op {
	case opAdmit, opSet: // nothing may pass between the node's reckoning and ours
		a.routes.allowance = 0
	case opCheckSend:
		r.payload.Gather(body)
	case opSend:
		r.payload.Gather(body)
		a.routes.allowance -= cost(len(body))
		a.routes.to(&r.to).direct.allow(permit{})
	}
	a.out.publish()
	return true
}
