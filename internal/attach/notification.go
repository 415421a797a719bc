package attach

import (
	"context"
	"errors"

	"github.com/gords/gords/internal/core/endpoint"
)

// maxNotifications is how many a node holds for one port.
const maxNotifications = 1 << 16

// RecvNotification implements [endpoint.Port].
func (p *Port) RecvNotification(ctx context.Context, flags endpoint.Flags) (n endpoint.Notification, err error) {
	w, wait := p.reading(ctx), flags&endpoint.DontWait == 0
	for found, hasTurn := false, false; !found && err == nil; {
		var a *attachment
		if a, err = p.enter(); err != nil {
			break
		}
		if wait && !hasTurn {
			if err = p.notified.take(a, w.pastDown()); err == nil {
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
	if n, err = p.ledger.reports.NextNotification(); err == nil {
		return n, true, nil
	}
	switch down := a.down.Load(); {
	case down && p.failure(a) != nil:
		err = p.failure(a)
	case !down && a.hasNews():
		err = a.collect(w)
	case !wait:
		err = endpoint.ErrEmpty
	case down:
		err = a.await(w.pastDown(), awaitPort, func() bool { return p.ledger.reports.HasNotification() || p.superseded(a) })
	default:
		err = a.await(w, awaitEvent, func() bool { return a.hasNews() || p.ledger.reports.HasNotification() })
	}
	if errors.Is(err, errDown) {
		err = nil
	}
	return n, false, err
}

// hasNews reports whether the node may have a notification.
func (a *attachment) hasNews() bool {
	return a.quietAt.Load() != uint64(a.shared.events[awaitEvent].Load())+1
}

// collect moves some of the node's notifications to the ledger.
func (a *attachment) collect(w patience) error {
	_, err := a.collectSome(w)
	return err
}

func (a *attachment) collectSome(w patience) (more bool, err error) {
	r := request{call: call{op: opNotification}}
	if err = a.call(w, &r); wouldWait(err) {
		return false, nil
	}
	return err == nil, err
}

// collectAll ends the loans of all operations that have completed.
func (a *attachment) collectAll(w patience) (err error) {
	// The node holds no more than this, and others may keep adding to it.
	for left, more := maxNotifications, true; more && left > 0 && a.port.ledger.awaitsOperations(); left -= len(a.shared.reply.entries) / 2 {
		more, err = a.collectSome(w)
	}
	return err
}

// recordNotifications is called with calling, or when the last call has ended.
func (p *Port) recordNotifications(entries []entry) {
	var notified bool
	var value uint64
	for _, e := range entries {
		if e.kind == noticeValue {
			value = e.value
			continue
		}
		n := e.notification(p.zone())
		n.Value, value = value, 0
		if p.options.Reattach && !p.expected.hear(n) {
			continue
		}
		notified = p.ledger.record(n) || notified
	}
	if notified {
		p.wake(awaitEvent)
	}
}

func (e *entry) notification(zone string) endpoint.Notification {
	if e.kind == noticeNews {
		return endpoint.Notification{Peer: e.to.unpack(zone), Status: e.status, News: endpoint.News(e.value)}
	}
	return endpoint.Notification{Peer: e.to.unpack(zone), Token: e.value, Status: e.status, Uncongested: e.kind == noticeUncongested}
}

func appendNotification(entries []entry, n endpoint.Notification) []entry {
	if n.Value != 0 {
		entries = append(entries, entry{value: n.Value, kind: noticeValue})
	}
	e := entry{value: n.Token, to: packAddress(n.Peer), status: n.Status}
	if n.Uncongested {
		e.kind = noticeUncongested
	} else if n.News != 0 {
		e.kind, e.value = noticeNews, uint64(n.News)
	}
	return append(entries, e)
}
