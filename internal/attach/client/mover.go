//go:build linux && !gords_portable

package client

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/memory/arena"
	"github.com/gords/gords/mr"
)

// mover implements [endpoint.Mover]. Each batch is a call, whose outcome comes as an atomic operation's does.
type mover struct {
	a       *attachment // of which it is a user
	w       patience
	owner   shm.Address
	batches []batch // that the node has, oldest first
	places  []arena.Place
}

type batch struct {
	id uint64
	*outcome
}

// NewMover implements [endpoint.Port].
func (p *Port) NewMover(ctx context.Context, owner address.Socket) (endpoint.Mover, error) {
	m := &mover{w: p.forWrites(ctx), owner: p.destination(owner)}
	err := p.attached(m.w, nil, func(a *attachment) error {
		err := a.stopped(m.w)
		if err == nil {
			a.users.Add(1)
			m.a = a
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return m, nil
}

func (m *mover) Start(of *endpoint.Batch) error {
	a, p := m.a, m.a.port
	b := batch{p.ledger.lastID.Add(1), new(outcome)}
	r := request{
		Call:    shm.Call{Op: shm.OpSend, Traits: shm.Scattered, Value: b.id, To: m.owner, Access: of.Op},
		payload: endpoint.Payload{Data: shm.BytesOfTargets(of.Targets)},
		id:      b.id, send: send{to: m.owner, outcome: b.outcome},
	}
	err := m.lend(&r, of)
	if err == nil {
		err = a.call(m.w, &r)
	}
	if err == nil || r.abandoned {
		m.batches = append(m.batches, b)
	} else {
		p.lender.End(b.id, true)
	}
	if errors.Is(err, errDown) {
		return cmp.Or(p.failure(a), endpoint.ErrRestarted)
	}
	return err
}

func (m *mover) lend(r *request, of *endpoint.Batch) error {
	lender := &m.a.port.lender
	m.places = m.places[:0]
	for _, buf := range of.Local {
		place, err := lender.Lend(r.id, buf, of.Op != mr.RemoteWrite)
		if err != nil {
			return err
		}
		m.places = append(m.places, place)
	}
	lender.Fill(r.id)
	r.memory = m.places
	return nil
}

func (m *mover) Finish() (endpoint.Status, int, error) {
	b := m.batches[0]
	err := m.a.port.interrupted(m.w)
	if err == nil {
		err = m.a.awaitOutcome(m.w, b.outcome)
	}
	if err != nil {
		return 0, 0, err
	}
	m.batches = m.batches[1:]
	return b.status, int(b.old), nil
}

// Close takes the memory back by force from a node that does not give it.
func (m *mover) Close() {
	a, p := m.a, m.a.port
	defer a.leave()
	left := slices.DeleteFunc(m.batches, func(b batch) bool { return b.known.Load() })
	w := briefly(p.unregisterPatience(a))
	err := a.withdrawBatches(w, left)
	if err == nil {
		return
	}
	// A node withdraws all batches before it says that the regions have ended.
	released := a.awaitPort(w.pastClose(), a.released) == nil
	for _, b := range left {
		if released {
			p.lender.End(b.id, true)
		} else {
			_ = p.lender.RevokeOperation(b.id) // only a process that is out of mappings fails, and it has no other remedy
		}
	}
	if !released {
		a.later(func() { _ = a.withdrawBatches(untilClose(), left) }) // or they end with the port
	}
}

func (a *attachment) withdrawBatches(w patience, batches []batch) (err error) {
	for i := 0; i < len(batches) && err == nil; i++ {
		err = a.stopped(w)
		if err == nil {
			err = a.call(w, &request{Call: shm.Call{Op: shm.OpCancel, Traits: shm.Scattered, Value: batches[i].id}})
		}
	}
	for i := 0; i < len(batches) && err == nil; i++ {
		err = a.awaitOutcome(w, batches[i].outcome)
	}
	return err
}
