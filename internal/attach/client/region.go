//go:build linux && !gords_portable

package client

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/internal/memory/lease"
	"github.com/gords/gords/mr"
)

func (p *Port) initLender() {
	p.lender.Remote = true
	p.lender.RecallRegion, p.lender.RecallOperations = p.recallRegion, p.recallOperations
	p.lender.Moved, p.lender.Lost = p.tellMoved, p.loseRegion
}

// Register implements [endpoint.Port].
func (p *Port) Register(buf []byte, access mr.Access, once bool) (mr.Cookie, error) {
	return p.RegisterRegion(arena.Region{Data: buf, Size: len(buf), Access: access, UseOnce: once})
}

// RegisterRegion is Register for any memory.
func (p *Port) RegisterRegion(region arena.Region) (mr.Cookie, error) {
	return p.register(untilClose(), 0, region, shm.Address{})
}

// Map is Register as part of a send, whose context, deadline and flags it heeds.
func (p *Port) Map(ctx context.Context, flags endpoint.Flags, to address.Socket, region arena.Region) (mr.Cookie, error) {
	// One request's buffer is ready when it is sent, and is looked at when it is spent. So
	// a copy serves where the node needs the memory for its device.
	var packed shm.Address
	if region.UseOnce && region.Access&mr.RemoteAtomic == 0 && region.Size <= wire.MaxPayload {
		packed = p.destination(to)
	}
	return p.register(p.forWrites(ctx), flags, region, packed)
}

// register lends a copy if that is what it takes for the peer at to, which may be the zero value.
func (p *Port) register(w patience, flags endpoint.Flags, region arena.Region, to shm.Address) (cookie mr.Cookie, err error) {
	err = p.attached(w, func() (endpoint.Flags, time.Time) { return flags, time.Time{} }, func(a *attachment) (err error) {
		cookie, err = a.register(w, region, to, false)
		if errors.Is(err, endpoint.ErrNoRDMA) {
			cookie, err = a.register(w, region, to, true)
		}
		return err
	})
	return cookie, err
}

func (a *attachment) register(w patience, region arena.Region, to shm.Address, asCopy bool) (mr.Cookie, error) {
	loan, place, err := a.port.lender.Offer(region, asCopy)
	if err != nil {
		return 0, err
	}
	r := request{Call: shm.Call{Op: shm.OpRegister, Access: region.Access}, loan: loan}
	if region.UseOnce {
		r.Traits = shm.UseOnce
	}
	if place.Arena != nil {
		r.memory = []arena.Place{place}
	} else {
		r.Op, r.To, r.Value, r.Offset = shm.OpRegisterForeign, to, uint64(max(region.Size, 0)), uint64(region.Address()%lease.WordSize)
		if asCopy { // it is empty
			r.To = shm.Address{}
		}
	}
	err = a.call(w, &r)
	if r.loan != nil { // no peer has the key of one that was abandoned
		loan.Withdraw()
	}
	return mr.Cookie(r.result), err
}

// NeedsDeviceKey is that of the node's port.
func (p *Port) NeedsDeviceKey(to address.Socket) bool {
	r := request{Call: shm.Call{Op: shm.OpNeedsDeviceKey, To: shm.Pack(to)}}
	err := p.call(&r)
	return err == nil && r.result != 0
}

// Unmap undoes Map for a send that failed. No peer has the key, so it hardly waits.
func (p *Port) Unmap(cookie mr.Cookie) {
	defer p.lender.EndRegion(cookie)
	if a, err := p.enter(); err == nil {
		defer a.leave()
		r := request{Call: shm.Call{Op: shm.OpUnregister, Cookie: cookie}}
		_ = a.call(briefly(0), &r)
		if !r.answered && !r.abandoned {
			a.unregisterLater(cookie)
		}
	}
}

// Unregister implements [endpoint.Port]. It takes the memory back by force from a
// node that does not give it.
func (p *Port) Unregister(cookie mr.Cookie) error {
	known, a := p.lender.HasRegion(cookie), p.current.Load()
	for !a.enter() {
		if p.current.Load() == a { // Close has ended or revoked all loans
			return net.ErrClosed
		}
		a = p.current.Load()
	}
	defer a.leave()

	r := request{Call: shm.Call{Op: shm.OpUnregister, Cookie: cookie}}
	w := briefly(p.unregisterPatience(a))
	err := net.ErrClosed
	if !p.closed.Load() {
		err = a.call(w, &r)
		if r.answered {
			return err
		}
	}

	stalled := errors.Is(err, context.DeadlineExceeded)
	switch {
	case stalled && !known:
		return mr.ErrUnknownKey
	case stalled:
		err = nil
	case errors.Is(err, errDown):
		err = p.failure(a)
	}
	if !known {
		return err
	}
	if a.awaitPort(w.pastClose(), a.released) == nil {
		p.lender.EndRegion(cookie)
		return err
	}
	err = errors.Join(err, p.lender.RevokeRegion(cookie))
	if stalled && !r.abandoned {
		a.unregisterLater(cookie)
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
func (a *attachment) unregisterLater(cookie mr.Cookie) {
	a.later(func() {
		_ = a.call(untilClose(), &request{Call: shm.Call{Op: shm.OpUnregister, Cookie: cookie}}) // or it ends with the port
	})
}

func (p *Port) recallRegion(cookie mr.Cookie) {
	if cookie != 0 {
		_ = p.Unregister(cookie) // it is final whatever it returns
	}
}

// loseRegion ends one whose pages the device has and the program no longer sees.
func (p *Port) loseRegion(cookie mr.Cookie) {
	if p.lender.HasRegion(cookie) {
		p.ledger.loseRegion(cookie, endpoint.Dropped)
		p.wake(shm.TopicPort)
		p.recallRegion(cookie)
	}
}

func (p *Port) tellMoved(some bool) {
	a := p.current.Load()
	entered := a.enter()
	if !entered {
		return
	}
	defer a.leave()
	shm.SetFlag(&a.shared.Moved, some)
}

// recallOperations ends those that have completed, since the program frees the memory of one.
func (p *Port) recallOperations() {
	if a, err := p.enter(); err == nil {
		defer a.leave()
		if a.hasNews() {
			_ = a.collectAll(briefly(grace)) // Free finds out
		}
	}
}

// FlushRegions implements [endpoint.Port].
func (p *Port) FlushRegions() error {
	return p.callUnlessDown(untilClose(), shm.Call{Op: shm.OpFlushRegions})
}

// placeOf gives an empty buffer, which may be anywhere, the zero place.
func placeOf(lent arena.Place) shm.Place {
	if lent.Arena == nil {
		return shm.Place{}
	}
	return shm.Place{Arena: uint64(lent.Arena.ID), Offset: uint64(lent.Offset), Size: uint64(lent.Size)}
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
		r := request{Call: shm.Call{Op: shm.OpShareArena, Value: uint64(a.passed.ID)}}
		err = a.complete(w, &r)
		if r.abandoned {
			return true, err
		}
	}
	return false, err
}
