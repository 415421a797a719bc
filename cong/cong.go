// Package cong tracks which RDS ports are too full to accept datagrams.
//
// Each address has a [Map] with one bit per port. A receiver sets the bit when
// a socket's queue passes its limit, and peers hold back sends to that port
// until it clears. The package does no I/O and takes no locks: transports carry
// the maps, and the owner of a value serialises calls on it.
//
// It is a part of package rds, and may change with any release.
package cong

import (
	"fmt"
	"iter"
	"math/bits"
)

// Size is the length of a map on the wire.
const Size = 8192

// Map is the set of congested ports of one address. The zero value is empty,
// and takes no memory until a port is set.
type Map struct {
	bitmap *[Size]byte // nil while no port was ever set
	count  int
}

// Congested reports whether port is in the set.
func (m *Map) Congested(port uint16) bool {
	return m.count > 0 && m.bitmap[port/8]&(1<<(port%8)) != 0
}

// Len returns the number of congested ports.
func (m *Map) Len() int { return m.count }

// Set marks port as congested or not, and reports whether that changed the map.
func (m *Map) Set(port uint16, congested bool) bool {
	if m.Congested(port) == congested {
		return false
	}
	if m.bitmap == nil {
		m.bitmap = new([Size]byte)
	}
	m.bitmap[port/8] ^= 1 << (port % 8)
	if congested {
		m.count++
	} else {
		m.count--
	}
	return true
}

// Ports yields the congested ports in ascending order.
func (m *Map) Ports() iter.Seq[uint16] {
	return func(yield func(uint16) bool) {
		if m.count == 0 {
			return
		}
		for i, b := range m.bitmap {
			for ; b != 0; b &= b - 1 {
				if !yield(uint16(i*8 + bits.TrailingZeros8(b))) {
					return
				}
			}
		}
	}
}

// Append adds the wire form of m to b: port p is bit p%8 of byte p/8.
func (m *Map) Append(b []byte) []byte {
	if m.bitmap == nil {
		return append(b, make([]byte, Size)...)
	}
	return append(b, m.bitmap[:]...)
}

// Replace makes m the map whose wire form is b.
func (m *Map) Replace(b []byte) error {
	if len(b) != Size {
		return fmt.Errorf("congestion map has %d bytes, not %d", len(b), Size)
	}
	m.count = 0
	for _, octet := range b {
		m.count += bits.OnesCount8(octet)
	}
	if m.bitmap == nil {
		if m.count == 0 {
			return nil
		}
		m.bitmap = new([Size]byte)
	}
	copy(m.bitmap[:], b)
	return nil
}
