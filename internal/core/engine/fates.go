package engine

import (
	"context"
	"net"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/wait"
)

// askAcks asks the peers for acknowledgements of all that the port has sent. It is called with the lock.
func (p *Port) askAcks() {
	p.Push()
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
	return failures, endpoint.ExplainFlush(err, func() endpoint.Peer { return p.Awaited(flush.Epoch) })
}

// Awaited describes a destination that a flush of the epoch has to wait for. If there
// is none, it returns the zero value.
func (p *Port) Awaited(epoch uint32) endpoint.Peer {
	f, _ := p.findUnflushed(epoch)
	if f == nil {
		return endpoint.Peer{}
	}
	peer, _ := p.Peer(context.Background(), f.To, false) // an error comes with the zero value
	return peer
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
	f, ticket := p.findUnflushed(epoch)
	if f != nil {
		return ticket, endpoint.ErrFull
	}
	return wait.Ticket{}, nil
}

// findUnflushed returns a flow that has such a datagram, or nil, and a ticket for its next change.
func (p *Port) findUnflushed(epoch uint32) (*path.Flow, wait.Ticket) {
	if f := p.unflushed.Load(); f != nil {
		if ticket := f.Ticket(); !f.Flushed(epoch) {
			return f, ticket
		}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, f := range p.flows {
		if ticket := f.Ticket(); !f.Flushed(epoch) {
			p.unflushed.Store(f)
			return f, ticket
		}
	}
	return nil, wait.Ticket{}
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
	if flags&endpoint.Standby != 0 {
		flags |= passive
	}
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
