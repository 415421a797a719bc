package engine

import (
	"context"
	"net"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wait"
)

// askAcks asks the peers for acknowledgements of all that the port has sent. It is called with the lock.
func (p *Port) askAcks() {
	for _, f := range p.flows {
		f.AskAck()
	}
}

// Flush implements [endpoint.Port].
func (p *Port) Flush(ctx context.Context) ([]endpoint.Failure, error) {
	p.mu.Lock()
	p.askAcks()
	flush := p.account.BeginFlush()
	p.mu.Unlock()
	err := p.awaitEpoch(ctx, flush.Epoch)
	failures, open := p.account.EndFlush(flush)
	if !open { // the failures are Close's to report
		return nil, net.ErrClosed
	}
	return failures, err
}

// awaitEpoch waits for the fates of all datagrams from before it. If they have
// theirs, a deadline that has passed is no error.
func (p *Port) awaitEpoch(ctx context.Context, epoch uint32) error {
	if _, err := p.checkFlushed(epoch); err == nil {
		return nil
	}
	return p.await(ctx, &p.writes, 0, never, func(bool) (wait.Ticket, error) { return p.checkFlushed(epoch) })
}

// checkFlushed fails with ErrFull while a datagram from before the epoch awaits its fate.
func (p *Port) checkFlushed(epoch uint32) (wait.Ticket, error) {
	if f := p.unflushed.Load(); f != nil {
		if ticket := f.Ticket(); !f.Flushed(epoch) {
			return ticket, endpoint.ErrFull
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, f := range p.flows {
		if ticket := f.Ticket(); !f.Flushed(epoch) {
			p.unflushed.Store(f)
			return ticket, endpoint.ErrFull
		}
	}
	return wait.Ticket{}, nil
}

// Cancel implements [endpoint.Port].
func (p *Port) Cancel(to address.Socket) error {
	return p.locked(func() error {
		to, err := p.destination(to)
		if f := p.flows[to]; err == nil && f != nil {
			f.Withdraw(endpoint.Canceled, nil)
		}
		return err
	})
}

// RecvNotification implements [endpoint.Port].
func (p *Port) RecvNotification(ctx context.Context, flags endpoint.Flags) (n endpoint.Notification, err error) {
	a := &p.account
	err = p.await(ctx, &p.reads, flags, never, func(bool) (ticket wait.Ticket, err error) {
		ticket = a.Notified.Ticket()
		n, err = a.NextNotification()
		return ticket, err
	})
	if err != nil && a.Notified.Busy() && a.HasNotification() { // it may have been woken for that
		a.Notified.WakeOne()
	}
	return n, err
}
