package engine

import (
	"context"
	"net"
	"time"

	"github.com/gords/gords/internal/core/endpoint"
)

// Close implements [endpoint.Port].
func (p *Port) Close() ([]endpoint.Failure, error) { return p.close(context.Background()) }

// close stops lingering when ctx ends. A caller that is not the first waits for the
// same end, since its return too gives lent memory back.
func (p *Port) close(ctx context.Context) ([]endpoint.Failure, error) {
	wasOpen := p.beginClose()
	if wasOpen {
		return p.finishClose(ctx), nil
	}
	p.lingerAndRelease(ctx)
	return nil, net.ErrClosed
}

// beginClose reports whether the port was open.
func (p *Port) beginClose() bool {
	return p.locked(func() error {
		p.account.Closed.Store(true)
		p.lingerEnd = time.Now().Add(p.linger)
		p.reads.Set(time.Time{})
		p.writes.Set(time.Time{})
		p.inbox.Close()
		p.reads.Interrupts.WakeAll()
		p.writes.Interrupts.WakeAll()
		p.account.Notified.WakeAll()
		p.askAcks()
		return nil
	}) == nil
}

func (p *Port) finishClose(ctx context.Context) []endpoint.Failure {
	p.lingerAndRelease(ctx)
	return p.account.TakeFailures()
}

func (p *Port) lingerAndRelease(ctx context.Context) {
	ctx, cancel := context.WithDeadline(ctx, p.lingerEnd)
	defer cancel()
	p.awaitFates(ctx)
	p.release()
}

func (p *Port) awaitFates(ctx context.Context) {
	q := &p.account.Drained
	for drained := q.Ticket(); p.account.Unacknowledged() > 0 && ctx.Err() == nil; drained = q.Ticket() {
		p.writes.Wait(ctx, drained, p.writes.Interrupts.Ticket(), p.shard())
	}
}

// giveUpAll is called once, through release.
func (p *Port) giveUpAll() {
	p.mu.Lock()
	flows, loopbacks := p.flows, p.loopbacks
	p.flows, p.loopbacks = nil, nil
	p.mu.Unlock()
	for _, f := range flows {
		f.Withdraw(endpoint.Undelivered, nil)
	}
	p.awaitFates(context.Background()) // of operations whose memory a device has
	for _, f := range flows {
		f.Retire()
	}
	for _, l := range loopbacks {
		l.CloseLoopback()
	}
	p.endRegions()
	p.reads.Close()
	p.writes.Close()
	p.node.unbind(p, false)
}
