package account

import (
	"slices"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
	"github.com/gords/gords/internal/core/stats"
)

const (
	// maxNews is how many unread notifications there may be of one peer. Beyond
	// it the oldest gives way, though a restart only to another.
	maxNews = 4
	// maxNewsPeers is of how many peers there may be any.
	maxNewsPeers = 1 << 15
)

// Tell notifies the owner of what has become of a peer.
func (a *Account) Tell(peer address.Node, news endpoint.News) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.news[peer]) == 0 && len(a.news) >= maxNewsPeers {
		a.Counters.Inc(stats.PeerEventsDropped)
		peer, news = address.Node{}, endpoint.Lost
	}
	unread := a.news[peer]
	switch {
	case news == endpoint.Lost && len(unread) > 0:
		return
	case len(unread) < maxNews:
		// This only holds its place in the queue.
		a.push(endpoint.Notification{Peer: peer.Socket(0), News: news})
	case unread[0] == endpoint.Restarted && !slices.Contains(unread[1:], endpoint.Restarted):
		unread = slices.Delete(unread, 1, 2)
	default:
		unread = slices.Delete(unread, 0, 1)
	}
	if a.news == nil {
		a.news = map[address.Node][]endpoint.News{}
	}
	a.news[peer] = append(unread, news)
}

func (a *Account) nextNews(peer address.Node) endpoint.News {
	unread := a.news[peer]
	a.news[peer] = unread[1:]
	if len(unread) == 1 {
		delete(a.news, peer)
	}
	return unread[0]
}
