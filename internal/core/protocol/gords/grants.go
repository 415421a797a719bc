package gords

import (
	"sync"
	"sync/atomic"

	"github.com/gords/gords/internal/core/inbox"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/memory/lease"
)

// maxRequests bounds the requests for room that a link can make inboxes keep.
// Further ones are granted at once, and the hard limit has to do.
const maxRequests = 4096

// Grants carries requests to inboxes, and their grants back to the link.
type Grants struct {
	Task protocol.Task
	// answered means that there are answers, and may be read without the lock.
	answered atomic.Bool

	mu       sync.Mutex // a leaf
	closed   bool
	requests int // that have no answer yet
	answers  []wire.Control
}

// Grant implements [inbox.Requester].
func (g *Grants) Grant(from, to uint16, size int) {
	c := wire.Control{Op: wire.OpGrant, Port: to, Value: uint64(from), Length: max(size, 0)}
	if size < 0 {
		c.Code = wire.Unlimited
	}
	g.mu.Lock()
	g.answers = append(g.answers, c)
	g.answered.Store(true)
	g.mu.Unlock()
	g.Task.Schedule()
}

// Up implements [inbox.Requester].
func (g *Grants) Up() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return !g.closed
}

// Close is for when the link has ended.
func (g *Grants) Close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
}

// Request passes one on to its inbox, or to the keeper of its foreign regions. It
// reports false if the peer asks on and on without reading the answers.
func (g *Grants) Request(inboxes *inbox.Table, regions *lease.Regions, c *wire.Control) bool {
	in, from := inboxes.At(c.Port), uint16(c.Value)
	g.mu.Lock()
	g.requests += min(c.Length, 1)
	waiting := g.requests
	g.mu.Unlock()
	switch {
	case c.Code == wire.AwaitOwner && c.Length > 0:
		if in != nil {
			in.Request(g, from, 0)
		}
		r := ownerRequest{g, from, c.Port}
		queued := waiting <= maxRequests && regions.Keeper(c.Port).Await(r)
		if !queued {
			r.Wake()
		}
	case in != nil && (c.Length == 0 || waiting <= maxRequests):
		in.Request(g, from, min(c.Length, wire.MaxPayload+wire.HeaderLen))
	case c.Length > 0 && in == nil:
		g.Grant(from, c.Port, -1)
	case c.Length > 0:
		g.Grant(from, c.Port, c.Length)
	}
	return waiting < 64*maxRequests
}

// Drain passes the answers to send, which must not call an inbox.
func (g *Grants) Drain(send func(wire.Control)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, c := range g.answers {
		send(c)
	}
	g.requests -= len(g.answers)
	g.answers = g.answers[:0]
	g.answered.Store(false)
}

// ownerRequest is the request of a sender whose operation was postponed.
type ownerRequest struct {
	*Grants
	from, to uint16
}

// Wake implements [lease.Waiter].
func (r ownerRequest) Wake() { r.Grant(r.from, r.to, -1) }
