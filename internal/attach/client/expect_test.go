//go:build linux && !gords_portable

package client

import (
	"net/netip"
	"slices"
	"testing"

	"github.com/gords/gords/internal/core/address"
	"github.com/gords/gords/internal/core/endpoint"
)

func TestEachRestartOfAPeerIsToldOnce(t *testing.T) {
	const up, down, restarted, nextNode = endpoint.Up, endpoint.Down, endpoint.Restarted, 0
	type event struct {
		news        endpoint.News
		incarnation uint64
	}
	for name, c := range map[string]struct {
		events []event
		want   []endpoint.News
	}{
		"the same process":     {[]event{{up, 1}, {nextNode, 0}, {up, 1}}, []endpoint.News{up}},
		"another process":      {[]event{{up, 1}, {nextNode, 0}, {up, 2}}, []endpoint.News{up, restarted}},
		"down at first":        {[]event{{up, 1}, {nextNode, 0}, {down, 0}, {up, 2}}, []endpoint.News{up, down, restarted, up}},
		"a node between":       {[]event{{up, 1}, {nextNode, 0}, {nextNode, 0}, {up, 2}}, []endpoint.News{up, restarted}},
		"told by the last":     {[]event{{up, 1}, {restarted, 2}, {nextNode, 0}, {up, 2}}, []endpoint.News{up, restarted}},
		"told by the next too": {[]event{{up, 1}, {nextNode, 0}, {up, 2}, {restarted, 2}}, []endpoint.News{up, restarted}},
		"and once more":        {[]event{{up, 1}, {nextNode, 0}, {up, 2}, {restarted, 3}}, []endpoint.News{up, restarted, restarted}},
		"a kernel":             {[]event{{up, 0}, {nextNode, 0}, {up, 0}, {restarted, 0}}, []endpoint.News{up, restarted}},
	} {
		x, peer := expectations{peers: map[address.Node]watched{}}, address.Socket{IP: netip.MustParseAddr("192.0.2.1")}
		var got []endpoint.News
		for _, e := range c.events {
			if e.news == nextNode {
				x.inherit()
				continue
			}
			x.hear(endpoint.Notification{Peer: peer, News: e.news, Value: e.incarnation}, func(n endpoint.Notification) { got = append(got, n.News) })
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
