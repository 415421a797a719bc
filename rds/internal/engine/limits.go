package engine

import (
	"fmt"
	"net/netip"
	"slices"
	"syscall"

	"github.com/gords/gords/rds/internal/endpoint"
	"github.com/gords/gords/rds/internal/wire"
)

// What peers can make a node keep, beyond the queues of its ports.
//
// A link that comes to a frame for which there is no room stops in front of it.
// It puts aside what it has read from there on, and is not read again until
// there is room, so its peer is held back and nothing is lost.

const (
	// maxServices is how many types of service a peer may use besides 0.
	maxServices = 16
	// maxReserved bounds the large datagrams that are half received.
	maxReserved = 128 << 20
	// minProgress is how much of one must come in each tick while links wait for room.
	minProgress = 64 << 10
	// Once stopped links have put maxAside aside, a read takes only tightRead.
	maxAside  = 32 << 20
	tightRead = 16 << 10
)

var errSlowFrame = fmt.Errorf("the peer stalled within a datagram while others waited for its memory (%d MiB are half received)", maxReserved>>20)

// budget is a node's account of that memory.
type budget struct {
	reserved, aside int
	starved         []*link // that wait for a reservation, oldest first
}

// claim is a link's part of it.
type claim struct {
	aside    []byte // the stream, from the header at which the link stopped
	reserved int
	// missing is how much of the reserved frame was still to come at the last
	// tick, or 0 if no tick has seen it.
	missing int
}

// checkConnLimits returns an error if there may be no further connection to peer.
func (n *Node) checkConnLimits(peer netip.Addr, tos uint8) error {
	services := 0
	for _, c := range n.conns[peer] {
		if c.tos != 0 && c.primary == c {
			services++
		}
	}
	switch {
	case tos != 0 && services >= maxServices:
		n.count(connDropServiceLimit)
		return endpoint.Errorf(syscall.EMFILE, "%v has its limit of %d types of service besides 0; use fewer", peer, maxServices)
	case n.connCount >= n.config.MaxPeers:
		n.count(connDropPeerLimit)
		return endpoint.Errorf(syscall.EMFILE, "the node has its limit of %d connections; raise Config.MaxPeers", n.connCount)
	}
	return nil
}

// crowded reports whether the table of connections is nearly full.
func (n *Node) crowded() bool { return n.connCount >= n.config.MaxPeers-n.config.MaxPeers/8 }

// stopsAt reports whether the link must wait before the frame of h, and if so
// puts that header and the data behind it aside.
func (l *link) stopsAt(h *wire.Header, data []byte) bool {
	n, size := l.node, int(h.Len)
	if h.Flags == wire.FlagMap {
		return false
	}
	switch p := n.port(h.DstPort); {
	case !l.gords && p != nil && p.overflowing():
		// A kernel cannot be told to keep a datagram.
		n.count(recvLinkPaused)
		l.unreserve()
		p.paused = append(slices.DeleteFunc(p.paused, func(other *link) bool { return other.closed }), l)
	case size <= maxPacked || size <= len(data) || l.claim.reserved > 0:
		return false
	case len(n.budget.starved) == 0 && l.reserve(size):
		return false
	default:
		n.count(recvLinkStarved)
		if !slices.Contains(n.budget.starved, l) { // closing the node wakes every link
			n.budget.starved = append(n.budget.starved, l)
		}
	}
	l.claim.aside = append(h.Append(nil), data...)
	n.budget.aside += len(l.claim.aside)
	l.setPaused(true)
	return true
}

// takeAside returns what the link put aside when it stopped.
func (l *link) takeAside() []byte {
	data := l.claim.aside
	l.claim.aside = nil
	l.node.budget.aside -= len(data)
	return data
}

func (l *link) reserve(size int) bool {
	b := &l.node.budget
	if b.reserved+size > maxReserved {
		return false
	}
	b.reserved += size
	l.claim.reserved, l.claim.missing = size, 0
	return true
}

// unreserve passes the link's reservation, if it has one, to those that wait.
func (l *link) unreserve() {
	b := &l.node.budget
	b.reserved -= l.claim.reserved
	l.claim.reserved = 0
	for len(b.starved) > 0 && b.starved[0].reserve(int(b.starved[0].in.header.Len)) {
		next := b.starved[0]
		b.starved = slices.Delete(b.starved, 0, 1)
		next.setPaused(false)
	}
}

// dropClaim is for a link that has closed.
func (l *link) dropClaim() {
	b := &l.node.budget
	b.starved = slices.DeleteFunc(b.starved, func(other *link) bool { return other == l })
	l.takeAside()
}

// hoards is called for each tick, and reports whether the link keeps others
// waiting for memory that it hardly uses.
func (l *link) hoards() bool {
	if l.claim.reserved == 0 || !l.in.open {
		return false
	}
	l.readMu.Lock()
	defer l.readMu.Unlock()
	before := l.claim.missing
	l.claim.missing = l.in.remaining
	return before > 0 && before-l.claim.missing < minProgress && len(l.node.budget.starved) > 0
}
