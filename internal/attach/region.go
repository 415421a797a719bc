package attach

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
)

// Register implements [endpoint.Port].
func (p *Port) Register(buf []byte, access mr.Access, once bool) (mr.Cookie, error) {
	return p.register(untilClose(), 0, buf, access, once, true)
}

// Map is Register as part of a send, whose context, deadline and flags it heeds.
func (p *Port) Map(ctx context.Context, flags endpoint.Flags, buf []byte, access mr.Access, once bool) (mr.Cookie, error) {
	// One request's buffer is ready when it is sent, and is looked at when it is spent.
	return p.register(p.writing(ctx), flags, buf, access, once, !once)
}

func (p *Port) register(w patience, flags endpoint.Flags, buf []byte, access mr.Access, once, live bool) (mr.Cookie, error) {
	var r request
	err := p.attached(w, func() (endpoint.Flags, time.Time) { return flags, time.Time{} }, func(a *attachment) error {
		counters := access&mr.RemoteAtomic != 0
		id := p.ledger.lastID.Add(1)
		r = request{call: call{op: opRegister, access: access, value: id}, id: id}
		if once {
			r.traits = useOnce
		}
		terms := arena.Terms{Region: true, Writable: access&^mr.RemoteRead != 0, Counters: counters, Remote: true, Live: live}
		place, err := p.ledger.lender.Lend(id, buf, terms)
		if err == nil {
			r.memory = []arena.Place{place}
			err = a.call(w, &r)
		}
		if err != nil { // no peer has the key of one that was abandoned
			p.ledger.lender.End(id)
		}
		return err
	})
	return mr.Cookie(r.result), err
}

// Unmap undoes Map for a send that failed. No peer has the key, so it hardly waits.
func (p *Port) Unmap(cookie mr.Cookie) {
	id := p.ledger.regionID(cookie)
	defer p.ledger.endRegion(id)
	if a, err := p.enter(); err == nil {
		defer a.leave()
		w, cancel := briefly(0)
		defer cancel()
		r := request{call: call{op: opUnregister, cookie: cookie}}
		if _ = a.call(w, &r); !r.answered && !r.abandoned {
			a.unregisterLater(cookie, 0)
		}
	}
}

// Unregister implements [endpoint.Port]. It takes the memory back by force from a
// node that does not give it.
func (p *Port) Unregister(cookie mr.Cookie) error {
	id, a := p.ledger.regionID(cookie), p.current.Load()
	for !a.enter() {
		if p.current.Load() == a { // Close has ended or revoked all loans
			return net.ErrClosed
		}
		a = p.current.Load()
	}
	defer a.leave()

	r := request{call: call{op: opUnregister, cookie: cookie}, id: id}
	w, cancel := briefly(p.unregisterPatience(a))
	defer cancel()
	err := net.ErrClosed
	if !p.closed.Load() {
		if err = a.call(w, &r); r.answered {
			return err
		}
	}

	stalled := errors.Is(err, context.DeadlineExceeded)
	switch {
	case stalled && id == 0:
		return mr.ErrUnknownKey
	case stalled:
		err = nil
	case errors.Is(err, errDown):
		err = p.failure(a)
	}
	released := func() bool { return a.regionsEnded() || a.settled.Load() }
	if id == 0 || a.await(w.pastClose().pastDown(), 0, released) == nil {
		p.ledger.endRegion(id)
		return err
	}
	err = errors.Join(err, p.ledger.revokeRegion(id))
	if stalled && !r.abandoned {
		a.unregisterLater(cookie, id)
	}
	return err
}

// unregisterPatience spares a program the wait for each region of a node that is stopped.
func (p *Port) unregisterPatience(a *attachment) time.Duration {
	if a.overdue.Load() > 0 {
		return p.revokeAfter / 100
	}
	return p.revokeAfter
}

// unregisterLater frees a key whenever the node answers again. It is called by a user of a.
func (a *attachment) unregisterLater(cookie mr.Cookie, id uint64) {
	a.users.Add(1)
	a.overdue.Add(1)
	go func() {
		defer a.leave()
		defer a.overdue.Add(-1)
		_ = a.call(untilClose(), &request{call: call{op: opUnregister, cookie: cookie}, id: id}) // or it ends with the port
	}()
}

// recall ends a loan whose memory the program frees, if that can be done.
func (p *Port) recall(id uint64) {
	if cookie := p.ledger.cookieOf(id); cookie != 0 {
		_ = p.Unregister(cookie) // it is final whatever it returns
		return
	}
	if a, err := p.enter(); err == nil {
		defer a.leave()
		w, cancel := briefly(grace)
		defer cancel()
		if a.hasNews() {
			_ = a.collectAll(w) // Free finds out
		}
	}
}

// FlushRegions implements [endpoint.Port].
func (p *Port) FlushRegions() error { return p.callUnlessDown(untilClose(), call{op: opFlushRegions}) }

// placeOf gives an empty buffer, which may be anywhere, the zero place.
func placeOf(lent arena.Place) place {
	if lent.Arena == nil {
		return place{}
	}
	return place{uint64(lent.Arena.ID), uint64(lent.Offset), uint64(lent.Size)}
}

// shareArena has the node map an arena, which may be nil. It is called with
// calling, and reports whether a call that it abandoned has taken that over.
func (a *attachment) shareArena(w patience, wanted *arena.Arena) (abandoned bool, err error) {
	for wanted != nil && !a.arenas[wanted] && err == nil {
		// The node pairs descriptors with calls by their order, so none may go without its call.
		if a.passed == nil {
			a.watchProcess()
			if err := a.sendDescriptor(wanted.Descriptor); err != nil {
				if stopped := a.stopped(w); stopped != nil {
					return false, stopped
				}
				return false, fmt.Errorf("share memory with %v: %w", a.node, err)
			}
			a.passed = wanted
		}
		r := request{call: call{op: opShareArena, value: uint64(a.passed.ID)}}
		if err = a.complete(w, &r); r.abandoned {
			return true, err
		}
	}
	return false, err
}
