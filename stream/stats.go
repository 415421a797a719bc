package stream

import (
	"errors"
	"net"
	"sync/atomic"
	"syscall"
)

// Stats counts what an [Endpoint] has done. All but Open only grow.
type Stats struct {
	// Dialed and Accepted count the streams that the program has got, and Open those of
	// them that it has yet to close.
	Dialed, Accepted, Open uint64
	// DialsRefused counts the endpoint's dials that matched ECONNREFUSED, and DialsFailed
	// those that failed otherwise, as by their context.
	DialsRefused, DialsFailed uint64
	// Reset counts the streams whose peer died, restarted or reset them, and TimedOut
	// those whose peer fell silent.
	Reset, TimedOut uint64

	// Malformed datagrams are not in this package's format, or break its rules.
	Malformed uint64
	// Stray datagrams belong to no stream, or to one that has ended.
	Stray uint64
	// Refused counts the dials of others that found no listener or a full backlog.
	Refused uint64
}

type counts struct {
	dialed, accepted, dialsRefused, dialsFailed, reset, timedOut atomic.Uint64
	open                                                         atomic.Int64
}

func (c *counts) noteDial(err error) {
	switch {
	case err == nil:
		c.dialed.Add(1)
		c.open.Add(1)
	case errors.Is(err, syscall.ECONNREFUSED):
		c.dialsRefused.Add(1)
	default:
		c.dialsFailed.Add(1)
	}
}

func (c *counts) noteEnd(err error) {
	if errors.Is(err, syscall.ETIMEDOUT) {
		c.timedOut.Add(1)
	} else if !errors.Is(err, net.ErrClosed) {
		c.reset.Add(1)
	}
}

// Stats returns the counters.
func (e *Endpoint) Stats() Stats {
	c := &e.counts
	return Stats{
		Dialed: c.dialed.Load(), Accepted: c.accepted.Load(), Open: uint64(c.open.Load()),
		DialsRefused: c.dialsRefused.Load(), DialsFailed: c.dialsFailed.Load(), Reset: c.reset.Load(), TimedOut: c.timedOut.Load(),
		Malformed: e.mux.Malformed.Load(), Stray: e.mux.Stray.Load(), Refused: e.mux.Refused.Load(),
	}
}
