package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/stats"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// How the ends of a link prove their tokens, if both know of those.
//
//	dialler                   acceptor
//	greeting      ─────────▶
//	              ◀─────────  challenge
//	introduction  ─────────▶                 it now knows which peer this is
//	              ◀─────────  introduction, greeting

// maxStrays is how many dials in a row may reach other nodes, which takes some seconds.
const maxStrays = 256

var (
	errOtherNode = errors.New("the link reached another node than the one that has this connection, as behind a load balancer")
	errHungUp    = errors.New("the handshake was cut short")
	errNoTokens  = errors.New("it asks to be known by a token, and no version of those is shared")
	// errLookAgain means that a link is for another peer than the one that was found.
	errLookAgain = errors.New("the link is another peer's")
)

// challenge has the dialler of an accepted link prove its token, if it has one.
func (w *network) challenge(ctx context.Context, n *newcomer) error {
	offer, _ := ext.ParseOffer(&n.Header.Ext)
	agreed, _ := ext.Negotiate(w.table.env.Offer, offer) // admit explains a failure
	switch {
	case !n.Header.IsMap():
		return nil
	case agreed.Features&ext.FeatureTokens == 0 && n.Header.DstPort == wire.ByTokenPort:
		return errNoTokens
	case agreed.Features&ext.FeatureTokens == 0:
		return nil
	}
	nonce := newNonce()
	err := writeAll(ctx, n.Link, wire.ProofFrame(wire.OpChallenge, nonce[:]))
	if err == nil {
		err = n.readIntroduction(ctx, asDialler, nonce)
	}
	if err != nil && !errors.Is(err, transport.ErrUntrusted) && ctx.Err() == nil {
		return errHungUp
	}
	return err
}

func (n *newcomer) readIntroduction(ctx context.Context, as role, nonce wire.Nonce) error {
	first, err := readFirstFrame(ctx, n.Link, wire.OpIntroduction)
	if err != nil {
		return err
	}
	if !first.Header.IsProof(wire.OpIntroduction) {
		return fmt.Errorf("%w: it did not introduce itself", transport.ErrUntrusted)
	}
	n.introduction, err = verify(as, nonce, first.Frame[wire.HeaderLen:])
	n.credential = credentialOf(n.Link, n.introduction)
	return err
}

// isTranslated reports whether the two ends of an accepted link see different addresses.
// The dialler's source port means nothing, and only streams have link ports.
func (w *network) isTranslated(link transport.Link, i *wire.Introduction) bool {
	local := link.Local()
	return i.From.Addr() != link.Peer().WithZone("") || i.To.Addr() != local.Addr().WithZone("") || w.Streams && i.To.Port() != local.Port()
}

// ownEnd is the From of this node's introductions on a link.
func (t *Table) ownEnd(link transport.Link) netip.AddrPort {
	return netip.AddrPortFrom(link.Local().Addr(), t.config.LinkPort)
}

// introduce is the dialler's part, from the challenge that n holds to the acceptor's
// greeting, which it puts in its place. A probe gets none.
func (a *attempt) introduce(ctx context.Context, n *newcomer) error {
	t := a.network.table
	var challenge wire.Nonce
	copy(challenge[:], n.Frame[wire.HeaderLen:])
	own := wire.Introduction{
		Claims: a.claims, Knows: a.knows.name, Nonce: newNonce(), From: t.ownEnd(n.Link),
		To: netip.AddrPortFrom(a.route.Remote.Addr(), cmp.Or(a.route.Remote.Port(), t.config.DefaultLinkPort)),
	}
	// If the write fails, the read says why.
	_ = writeAll(ctx, n.Link, a.peer.token.prove(asDialler, challenge, own))
	err := n.readIntroduction(ctx, asAcceptor, own.Nonce)
	switch {
	case errors.Is(err, transport.Rejection(wire.RejectOtherNode)):
		return errOtherNode
	case err != nil && !needsOperator(err):
		return fmt.Errorf("%w: %w", errHungUp, err)
	case err != nil:
		return err
	case n.introduction.Knows != a.peer.token.name():
		return fmt.Errorf("%w: %w", transport.ErrUntrusted, errForged)
	case own.Has(wire.Resumes) && n.credential != a.knows:
		return errOtherNode
	case own.Has(wire.Probe):
		return nil
	}
	n.Greeting, err = readFirstFrame(ctx, n.Link, 0)
	if err != nil {
		return fmt.Errorf("%w: %w", errHungUp, err)
	}
	return nil
}

// claims returns those of a dial to the peer's own address. Where that is translated,
// several nodes may be behind it, and all links must reach the same.
func (p *Peer) claims() (claims wire.Claims) {
	if p.table.config.Client {
		claims |= wire.Client
	}
	if p.asClient && p.linked() {
		claims |= wire.Resumes
	}
	return claims
}

// answer returns the acceptor's introduction, or nil for a link that had none.
func (p *Peer) answer(n *newcomer) []byte {
	if n.Dialed || n.introduction == nil {
		return nil
	}
	own := wire.Introduction{Knows: n.introduction.Name, From: p.table.ownEnd(n.Link)}
	if p.isClient() {
		own.Claims = wire.Client
	}
	return p.token.prove(asAcceptor, n.introduction.Nonce, own)
}

// checkIntroduction judges what a link has proved and claimed, before it is given a path.
func (p *Peer) checkIntroduction(n *newcomer) error {
	switch i := n.introduction; {
	case i == nil && p.needsToken():
		return errNoClients
	case n.Dialed && i.Has(wire.Client) && p.asClient && p.linked() && i.Name != p.remote.name:
		return errOtherNode // another dial has got through meanwhile
	case n.Dialed || i == nil:
	case i.Has(wire.Resumes) && i.Knows != p.token.name(),
		// Whoever answers at an address that we listed could otherwise pass the link on to us.
		i.Has(wire.Listed) && i.To.Addr() != n.Link.Local().Addr().WithZone(""):
		return p.table.refuseOtherNode(n)
	case i.Has(wire.Probe):
		n.lastWords = p.answer(n)
		return errNotKept
	case p.isClient() && p.client.hasLeftFor(i.Knows, p.token.name()):
		p.dismiss()
		return errLookAgain
	case p.asClient && !p.absence.Down && n.credential != p.remote:
		// Our connection with this address is a client's, so its dialler has another in mind.
		n.fromClient = true
		return errLookAgain
	}
	return nil
}

func (t *Table) refuseOtherNode(n *newcomer) error {
	t.env.Counters.Inc(stats.ConnDropOtherNode)
	n.lastWords = rejection(wire.RejectOtherNode)
	return errNotKept
}

// recognise has later links that prove what n has proved find the peer.
func (p *Peer) recognise(n *newcomer) {
	p.asClient = n.Dialed && n.introduction.Has(wire.Client) || p.table.config.Client
	t := p.table
	t.mu.Lock()
	defer t.mu.Unlock()
	t.setCredential(p, n.credential)
}

// doubtLinks follows a dial that reached another node. Perhaps ours has restarted, or
// takes no more links, so that only a new connection can have all its paths.
func (s *slot) doubtLinks() {
	s.strays++
	for m := range s.peer.members() {
		if s.strays > maxStrays {
			m.Drop(errOtherNode)
		} else if m.status.State == path.Up {
			m.Doubt()
		}
	}
}
