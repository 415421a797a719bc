package attach

import (
	"context"
	"time"

	"github.com/gords/gords/rds/internal/endpoint"
)

// grace is how long an interrupted call, or one that should not wait, still
// gives the node. A running node needs microseconds.
const grace = 250 * time.Millisecond

// request is a call with what follows it in its record.
type request struct {
	call
	buffers [][]byte // become places
	payload endpoint.Payload
}

// call has the node carry out r. If the node answers, read sees the reply and
// its error before the next call starts. It may be nil.
func (p *Port) call(w patience, r *request, read func(*reply, error)) error {
	if err := p.enter(); err != nil {
		return err
	}
	defer p.leave()
	return p.exchange(w, r, read)
}

// insist repeats a call for as long as the node says that it would have to wait.
func (p *Port) insist(w patience, flags endpoint.Flags, r *request, read func(*reply, error)) error {
	if err := p.enter(); err != nil {
		return err
	}
	defer p.leave()
	for {
		events := p.shared.events.Load()
		err := p.exchange(w, r, read)
		if !wouldWait(err) || flags&endpoint.DontWait != 0 {
			return err
		}
		if err = p.await(w, awaitEvent, func() bool { return p.shared.events.Load() != events }); err != nil {
			return err
		}
		if err = p.interrupted(w); err != nil {
			return err
		}
	}
}

func wouldWait(err error) bool {
	//nolint:errorlint // the node gives these bare
	return err == error(endpoint.ErrFull) || err == error(endpoint.ErrCongested) || err == error(endpoint.ErrEmpty)
}

// exchange is call for one who has entered.
func (p *Port) exchange(w patience, r *request, read func(*reply, error)) error {
	if !p.calling.CompareAndSwap(false, true) {
		err := p.await(w, 0, func() bool {
			p.contended.Store(true)
			return p.calling.CompareAndSwap(false, true)
		})
		if err != nil {
			return err
		}
	}
	defer func() {
		if p.calling.Store(false); p.contended.Load() && p.contended.Swap(false) {
			p.sleepers.wake()
		}
	}()

	if err := p.shareArenas(w, r.buffers); err != nil {
		return err
	}
	if err := p.complete(w, r); err != nil {
		return err
	}
	err := p.shared.reply.err()
	if read != nil {
		read(&p.shared.reply, err)
	}
	return err
}

// complete posts r and waits for the answer. An error means that the node has
// not carried it out and never will, or that the node is gone.
func (p *Port) complete(w patience, r *request) error {
	p.calls++
	r.number = p.calls
	word, stages := &p.shared.call, r.number<<stageBits
	word.Store(stages | posted)
	for !p.post(r) {
		if err := p.awaitRoom(w, r.size()); err != nil {
			return err
		}
	}
	p.rouse()

	done := func() bool { return word.Load() == stages|answered }
	err := p.await(w, awaitReply, done)
	if err == nil || p.awaitBriefly(awaitReply, done) {
		return nil
	}
	if word.CompareAndSwap(stages|posted, 0) {
		return err
	}
	return p.await(patience{ctx: context.Background(), pastClose: true}, awaitReply, done)
}

func (p *Port) awaitBriefly(what uint32, ready func() bool) bool {
	ctx, cancel := context.WithTimeout(context.Background(), grace)
	defer cancel()
	return p.await(patience{ctx: ctx, pastClose: true}, what, ready) == nil
}

func (p *Port) awaitRoom(w patience, body int) error {
	return p.await(w, awaitRoom, func() bool {
		p.sendMu.Lock()
		defer p.sendMu.Unlock()
		return p.out.fits(body)
	})
}

func (r *request) size() int { return callSize + len(r.buffers)*placeSize + r.payload.Len() }

// post writes r to the ring, and reports whether there was room.
func (p *Port) post(r *request) bool {
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	body := p.out.add(kindCall, r.size())
	if body == nil {
		return false
	}
	r.places = uint16(len(r.buffers))
	*overlay[call](body), body = r.call, body[callSize:]
	for _, buf := range r.buffers {
		*overlay[place](body), body = placeOf(buf), body[placeSize:]
	}
	r.payload.Gather(body)
	p.out.publish()

	switch r.op {
	case opAdmit, opSet: // nothing may pass between the node's reckoning and ours
		p.credit.total = 0
	case opSend:
		p.credit.total -= cost(len(body))
	}
	return true
}
