package engine

import (
	"context"
	"errors"
	"time"

	"github.com/gords/gords/internal/core/deadline"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/shard"
	"github.com/gords/gords/internal/core/wait"
)

// calls is the calls of a port that one deadline governs.
type calls struct {
	deadline.Deadline
	shard.Callers
}

// shard returns the one whose links the port's calls are likeliest to wait for.
func (p *Port) shard() *shard.Shard { return p.node.shards.ShardOf(&p.inbox.Partner) }

// attempt is one try of a call. If it would have to wait, it returns a ticket for
// what it lacks, which it took before it looked.
type attempt func(again bool) (wait.Ticket, error)

// await is how every call waits: it repeats try while that would have to, each time
// that its ticket is stale, and at the expiry unless that is zero. With DontWait it
// does the work that is due, and tries once more.
func (p *Port) await(ctx context.Context, c *calls, flags endpoint.Flags, expiry time.Time, try attempt) error {
	for again := false; ; again = true {
		interrupt := c.Interrupts.Ticket()
		if err := c.Err(ctx, p.closed()); err != nil {
			return err
		}
		event, err := try(again)
		switch {
		case !endpoint.WouldWait(err) || again && flags&endpoint.DontWait != 0:
			return err
		case flags&endpoint.DontWait != 0:
			p.shard().Poll(event)
		case p.retry != nil:
			p.retry(event)
			return err
		case flags&passive != 0:
			sleep(ctx, event, interrupt)
		case flags&endpoint.Standby != 0:
			c.Sleep(ctx, event, interrupt, p.shard())
		case !expiry.IsZero():
			p.waitUntil(ctx, expiry, c, event, interrupt)
		case errors.Is(err, endpoint.ErrCongested):
			if lasts := p.waitUntil(ctx, time.Now().Add(briefCongestion), c, event, interrupt); lasts {
				sleep(ctx, event, interrupt)
			}
		default:
			c.Wait(ctx, event, interrupt, p.shard())
		}
	}
}

// waitUntil reports whether the wait has lasted until its end, or that of ctx.
func (p *Port) waitUntil(ctx context.Context, end time.Time, c *calls, event, interrupt wait.Ticket) bool {
	ctx, cancel := context.WithDeadline(ctx, end)
	defer cancel()
	c.Wait(ctx, event, interrupt, p.shard())
	return ctx.Err() != nil
}

// After briefCongestion, a sender's wait turns passive, so that a destination which has
// stopped reading costs the program's other calls nothing.
const briefCongestion = 20 * time.Millisecond

// passive marks a wait that leaves the links to other calls. One that sleeps in the shard
// has them read on a second thread whenever those calls are away for a moment.
const passive endpoint.Flags = 1 << 30

func sleep(ctx context.Context, event, interrupt wait.Ticket) {
	s := wait.NewSleeper()
	s.Join(event, interrupt)
	defer s.Leave()
	select {
	case <-s.C:
	case <-ctx.Done():
	}
}

// never is the expiry of a call that has none.
var never time.Time
