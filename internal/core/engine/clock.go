package engine

import (
	"sync"
	"sync/atomic"
	"time"
)

// clock is a node's slow one. It runs only while there are flows or peers.
type clock struct {
	period  time.Duration
	timer   *time.Timer
	running atomic.Bool

	mu      sync.Mutex // held during a tick
	stopped bool
}

// init has tick called for each period, until it reports false.
func (c *clock) init(period time.Duration, tick func() bool) {
	c.period = period
	c.timer = time.AfterFunc(time.Hour, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.running.Store(false)
		if c.stopped {
			return
		}
		busy := tick()
		if busy {
			c.keepRunning()
		}
	})
	c.timer.Stop()
}

// keepRunning may be called under any lock.
func (c *clock) keepRunning() {
	if !c.running.Swap(true) {
		c.timer.Reset(c.period)
	}
}

func (c *clock) stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stopped = true
	c.running.Store(true)
	c.timer.Stop()
}

// tasks is the short-lived goroutines of a node's parts.
type tasks struct {
	mu      sync.Mutex // a leaf
	ended   bool
	running sync.WaitGroup
}

// run does nothing after wait, when all that f could act on is gone.
func (t *tasks) run(f func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.ended {
		t.running.Go(f)
	}
}

func (t *tasks) wait() {
	t.mu.Lock()
	t.ended = true
	t.mu.Unlock()
	t.running.Wait()
}
