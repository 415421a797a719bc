//go:build linux && !gords_portable

package ib

import (
	"github.com/gords/gords/internal/core/wire"
	"github.com/gords/gords/internal/verbs"
)

// framer is the place that the writer has reached in its stream of frames.
type framer struct {
	header     [wire.HeaderLen]byte
	headerLen  int    // how much of it has come
	remaining  uint32 // payload that no fragment has room for yet
	packable   bool   // the frame may share a send
	highestAck uint64

	// The fragment that is being filled, in room reserved in the ring.
	fragment  []byte
	filled    int
	ringEnd   uint64
	throttled bool // it has waited for a credit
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
		f.remaining, f.packable = h.Len, s.credits.enabled && h.Len < maxPack && !h.IsBareAck()
		if h.IsBareAck() {
			s.link.counters.add(acksSent, 1)
		} else if h.Ack > f.highestAck {
			s.link.counters.add(acksPiggybacked, 1)
		}
		f.highestAck = max(f.highestAck, h.Ack)
		wire.SetAck(f.header[:], f.highestAck)
	}
	if !s.openFragment() {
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
	if f.headerLen == wire.HeaderLen && f.remaining == 0 && !s.openFragment() {
		return false // a frame with no payload is whole, and still has no room
	}
	if f.fragment == nil || f.filled < len(f.fragment) {
		return true
	}
	if s.joinPack() {
		f.fragment, f.headerLen = nil, 0
		return true
	}
	if !s.credits.allowFrame() {
		if !f.throttled {
			f.throttled = true
			s.link.counters.add(sendThrottled, 1)
		}
		return false
	}
	if !s.haveSlot() {
		return false
	}
	work := verbs.Work{Op: verbs.OpSend, Buf: f.fragment, LocalKey: s.key}
	if f.remaining == 0 {
		// A kernel sleeps through every other kind of receive.
		work.Flags, f.headerLen = verbs.Solicited, 0
	}
	wire.Seal(f.fragment, s.credits.spend())
	s.enqueue(work, f.ringEnd)
	f.fragment, f.throttled, s.packOpen = nil, false, f.packable
	return true
}

// sendUpdates returns the credits that no frame has carried. An update may fall
// between fragments, as a bare acknowledgement may. It acknowledges nothing,
// because it can overtake frames that were written before it.
func (s *sender) sendUpdates() {
	for !s.finished && s.credits.updateDue() && s.haveSlot() {
		update := s.updates[s.queued%uint64(len(s.slots))*wire.HeaderLen:][:wire.HeaderLen]
		wire.Seal(update, s.credits.spend())
		s.enqueue(verbs.Work{Op: verbs.OpSend, Flags: verbs.Solicited, Buf: update, LocalKey: s.key}, s.head)
		s.link.counters.add(creditUpdatesSent, 1)
	}
}
