package arena

import (
	"sync/atomic"
	"unsafe"
)

// mirror keeps memory of the program in step with the copy that a node uses in
// its place. Both sides may be writing, so only the bytes that one of them has
// changed are carried over.
type mirror struct {
	own, lent []byte
	// last is what both held when they were last in step. It is nil if the node
	// only reads.
	last []byte
	// counters means that the changes of both sides to one word add up.
	counters bool
}

// push shows the node what the program has written.
func (m *mirror) push() {
	if m.last == nil {
		carry(m.lent, m.own, m.lent)
	} else {
		m.merge(m.lent, m.own)
	}
}

// pull shows the program what the node has written.
func (m *mirror) pull() {
	if m.last != nil {
		m.merge(m.own, m.lent)
	}
}

func (m *mirror) merge(dst, src []byte) {
	if !m.counters {
		carry(dst, src, m.last)
		return
	}
	start := min(int(-address(src)&7), len(src))
	end := start + (len(src)-start)&^7
	carry(dst[:start], src[:start], m.last)
	add(dst[start:end], src[start:end], m.last[start:])
	carry(dst[end:], src[end:], m.last[end:])
}

// add is carry for aligned words, in one atomic step each. Where the two sides have
// changed different bytes of a word, the result is the same.
//
//go:norace
//go:nocheckptr
func add(dst, src, last []byte) {
	for i := 0; i < len(src); i += 8 {
		if now, known := *(*uint64)(unsafe.Pointer(&src[i])), (*uint64)(unsafe.Pointer(&last[i])); now != *known {
			atomic.AddUint64((*uint64)(unsafe.Pointer(&dst[i])), now-*known)
			*known = now
		}
	}
}

// carry stores in dst and last the bytes in which src differs from last. As with
// a device, the race detector must not see it: the program may be using other
// bytes of the same region.
//
//go:norace
//go:nocheckptr
func carry(dst, src, last []byte) {
	const (
		stride = 4096
		ones   = 0x0101010101010101
		highs  = 0x8080808080808080
	)
	for i := 0; i < len(src); {
		end := min(i+stride, len(src))
		if string(src[i:end]) == string(last[i:end]) {
			i = end
		}
		for ; i+8 <= end; i += 8 {
			now, known := *(*uint64)(unsafe.Pointer(&src[i])), (*uint64)(unsafe.Pointer(&last[i]))
			switch change := now ^ *known; {
			case change == 0:
				continue
			case (change-ones)&^change&highs == 0: // in every byte
				*(*uint64)(unsafe.Pointer(&dst[i])) = now
			default:
				for j, b := range *(*[8]byte)(unsafe.Pointer(&now)) {
					if b != last[i+j] {
						dst[i+j] = b
					}
				}
			}
			*known = now
		}
		for ; i < end; i++ {
			if b := src[i]; b != last[i] {
				dst[i], last[i] = b, b
			}
		}
	}
}
