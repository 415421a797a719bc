package engine

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/rds/internal/transport"
	"github.com/gords/gords/rds/internal/wire"
)

var (
	errDialRace   = errors.New("both ends dialled at once, and the lower address wins")
	errDisplaced  = errors.New("too many links are in their handshake; raise Config.MaxHandshakes if they are all real peers")
	errDisowned   = errors.New("the peer keeps asking for a new link, and is silent on this one")
	errOwnAddress = errors.New("it comes from this node's own address")
)

// handshake is an accepted link that has yet to greet us.
type handshake struct{ cancel context.CancelCauseFunc }

// Admit implements [transport.Handler].
func (w *network) Admit(peer netip.Addr, tos uint8) error {
	n := w.node
	n.mu.Lock()
	defer n.unlock()
	if err := w.judge(peer); err != nil {
		return err
	}
	c, err := n.connTo(peer, tos)
	if err != nil {
		n.recordRefusal(peer, err)
		return err
	}
	if d := &c.dialers[w.via]; d.cancel != nil {
		// An old dial of ours went out while the peer had no device, and is no rival.
		if c.isLower() && n.now()-d.began < rdmaHeadStart {
			return errDialRace
		}
		d.cancel()
	}
	// A kernel that gets our request now drops the link that we are accepting.
	c.attemptAfter(w.via, acceptPause)
	return nil
}

// Accept implements [transport.Handler].
func (w *network) Accept(io transport.Link) {
	n := w.node
	n.mu.Lock()
	defer n.unlock()
	if w.judge(io.Peer()) != nil {
		refuse(io, rejection(wire.RejectNotAllowed))
		return
	}
	// Real peers greet at once, so it is the oldest that is least likely to be one.
	if len(n.handshakes) >= n.config.MaxHandshakes {
		n.handshakes[0].cancel(errDisplaced)
		n.handshakes = slices.Delete(n.handshakes, 0, 1)
	}
	ctx, cancel := context.WithCancelCause(w.ctx)
	h := &handshake{cancel}
	if w.spawn(func() { w.greet(ctx, h, io) }) {
		n.handshakes = append(n.handshakes, h)
	} else {
		cancel(nil)
		_ = io.Close()
	}
}

// refuse closes a link after one try at saying why. It needs no lock.
func refuse(io transport.Link, lastWords []byte) {
	_, _ = io.Write([][]byte{lastWords})
	_ = io.Close()
}

// greet waits for the first frame of an accepted link. Until it has come, the
// link gets no answer and disturbs no connection. It is called without mu.
func (w *network) greet(ctx context.Context, h *handshake, io transport.Link) {
	n, peer := w.node, io.Peer()
	defer h.cancel(nil)
	ctx, cancel := context.WithTimeout(ctx, n.config.PeerTimeout)
	defer cancel()
	io, g, err := hear(ctx, io)

	n.mu.Lock()
	defer n.unlock()
	n.handshakes = slices.DeleteFunc(n.handshakes, func(other *handshake) bool { return other == h })
	var tos uint8
	if verbs, ok := io.(transport.Verbs); ok {
		tos = verbs.TOS()
	} else if g != nil && g.offered && n.config.Offer.Version != 0 {
		tos = g.offer.TOS
	}
	if peer == n.config.Addr {
		err = errOwnAddress
	}
	switch {
	case w.ctx.Err() != nil:
		_ = io.Close()
	case w.via == viaTCP && n.isBelow(peer) && (err == nil || errors.Is(err, errNoGreeting)):
		n.answerKnock(io, tos)
	case err != nil:
		n.turnAway(handshakeCounter(err), peer, err)
		n.recordConnectError(peer, fmt.Errorf("a link from the peer failed its handshake: %w", err))
		_ = io.Close()
	default:
		g.via = w.via
		if err := n.admitLink(w.ctx, g, tos); err != nil {
			n.recordConnectError(peer, err)
		}
	}
}

// hear takes an accepted link through TLS, if it uses that, and reads its
// greeting. It returns the link that is to be used or closed, and needs no lock.
func hear(ctx context.Context, io transport.Link) (transport.Link, *greeting, error) {
	if pending, ok := io.(transport.Pending); ok {
		admitted, err := pending.Handshake(ctx)
		if err != nil {
			return io, nil, err
		}
		io = admitted
	}
	g, err := readGreeting(ctx, io)
	if errors.Is(err, errHasNoTLS) {
		_, _ = io.Write([][]byte{rejection(wire.RejectHasNoTLS)})
	}
	return io, g, err
}

func (n *Node) answerKnock(io transport.Link, tos uint8) {
	c, err := n.connTo(io.Peer(), tos)
	if err != nil {
		n.recordRefusal(io.Peer(), err)
		refuse(io, rejection(wire.RejectTooManyPeers))
		return
	}
	_ = io.Close()
	c.summon()
	for _, lane := range [...]*conn{c, c.twin} {
		if lane != nil && lane.link != nil {
			lane.link.doubt()
		}
	}
}

// doubt tests a link whose peer has knocked, which it may have done before the
// link came up. A write shows that most dead links are. But a queue pair without
// credits cannot write, and a path may swallow all, so silence counts too.
func (l *link) doubt() {
	n := l.node
	if l.doubtedAt == 0 {
		l.doubtedAt = n.now()
	} else if l.gords && !l.paused && n.now()-l.doubtedAt > doubtPatience {
		n.count(connTimedOut)
		l.drop(errDisowned)
		return
	}
	l.askNow = true
	l.conn.schedule()
}

// admitLink gives a link that has greeted us to its connection, or closes it.
func (n *Node) admitLink(ctx context.Context, g *greeting, tos uint8) error {
	peer := g.io.Peer()
	if err := ctx.Err(); err != nil {
		_ = g.io.Close()
		return err
	}
	var versionErr error
	if g.stack = kernel; g.offered && n.config.Offer.Version != 0 {
		g.agreement, versionErr = ext.Negotiate(n.offer(tos), g.offer)
		if g.agreement.Features&ext.FeatureReliable != 0 {
			g.stack = gords
		}
	}
	if g.stack == kernel && g.via == viaTCP {
		tos = 0
	}
	c, err := n.connTo(peer, tos)
	switch {
	case err != nil:
		n.recordRefusal(peer, err)
		refuse(g.io, rejection(wire.RejectTooManyPeers))
		return err
	case versionErr != nil:
		n.turnAway(connDropVersion, peer, versionErr)
		refuse(g.io, pick(g.dialed, nil, c.appendMap(nil, true))) // so that both can name both versions
		return versionErr
	}
	c.laneFor(g).adopt(g)
	return nil
}
