package sim

import (
	"slices"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/wire"
)

// news is what a socket that monitors peers knows of one.
type news struct {
	state     endpoint.News // Up or Down, unless it was told of neither
	restarted bool
	// sender is the last that the socket has heard from. Succeeded says that one before
	// it was of another process, in a way that shows.
	sender    *socket
	succeeded bool
}

var newsNames = [...]string{0: "unheard of", endpoint.Up: "up", endpoint.Down: "down", endpoint.Restarted: "restarted"}

// watch is for a socket that is new.
func (w *world) watch(s *socket) {
	w.logf("%v monitors peers", s.addr)
	s.news = map[*host]*news{}
	w.expect(s.port.Set(endpoint.PeerMonitor, 1))
}

func (s *socket) newsOf(peer *host) *news {
	if s.news[peer] == nil {
		s.news[peer] = new(news)
	}
	return s.news[peer]
}

func (s *socket) heardFrom(sender *socket) {
	p := sender.process
	if s.news == nil || p.host == s.process.host || p.host.client != nil {
		return
	}
	n := s.newsOf(p.host)
	if last := n.sender; last != nil && last.process != p {
		n.succeeded = n.succeeded || last.tos == sender.tos || s.process.greets && (p.greets || last.process.greets)
	}
	n.sender = sender
}

// dealsWith reports whether anything was ever meant to go between a socket and a host.
func (w *world) dealsWith(s *socket, peer *host) bool {
	return slices.ContainsFunc(w.flows, func(f *flow) bool {
		return f.from == s && f.peer == peer || f.goesTo(s) && f.from.process.host == peer
	})
}

// wasPinged reports whether a host may send an answer to the address of s.
func (w *world) wasPinged(s *socket, peer *host) bool {
	return slices.ContainsFunc(w.flows, func(f *flow) bool {
		return f.from.addr == s.addr && f.to == address.Socket{IP: peer.addr, Port: wire.PingPort}
	})
}

func (w *world) told(s *socket, name address.Node, what endpoint.News) {
	w.logf("%v hears that %v is %s", s.addr, name, newsNames[what])
	if name.ID.IsDrawn() {
		if what == endpoint.Restarted {
			w.failf("takeover: %v was told that %v restarted, though a client's name ends with it", s.addr, name)
		}
		return
	}
	peer := w.hostAt(name.IP)
	switch {
	case s.news == nil || !w.dealsWith(s, peer) && !w.wasPinged(s, peer) && peer.addr != w.rogue:
		w.failf("news: %v did not ask for any of %v", s.addr, peer.addr)
	case what != endpoint.Restarted:
		s.newsOf(peer).state = what
	case peer.restartedAt > s.process.bootedAt || peer.forgetful || s.process.host.client.mayHaveLapsed() || peer.addr == w.rogue:
		s.newsOf(peer).restarted = true
	default:
		w.failf("news: %v was told that %v restarted, which it did not", s.addr, peer.addr)
	}
}

// believesUp reports whether a socket that reads its news has yet to hear of the
// loss of a peer. Without heartbeats, or once the peer is forgotten, it may never.
func (s *socket) believesUp(peer *host) bool {
	n := s.news[peer]
	return n != nil && n.state == endpoint.Up && !peer.plain && !s.process.host.plain && !peer.forgetful
}

// checkLastNews is for when the socket has just sent to all its peers, and read its news.
func (w *world) checkLastNews(s *socket) {
	for _, peer := range w.hosts {
		if s.news == nil || peer == s.process.host || peer.client != nil || !w.dealsWith(s, peer) || peer.addr == w.rogue {
			continue
		}
		switch n := s.newsOf(peer); {
		case n.state != endpoint.Up:
			w.failf("news: to %v, %v is %s", s.addr, peer.addr, newsNames[n.state])
		case n.succeeded && !n.restarted && !peer.plain && !s.process.host.plain && !peer.forgetful:
			w.failf("news: %v heard from two processes of %v, and of no restart", s.addr, peer.addr)
		}
	}
}
