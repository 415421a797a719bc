package engine

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/rds/internal/sequence"
	"github.com/gords/gords/rds/internal/transport"
	"github.com/gords/gords/rds/internal/wire"
)

// Opening links.
//
// A connection dials both transports side by side. RDMA has a head start, and
// goes on trying while TCP carries the traffic.
//
// Over TCP only a link that the lower address dialled carries frames, which
// settles races without a word. The higher address knocks: it dials only to be
// dialled back.

const (
	maxBackoff = time.Second
	// maxUpgradeBackoff is for RDMA while TCP is up.
	maxUpgradeBackoff = 30 * time.Second
	rdmaHeadStart     = time.Second
	// knockPause gives the peer time to answer a knock before the next one.
	knockPause = 20 * time.Millisecond
	// doubtPatience is how long a link may be silent while its peer knocks.
	doubtPatience = time.Second
	// acceptPause gives a queue pair that we accepted time to come up.
	acceptPause = 2 * time.Second
)

type dialing struct {
	dialers [networkKinds]dialer
	// summoned means that someone else needs a TCP link: the peer knocked, or
	// another type of service waits for this one.
	summoned bool
}

type dialer struct {
	backoff sequence.Backoff
	timer   *time.Timer        // until the next attempt
	cancel  context.CancelFunc // of the attempt in progress
	began   time.Duration      // that attempt
	err     error              // of the last attempt, if it failed
	knocked bool               // the last attempt was a knock
}

func (c *conn) initDialing() {
	c.dialers[viaTCP].backoff = sequence.Backoff{Min: 2 * time.Millisecond, Max: maxBackoff}
	c.dialers[viaRDMA].backoff = sequence.Backoff{Min: 50 * time.Millisecond, Max: maxBackoff}
}

// wanted reports whether we have a reason of our own to want a link.
func (c *conn) wanted() bool {
	return c.hasDatagrams() || c.congestion.Len() > 0 && c.primary.hasFlows() || c.twin != nil && c.twin.wanted()
}

// hasFlows counts in those of other types of service whose traffic c carries.
func (c *conn) hasFlows() bool {
	return c.flows > 0 ||
		slices.ContainsFunc(c.node.conns[c.peer], func(other *conn) bool { return other.redirect == c && other.flows > 0 })
}

// needs reports whether the primary connection c should dial a transport.
func (c *conn) needs(v via) bool {
	n := c.node
	if n.closing || n.networks[v].transport == nil || v == viaRDMA && n.config.demandsTLS(c.peer) {
		return false
	}
	if c.stack != kernel {
		if c.link != nil {
			return v == viaRDMA && c.via == viaTCP
		}
		return c.wanted() || v == viaTCP && c.summoned
	}
	lane, other := c.lane(v), c.lane(1-v)
	otherUp := other != nil && other.link != nil
	switch {
	case lane != nil && lane.link != nil:
		return false
	case v == viaRDMA:
		return c.wanted() || otherUp
	case c.summoned || lane != nil && lane.inFlight():
		return true
	default:
		// A higher kernel does not knock for what it has to send again.
		return !otherUp && c.wanted() || lane != nil && c.isLower()
	}
}

// redial plans the attempts that c needs and has not planned.
func (c *conn) redial() {
	c = c.primary
	for v := range networkKinds {
		d := &c.dialers[v]
		if d.timer != nil || d.cancel != nil || !c.needs(v) {
			continue
		}
		if v == viaRDMA {
			d.backoff.Max = pick(c.link != nil || c.twin != nil && c.twin.link != nil, maxUpgradeBackoff, maxBackoff)
		}
		delay := d.backoff.Next(c.node.random)
		if d.knocked {
			delay += knockPause
		}
		if v == viaTCP && !c.summoned && c.dialers[viaRDMA].err == nil && c.needs(viaRDMA) {
			delay += rdmaHeadStart
		}
		c.attemptAfter(v, delay)
	}
}

// attemptAfter replaces the plan for the next attempt on a transport.
func (c *conn) attemptAfter(v via, delay time.Duration) {
	d := &c.dialers[v]
	d.stop()
	var timer *time.Timer
	timer = c.node.after(delay, func() {
		if d.timer == timer {
			d.timer = nil
			c.attempt(v)
		}
	})
	d.timer = timer
}

func (d *dialer) stop() {
	stopTimer(d.timer)
	d.timer = nil
}

// hurry makes the next attempt on a transport immediate.
func (c *conn) hurry(v via) {
	d := &c.dialers[v]
	d.stop()
	d.backoff.Reset()
	c.redial()
}

// summon asks for a TCP link on someone else's behalf.
func (c *conn) summon() {
	if c.summoned {
		return
	}
	c.summoned = true
	c.dialers[viaTCP].stop() // it may be waiting out RDMA's head start
	c.redial()
}

func (c *conn) linkCameUp(v via) {
	c.dialers[v].err = nil
	c.dialers[v].stop()
	if v == viaTCP {
		c.summoned = false
	} else if tcp := &c.dialers[viaTCP]; tcp.cancel != nil && c.stack != kernel {
		tcp.cancel() // it would replace the better link
	}
	c.chooseLane()
	c.redial()
	if c.tos == 0 {
		for _, other := range c.node.conns[c.peer] {
			if other.tos != 0 && other.primary == other && other.link == nil {
				other.hurry(viaTCP)
			}
		}
	}
}

func (c *conn) linkWentDown(v via, useful bool) {
	if useful {
		c.dialers[viaTCP].knocked = false
		c.dialers[v].stop()
		c.dialers[v].backoff.Reset()
	}
	c.redial()
}

func (c *conn) attempt(v via) {
	n, d := c.node, &c.dialers[v]
	w := &n.networks[v]
	if d.cancel != nil || !c.needs(v) || n.findConn(c.peer, c.tos) != c {
		return
	}
	if v == viaTCP && c.awaitsBase() {
		c.redial()
		return
	}
	c.attempts++
	c.attemptedAt = time.Now()
	t, hello := w.transport, c.appendMap(nil, true)
	knock, mapVersion := v == viaTCP && !c.isLower(), n.mapVersion
	ctx, cancel := context.WithTimeout(w.ctx, n.config.PeerTimeout)
	started := w.spawn(func() {
		defer cancel()
		g, err := n.dial(ctx, t, c, hello, knock)
		n.mu.Lock()
		defer n.unlock()
		d.cancel, d.knocked = nil, knock && err == nil
		if g != nil {
			g.via, g.dialed, g.mapVersion = v, true, mapVersion
			err = n.admitLink(ctx, g, c.tos)
		}
		c.endAttempt(v, err)
	})
	if started {
		d.cancel, d.began = cancel, n.now()
	} else {
		cancel()
	}
}

// dial opens a link and exchanges greetings. After a knock it returns neither a
// greeting nor an error. It is called without mu.
func (n *Node) dial(ctx context.Context, t transport.Transport, c *conn, hello []byte, knock bool) (*greeting, error) {
	io, err := t.Dial(ctx, c.peer, c.tos)
	if knock && (errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)) {
		return nil, nil // a kernel aborts a knock, at times before connect has returned
	} else if err != nil {
		return nil, err
	}
	g, err := n.exchangeGreetings(ctx, io, hello, knock)
	// A peer that we would let use plain text may not let us. Going up to TLS
	// lets a cluster turn it on one host at a time.
	if securer, ok := t.(transport.Securer); ok && errors.Is(err, transport.Rejection(wire.RejectNeedsTLS)) {
		if io, err = securer.DialTLS(ctx, c.peer); err == nil {
			return n.exchangeGreetings(ctx, io, hello, knock)
		}
	}
	return g, err
}

// exchangeGreetings closes io unless it returns a greeting. It is called without mu.
func (n *Node) exchangeGreetings(ctx context.Context, io transport.Link, hello []byte, knock bool) (*greeting, error) {
	start := n.now()
	// If the write fails, the peer may still have said why.
	writeErr := writeAll(ctx, io, hello)
	g, err := readGreeting(ctx, io)
	if err == nil && writeErr == nil && !knock {
		g.roundTrip = n.now() - start
		return g, nil
	}
	_ = io.Close()
	if knock && (err == nil || errors.Is(err, errNoGreeting)) {
		return nil, nil
	}
	if err == nil {
		err = writeErr
	}
	return nil, fmt.Errorf("handshake: %w", err)
}

func (c *conn) endAttempt(v via, err error) {
	n, d := c.node, &c.dialers[v]
	if v == viaTCP {
		c.summoned = false
	}
	if err != nil && !errors.Is(err, context.Canceled) {
		n.count(connDialFailed)
		if errors.Is(err, transport.ErrUntrusted) {
			n.turnAway(connDropUntrusted, c.peer, err)
		} else if errors.Is(err, transport.ErrRefused) {
			n.count(connRefusedByPeer)
		}
		if d.err == nil || v == viaTCP && c.attempts <= 1 {
			c.logEvent("dial failed", zap.Stringer("transport", v), zap.Error(err))
		}
		first := d.err == nil
		d.err = err
		if c.link == nil && (v == viaTCP || n.networks[viaTCP].open == nil) {
			c.connectError = err
		}
		if v == viaRDMA && first {
			c.dialers[viaTCP].stop() // the head start is over
		}
	}
	c.redial()
}

// rejection returns the frame that tells a peer why its link is not kept.
func rejection(code uint8) []byte { return transport.Rejection(code).Frame() }
