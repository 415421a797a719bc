package engine

import (
	"context"
	"errors"
	"fmt"
	"io"
	"syscall"
	"time"

	"github.com/gords/gords/cong"
	"github.com/gords/gords/ext"
	"github.com/gords/gords/rds/internal/transport"
	"github.com/gords/gords/rds/internal/wire"
)

// Nothing in this file needs a lock.

var (
	errNoGreeting = errors.New("the peer closed the link without a word")
	errHasNoTLS   = errors.New("the peer began a TLS handshake, and this node has TLS off; set Config.TLS")
)

// greeting is a new link and its peer's first frame. That is a congestion map,
// unless a kernel's sender got in ahead of it.
type greeting struct {
	io      transport.Link
	frame   []byte // the header, and as much of the payload as a map has
	header  wire.Header
	offer   ext.Offer
	offered bool

	via       via
	stack     stack
	agreement ext.Agreement
	// If we dialled, we have sent our own map, as it was at mapVersion.
	dialed     bool
	mapVersion uint64
	roundTrip  time.Duration
}

func (g *greeting) payload() []byte { return g.frame[wire.HeaderLen:] }

func readGreeting(ctx context.Context, link transport.Link) (*greeting, error) {
	g := &greeting{io: link, frame: make([]byte, wire.HeaderLen)}
	if n, err := readFull(ctx, link, g.frame); n == 0 && (errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET)) {
		return nil, errNoGreeting
	} else if errors.Is(err, transport.ErrRefused) {
		return nil, err
	} else if err != nil {
		return nil, fmt.Errorf("only %d bytes of a header came: %w", n, err)
	}
	g.header.Parse(g.frame)
	if err := g.check(); err != nil {
		return nil, err
	}
	g.frame = append(g.frame, make([]byte, min(g.header.Len, cong.Size))...)
	if _, err := readFull(ctx, link, g.payload()); err != nil {
		return nil, fmt.Errorf("the first frame was cut short: %w", err)
	}
	if g.header.IsMap() {
		g.offer, g.offered = ext.ParseOffer(&g.header.Ext)
	}
	return g, nil
}

// check tells a peer from a stranger. The header has no magic number, so it
// relies on the fields that a TCP peer leaves at zero.
func (g *greeting) check() error {
	h := &g.header
	if rejection, ok := transport.ParseRejection(h); ok {
		return rejection
	}
	_, verbs := g.io.(transport.Verbs)
	if !verbs && g.frame[0] == wire.TLSHandshake && g.frame[1] == 3 {
		return errHasNoTLS
	}
	const kernelFlags = wire.FlagAckRequired | wire.FlagRetransmitted | 0x20
	plausible := h.Ack == 0 && string(g.frame[25:32]) == "\x00\x00\x00\x00\x00\x00\x00" &&
		(h.IsMap() && h.SrcPort == 0 && h.DstPort == 0 || h.Flags&^kernelFlags == 0 && h.Seq != 0)
	if h.Len > wire.MaxPayload || !verbs && !plausible {
		return fmt.Errorf("the other end does not speak RDS: it began with %q", g.frame[:16])
	}
	return nil
}

func readFull(ctx context.Context, link transport.Link, buf []byte) (int, error) {
	got := 0
	for got < len(buf) {
		n, err := link.Read([][]byte{buf[got:]})
		if got += n; err == nil && n == 0 {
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
