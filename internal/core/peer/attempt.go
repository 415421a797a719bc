package peer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// attempt is what a dial needs to know, since it runs with no lock.
type attempt struct {
	protocol.Approach
	network *network
	peer    *Peer
	key     path.Key
	route   transport.Route
	hello   func() ([]byte, uint64)
	knock   bool
	claims  wire.Claims
	knows   credential // the peer's, from its last link
	// source is the address from which it has opened a link.
	source netip.Addr
}

// newAttempt returns one that goes by the peer's name.
func (s *slot) newAttempt(w *network) *attempt {
	p := s.peer
	return &attempt{
		network: w, peer: p, key: s.key, route: p.namedRoute(), hello: s.members[0].Hello,
		knock: w.Streams && !p.isHigher(), claims: p.claims(), knows: p.remote,
	}
}

// run dials, and gives the link to its path. It reports whether the peer has greeted.
func (a *attempt) run(ctx context.Context) (greeted bool, err error) {
	n, err := a.dial(ctx)
	if n == nil {
		return false, err
	}
	return true, a.network.admit(ctx, n)
}

// dial opens a link and exchanges greetings. After a probe, or a knock that the peer
// does not keep, it returns neither a link nor an error.
func (a *attempt) dial(ctx context.Context) (*newcomer, error) {
	t, err := a.network.state()
	if t == nil {
		return nil, err
	}
	a.route.ByToken = a.byToken()
	var link transport.Link
	if byPort, ok := t.(transport.PathDialer); ok && a.ByPort && !a.knock && !a.byToken() {
		link, err = byPort.DialPath(ctx, a.route, a.key.Index)
	} else {
		link, err = t.Dial(ctx, a.route, a.key.TOS)
	}
	if a.knock && !a.peer.needsToken() && isAbort(err) {
		return nil, nil // it may be aborted before connect has returned
	} else if err != nil {
		return nil, err
	}
	n, err := a.exchangeGreetings(ctx, link)
	// A peer that we would let use plain text may not let us. Going up to TLS
	// lets a cluster turn it on one host at a time.
	securer, ok := t.(transport.Securer)
	if !ok || !errors.Is(err, transport.Rejection(wire.RejectNeedsTLS)) {
		return n, err
	}
	link, err = securer.DialTLS(ctx, a.route)
	if err != nil {
		return nil, err
	}
	return a.exchangeGreetings(ctx, link)
}

// byToken reports whether the link must not be taken for that of the node at our address.
func (a *attempt) byToken() bool { return a.claims&(wire.Client|wire.Resumes) != 0 }

// exchangeGreetings closes link unless it returns it.
func (a *attempt) exchangeGreetings(ctx context.Context, link transport.Link) (*newcomer, error) {
	a.source = link.Local().Addr()
	hello, mapVersion := a.hello()
	if a.byToken() || a.peer.needsToken() {
		wire.MarkByToken(hello)
	}
	start := a.peer.env.Now()
	// If the write fails, the peer may still have said why.
	writeErr := writeAll(ctx, link, hello)
	n := &newcomer{Greeting: &path.Greeting{Link: link}, peer: a.peer, key: a.key}
	var err error
	if !a.MayBeSilent || writeErr != nil || !a.network.staysSilent(ctx, link) {
		n.Greeting, err = readFirstFrame(ctx, link, wire.OpChallenge)
	}
	roundTrip := a.peer.env.Now() - start
	// One that knows of tokens challenges even a knock.
	misunderstood := a.peer.needsToken() && (err != nil || !n.Header.IsProof(wire.OpChallenge))
	switch {
	case err != nil:
	case n.Header.IsProof(wire.OpChallenge):
		err = a.introduce(ctx, n)
	case a.claims&wire.Resumes != 0:
		err = errOtherNode
	}
	if err == nil && a.knock && !misunderstood {
		if chosen, _, _ := a.peer.negotiate(n.Greeting); !chosen.KeepsKnocks() {
			err = errNoGreeting
		}
	}
	probed := err == nil && a.claims&wire.Probe != 0
	if err == nil && writeErr == nil && !probed {
		n.Dialed, n.MapVersion, n.RoundTrip = true, mapVersion, roundTrip
		return n, nil
	}
	_ = link.Close()
	if probed || a.knock && !misunderstood && (err == nil || errors.Is(err, errNoGreeting)) {
		return nil, nil
	}
	return nil, fmt.Errorf("handshake: %w", cmp.Or(err, writeErr))
}
