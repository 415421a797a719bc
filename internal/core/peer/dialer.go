package peer

import (
	"context"
	"errors"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
)

// When links are dialled.
//
// A slot dials all transports side by side. A better one has a head start, and goes on
// trying while a lesser one carries the traffic.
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
	// freeAttempts is how many in a row need not wait in a redialQueue.
	freeAttempts = 3
)

// dialState is that of a dialer.
//
//	      needed          its turn comes
//	idle ────────▶ planned ──────────────▶ dialling
//	 ▲ ▲ ▲           │ │                      │
//	 │ │ └───────────┘ │ the peer may not     │ the attempt ends,
//	 │ │  not needed   ▼ know the key         │ or is aborted
//	 │ └───────── awaitingBase                │
//	 └────────────────────────────────────────┘
//
// When the peer's own request is admitted, any state becomes planned, with a long pause.
type dialState uint8

const (
	idle dialState = iota
	// planned waits for a timer and, after a few attempts, in a redialQueue.
	planned
	dialling
	// awaitingBase lasts until the slot's base shows that the peer knows its key, or
	// the peer knocks for it.
	awaitingBase
)

// dialer makes a slot's attempts on one transport.
type dialer struct {
	slot    *slot
	network *network

	state dialState
	// epoch counts the changes of state, so that an old timer or attempt does nothing.
	// Leave stops the one that belongs to this state, if there is one.
	epoch uint32
	leave func()

	summoned     bool // the peer has knocked since the last attempt ended
	backoff      sequence.Backoff
	route        *route        // of the last attempt
	tries        int           // since a link was last of use
	hangUps      int           // in a row
	began, ended time.Duration // the last attempt
	pause        time.Duration // is added to the wait before the next
	err          error         // of the last attempt that failed, until a link comes up
}

func (d *dialer) enter(state dialState) {
	if d.leave != nil {
		d.leave()
	}
	d.state, d.leave = state, nil
	d.epoch++
}

// unplan drops the plan, if there is one.
func (d *dialer) unplan() {
	if d.state == planned {
		d.enter(idle)
	}
}

// abort also ends the attempt in progress.
func (d *dialer) abort() {
	if d.state == dialling {
		d.summoned = false
		d.enter(idle)
	}
	d.unplan()
}

// hurry makes the next attempt immediate.
func (d *dialer) hurry() {
	d.unplan()
	d.backoff.Reset()
	d.tries = 0
}

// rest is for when the peer has shown that it is there, and knows the key.
func (d *dialer) rest() {
	if d.state != dialling {
		d.enter(idle)
	}
}

// needed reports whether the transport should be dialled.
func (d *dialer) needed() bool {
	s, w := d.slot, d.network
	p := s.peer
	if d.state == awaitingBase || p.isClient() || !w.serves(p.addr) || s.key.Index != 0 && !w.Streams || d.lacksRoute() {
		return false
	}
	first := s.members[0]
	return p.peering.Needs(view{p}, protocol.Demand{
		Key: protocol.Key(s.key), Streams: w.Streams,
		Wanted: s.wanted(), Summoned: d.summoned, Awaited: d.awaited(), Linked: s.linked(),
		Better: first.successor == nil && first.status.State <= path.Up && (w.rank < first.status.Transport || d.hasBetterRoute()),
		Own:    s.memberOn(p.peering, p.process.stack, w.rank).describe(),
	})
}

func (d *dialer) awaited() bool { return d.network.Streams && d.slot.awaited() }

// needsBase reports whether the peer may be one that does not know the slot's key.
func (d *dialer) needsBase() bool {
	s := d.slot
	if !d.network.Streams || s.key == (path.Key{}) || d.summoned {
		return false
	}
	inDoubt := (d.err != nil || d.state == awaitingBase) && s.peer.find(s.baseKey()).best() == nil
	return !s.peer.peering.SkipsBase(protocol.Key(s.key), inDoubt)
}

func (d *dialer) approach() protocol.Approach {
	if !d.network.Streams {
		return protocol.Approach{}
	}
	p := d.slot.peer
	return p.peering.Approach(view{p}, protocol.Key(d.slot.key))
}

// planDials plans the attempts that s needs and has not planned.
func (s *slot) planDials() {
	headStart := time.Duration(0)
	for _, d := range s.dialers {
		if d.state == awaitingBase && !d.needsBase() {
			d.enter(idle)
			d.hurry()
		}
		if !d.needed() {
			continue
		}
		if d.state == idle {
			d.plan(d.drawDelay(headStart))
		}
		if d.err == nil {
			headStart += d.network.HeadStart
		}
	}
}

// drawDelay takes the next step of the backoff, and returns the wait before an attempt.
func (d *dialer) drawDelay(headStart time.Duration) time.Duration {
	p, least := d.slot.peer, d.approach().Pause
	if d.summoned {
		return least
	}
	least += d.rivalDelay()
	d.backoff.Min, d.backoff.Max = d.network.MinBackoff, maxBackoff
	if d.slot.linked() && !d.network.Streams {
		d.backoff.Max = maxUpgradeBackoff
	}
	rested := p.env.Now() - d.ended
	delay := max(d.backoff.Next(p.random)-rested, least) + d.pause
	if !d.awaited() {
		delay += headStart
	}
	return delay
}

// plan replaces what the dialer is doing with an attempt after delay.
func (d *dialer) plan(delay time.Duration) {
	d.enter(planned)
	p, epoch := d.slot.peer, d.epoch
	attempt := func() (made bool) {
		p.locked(func(*Peer) {
			p.review() // with the plan in place, so that it makes no other
			if d.epoch == epoch {
				d.attempt()
				made = d.state == dialling
			}
		})
		return made
	}
	due := func() { attempt() }
	if d.tries >= freeAttempts && !d.summoned {
		queue := p.table.redialOthers
		if p.greeted && !d.slot.linked() && p.env.Ticks.Load()-p.linkedAt <= crowdedTicks {
			queue = p.table.redialRecent
		}
		due = func() { queue.add(attempt) }
	}
	stop := p.table.scheduler.After(delay, due)
	d.leave = func() { stop() }
}

// attempt starts one if it is still needed.
func (d *dialer) attempt() {
	s, w := d.slot, d.network
	p := s.peer
	switch {
	case !d.needed():
		d.enter(idle)
		return
	case d.needsBase():
		d.awaitBase()
		return
	}
	d.enter(dialling)
	epoch := d.epoch
	a := s.newAttempt(w)
	a.Approach, d.route = d.approach(), p.routes.pick(s.key.Index)
	if d.route != p.routes.first() || s.linked() && d.hasBetterRoute() {
		a.take(d.route)
	}
	cancel := w.spawn(func(ctx context.Context) {
		greeted, err := a.run(ctx)
		p.locked(func(*Peer) {
			if d.epoch == epoch {
				d.end(greeted, err)
				p.review()
			}
		})
	})
	if cancel == nil { // the transport is stopping
		d.enter(idle)
		return
	}
	d.leave = func() { cancel(nil) }
	d.began, s.attemptedAt = p.env.Now(), time.Now()
	d.tries++
	s.attempts++
}

func (d *dialer) awaitBase() {
	p := d.slot.peer
	_, err := p.open(d.slot.baseKey())
	if err != nil {
		d.slot.connectError = err
		d.enter(idle)
	} else {
		d.enter(awaitingBase)
		p.reroute()
	}
	p.review()
}

// end takes the outcome of an attempt. A knock that has done its work brings neither a
// greeting nor an error.
func (d *dialer) end(greeted bool, err error) {
	s, p := d.slot, d.slot.peer
	d.enter(idle)
	d.summoned, d.ended, d.pause = false, p.env.Now(), 0
	if greeted && d.network.Streams {
		p.undiallable = false
	}
	switch {
	case err == nil && !greeted:
		d.pause = knockPause
	case errors.Is(err, errOtherNode) && d.network.Streams && d.route == p.routes.first():
		d.backoff.Reset() // the next dial may be dealt to the right one
		s.connectError = err
		s.doubtLinks()
	case err != nil && !errors.Is(err, context.Canceled):
		trial := p.peering.DialFailed(protocol.Key(s.key))
		if !trial {
			d.fail(err)
		}
	}
}

func (d *dialer) fail(err error) {
	s, w := d.slot, d.network
	p := s.peer
	p.env.Counters.Inc(stats.ConnDialFailed)
	unwelcome := d.meansNoClients(err)
	if unwelcome {
		err = errNoClients
		for m := range p.members() {
			m.FailAll(endpoint.NoClients)
		}
	}
	if errors.Is(err, transport.ErrUntrusted) {
		_ = p.table.turnAway(stats.ConnDropUntrusted, p.addr, err)
	} else if errors.Is(err, transport.ErrRefused) {
		p.env.Counters.Inc(stats.ConnRefusedByPeer)
	}
	lesser := s.dialers[w.rank+1:]
	fields := []zap.Field{zap.String("transport", w.Name), zap.Error(err), zap.Stringer("peer", p.addr), zap.Uint8("tos", s.key.TOS)}
	if needsOperator(err) && !needsOperator(d.err) {
		p.env.Log.Warn("dial failed", fields...)
	} else if d.err == nil {
		p.env.Log.Info("dial failed", fields...)
	}
	if d.err == nil {
		for _, other := range lesser {
			other.unplan() // the head start is over
		}
	}
	d.err = err
	// A failure says little while there is a lesser transport to try, or another route.
	if slices.ContainsFunc(lesser, func(other *dialer) bool { return !other.network.Optional }) {
		return
	}
	d.route.doubt(p.env.Now())
	if !s.linked() {
		s.connectError = err
	}
	if !s.linked() && !p.routes.hasOther(d.route) {
		p.lossReason = err
	}
}

// needsOperator reports whether a dial will fail until somebody changes a setting.
func needsOperator(err error) bool {
	return errors.Is(err, transport.ErrRefused) || errors.Is(err, transport.ErrUntrusted)
}
