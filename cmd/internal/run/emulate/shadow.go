package emulate

import (
	"bytes"
	"iter"
	"sync"

	"github.com/gords/gords/cmd/internal/run/seccomp"
	"github.com/gords/gords/rds"
)

// memory is an address space of the program.
type memory interface {
	Read(buf []byte, addr uint64) error
	Write(buf []byte, addr uint64) error
	Close() error
}

// shadow is a node's copy of memory of the program. Peers change the copy and
// the program its own, and neither says where. So both are compared with a third
// copy, of what they last agreed on, and only changed bytes move.
type shadow struct {
	memory     memory
	spans      []span
	data, base []byte
	allocated  []byte
}

// newShadow copies spans of size bytes in all, which the program must be able to write.
func newShadow(c *call, spans []span, size int) (*shadow, error) {
	allocated, err := rds.Alloc(2 * size)
	if err != nil {
		return nil, err
	}
	h := &shadow{spans: spans, data: allocated[:size:size], base: allocated[size:], allocated: allocated}
	err = c.Read(h.base, spans...)
	for s, part := range h.parts() {
		if err == nil {
			err = c.checkWritable(s, part.base)
		}
	}
	var opened seccomp.Memory
	if err == nil {
		opened, err = c.OpenMemory()
	}
	if err != nil {
		_ = rds.Free(allocated) // cannot fail for what Alloc gave
		return nil, err
	}
	h.memory = opened
	copy(h.data, h.base)
	return h, nil
}

func (h *shadow) release() {
	h.memory.Close()
	_ = rds.Free(h.allocated) // cannot fail for what Alloc gave
}

// part is the share of one span in a shadow.
type part struct{ data, base []byte }

func (h *shadow) parts() iter.Seq2[span, part] {
	return func(yield func(span, part) bool) {
		var start uint64
		for _, s := range h.spans {
			if !yield(s, part{h.data[start:][:s.Len], h.base[start:][:s.Len]}) {
				return
			}
			start += s.Len
		}
	}
}

// A region may start anywhere in its first page, and Linux allows one more for that.
var scratches = sync.Pool{New: func() any { return new([maxMessage + pageSize]byte) }}

// pull brings the program what peers have changed. Memory that it has unmapped
// is passed over, as is that of a process that has gone.
func (h *shadow) pull() {
	scratch := scratches.Get().(*[maxMessage + pageSize]byte)
	defer scratches.Put(scratch)
	for s, p := range h.parts() {
		for start, end := range changes(p.data, p.base) {
			addr, theirs, base := s.Addr+uint64(start), scratch[:end-start], p.base[start:end]
			err := h.memory.Read(theirs, addr)
			if err != nil || bytes.Equal(theirs, base) {
				copy(base, p.data[start:end])
				theirs = base
			} else {
				merge(theirs, p.data[start:end], base)
			}
			if err == nil {
				_ = h.memory.Write(theirs, addr)
			}
		}
	}
}

// push brings the node what the program has changed.
func (h *shadow) push() {
	scratch := scratches.Get().(*[maxMessage + pageSize]byte)
	defer scratches.Put(scratch)
	for s, p := range h.parts() {
		theirs := scratch[:s.Len]
		if h.memory.Read(theirs, s.Addr) != nil {
			continue
		}
		for start, end := range changes(theirs, p.base) {
			merge(p.data[start:end], theirs[start:end], p.base[start:end])
		}
	}
}

// merge stores the bytes in which changed differs from base, in target and in base.
func merge(target, changed, base []byte) {
	for i, b := range changed {
		if b != base[i] {
			target[i], base[i] = b, b
		}
	}
}

// changes yields the ranges in which a and b differ. They start and end with a
// difference, and hold no line of 64 bytes without one.
func changes(a, b []byte) iter.Seq2[int, int] {
	const line = 64
	same := func(at, size int) bool {
		end := min(at+size, len(a))
		return bytes.Equal(a[at:end], b[at:end])
	}
	return func(yield func(int, int) bool) {
		for at := 0; at < len(a); {
			if at%pageSize == 0 && same(at, pageSize) {
				at += pageSize
				continue
			}
			start := at
			for at < len(a) && !same(at, line) {
				at += line
			}
			end := min(at, len(a))
			for start < end && a[start] == b[start] {
				start++
			}
			for start < end && a[end-1] == b[end-1] {
				end--
			}
			if start < end && !yield(start, end) {
				return
			}
			at += line
		}
	}
}
