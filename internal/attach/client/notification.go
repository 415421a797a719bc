//go:build linux && !gords_portable

package client

import (
	"context"
	"errors"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/account"
	"github.com/gords/gords/internal/core/endpoint"
)

// RecvNotification implements [endpoint.Port].
func (p *Port) RecvNotification(ctx context.Context, flags endpoint.Flags) (n endpoint.Notification, err error) {
	w, wait := p.forReads(ctx), flags&endpoint.DontWait == 0
	w.standsBy = flags&endpoint.Standby != 0
	for found, hasTurn := false, false; !found && err == nil; {
		var a *attachment
		a, err = p.enter()
		if err != nil {
			break
		}
		if wait && !hasTurn {
			err = p.notified.take(a, w.pastDown())
			if err == nil {
				hasTurn = true
				defer p.notified.give()
			}
		}
		if err == nil {
			n, found, err = p.seekNotification(a, w, wait)
		}
		a.leave()
	}
	return n, err
}

// seekNotification takes a notification, or else one step towards the next.
func (p *Port) seekNotification(a *attachment, w patience, wait bool) (n endpoint.Notification, found bool, err error) {
	if err := p.interrupted(w); err != nil {
		return n, false, err
	}
	settled := a.settled.Load() // first, since the node's last notifications come before it
	n, err = p.ledger.reports.NextNotification()
	if err == nil {
		return n, true, nil
	}
	switch down := a.down.Load(); {
	case settled && p.failure(a) != nil:
		err = p.failure(a)
	case !down && a.hasNews():
		err = a.collect(w)
	case !wait:
		err = endpoint.ErrEmpty
	case down:
		err = a.awaitPort(w, func() bool { return p.ledger.reports.HasNotification() || a.settled.Load() && p.superseded(a) })
	default:
		err = a.await(w, shm.TopicNotification, func() bool { return a.hasNews() || p.ledger.reports.HasNotification() })
	}
	if errors.Is(err, errDown) {
		err = nil
	}
	return n, false, err
}

// hasNews reports whether the node may have a notification.
func (a *attachment) hasNews() bool {
	return a.quietAt.Load() != uint64(a.shared.Events[shm.TopicNotification].Load())+1
}

// collect moves some of the node's notifications to the ledger.
func (a *attachment) collect(w patience) error {
	err := a.call(w, &request{Call: shm.Call{Op: shm.OpNotification}})
	if endpoint.WouldWait(err) {
		return nil
	}
	return err
}

// collectAll ends the loans of all operations that have completed.
func (a *attachment) collectAll(w patience) (err error) {
	// The node holds no more than this, and others may keep adding to it.
	for left := account.MaxNotifications; err == nil && left > 0 && a.port.ledger.awaitsOperations(); left -= len(a.shared.Reply.Entries) {
		err = a.call(w, &request{Call: shm.Call{Op: shm.OpNotification}})
	}
	if endpoint.WouldWait(err) {
		return nil
	}
	return err
}

// recordNotifications is called with calling, or when the last call has ended.
func (p *Port) recordNotifications(entries []shm.Entry) {
	for _, e := range entries {
		n := e.Notification(p.zone())
		if p.options.Reattach {
			p.expected.hear(n, p.ledger.record)
		} else {
			p.ledger.record(n)
		}
	}
	if len(entries) > 0 {
		p.wake(shm.TopicNotification)
	}
}
