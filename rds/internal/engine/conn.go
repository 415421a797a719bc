package engine

import (
	"net/netip"
	"time"

	"go.uber.org/zap"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/rds/internal/sequence"
)

// stack is the kind of software that a peer runs.
type stack uint8

const (
	unheard stack = iota
	kernel        // or anything else that speaks only Linux's protocol
	gords
)

// conn is the lasting state for one peer and type of service.
type conn struct {
	node *Node
	peer netip.Addr
	tos  uint8
	// An incarnation stands for this state: a peer that sees a new one knows
	// that we have lost all that it told us.
	incarnation, peerIncarnation uint64
	stack                        stack
	via                          via // of the link, or of the last one

	link *link
	// successor is a kernel's new link, which waits until the old one is drained.
	successor *greeting
	// A kernel keeps a connection for each transport, with numbers of its own.
	// The second one is the twin of the first, which is its primary.
	twin, primary *conn
	// redirect is where datagrams go instead: the twin, or the connection for
	// TOS 0 of a kernel on TCP, which has no other.
	redirect *conn
	flows    int // that point here

	outbound
	dirty, owing bool
	wroteAt      time.Duration // when a sender last wrote,
	wroteAfter   uint          // and Node.waits then

	rx         sequence.Receiver
	deferred   cong.Map // ports that take nothing from this peer until it resumes
	generation uint32   // a kernel's, if it sends one
	congestion cong.Map // the peer's
	stalled    cong.Waiters[*flow]

	dialing
	history
}

// history is what operators are told of a connection's past.
type history struct {
	attempts                            int
	attemptedAt, connectedAt, droppedAt time.Time
	dropReason, connectError            error
	roundTrip                           time.Duration
	downSince                           ticks
}

func (n *Node) findConn(peer netip.Addr, tos uint8) *conn {
	for _, c := range n.conns[peer] {
		if c.tos == tos && c.primary == c {
			return c
		}
	}
	return nil
}

// connTo returns the primary connection, which it creates if need be.
func (n *Node) connTo(peer netip.Addr, tos uint8) (*conn, error) {
	if c := n.findConn(peer, tos); c != nil {
		return c, nil
	}
	if err := n.checkConnLimits(peer, tos); err != nil {
		return nil, err
	}
	return n.newConn(peer, tos), nil
}

func (n *Node) newConn(peer netip.Addr, tos uint8) *conn {
	n.keepUp()
	c := &conn{node: n, peer: peer, tos: tos}
	c.primary, c.downSince = c, n.clock
	// Its first byte is zero, so that a link never starts like a TLS handshake.
	c.incarnation = 1 + n.random.Uint64N(1<<56-1)
	// A kernel never learns that we restarted. Starting from the clock keeps it
	// from taking our datagrams for repeats of the last process's.
	c.lastSeq = uint64(time.Now().UnixMicro())
	c.initDialing()
	n.conns[peer] = append(n.conns[peer], c)
	n.connCount++
	return c
}

// isLower reports whether the TCP links of c are ours to dial.
func (c *conn) isLower() bool { return c.node.isBelow(c.peer) }

func (n *Node) isBelow(peer netip.Addr) bool {
	return n.config.Addr.WithZone("").Less(peer.WithZone(""))
}

// isNew reports whether a link comes from another process than the last one did.
func (c *conn) isNew(g *greeting) bool {
	return c.stack != g.stack || g.stack == gords && c.peerIncarnation != g.header.Seq
}

// meet records who is at the other end of a link.
func (c *conn) meet(g *greeting) {
	if c.stack != unheard && c.isNew(g) {
		c.node.count(connPeerRestarted)
		c.logEvent("peer restarted")
		c.restart()
	}
	c.stack, c.peerIncarnation = g.stack, g.header.Seq
}

// restart forgets what was shared with the peer's last process. Datagrams that
// left for it fail, and the others are numbered anew for the next.
func (c *conn) restart() {
	c.rx, c.deferred, c.generation, c.stack = sequence.Receiver{}, cong.Map{}, 0, unheard
	c.handOver(c)
	if twin := c.twin; twin != nil {
		c.twin = nil
		twin.abandon()
		twin.handOver(c)
		c.node.removeConn(twin)
		if c.redirect == twin {
			c.redirect = nil
		}
	}
}

// abandon closes the links of a connection that will not be used again.
func (c *conn) abandon() {
	c.dropSuccessor()
	if c.link != nil {
		c.link.drop(errReplaced)
	}
}

func (c *conn) dropSuccessor() {
	if c.successor != nil {
		_ = c.successor.io.Close()
		c.successor = nil
	}
}

func (n *Node) removeConn(gone *conn) {
	var kept []*conn // a new slice, for those who range over the old
	for _, c := range n.conns[gone.peer] {
		if c != gone {
			kept = append(kept, c)
		}
	}
	if n.conns[gone.peer] = kept; len(kept) == 0 {
		delete(n.conns, gone.peer)
	}
	n.connCount--
}

// holdsBack reports whether senders to a port of the peer must wait.
func (c *conn) holdsBack(port uint16) bool {
	return c.congestion.Congested(port) || len(c.parked) > 0 && c.parked[port] != nil
}

func (c *conn) receiveMap(bitmap []byte) {
	c.node.count(congUpdateReceived)
	_ = c.congestion.Replace(bitmap) // its length is what made it a map
	c.node.revokeCredit()
	c.unpark()
	c.stalled.Wake(&c.congestion, (*flow).resume)
}

func (c *conn) logEvent(message string, fields ...zap.Field) {
	c.node.logEvent(message, append(fields, zap.Stringer("peer", c.peer), zap.Uint8("tos", c.tos))...)
}
