// Package deadline says when a call on a socket must stop waiting, for embedded
// and attached sockets alike.
package deadline

import (
	"context"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"
)

// Deadline is one of a socket's two. It is safe for concurrent use.
type Deadline struct {
	// Wake is called when the deadline passes. It is set before the first use.
	Wake   func()
	passed atomic.Bool

	mu    sync.Mutex
	at    time.Time
	timer *time.Timer
}

// Passed costs one load.
func (d *Deadline) Passed() bool { return d.passed.Load() }

// Set moves the deadline. The zero time means never.
func (d *Deadline) Set(t time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.at = t
	d.review()
}

func (d *Deadline) review() {
	left := time.Until(d.at)
	d.passed.Store(!d.at.IsZero() && left <= 0)
	switch {
	case d.Passed():
		d.Wake()
	case d.at.IsZero():
		if d.timer != nil {
			d.timer.Stop()
		}
	case d.timer != nil:
		d.timer.Reset(left)
	default:
		// Looking again copes with a call that was already due for an earlier time.
		d.timer = time.AfterFunc(left, func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			d.review()
		})
	}
}

// Err returns why a call under d cannot go on, if it cannot.
func (d *Deadline) Err(ctx context.Context, closed bool) error {
	switch {
	case closed:
		return net.ErrClosed
	case d.Passed():
		return os.ErrDeadlineExceeded
	}
	return ctx.Err()
}
