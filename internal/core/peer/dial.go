package peer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// Opening links.
//
// A connection dials all transports side by side. A better one has a head start,
// and goes on trying while a lesser one carries the traffic.
//
// Of streams, only one that the lower address dialled carries frames, which settles
// races without a word. The higher address knocks: it dials only to be dialled back.

const (
	maxBackoff = time.Second
	// maxUpgradeBackoff is for a transport while another is up.
	maxUpgradeBackoff = 30 * time.Second
	// knockPause gives the peer time to answer a knock before the next one.
	knockPause = 20 * time.Millisecond
	// acceptPause gives a link that we admitted time to come up.
	acceptPause = 2 * time.Second
	// freeAttempts is how many in a row need not wait for the node's budget.
	freeAttempts = 3
)

// dialer is a connection's attempts on one transport.
type dialer struct {
	connection *connection
	network    *network
	backoff    sequence.Backoff
	tries      int // since a link was last of use
	// While planned is set, the next attempt waits for timer or the budget. Plan
	// counts the plans, so that an old one does nothing.
	planned bool
	plan    uint32
	timer   *time.Timer
	cancel  context.CancelCauseFunc // of the attempt in progress
	began   time.Duration           // that attempt
	ended   time.Duration           // the last one
	err     error                   // of the last attempt, if it failed
	knocked bool                    // the last attempt was a knock
}

// asked reports whether someone else needs a stream.
func (d *dialer) asked() bool {
	return d.network.Streams && (d.connection.summoned || d.connection.awaited())
}

// needed reports whether the transport should be dialled.
func (d *dialer) needed() bool {
	c, w := d.connection, d.network
	p := c.peer
	switch {
	case !w.serves(p.addr) || c.key.Index != 0 && !w.Streams || w.Streams && c.awaitsBase && !c.summoned:
		return false
	case !p.isKernel() && c.linked():
		m := c.members[0]
		return m.successor == nil && m.status.State <= path.Up && w.rank < m.status.Transport
	case !p.isKernel():
		return c.wanted() || d.asked()
	}
	switch own := c.kernelMember(w.rank); {
	case own != nil && own.linked():
		return false
	case c.key.Index != 0:
		return p.isNextKernelPath(c) || c.summoned
	case !w.Streams:
		return c.wanted() || c.linked()
	default:
		// A higher kernel does not knock for what it has to send again.
		return d.asked() || own != nil && (own.status.InFlight || p.isHigher()) || !c.linked() && c.wanted()
	}
}

// mayDialStream reports whether c can do without its base.
func (c *connection) mayDialStream(lastErr error) bool {
	p := c.peer
	if c.key == (path.Key{}) || c.summoned || p.isKernel() && c.key.TOS == 0 {
		return true
	}
	base := p.find(c.baseKey())
	return p.dialect.Controls && (lastErr == nil || base != nil && base.best() != nil)
}

// planDials plans the attempts that c needs and has not planned.
func (c *connection) planDials() {
	headStart := time.Duration(0)
	for rank := range c.dialers {
		d := &c.dialers[rank]
		if c.awaitsBase && d.network.Streams && c.mayDialStream(errChallenged) {
			c.awaitsBase = false
			d.hurry()
		}
		if !d.needed() {
			continue
		}
		if !d.planned && d.cancel == nil {
			d.attemptAfter(d.delay(headStart))
		}
		if d.err == nil {
			headStart += d.network.HeadStart
		}
	}
}

func (d *dialer) delay(headStart time.Duration) time.Duration {
	c := d.connection
	if d.network.Streams && c.summoned {
		return c.peer.kernelPause(d)
	}
	if d.backoff.Min, d.backoff.Max = d.network.MinBackoff, maxBackoff; c.linked() && !d.network.Streams {
		d.backoff.Max = maxUpgradeBackoff
	}
	rested := c.peer.env.Now() - d.ended
	delay := max(d.backoff.Next(c.peer.random)-rested, c.peer.kernelPause(d))
	if d.knocked {
		delay += knockPause
	}
	if !d.asked() {
		delay += headStart
	}
	return delay
}

// attemptAfter replaces the plan for the next attempt.
func (d *dialer) attemptAfter(delay time.Duration) {
	d.stop()
	c, plan := d.connection, d.plan
	p := c.peer
	attempt := func() (made bool) {
		p.locked(func(*Peer) { made = d.plan == plan && d.attempt() })
		return made
	}
	due := func() { attempt() }
	if d.tries >= freeAttempts && (!c.summoned || !d.network.Streams) {
		recent := p.greeted && !c.linked() && p.env.Ticks.Load()-p.linkedAt <= crowdedTicks
		due = func() { p.table.budget.enqueue(recent, attempt) }
	}
	d.planned, d.timer = true, time.AfterFunc(delay, due)
}

// stop drops the plan.
func (d *dialer) stop() {
	if d.timer != nil {
		d.timer.Stop()
	}
	d.planned, d.plan, d.timer = false, d.plan+1, nil
}

// abort ends the attempt in progress.
func (d *dialer) abort() {
	if d.cancel != nil {
		d.cancel(nil)
	}
}

// hurry makes the next attempt immediate.
func (d *dialer) hurry() {
	d.stop()
	d.backoff.Reset()
	d.tries = 0
}

func (c *connection) stopDials() {
	for rank := range c.dialers {
		c.dialers[rank].stop()
		c.dialers[rank].abort()
	}
}

// attempt starts one if it is still needed, and reports whether it did.
func (d *dialer) attempt() bool {
	c, w := d.connection, d.network
	p := c.peer
	p.review() // with the plan in place, so that it makes no other
	if d.stop(); d.cancel != nil || !d.needed() {
		return false
	}
	if w.Streams && !c.mayDialStream(d.err) {
		if _, err := p.connect(c.baseKey()); err != nil {
			c.connectError = err
		} else {
			c.awaitsBase = true
			p.reroute()
		}
		p.review()
		return false
	}
	a := attempt{
		network: w, peer: p, key: c.key, hello: c.members[0].Hello, knock: w.Streams && !p.isHigher(),
		mayBeKernel: !p.dialect.Controls && c.key.TOS == 0, furtherKernelPath: p.isKernel() && c.key.Index != 0,
	}
	d.cancel = w.spawn(func(ctx context.Context) {
		g, err := a.dial(ctx)
		if g != nil {
			err = w.admit(ctx, &newcomer{Greeting: g}, &a.key)
		}
		p.locked(func(*Peer) {
			d.cancel, d.knocked = nil, g == nil && err == nil
			p.undiallable = p.undiallable && (g == nil || !w.Streams)
			d.end(err)
			p.review()
		})
	})
	d.began, d.tries, c.attempts, c.attemptedAt = p.env.Now(), d.tries+1, c.attempts+1, time.Now()
	return true
}

func (d *dialer) end(err error) {
	c, w := d.connection, d.network
	p := c.peer
	c.summoned, d.ended = c.summoned && !w.Streams, p.env.Now()
	if err == nil || errors.Is(err, context.Canceled) || p.endKernelTrial(c) {
		return
	}
	p.env.Counters.Inc(stats.ConnDialFailed)
	if errors.Is(err, transport.ErrUntrusted) {
		_ = p.table.turnAway(stats.ConnDropUntrusted, p.addr, err)
	} else if errors.Is(err, transport.ErrRefused) {
		p.env.Counters.Inc(stats.ConnRefusedByPeer)
	}
	lesser := c.dialers[w.rank+1:]
	if d.err == nil {
		p.env.Log.Info("dial failed", zap.String("transport", w.Name), zap.Error(err), zap.Stringer("peer", p.addr), zap.Uint8("tos", c.key.TOS))
		for i := range lesser {
			lesser[i].stop() // the head start is over
		}
	}
	// A transport's failure says little while there is a lesser one to try.
	if d.err = err; !c.linked() && !slices.ContainsFunc(lesser, func(other dialer) bool { return !other.network.Optional }) {
		c.connectError, p.lossReason = err, err
	}
}

// attempt is what a dial needs to know, since it runs with no lock.
type attempt struct {
	network *network
	peer    *Peer
	key     path.Key
	hello   func() ([]byte, uint64)

	knock, mayBeKernel, furtherKernelPath bool
}

// dial opens a link and exchanges greetings. After a knock that the peer does not
// keep, it returns neither a greeting nor an error.
func (a *attempt) dial(ctx context.Context) (*path.Greeting, error) {
	t, err := a.network.state()
	if t == nil {
		return nil, err
	}
	var link transport.Link
	if byPort, ok := t.(transport.PathDialer); ok && a.mayBeKernel && !a.knock {
		link, err = byPort.DialPath(ctx, a.peer.addr, a.key.Index)
	} else {
		link, err = t.Dial(ctx, a.peer.addr, a.key.TOS)
	}
	if a.knock && (errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)) {
		return nil, nil // a kernel aborts a knock, at times before connect has returned
	} else if err != nil {
		return nil, err
	}
	g, err := a.exchangeGreetings(ctx, link)
	// A peer that we would let use plain text may not let us. Going up to TLS
	// lets a cluster turn it on one host at a time.
	if securer, ok := t.(transport.Securer); ok && errors.Is(err, transport.Rejection(wire.RejectNeedsTLS)) {
		if link, err = securer.DialTLS(ctx, a.peer.addr); err == nil {
			return a.exchangeGreetings(ctx, link)
		}
	}
	return g, err
}

// exchangeGreetings closes link unless it returns a greeting.
func (a *attempt) exchangeGreetings(ctx context.Context, link transport.Link) (g *path.Greeting, err error) {
	hello, mapVersion := a.hello()
	start := a.peer.env.Now()
	// If the write fails, the peer may still have said why.
	writeErr := writeAll(ctx, link, hello)
	if a.furtherKernelPath && writeErr == nil && staysSilent(ctx, link) {
		g = &path.Greeting{Link: link}
	} else if g, err = readGreeting(ctx, link); err == nil && a.knock {
		if _, _ = a.network.negotiate(g); !g.Dialect.Controls {
			err = errNoGreeting
		}
	}
	if err == nil && writeErr == nil {
		g.Dialed, g.MapVersion, g.RoundTrip = true, mapVersion, a.peer.env.Now()-start
		return g, nil
	}
	_ = link.Close()
	if a.knock && (err == nil || errors.Is(err, errNoGreeting)) {
		return nil, nil
	}
	if err == nil {
		err = writeErr
	}
	return nil, fmt.Errorf("handshake: %w", err)
}
