//go:build linux && !gords_portable

package client

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/gords/gords/internal/attach/shm"
	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
)

const (
	// maxWatched bounds the peers that a port asks the next node to watch.
	maxWatched = 1 << 15
	// watchDownFor is about how long a node watches a peer that is down.
	watchDownFor = 10 * time.Minute
)

// expectations are the news of congestion and of peers that a node owes a port
// which outlives it. They are guarded by the calling turn of the latest attachment.
type expectations struct {
	congestionMonitor bool
	congested         map[shm.Address]struct{}
	// peers is nil while the peer monitor is off.
	peers map[address.Node]watched
}

type watched struct {
	last endpoint.Notification
	at   time.Time
	// inherited means that the present node does not know what the program was told.
	inherited bool
	// incarnation is the peer's, or 0. With unchecked, it comes from an earlier node.
	incarnation uint64
	unchecked   bool
	// announced is an incarnation whose start the port has told of by itself.
	announced uint64
}

// check takes the incarnation in news of the peer, and reports whether the peer has
// restarted with no node there to see it.
func (w *watched) check(incarnation uint64) (missed bool) {
	if incarnation == 0 {
		return false
	}
	missed = w.unchecked && incarnation != w.incarnation
	w.incarnation, w.unchecked = incarnation, false
	if missed {
		w.announced = incarnation
	}
	return missed
}

// note takes a call that the node has answered with err.
func (x *expectations) note(c *shm.Call, err error) {
	switch {
	case c.Op == shm.OpSet && c.Option == endpoint.CongestionMonitor:
		x.congestionMonitor = c.Value != 0
	case c.Op == shm.OpSet && c.Option == endpoint.PeerMonitor && c.Value == 0:
		x.peers = nil
	case c.Op == shm.OpSet && c.Option == endpoint.PeerMonitor && x.peers == nil:
		x.peers = map[address.Node]watched{}
	case c.Op == shm.OpAdmit || c.Op == shm.OpSend:
		if x.congestionMonitor && c.Flags&endpoint.DontWait != 0 && errors.Is(err, endpoint.ErrCongested) {
			if x.congested == nil {
				x.congested = map[shm.Address]struct{}{}
			}
			x.congested[c.To] = struct{}{}
		}
		peer := c.To.Unpack("").Node()
		x.watch(peer, x.peers[peer])
	}
}

func (x *expectations) watch(peer address.Node, w watched) {
	if x.peers == nil || !peer.IP.IsValid() {
		return
	}
	if _, known := x.peers[peer]; !known && len(x.peers) >= maxWatched {
		x.forgetSome()
	}
	x.peers[peer] = w
}

// forgetSome makes room for many more peers, at the cost of those that are down first.
func (x *expectations) forgetSome() {
	x.forgetDown(0)
	maps.DeleteFunc(x.peers, func(address.Node, watched) bool { return len(x.peers) > maxWatched*3/4 })
}

func (x *expectations) forgetDown(since time.Duration) {
	maps.DeleteFunc(x.peers, func(_ address.Node, w watched) bool { return w.last.News == endpoint.Down && time.Since(w.at) >= since })
}

// hear takes a notification, and passes to tell whatever is news to the program.
func (x *expectations) hear(n endpoint.Notification, tell func(endpoint.Notification)) {
	if n.Uncongested {
		delete(x.congested, shm.Pack(n.Peer))
	}
	if n.News == 0 || n.News == endpoint.Lost {
		tell(n)
		return
	}
	peer := shm.Pack(n.Peer).Unpack("").Node()
	w := x.peers[peer]
	missed := w.check(n.Value)
	if missed {
		tell(endpoint.Notification{Peer: n.Peer, News: endpoint.Restarted})
	}
	known := w.announced != 0 && w.announced == n.Value
	if n.News != endpoint.Restarted {
		known = w.inherited && w.last.News == n.News
		w.last, w.at, w.inherited = n, time.Now(), false
	}
	x.watch(peer, w)
	if !known {
		tell(n)
	}
}

// inherit returns the peers for the next node to watch.
func (x *expectations) inherit() []address.Node {
	x.forgetDown(watchDownFor)
	for peer, w := range x.peers {
		w.inherited, w.unchecked = true, w.incarnation != 0
		x.peers[peer] = w
	}
	return slices.Collect(maps.Keys(x.peers))
}
