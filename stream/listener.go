package stream

import (
	"context"
	"net"

	"github.com/gords/gords/internal/core/wait"
)

type listener struct {
	endpoint *Endpoint
	waiting  []*conn // guarded by endpoint.mu
	arrived  chan struct{}
	closed   chan struct{}
}

func (l *listener) Addr() net.Addr { return l.endpoint.Addr() }

// Stats returns the counters of the listener's endpoint.
func (l *listener) Stats() Stats { return l.endpoint.Stats() }

func (l *listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: network, Addr: l.Addr(), Err: err}
}

// Accept does not read the socket while it waits. It nearly always is waiting, and
// would leave every Read to be woken by it.
func (l *listener) Accept() (net.Conn, error) {
	for stopped := l.endpoint.mux.Stopped(); stopped.Err() == nil; {
		if c := l.take(); c != nil {
			return c, nil
		}
		select {
		case <-l.arrived:
		case <-stopped.Done():
		case <-l.closed:
			return nil, l.opError("accept", net.ErrClosed)
		}
	}
	return nil, l.opError("accept", context.Cause(l.endpoint.mux.Stopped()))
}

func (l *listener) take() *conn {
	l.endpoint.mu.Lock()
	defer l.endpoint.mu.Unlock()
	if len(l.waiting) == 0 {
		return nil
	}
	c := l.waiting[0]
	l.waiting[0], l.waiting = nil, l.waiting[1:]
	if len(l.waiting) > 0 {
		wait.Kick(l.arrived)
	}
	l.endpoint.hold()
	l.endpoint.counts.accepted.Add(1)
	l.endpoint.counts.open.Add(1)
	return c
}

// Close resets the streams that were not accepted.
func (l *listener) Close() error {
	e := l.endpoint
	e.mu.Lock()
	open, waiting := e.listener == l, l.waiting
	if open {
		e.listener, l.waiting = nil, nil
		close(l.closed)
	}
	e.mu.Unlock()
	if !open {
		return l.opError("close", net.ErrClosed)
	}
	for _, c := range waiting {
		c.abort(net.ErrClosed)
		c.freePort()
	}
	e.release()
	return nil
}
