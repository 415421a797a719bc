package peer

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/internal/core/path"
	"github.com/gords/gords/internal/core/protocol"
	"github.com/gords/gords/internal/core/protocol/gords"
	"github.com/gords/gords/internal/core/protocol/linux"
	"github.com/gords/gords/internal/core/transport"
	"github.com/gords/gords/internal/core/wire"
)

// The first frame of a link. Nothing in this file takes a lock.

// silenceTime is how long we wait for a word on a stream that need not say one.
const silenceTime = 200 * time.Millisecond

var (
	errNoGreeting = errors.New("the peer closed the link without a word")
	errHasNoTLS   = errors.New("the peer began a TLS handshake, and this node has TLS off; set Config.TLS (--tls-cert)")
)

// isAbort reports whether the other end has reset a stream. A kernel shuts it down first,
// which changes the error.
func isAbort(err error) bool {
	return errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// readFirstFrame reads a greeting or, unless proof is 0, a frame with that op in its place.
func readFirstFrame(ctx context.Context, link transport.Link, proof wire.Op) (*path.Greeting, error) {
	g := &path.Greeting{Link: link, Frame: make([]byte, wire.HeaderLen)}
	n, err := readFull(ctx, link, g.Frame)
	switch {
	case n == 0 && (errors.Is(err, io.EOF) || isAbort(err)):
		return nil, errNoGreeting
	case errors.Is(err, transport.ErrRefused):
		return nil, err
	case err != nil:
		return nil, fmt.Errorf("only %d bytes of a header came: %w", n, err)
	}
	g.Header.Parse(g.Frame)
	if err := checkGreeting(g); err != nil && (proof == 0 || !g.Header.IsProof(proof)) {
		return nil, err
	}
	g.Frame = append(g.Frame, make([]byte, min(g.Header.Len, cong.Size))...)
	if _, err := readFull(ctx, link, g.Frame[wire.HeaderLen:]); err != nil {
		return nil, fmt.Errorf("the first frame was cut short: %w", err)
	}
	return g, nil
}

// checkGreeting tells a peer from a stranger. The header has no magic number, so
// it relies on the fields that a TCP peer leaves at zero.
func checkGreeting(g *path.Greeting) error {
	h := &g.Header
	if rejection, ok := transport.ParseRejection(h); ok {
		return rejection
	}
	_, verbs := g.Link.(transport.Verbs)
	if !verbs && g.Frame[0] == wire.TLSHandshake && g.Frame[1] == 3 {
		return errHasNoTLS
	}
	const kernelFlags = wire.FlagAckRequired | wire.FlagRetransmitted | 0x20
	plausible := h.Ack == 0 && string(g.Frame[25:32]) == "\x00\x00\x00\x00\x00\x00\x00" &&
		(h.IsMap() && h.SrcPort < wire.MaxPaths && h.DstPort <= wire.ByTokenPort || h.Flags&^kernelFlags == 0 && h.Seq != 0)
	if h.Len > linux.MaxPayload || !verbs && !plausible {
		return fmt.Errorf("the other end does not speak RDS: it began with %q", g.Frame[:16])
	}
	return nil
}

// protocolMemory is what the protocols keep of a peer from link to link.
type protocolMemory struct{ multipath linux.Multipath }

func (m *protocolMemory) init(t *Table) {
	m.multipath.Single, m.multipath.Eager = t.env.Offer.Version == 0, t.config.Paths > 1
}

// negotiate returns the protocol of a link, and the key that its greeting names. It is
// the one place that knows which protocols there are.
func (p *Peer) negotiate(g *path.Greeting) (_ protocol.Protocol, key path.Key, err error) {
	var agreed ext.Agreement
	own := p.env.Offer
	if offer, offered := ext.ParseOffer(&g.Header.Ext); offered && g.Header.IsMap() {
		key.Index = uint8(g.Header.SrcPort)
		if own.Version != 0 {
			key.TOS, own.TOS = offer.TOS, offer.TOS
			agreed, err = ext.Negotiate(own, offer)
		}
	}
	verbs, queuePair := g.Link.(transport.Verbs)
	if queuePair {
		key = path.Key{TOS: verbs.TOS()}
	}
	if agreed.Features&ext.FeatureReliable != 0 {
		return gords.Protocol{Agreement: agreed, QueuePair: queuePair, Incarnation: g.Header.Seq}, key, err
	}
	return linux.Protocol{Agreement: agreed, QueuePair: queuePair, Multipath: &p.memory.multipath}, key, err
}

// staysSilent reports whether a stream says nothing for silenceTime.
func (w *network) staysSilent(ctx context.Context, link transport.Link) bool {
	brief, cancel := w.table.scheduler.WithTimeout(ctx, silenceTime)
	defer cancel()
	err := link.Wait(brief, false)
	return err != nil && brief.Err() != nil && ctx.Err() == nil
}

// rejection returns the frame that tells a peer why its link is not kept.
func rejection(code uint8) []byte { return transport.Rejection(code).Frame() }

// refuse closes a link after one try at saying why, if there are last words.
func refuse(link transport.Link, lastWords []byte) {
	if lastWords != nil {
		_, _ = link.Write([][]byte{lastWords})
	}
	_ = link.Close()
}

func readFull(ctx context.Context, link transport.Link, buf []byte) (int, error) {
	got := 0
	for got < len(buf) {
		n, err := link.Read([][]byte{buf[got:]})
		got += n
		if err == nil && n == 0 {
			err = link.Wait(ctx, false)
		}
		if err != nil {
			return got, err
		}
	}
	return got, nil
}

func writeAll(ctx context.Context, link transport.Link, buf []byte) error {
	for {
		n, err := link.Write([][]byte{buf})
		if !errors.Is(err, transport.ErrFull) {
			return err
		}
		if err := link.Wait(ctx, true); err != nil {
			return err
		}
		buf = buf[n:]
	}
}
