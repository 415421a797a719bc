//go:build linux && !gords_portable

package ib

import "sync/atomic"

// credits is the flow control between gords nodes: each send uses up one of the
// receives that the peer has posted, and each header gives back those that we
// have posted again. Towards a kernel it allows everything and grants nothing.
//
// When half of our ring is owed and no frame is leaving, a bare update goes out.
// The last credit is kept for that, so whoever is left with none has just given
// the peer some, and the two can never both be unable to send. An update makes
// the peer owe one credit, which is less than half a ring, so updates die down.
//
// The reader calls gain and owe; the rest need the sender's lock.
type credits struct {
	enabled   bool
	threshold int64
	available atomic.Int64
	owed      atomic.Int64
}

func (c *credits) start(offered, ring int) {
	c.enabled, c.threshold = offered > 0, int64(ring/2)
	c.available.Store(int64(offered))
}

func (c *credits) gain(n int) {
	if c.enabled && n > 0 {
		c.available.Add(int64(n))
	}
}

func (c *credits) owe(n int) {
	if c.enabled {
		c.owed.Add(int64(n))
	}
}

func (c *credits) allowFrame() bool { return !c.enabled || c.available.Load() > 1 }

// updateDue needs no lock.
func (c *credits) updateDue() bool {
	return c.enabled && c.owed.Load() >= c.threshold && c.available.Load() > 0
}

// spend pays for a send, and returns the credits that it is to grant.
func (c *credits) spend() uint8 {
	if !c.enabled {
		return 0
	}
	c.available.Add(-1)
	grant := min(c.owed.Load(), 0xff)
	c.owed.Add(-grant)
	return uint8(grant)
}
