package engine

import (
	"context"
	"net"
	"net/netip"

	"github.com/gords/gords/internal/core/endpoint"
)

// askAcks asks the peers for acknowledgements of all that the port has sent. It is called with the lock.
func (p *Port) askAcks() {
	for _, f := range p.flows {
		f.AskAck()
	}
}

// Flush implements [endpoint.Port].
func (p *Port) Flush(ctx context.Context) ([]endpoint.Failure, error) {
	return p.awaitFlush(ctx, p.startFlush())
}

// startFlush returns an epoch that comes after all that was sent so far.
func (p *Port) startFlush() (epoch uint32) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.askAcks()
	return p.account.Epoch.Add(1)
}

func (p *Port) awaitFlush(ctx context.Context, epoch uint32) ([]endpoint.Failure, error) {
	err := p.checkFlushed(epoch)
	if err != nil {
		err = p.await(ctx, &p.writeDeadline, &p.account.Writers, 0, func(bool) error { return p.checkFlushed(epoch) })
	}
	if wouldWait(err) {
		return nil, err
	}
	failures, open := p.account.TakeFailures(false)
	if !open { // the failures are Close's to report
		return nil, net.ErrClosed
	}
	return failures, err
}

// checkFlushed fails with ErrFull while a datagram from before the epoch awaits its fate.
func (p *Port) checkFlushed(epoch uint32) error {
	if f := p.unflushed.Load(); f != nil && !f.Flushed(epoch) {
		return endpoint.ErrFull
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, f := range p.flows {
		if !f.Flushed(epoch) {
			p.unflushed.Store(f)
			return endpoint.ErrFull
		}
	}
	return nil
}

// Cancel implements [endpoint.Port].
func (p *Port) Cancel(to netip.AddrPort) error {
	return p.locked(func() error {
		to, err := p.node.destination(to)
		if f := p.flows[to]; err == nil && f != nil {
			f.Withdraw(endpoint.Canceled, nil)
		}
		return err
	})
}

// RecvNotification implements [endpoint.Port].
func (p *Port) RecvNotification(ctx context.Context, flags endpoint.Flags) (n endpoint.Notification, err error) {
	err = p.await(ctx, &p.readDeadline, &p.account.Notified, flags, func(bool) (err error) {
		n, err = p.account.NextNotification()
		return err
	})
	return n, err
}
