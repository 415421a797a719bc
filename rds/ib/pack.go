//go:build linux && !gords_portable

package ib

// Between gords nodes, small frames that are written together share a send: a
// pack. A device's cost is mostly for each request and packet, not for each byte.
// No frame waits for another, since only a send that is not yet posted can grow.

import (
	"fmt"

	"github.com/gords/gords/internal/core/wire"
)

// maxPack is the largest packet of any device.
const maxPack = 4096

// fitsPack reports whether the last request of the batch could take n more bytes.
func (s *sender) fitsPack(n int) bool {
	return s.packOpen && len(s.batch[len(s.batch)-1].Buf)+n <= maxPack
}

// joinPack adds the current fragment to that request, if it lies right behind it
// in the ring. It then needs no slot and no credit.
func (s *sender) joinPack() bool {
	f := &s.framer
	n := len(f.fragment)
	if start := f.ringEnd - uint64(n); !f.packable || !s.fitsPack(n) || start != s.head || start%uint64(len(s.ring)) == 0 {
		return false
	}
	pack := &s.batch[len(s.batch)-1]
	pack.Buf = pack.Buf[:len(pack.Buf)+n]
	s.head, s.slot(pack.ID).ringEnd = f.ringEnd, f.ringEnd
	s.link.counters.add(framesPacked, 1)
	return true
}

// checkPack returns an error unless pack is made of whole frames.
func checkPack(pack []byte) error {
	for len(pack) > 0 {
		if len(pack) < wire.HeaderLen || wire.PayloadLen(pack) > len(pack)-wire.HeaderLen {
			return fmt.Errorf("%w: a send ends in %d bytes that are no whole frame", errFragment, len(pack))
		}
		pack = pack[wire.HeaderLen+wire.PayloadLen(pack):]
	}
	return nil
}
