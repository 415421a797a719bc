package inbox

import (
	"github.com/gords/gords/internal/core/sequence"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/wire"
)

// Grants.
//
// A sender that has seen the port congested asks for room before it sends, a few
// datagrams at a time, and its next request gives back the last grant. Requests
// are served in turn, so a datagram crosses the wire once and shares are fair.
//
// While the owner reads, grants keep the queue below its limit, so that senders
// who know only the map get their turn too. While it does not, they fill the
// queue to its hard limit, as the datagrams would have without them. When the
// owner has caught up, senders are told to stop asking.

// Requester is a link on which senders ask for room.
type Requester interface {
	// Grant answers the request of port from at port to, with a negative size for
	// no limit. It is called under locks, as Up is.
	Grant(from, to uint16, size int)
	Up() bool
}

type sender struct {
	link Requester
	port uint16
}

type request struct {
	sender
	size int
}

type grants struct {
	// limiting lasts from congestion until the queue is empty and nobody waits.
	limiting bool
	// consumed says that the owner has read since the last tick, and stopped that
	// it did not in the tick before, or since the limiting began.
	consumed, stopped bool
	requests          sequence.Ring[request]
	granted           map[sender]int
	promised          int // the sum of granted
}

// Request asks for room for size bytes, or with 0 only gives back a grant.
func (in *Inbox) Request(link Requester, port uint16, size int) {
	in.change(func() {
		s := sender{link, port}
		in.promised -= in.granted[s]
		delete(in.granted, s)
		if size > 0 {
			*in.requests.Push() = request{s, size}
		}
	})
}

func (in *Inbox) grant() {
	if !in.limiting && in.Congested() {
		in.limiting, in.consumed, in.stopped = true, false, true
	}
	level := in.limit * 3 / 4
	switch {
	case in.unread == 0:
		// Whoever has not used a grant by now must not keep the owner waiting.
		clear(in.granted)
		in.limiting = in.limiting && in.requests.Len() > 0 && !in.closed
		in.promised, level = 0, max(level, wire.MaxPayload)
	case in.stopped && !in.consumed:
		level = in.hardLimit() - wire.MaxPayload
	case in.Congested():
		return
	}
	for ; in.requests.Len() > 0 && (!in.limiting || in.unread+in.promised < level); in.requests.Pop() {
		switch r := in.requests.At(0); {
		case !in.limiting:
			r.link.Grant(r.port, in.port, -1)
		case r.link.Up():
			r.link.Grant(r.port, in.port, r.size)
			if in.granted == nil {
				in.granted = map[sender]int{}
			}
			in.granted[r.sender] += r.size
			in.promised += r.size
			in.counters.Inc(stats.RecvGranted)
		}
	}
}

func (in *Inbox) tickGrants() {
	if !in.limiting {
		in.requests.Shrink()
		return
	}
	in.collect()
	in.stopped, in.consumed = !in.consumed, false
	in.requests.Filter(func(r *request) bool { return r.link.Up() })
	in.review()
	in.forward()
}
