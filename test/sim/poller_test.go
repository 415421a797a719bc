package sim

import (
	"math"
	"slices"
	"time"

	"github.com/gords/gords/internal/core/transport"
)

// poller is a [transport.Poller] that gives no more than the interface promises:
// while it is disarmed, no link ends a Wait. The network's mutex guards it.
type poller struct {
	network            *network
	changed            chan struct{}
	alarm              *time.Timer
	watched            []*end
	armed, interrupted bool
}

func (n *network) newPoller() *poller {
	return &poller{network: n, changed: make(chan struct{}, 1), alarm: time.NewTimer(math.MaxInt64)}
}

func (p *poller) Watch(link transport.Link, id int32, before, now transport.Interest) error {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	e := endOf(link)
	if e.interest != before || e.closed {
		p.network.history.failf("contract: %v lost track of what a link is watched for", e.station.addr)
	}
	if before == 0 {
		p.watched = append(p.watched, e)
	} else if now == 0 {
		p.watched = slices.DeleteFunc(p.watched, func(other *end) bool { return other == e })
	}
	e.watcher, e.id, e.interest = func() { kick(p.changed) }, id, now
	kick(p.changed)
	return nil
}

func (p *poller) appendReady(ids []int32) []int32 {
	for _, e := range p.watched {
		if e.ready() {
			ids = append(ids, e.id)
		}
	}
	return ids
}

func (p *poller) Poll(ids []int32) []int32 {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	return p.appendReady(ids)
}

func (p *poller) Wait(ids []int32) []int32 {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	for !p.interrupted {
		if ready := p.appendReady(ids); p.armed && len(ready) > len(ids) {
			return ready
		}
		p.network.mu.Unlock()
		<-p.changed
		p.network.mu.Lock()
	}
	p.interrupted = false
	return ids
}

func (p *poller) Interrupt() {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	p.interrupted = true
	kick(p.changed)
}

func (*poller) Mute() {}

func (p *poller) Arm(on bool) {
	p.network.mu.Lock()
	defer p.network.mu.Unlock()
	p.armed = on
	kick(p.changed)
}

func (p *poller) Nap(d time.Duration) { time.Sleep(d) }

func (p *poller) SetAlarm(d time.Duration) { p.alarm.Reset(d) }

func (p *poller) AwaitAlarm() { <-p.alarm.C }

func (p *poller) Close() {}
