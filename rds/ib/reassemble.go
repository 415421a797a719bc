//go:build linux && !gords_portable

package ib

import (
	"errors"
	"fmt"

	"github.com/gords/gords/internal/core/wire"
)

var (
	errChecksum = errors.New("a header has a bad checksum")
	errFragment = errors.New("the peer broke the framing of RDS")
)

// reassembler turns fragments into a stream of frames. It holds no payload, so
// a peer's lengths cost no memory.
type reassembler struct {
	first     wire.Header // of the frame in progress
	remaining uint32      // of its payload
	laterAck  uint64      // the highest seen during it
	trailer   [wire.HeaderLen]byte
}

// piece is what one fragment adds to the stream.
type piece struct {
	bytes   []byte // part of the fragment
	trailer []byte // a bare acknowledgement that follows them
	ackOnly bool
}

// add takes the next fragment, which it may modify. The piece is valid until
// the next call.
func (r *reassembler) add(fragment []byte) (piece, error) {
	if len(fragment) < wire.HeaderLen {
		return piece{}, fmt.Errorf("%w: a fragment of %d bytes has no header", errFragment, len(fragment))
	}
	if !wire.ChecksumOK(fragment) {
		return piece{}, errChecksum
	}
	var h wire.Header
	h.Parse(fragment)
	wire.Unseal(fragment)
	payload := fragment[wire.HeaderLen:]
	p := piece{ackOnly: h.IsBareAck() && len(payload) == 0}

	switch {
	case p.ackOnly && r.remaining > 0:
		r.laterAck = max(r.laterAck, h.Ack)
		return p, nil
	case p.ackOnly && h.Ack == 0 && h.Flags == 0: // it says nothing
		return p, nil
	case r.remaining == 0:
		r.first, r.remaining, r.laterAck, p.bytes = h, h.Len, 0, fragment
	case h.Seq != r.first.Seq || h.Len != r.first.Len || h.SrcPort != r.first.SrcPort || h.DstPort != r.first.DstPort:
		return piece{}, fmt.Errorf("%w: a fragment of frame %d came within frame %d", errFragment, h.Seq, r.first.Seq)
	default:
		r.laterAck, p.bytes = max(r.laterAck, h.Ack), payload
	}

	want := min(r.remaining, fragmentPayload)
	if len(payload) != int(want) {
		return piece{}, fmt.Errorf("%w: a fragment carries %d bytes in place of %d", errFragment, len(payload), want)
	}
	r.remaining -= want
	if r.remaining == 0 && r.laterAck > r.first.Ack {
		p.trailer = r.trailer[:]
		(&wire.Header{Ack: r.laterAck}).Put(p.trailer)
	}
	return p, nil
}
