//go:build !linux || gords_portable

// Package poll watches a node's links. Without epoll, they say themselves when they are ready.
package poll

import (
	"slices"
	"sync"
	"time"

	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wait"
)

// Signals is a [transport.Poller] for links that are each a [transport.Signaller].
type Signals struct {
	wake  chan struct{}
	alarm *time.Timer

	mu      sync.Mutex // comes before a link's
	members map[int32]*member
	// listed has those that may be ready. One stays until it is seen not to be.
	listed []*member
}

type member struct {
	id       int32
	link     transport.Signaller
	interest transport.Interest
	listed   bool
}

// New returns a poller that is always armed.
func New(bool) (*Signals, error) {
	p := &Signals{wake: make(chan struct{}, 1), alarm: time.NewTimer(time.Hour), members: map[int32]*member{}}
	p.alarm.Stop()
	return p, nil
}

// Watch implements [transport.Poller].
func (p *Signals) Watch(link transport.Link, id int32, before, now transport.Interest) error {
	p.mu.Lock()
	if before == 0 {
		m := &member{id: id, link: link.(transport.Signaller)}
		m.link.OnReady(func() { p.list(m) })
		p.members[id] = m
	}
	m := p.members[id]
	m.interest = now
	if now == 0 {
		delete(p.members, id)
	}
	p.mu.Unlock()
	p.list(m)
	return nil
}

func (p *Signals) list(m *member) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !m.listed {
		m.listed = true
		p.listed = append(p.listed, m)
	}
	wait.Kick(p.wake)
}

// Poll implements [transport.Poller].
func (p *Signals) Poll(ids []int32) []int32 {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.listed = slices.DeleteFunc(p.listed, func(m *member) bool {
		m.listed = m.link.Ready()&m.interest != 0
		if m.listed {
			ids = append(ids, m.id)
		}
		return !m.listed
	})
	return ids
}

// Wait implements [transport.Poller]. It may return for no reason.
func (p *Signals) Wait(ids []int32) []int32 {
	if ready := p.Poll(ids); len(ready) > len(ids) {
		return ready
	}
	<-p.wake
	return ids
}

// Interrupt implements [transport.Poller].
func (p *Signals) Interrupt() { wait.Kick(p.wake) }

// Arm does nothing, since a link's goroutine is woken for each packet anyway.
func (*Signals) Arm(bool) {}

// Mute does nothing either.
func (*Signals) Mute() {}

// Nap implements [transport.Poller].
func (*Signals) Nap(d time.Duration) { time.Sleep(d) }

// SetAlarm implements [transport.Poller].
func (p *Signals) SetAlarm(d time.Duration) { p.alarm.Reset(d) }

// AwaitAlarm implements [transport.Poller].
func (p *Signals) AwaitAlarm() { <-p.alarm.C }

// Close implements [transport.Poller].
func (p *Signals) Close() { p.alarm.Stop() }
