package path

import (
	"sync"
	"sync/atomic"

	"github.com/gords/gords/internal/core/wire"
)

// maxRequests bounds the requests for room that a link can make inboxes keep.
// Further ones are granted at once, and the hard limit has to do.
const maxRequests = 4096

// grantQueue carries requests to inboxes, and their grants back to the link.
type grantQueue struct {
	task Task
	// answered means that there are answers, and may be read without the lock.
	answered atomic.Bool

	mu       sync.Mutex // a leaf
	closed   bool
	requests int // that have no answer yet
	answers  []wire.Control
}

// Grant implements [inbox.Requester].
func (g *grantQueue) Grant(from, to uint16, size int) {
	c := wire.Control{Op: wire.OpGrant, Port: to, Value: uint64(from), Length: max(size, 0)}
	if size < 0 {
		c.Code = wire.Unlimited
	}
	g.mu.Lock()
	g.answers = append(g.answers, c)
	g.answered.Store(true)
	g.mu.Unlock()
	g.task.Schedule()
}

// Up implements [inbox.Requester].
func (g *grantQueue) Up() bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	return !g.closed
}

func (g *grantQueue) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.closed = true
}

// request passes one on to its inbox, or to the keeper of its foreign regions. It reports false if the
// peer asks on and on without reading the answers.
func (g *grantQueue) request(env *Env, c *wire.Control) bool {
	in, from := env.Inboxes.At(c.Port), uint16(c.Value)
	g.mu.Lock()
	g.requests += min(c.Length, 1)
	waiting := g.requests
	g.mu.Unlock()
	switch {
	case c.Code == wire.AwaitOwner && c.Length > 0:
		if in != nil {
			in.Request(g, from, 0)
		}
		if r := (ownerRequest{g, from, c.Port}); waiting > maxRequests || !env.Regions.Keeper(c.Port).Await(r) {
			r.Wake()
		}
	case in != nil && (c.Length == 0 || waiting <= maxRequests):
		in.Request(g, from, min(c.Length, wire.MaxPayload+overhead))
	case c.Length > 0 && in == nil:
		g.Grant(from, c.Port, -1)
	case c.Length > 0:
		g.Grant(from, c.Port, c.Length)
	}
	return waiting < 64*maxRequests
}

// drain passes the answers to send, which must not call an inbox.
func (g *grantQueue) drain(send func(wire.Control)) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, c := range g.answers {
		send(c)
	}
	g.requests -= len(g.answers)
	g.answers = g.answers[:0]
	g.answered.Store(false)
}

func (l *link) receiveRequest(c *wire.Control) {
	if !l.grants.request(l.env, c) {
		l.violate("it asks for room and does not read the answers")
	}
}

func (p *Path) takeGrant(c wire.Control) {
	if c.Code == wire.Unlimited {
		c.Length = -1
	}
	p.queue.Grant(uint16(c.Value), c.Port, c.Length)
}
