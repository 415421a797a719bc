package engine

import (
	"context"
	"net/netip"

	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/sequence"
)

const (
	maxNotifications = 1 << 16
	// maxFailures is how many destinations are named in one report.
	maxFailures = 64
)

// ledger is a port's account of the fates of its datagrams.
type ledger struct {
	// epochs counts the unsettled tickets, for Flush.
	epochs sequence.Epochs

	failures      []endpoint.Failure
	notifications sequence.Ring[endpoint.Notification]
	promised      int // notifications still to come
}

// ticket is a datagram's entry in the ledger. It is settled exactly once.
type ticket struct {
	flow          *flow // nil if there is nothing (more) to settle
	epoch, charge uint32
}

func (p *Port) issue(f *flow, charge int) ticket {
	p.epochs.Add(p.epochs.Present(), 1)
	f.queued += charge
	p.unacknowledged += charge
	return ticket{f, p.epochs.Present(), uint32(charge)}
}

// redeem gives back the ticket's share of the send buffer.
func (t *ticket) redeem() {
	f, p := t.flow, t.flow.port
	t.flow = nil
	f.queued -= int(t.charge)
	p.unacknowledged -= int(t.charge)
	p.epochs.Add(t.epoch, -1)
	if len(p.writers.waiting) > 0 {
		p.node.wakeAll(&p.writers)
	}
}

var failureCounters = [...]counter{
	endpoint.Refused: sendFailRefused, endpoint.PeerRestarted: sendFailRestarted,
	endpoint.Canceled: sendFailCanceled, endpoint.Undelivered: sendFailUndelivered,
	endpoint.RemoteError: sendFailRemoteError, endpoint.Dropped: sendFailDropped,
	endpoint.Unsupported: sendFailUnsupported,
}

// report tells the sender of a datagram's fate, in one way only.
func (p *Port) report(f *flow, status endpoint.Status, notify bool, token uint64) {
	if status != endpoint.Delivered {
		p.node.count(failureCounters[status])
	}
	if notify {
		p.notify(endpoint.Notification{Peer: f.to, Token: token, Status: status})
	} else if status != endpoint.Delivered {
		p.recordFailure(f.to, status)
	}
}

func (p *Port) notify(n endpoint.Notification) {
	*p.notifications.Push() = n
	p.node.wakeAll(&p.notified)
}

func (p *Port) recordFailure(to netip.AddrPort, status endpoint.Status) {
	for i := range p.failures {
		if f := &p.failures[i]; f.Status == status && (f.To == to || !f.To.IsValid()) {
			f.Count++
			return
		}
	}
	if len(p.failures) >= maxFailures {
		to = netip.AddrPort{}
	}
	p.failures = append(p.failures, endpoint.Failure{To: to, Status: status, Count: 1})
}

func (p *Port) takeFailures() []endpoint.Failure {
	failures := p.failures
	p.failures = nil
	return failures
}

// askAcks asks the peers for acknowledgements of all that the port has sent.
func (p *Port) askAcks() {
	for _, f := range p.flows {
		if f.queued > 0 {
			f.route().askAck()
		}
	}
}

// Flush implements [endpoint.Port].
func (p *Port) Flush(ctx context.Context) (failures []endpoint.Failure, err error) {
	p.node.mu.Lock()
	defer p.node.unlock()
	for epoch := p.startFlush(); !p.epochs.FinishedBefore(epoch) && err == nil; {
		if err = p.interrupted(ctx, &p.writeDeadline); err == nil {
			p.node.wait(ctx, &p.writers, nil)
		}
	}
	if p.closing { // the failures are Close's to report
		return nil, p.interrupted(ctx, &p.writeDeadline)
	}
	return p.takeFailures(), err
}

// startFlush returns an epoch that comes after all that was sent so far.
func (p *Port) startFlush() (epoch uint32) {
	p.askAcks()
	return p.epochs.Cut()
}

// Cancel implements [endpoint.Port].
func (p *Port) Cancel(to netip.AddrPort) error {
	return p.locked(func() error {
		to, err := p.node.destination(to)
		if f := p.flows[to]; err == nil && f != nil && f.queued > 0 {
			f.route().withdraw(func(g *flow) bool { return g == f }, endpoint.Canceled)
		}
		return err
	})
}

// RecvNotification implements [endpoint.Port].
func (p *Port) RecvNotification(ctx context.Context, flags endpoint.Flags) (endpoint.Notification, error) {
	n := p.node
	n.mu.Lock()
	defer n.unlock()
	for polled := false; ; polled = true {
		if err := p.interrupted(ctx, &p.readDeadline); err != nil {
			return endpoint.Notification{}, err
		}
		switch {
		case p.notifications.Len() > 0:
			next := *p.notifications.At(0)
			p.notifications.Pop()
			if next.Uncongested {
				p.flows[next.Peer].noticed = false
			}
			return next, nil
		case flags&endpoint.DontWait == 0:
			n.wait(ctx, &p.notified, nil)
		case polled:
			return endpoint.Notification{}, endpoint.ErrEmpty
		default:
			n.pollOnce(func() bool { return p.notifications.Len() > 0 })
		}
	}
}
