package peer

import (
	"context"
	"errors"
	"fmt"
	"syscall"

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
	hello   func() ([]byte, uint64)
	knock   bool
}

// run dials, and gives the link to its path. It reports whether the peer has greeted.
func (a *attempt) run(ctx context.Context) (greeted bool, err error) {
	g, err := a.dial(ctx)
	if g == nil {
		return false, err
	}
	return true, a.network.admit(ctx, &newcomer{Greeting: g, key: a.key})
}

// dial opens a link and exchanges greetings. After a knock that the peer does not
// keep, it returns neither a greeting nor an error.
func (a *attempt) dial(ctx context.Context) (*path.Greeting, error) {
	t, err := a.network.state()
	if t == nil {
		return nil, err
	}
	var link transport.Link
	if byPort, ok := t.(transport.PathDialer); ok && a.ByPort && !a.knock {
		link, err = byPort.DialPath(ctx, a.peer.namedRoute(), a.key.Index)
	} else {
		link, err = t.Dial(ctx, a.peer.namedRoute(), a.key.TOS)
	}
	if a.knock && (errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)) {
		return nil, nil // it may be aborted before connect has returned
	} else if err != nil {
		return nil, err
	}
	g, err := a.exchangeGreetings(ctx, link)
	// A peer that we would let use plain text may not let us. Going up to TLS
	// lets a cluster turn it on one host at a time.
	securer, ok := t.(transport.Securer)
	if !ok || !errors.Is(err, transport.Rejection(wire.RejectNeedsTLS)) {
		return g, err
	}
	link, err = securer.DialTLS(ctx, a.peer.namedRoute())
	if err != nil {
		return nil, err
	}
	return a.exchangeGreetings(ctx, link)
}

// exchangeGreetings closes link unless it returns a greeting.
func (a *attempt) exchangeGreetings(ctx context.Context, link transport.Link) (*path.Greeting, error) {
	hello, mapVersion := a.hello()
	start := a.peer.env.Now()
	// If the write fails, the peer may still have said why.
	writeErr := writeAll(ctx, link, hello)
	g, err := &path.Greeting{Link: link}, error(nil)
	if !a.MayBeSilent || writeErr != nil || !a.network.staysSilent(ctx, link) {
		g, err = readGreeting(ctx, link)
	}
	if err == nil && a.knock {
		if chosen, _, _ := a.peer.negotiate(g); !chosen.KeepsKnocks() {
			err = errNoGreeting
		}
	}
	if err == nil && writeErr == nil {
		g.Dialed, g.MapVersion, g.RoundTrip = true, mapVersion, a.peer.env.Now()-start
		return g, nil
	}
	_ = link.Close()
	if a.knock && (err == nil || errors.Is(err, errNoGreeting)) {
		return nil, nil
	}
	if err == nil {
		err = writeErr
	}
	return nil, fmt.Errorf("handshake: %w", err)
}
