package attach

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
)

// confirmEvery is how often a port that outlives its node flushes by itself while
// it sends. What it has sent since then counts as lost if the node is killed.
const confirmEvery = 50 * time.Millisecond

// Flush implements [endpoint.Port].
func (p *Port) Flush(ctx context.Context) ([]endpoint.Failure, error) {
	a, err := p.enter()
	if err != nil {
		return nil, err
	}
	defer a.leave()
	w := p.writing(ctx)
	if err = a.flush(w); errors.Is(err, errDown) {
		if err = p.failure(a); err == nil {
			err = a.await(w.pastDown(), 0, a.settled.Load)
		}
	}
	if p.closed.Load() { // the failures are Close's to report
		return nil, net.ErrClosed
	}
	return p.ledger.takeFailures(false), err
}

// flush waits until all that was sent has its fate, and brings the ledger up to
// date even if the wait is cut short.
func (a *attachment) flush(w patience) error {
	a.port.sendMu.Lock()
	sent := a.unconfirmed.snapshot()
	a.port.sendMu.Unlock()

	r := request{call: call{op: opStartFlush}}
	err := a.insist(w, 0, &r)
	switch {
	case err == nil:
		a.flushed.Store(r.result)
		a.port.sendMu.Lock()
		a.unconfirmed.confirm(sent)
		a.port.sendMu.Unlock()
		return a.collectAll(w)
	// The node hands over its failures with a flush that has finished.
	case r.answered && a.call(w, &request{call: call{op: opResumeFlush, value: a.flushed.Load()}}) == nil:
		_ = a.collectAll(w) // the next flush gets the rest
	}
	return err
}

// keepConfirming flushes while there is something unconfirmed, until the attachment is down.
func (a *attachment) keepConfirming() {
	for {
		select {
		case <-a.unconfirmed.grown:
		case <-a.hungUp:
			return
		}
		select {
		case <-time.After(confirmEvery):
		case <-a.hungUp:
			return
		}
		if a.flush(untilClose()) != nil {
			return
		}
	}
}

// unconfirmed counts, for each destination, the datagrams that no flush has covered.
type unconfirmed struct {
	each   map[address]*progress
	lastTo address
	last   *progress
	// grown has a token if there may be any.
	grown chan struct{}
}

type progress struct{ sent, confirmed int }

func (u *unconfirmed) add(to address) {
	if u.last == nil || u.lastTo != to {
		u.lastTo = to
		if u.each[to] == nil && len(u.each) >= maxCreditors {
			to = address{}
		}
		if u.last = u.each[to]; u.last == nil {
			if u.each == nil {
				u.each = map[address]*progress{}
			}
			u.last = new(progress)
			u.each[to] = u.last
			kick(u.grown)
		}
	}
	u.last.sent++
}

// milestone is how much had been sent to one destination at some time.
type milestone struct {
	to       address
	progress *progress
	sent     int
}

func (u *unconfirmed) snapshot() (sent []milestone) {
	for to, p := range u.each {
		sent = append(sent, milestone{to, p, p.sent})
	}
	return sent
}

func (u *unconfirmed) confirm(sent []milestone) {
	for _, m := range sent {
		if m.progress.confirmed = max(m.progress.confirmed, m.sent); m.progress.confirmed == m.progress.sent && u.each[m.to] == m.progress {
			delete(u.each, m.to)
		}
	}
	if u.last = nil; len(u.each) > 0 {
		kick(u.grown)
	}
}

func (u *unconfirmed) counts() map[address]int {
	counts := map[address]int{}
	for to, p := range u.each {
		counts[to] = p.sent - p.confirmed
	}
	return counts
}
