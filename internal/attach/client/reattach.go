//go:build linux && !gords_portable

package client

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/endpoint"
)

// The pause between attempts to find the next node grows from the first of these to the second.
const minRedial, maxRedial = 2 * time.Millisecond, 100 * time.Millisecond

// install makes a the current attachment, unless the port is closed. The caller
// stays its user.
func (p *Port) install(a *attachment) bool {
	p.sendMu.Lock()
	defer p.sendMu.Unlock()
	p.recvMu.Lock()
	defer p.recvMu.Unlock()
	if p.closed.Load() {
		return false
	}
	// A receiver that has yet to hear of an earlier gap is told of the two at once.
	if last := len(p.unread) - 1; last > 0 && !p.unread[last].hasOwnArrival() && !p.unread[last].incoming.HasArrival() {
		p.unread[last].leave()
		p.unread = p.unread[:last]
	}
	a.users.Add(2)
	p.unread = append(p.unread, a)
	old := p.current.Swap(a)
	if old != nil {
		old.leave()
	}
	p.wake(shm.TopicPort)
	return true
}

// supervise is the goroutine that sees each attachment of the port to its end.
func (p *Port) supervise(a *attachment) {
	for a != nil {
		if p.options.Reattach {
			a.keepConfirming()
		}
		<-a.hungUp
		p.settle(a)
		var next *attachment
		if p.failure(a) == nil {
			next = p.reattach(a)
		}
		a.leave()
		a = next
	}
}

// settle ends the loans of an attachment that has hung up, and records what was lost with it.
func (p *Port) settle(a *attachment) {
	defer p.wake(shm.TopicPort)
	defer a.settled.Store(true)
	defer a.conn.Close()
	// Once the last call has left, no other begins.
	_ = a.calling.take(a, forever())
	a.calling.give()

	farewell := a.farewell.Load()
	released := a.closed || farewell != nil || !p.lender.Lending() || a.awaitExit()
	if a.process >= 0 {
		_ = unix.Close(a.process)
	}
	report := !a.closed && p.failure(a) == nil
	if report {
		p.endSpent(a)
		if farewell != nil {
			p.recordNotifications(blameRestart(shm.View[shm.Entry](a.lastNotices)))
			p.ledger.fail(blameRestart(farewell.List())...)
		}
		p.ledger.fail(a.lost(farewell != nil)...)
	} else if farewell != nil && !p.closed.Load() {
		p.recordNotifications(shm.View[shm.Entry](a.lastNotices))
	}
	p.ledger.settle(released, report)
}

// blameRestart changes a node's last report: what it gave up went down with it.
func blameRestart(entries []shm.Entry) []shm.Entry {
	for i := range entries {
		if entries[i].Status == endpoint.Undelivered {
			entries[i].Status = endpoint.NodeRestarted
		}
	}
	return entries
}

// lost returns the plain datagrams whose fate the node has not told: those that it has
// left in the ring if it said farewell, and otherwise all that are unconfirmed.
func (a *attachment) lost(farewell bool) (failures []shm.Entry) {
	a.port.sendMu.Lock()
	defer a.port.sendMu.Unlock()
	if !farewell {
		for _, r := range a.destinations.each {
			if r.sent > r.confirmed {
				failures = append(failures, shm.Entry{Value: uint64(r.sent - r.confirmed), To: r.to, Status: endpoint.NodeRestarted})
			}
		}
		return failures
	}
	left := a.out.Unconsumed()
	for k, body := range left.Records() {
		if k == shm.KindDatagram && len(body) >= shm.AddressSize {
			failures = append(failures, shm.Entry{Value: 1, To: *shm.Overlay[shm.Address](body), Status: endpoint.NodeRestarted})
		}
	}
	return failures
}

// reattach binds the port on the next node, and returns nil if the port closes
// first or that node will not have it.
func (p *Port) reattach(old *attachment) *attachment {
	for pause := minRedial; !p.closed.Load(); pause = min(2*pause, maxRedial) {
		a, err := p.dial(p.addr.Port)
		if err == nil {
			p.restoring.Lock()
			err = p.restore(a)
			resumed := err == nil && p.resume(a)
			p.restoring.Unlock()
			if resumed {
				return a
			}
			a.discard()
		}
		lasting := []error{syscall.EADDRINUSE, syscall.ENOPROTOOPT, syscall.EPROTONOSUPPORT}
		if slices.ContainsFunc(lasting, func(errno error) bool { return errors.Is(err, errno) }) {
			p.refusal.Store(new(fmt.Errorf("%w: %v has stopped, and its successor refuses the socket: %w", syscall.ENETDOWN, old.node, err)))
			p.wake(shm.TopicPort)
			return nil
		}
		_ = old.awaitPort(briefly(pause), never)
	}
	return nil
}

// resume installs a, and then wakes the senders that the last node had turned away.
// The new one knows of no congestion, and turns them away again if there still is any.
func (p *Port) resume(a *attachment) bool {
	congested := p.expected.congested
	p.expected.congested = nil
	installed := p.install(a)
	if !installed {
		return false
	}
	for to := range congested {
		p.ledger.reports.NotifyCleared(to.Unpack(p.zone()))
	}
	p.wake(shm.TopicPort)
	return true
}

// restore gives a new attachment the port's peer, its options and the peers that it watches.
func (p *Port) restore(a *attachment) error {
	p.sendMu.Lock()
	peer, settings := p.peer, maps.Clone(p.settings)
	p.sendMu.Unlock()
	if err := a.call(untilClose(), &request{Call: shm.Call{Op: shm.OpConnect, To: peer}}); err != nil {
		return err
	}
	if peer != (shm.Address{}) {
		p.recvMu.Lock()
		a.vetted, a.vetUntil = peer, a.shared.RecvHead.Load()
		a.incoming.KeepOnly(peer)
		p.recvMu.Unlock()
	}
	settings[endpoint.Linger] = p.linger.Load()
	for option, value := range settings {
		if err := a.call(untilClose(), &request{Call: shm.Call{Op: shm.OpSet, Option: option, Value: uint64(value)}}); err != nil {
			return err
		}
	}
	for _, peer := range p.expected.inherit() {
		// One that this node does not allow, or has no room for, stays unwatched.
		r := request{Call: shm.Call{Op: shm.OpWatch, To: shm.Pack(peer.Socket(0))}}
		if err := a.call(untilClose(), &r); !r.answered {
			return err
		}
	}
	return nil
}
