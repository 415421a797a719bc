package tcp

import (
	"fmt"
	"maps"
	"net/netip"
	"sync"
	"time"
)

// A path that drops large packets, and sends no ICMP about it, lets TCP connect
// and then carries nothing. Linux probes for that only if a sysctl says so. A
// link that ends in this way marks its peer, and the next one is dialled with a
// small segment size, which holds for both directions.

const (
	// reducedMSS fits IPv6's least MTU, and so any tunnel.
	reducedMSS = 1220
	// blackHoleMemory is how long a peer stays marked.
	blackHoleMemory = 10 * time.Minute
	maxBlackHoles   = 4096
)

var errBlackHole = fmt.Errorf("small packets reach the peer and large ones do not; "+
	"give both hosts an MTU that every switch and tunnel between them carries (links dialled from here now use segments of %d bytes)", reducedMSS)

// blackHoles holds when each peer was marked.
type blackHoles struct {
	mu    sync.Mutex
	peers map[netip.Addr]time.Time
}

func (b *blackHoles) mark(peer netip.Addr) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.peers == nil {
		b.peers = map[netip.Addr]time.Time{}
	}
	if len(b.peers) == maxBlackHoles {
		maps.DeleteFunc(b.peers, func(_ netip.Addr, at time.Time) bool { return time.Since(at) > blackHoleMemory })
	}
	if len(b.peers) < maxBlackHoles {
		b.peers[peer] = time.Now()
	}
}

func (b *blackHoles) marked(peer netip.Addr) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	at, ok := b.peers[peer]
	return ok && time.Since(at) <= blackHoleMemory
}
