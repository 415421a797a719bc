package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

var (
	errDialRace   = errors.New("both ends dialled at once, and the lower address wins")
	errDisplaced  = errors.New("too many links are in their handshake; raise Config.MaxHandshakes (--max-handshakes) if they are all real peers")
	errOwnAddress = errors.New("it comes from this node's own address")
)

// handshake is an accepted link that has yet to greet us.
type handshake struct{ cancel context.CancelCauseFunc }

// Admit implements [transport.Handler].
func (w *network) Admit(route transport.Route, tos uint8) error {
	t, addr := w.table, route.Remote.Addr()
	err := w.judge(addr)
	if err != nil || route.ByToken { // whose it is shows later
		return err
	}
	t.with(ends{route.Local, t.nameAt(addr, route.Remote.Port())}, func(p *Peer) { err = p.yield(w, tos) })
	return err
}

// yield gives way to a request of the peer's, unless ours wins the race.
func (p *Peer) yield(w *network, tos uint8) error {
	s, err := p.open(path.Key{TOS: tos})
	if err != nil {
		return p.table.recordRefusal(p.addr, err)
	}
	d := s.dialers[w.rank]
	// An old dial of ours went out while the peer had no device, and is no rival.
	if d.state == dialling && p.isHigher() && p.env.Now()-d.began < w.HeadStart {
		return errDialRace
	}
	d.plan(acceptPause) // a request of ours might now end the link that we are accepting
	return nil
}

// Accept implements [transport.Handler].
func (w *network) Accept(link transport.Link) {
	t, h := w.table, new(handshake)
	err := w.judge(link.Peer())
	if err != nil {
		refuse(link, rejection(wire.RejectNotAllowed))
		return
	}
	t.mu.Lock()
	// Real peers greet at once, so it is the oldest that is least likely to be one.
	if len(t.handshakes) >= t.config.MaxHandshakes {
		t.handshakes[0].cancel(errDisplaced)
		t.handshakes = slices.Delete(t.handshakes, 0, 1)
	}
	h.cancel = w.spawn(func(ctx context.Context) { w.greet(ctx, h, link) })
	if h.cancel != nil {
		t.handshakes = append(t.handshakes, h)
	}
	t.mu.Unlock()
	if h.cancel == nil { // without a word, a client would take this node for one that knows none
		refuse(link, rejection(wire.RejectStopping))
	}
}

// greet waits for the first frame of an accepted link. Until it has come, the
// link gets no answer and disturbs no connection.
func (w *network) greet(ctx context.Context, h *handshake, link transport.Link) {
	t := w.table
	defer func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.handshakes = slices.DeleteFunc(t.handshakes, func(other *handshake) bool { return other == h })
	}()
	link, g, err := w.hear(ctx, link)
	n := &newcomer{Greeting: cmp.Or(g, &path.Greeting{Link: link})}
	if err == nil {
		err = w.challenge(ctx, n)
	}
	w.locate(n)
	switch {
	case errors.Is(err, errHungUp), err != nil && errors.Is(context.Cause(ctx), context.Canceled): // or the transport is stopping
		_ = link.Close()
		return
	case err == nil && !n.fromClient && t.order(n.local, n.name) == 0: // until it has greeted, it may be a client
		w.dropStranger(link, errOwnAddress)
		return
	case n.knock && errors.Is(err, errNoGreeting):
	case err != nil:
		w.dropStranger(link, err)
		return
	}
	err = w.admit(ctx, n)
	if err != nil && !n.fromClient {
		t.recordConnectError(n.ends, err)
	}
}

func (w *network) dropStranger(link transport.Link, err error) {
	_ = w.table.turnAway(handshakeCounter(err), link.Peer(), err)
	w.table.recordConnectError(w.table.endsOf(link), fmt.Errorf("a link from the peer failed its handshake: %w", err))
	_ = link.Close()
}

// endsOf returns those of an accepted link, for as long as its dialler has not introduced itself.
func (t *Table) endsOf(link transport.Link) ends {
	return ends{link.Local().Addr(), t.nameAt(link.Peer(), 0)}
}

// locate finds out whose an accepted link is, unless it proves a token that is known.
func (w *network) locate(n *newcomer) {
	t, i := w.table, n.introduction
	n.ends = t.endsOf(n.Link)
	if i != nil {
		n.fromClient = i.Has(wire.Client) || i.From.Port() == 0 || w.isTranslated(n.Link, i)
		n.name = t.nameAt(n.name.IP, i.From.Port())
	}
	n.knock = w.Streams && !n.fromClient && !i.Has(wire.Resumes) && t.order(n.local, n.name) < 0
}

// hear takes an accepted link through TLS, if it uses that, and reads its
// greeting. It returns the link that is to be used or closed.
func (w *network) hear(ctx context.Context, link transport.Link) (transport.Link, *path.Greeting, error) {
	pending, secure := link.(transport.Pending)
	vouched := w.awaitVoucher(ctx, link)
	if vouched {
		if secure {
			link = pending.Plain()
		}
		return link, &path.Greeting{Link: link}, nil
	}
	if secure {
		admitted, err := pending.Handshake(ctx)
		if err != nil {
			return link, nil, err
		}
		link = admitted
	}
	g, err := readFirstFrame(ctx, link, 0)
	if errors.Is(err, errHasNoTLS) {
		_, _ = link.Write([][]byte{rejection(wire.RejectHasNoTLS)})
	}
	return link, g, err
}

// awaitVoucher reports whether an accepted stream says nothing, and the protocol of a
// known peer vouches for it.
func (w *network) awaitVoucher(ctx context.Context, link transport.Link) (vouched bool) {
	const rounds = 10
	t, e := w.table, w.table.endsOf(link)
	if !w.Streams || t.order(e.local, e.name) < 0 || t.config.demandsTLS(e.name.IP) {
		return false
	}
	var challenge protocol.Challenge
	for round := 0; round < rounds && !vouched && w.staysSilent(ctx, link); round++ {
		t.ifKnown(e, func(p *Peer) {
			p.review()
			vouched = p.peering.VouchesForSilence(view{p}, &challenge)
		})
	}
	return vouched
}
