//go:build linux && !gords_portable

package client

import (
	"maps"

	"github.com/gords/gords/internal/attach/direct"
	"github.com/gords/gords/internal/attach/shm"
)

// maxDestinations is how many destinations an attachment takes on before it forgets those that it can.
const maxDestinations = 4096

// destination is what an attachment knows of a socket that it sends to. It is guarded by the port's sendMu.
type destination struct {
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
func (r *destination) setDirect(ring *direct.Sender) {
	if r.direct != nil {
		r.direct.Close()
	}
	r.direct = ring
}

// destinations are those of an attachment. They are guarded by the port's sendMu.
type destinations struct {
	each map[shm.Address]*destination
	last *destination
	// kept is how many could not be forgotten the last time.
	kept int
	// allowance is what the node's latest promise leaves for all together.
	allowance int
	// unconfirmed has a token if any destination may have such datagrams.
	unconfirmed chan struct{}
}

// to returns the destination with an address, which it adds if need be.
func (ds *destinations) to(to *shm.Address) *destination {
	if ds.last == nil || ds.last.to != *to {
		ds.last = ds.find(*to)
	}
	return ds.last
}

func (ds *destinations) find(to shm.Address) *destination {
	if r := ds.each[to]; r != nil {
		return r
	}
	if len(ds.each) >= ds.kept+maxDestinations {
		ds.forget()
	}
	r := &destination{to: to}
	ds.each[to] = r
	return r
}

// forget leaves the unconfirmed datagrams of those that go to the destination with no address.
func (ds *destinations) forget() {
	others := new(destination)
	maps.DeleteFunc(ds.each, func(_ shm.Address, r *destination) bool {
		if r.direct != nil || r.blocked > 0 {
			return false
		}
		others.sent += r.sent - r.confirmed
		return true
	})
	ds.each[shm.Address{}], ds.kept = others, len(ds.each)
}
