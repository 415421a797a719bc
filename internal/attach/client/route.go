package client

import (
	"maps"

	"github.com/gords/gords/internal/attach/direct"
	"github.com/gords/gords/internal/attach/shm"
)

// maxRoutes is how many destinations an attachment takes on before it forgets those that it can.
const maxRoutes = 4096

// route is what an attachment knows of one destination. It is guarded by the port's sendMu.
type route struct {
	to shm.Address
	// allowance is how many bytes the node has promised to take. That and the direct ring's
	// permit hold while the node's count of revocations is this one.
	allowance   int
	revocations uint32
	direct      *direct.Sender
	// sent counts the datagrams that only a flush reports on, and confirmed those that
	// one has covered. Only a port that outlives its node counts them.
	sent, confirmed int
	// Of the senders that are blocked, only the one who has the turn asks the node again.
	blocked int
	asking  turn
}

// setDirect replaces the direct ring, with nil for none.
func (r *route) setDirect(ring *direct.Sender) {
	if r.direct != nil {
		r.direct.Close()
	}
	r.direct = ring
}

// routes are those of an attachment. They are guarded by the port's sendMu.
type routes struct {
	each map[shm.Address]*route
	last *route
	// kept is how many could not be forgotten the last time.
	kept int
	// allowance is what the node's latest promise leaves for all together.
	allowance int
	// unconfirmed has a token if any route may have such datagrams.
	unconfirmed chan struct{}
}

// to returns the route to a destination, which it adds if need be.
func (rs *routes) to(to *shm.Address) *route {
	if rs.last == nil || rs.last.to != *to {
		rs.last = rs.find(*to)
	}
	return rs.last
}

func (rs *routes) find(to shm.Address) *route {
	if r := rs.each[to]; r != nil {
		return r
	}
	if len(rs.each) >= rs.kept+maxRoutes {
		rs.forget()
	}
	r := &route{to: to}
	rs.each[to] = r
	return r
}

// forget leaves the unconfirmed datagrams of those that go to the route with no address.
func (rs *routes) forget() {
	others := new(route)
	maps.DeleteFunc(rs.each, func(_ shm.Address, r *route) bool {
		if r.direct != nil || r.blocked > 0 {
			return false
		}
		others.sent += r.sent - r.confirmed
		return true
	})
	rs.each[shm.Address{}], rs.kept = others, len(rs.each)
}
