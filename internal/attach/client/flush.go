//go:build linux && !gords_portable

package client

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wait"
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
	w, sent := p.forWrites(ctx), a.unconfirmed()
	flush := p.ledger.reports.BeginFlush()
	err = a.flush(w, flush.Epoch, sent)
	if errors.Is(err, errDown) {
		err = a.awaitReport(w)
	}
	failures, open := p.ledger.reports.EndFlush(flush)
	if !open { // the failures are Close's to report
		return nil, net.ErrClosed
	}
	return failures, err
}

// flush waits until all that was sent before an epoch has its fate, and brings the
// ledger up to date even if the wait is cut short. It confirms sent, which was taken
// before the epoch began.
func (a *attachment) flush(w patience, epoch uint32, sent map[*destination]int) error {
	r := request{Call: shm.Call{Op: shm.OpFlush, Value: uint64(epoch)}}
	err := a.insist(w, 0, &r)
	if err == nil {
		a.confirm(sent)
		return a.collectAll(w)
	}
	if r.answered {
		// The next flush gets what these miss.
		_ = a.call(w, &r)
		_ = a.collectAll(w)
	}
	if !r.answered { // a node that is frozen gets no further time
		return err
	}
	return endpoint.ExplainFlush(err, func() endpoint.Peer { return a.awaited(w, epoch) })
}

// awaited asks the node which destination a flush of the epoch has to wait for. Without
// an answer, it returns the zero value.
func (a *attachment) awaited(w patience, epoch uint32) endpoint.Peer {
	r := request{Call: shm.Call{Op: shm.OpPeer, Value: shm.PeerAwaited, Offset: uint64(epoch)}}
	_ = a.call(w, &r) // the answer has the error too
	if !r.answered {
		return endpoint.Peer{}
	}
	peer, _ := r.peer.Unpack(a.port.zone()) // an error comes with the zero value
	return peer
}

// keepConfirming flushes while there is something unconfirmed, until the attachment is down.
func (a *attachment) keepConfirming() {
	for {
		select {
		case <-a.destinations.unconfirmed:
		case <-a.hungUp:
			return
		}
		select {
		case <-time.After(confirmEvery):
		case <-a.hungUp:
			return
		}
		sent := a.unconfirmed()
		epoch := a.port.ledger.reports.Epoch.Add(1)
		err := a.flush(untilClose(), epoch, sent)
		if err != nil {
			return
		}
	}
}

// unconfirmed returns the destinations with datagrams that no flush has covered, and how many each has sent.
func (a *attachment) unconfirmed() map[*destination]int {
	if !a.port.options.Reattach {
		return nil
	}
	a.port.sendMu.Lock()
	defer a.port.sendMu.Unlock()
	sent := map[*destination]int{}
	for _, r := range a.destinations.each {
		if r.sent > r.confirmed {
			sent[r] = r.sent
		}
	}
	return sent
}

func (a *attachment) confirm(sent map[*destination]int) {
	a.port.sendMu.Lock()
	defer a.port.sendMu.Unlock()
	for r, count := range sent {
		r.confirmed = max(r.confirmed, count)
		if r.sent > r.confirmed {
			wait.Kick(a.destinations.unconfirmed)
		}
	}
}
