//go:build linux && !gords_portable

package ib

// Linux's framing: each frame goes as sends of up to 4,096 bytes of its payload, each
// behind a copy of its header.

import (
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/verbs"
)

// framer is the place that the writer has reached in its stream of frames.
type framer struct {
	header     [wire.HeaderLen]byte
	headerLen  int    // how much of it has come
	remaining  uint32 // payload that no fragment has room for yet
	highestAck uint64

	// The fragment that is being filled, in room reserved in the ring.
	fragment []byte
	filled   int
	ringEnd  uint64
}

// cutFragment takes from src as much as the current fragment needs, starting one
// if necessary. It reports false if the ring has no room.
func (s *sender) cutFragment(src *vector) bool {
	f := &s.framer
	if f.headerLen < wire.HeaderLen {
		f.headerLen += src.gather(f.header[f.headerLen:])
		if f.headerLen < wire.HeaderLen {
			return true
		}
		var h wire.Header
		h.Parse(f.header[:])
		f.remaining = h.Len
		if h.IsBareAck() {
			s.link.counters.add(acksSent, 1)
		} else if h.Ack > f.highestAck {
			s.link.counters.add(acksPiggybacked, 1)
		}
		f.highestAck = max(f.highestAck, h.Ack)
		wire.SetAck(f.header[:], f.highestAck)
	}
	opened := s.openFragment()
	if !opened {
		return false
	}
	f.filled += src.gather(f.fragment[f.filled:])
	return true
}

// openFragment reserves the next fragment of the frame, unless that is done.
func (s *sender) openFragment() bool {
	f := &s.framer
	if f.fragment != nil {
		return true
	}
	payload := min(f.remaining, fragmentPayload)
	f.fragment, f.ringEnd = s.reserve(wire.HeaderLen + int(payload))
	if f.fragment == nil {
		return false
	}
	f.remaining -= payload
	f.filled = copy(f.fragment, f.header[:])
	return true
}

// sendFragment queues the current fragment if all its bytes have come, and
// reports false if it has to wait.
func (s *sender) sendFragment() bool {
	f := &s.framer
	if f.headerLen == wire.HeaderLen && f.remaining == 0 { // a frame with no payload is whole
		opened := s.openFragment()
		if !opened {
			return false
		}
	}
	if f.fragment == nil || f.filled < len(f.fragment) {
		return true
	}
	free := s.freeSlot()
	if !free {
		return false
	}
	work := verbs.Work{Op: verbs.OpSend, Buf: f.fragment, LocalKey: s.ring.key}
	if f.remaining == 0 {
		// A kernel sleeps through every other kind of receive.
		work.Flags, f.headerLen = verbs.Solicited, 0
	}
	wire.Seal(f.fragment)
	s.enqueue(work, f.ringEnd)
	f.fragment = nil
	return true
}
